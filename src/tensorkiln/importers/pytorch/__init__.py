"""PyTorch programs as ONNX graphs. PyTorch itself is imported only when one arrives."""

from __future__ import annotations

import importlib.util
import io
import zipfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorkiln.errors import UnsupportedError
from tensorkiln.importers.pytorch.registry import has_users_translations, translation

if TYPE_CHECKING:
    import onnx_ir as ir

__all__ = ["DEFAULT_OPSET", "export", "has_users_translations", "is_pytorch", "translation"]

DEFAULT_OPSET = 21
# Those that `patches.py` is tested with: the first, and the one after the last.
SUPPORTED_RELEASES = ("2.13", "2.14")


def is_pytorch(source: object) -> bool:
    """Whether this is a module, an exported program, or the content of a .pt2 file."""
    if isinstance(source, bytes):
        try:
            names = zipfile.ZipFile(io.BytesIO(source)).namelist() if source[:2] == b"PK" else []
        except zipfile.BadZipFile:
            return False
        return any(name.endswith("archive_format") for name in names)
    return any(kind.__module__.startswith("torch.") for kind in type(source).__mro__)


def export(
    source: object,
    args: object = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    ranges: Mapping[str, tuple[int, int]] | None = None,
    opset: int = DEFAULT_OPSET,
    input_names: Sequence[str] = (),
    output_names: Sequence[str] = (),
    variables: Collection[str] = (),
) -> ir.Model:
    """Translate a module, an `ExportedProgram`, or the path or the bytes of a .pt2 file.

    `ranges` has the least and the greatest value of the sizes that will be compiled, by name.
    `variables` names buffers that something else changes. They become inputs, and not constants.
    """
    _require_pytorch(source if isinstance(source, str | Path) else "this model")
    from tensorkiln.importers.pytorch import builder, capture, programs

    builder.check_opset(opset)
    with capture.cases_of(source, args, kwargs, dynamic_shapes, ranges or {}) as cases:
        return programs.translate(cases, opset, input_names, output_names, variables)


def _require_pytorch(subject: object) -> None:
    remedy = "Run `pip install 'tensorkiln[torch]'`."
    if importlib.util.find_spec("torch") is None:
        raise UnsupportedError(f"{subject} needs PyTorch", remedy)
    import torch

    first, beyond = SUPPORTED_RELEASES
    if not first <= torch.__version__ < f"{beyond}.dev0":
        raise UnsupportedError(
            f"{subject} needs PyTorch>={first},<{beyond}, not {torch.__version__}", f"{remedy}"
        )
