"""PyTorch programs as ONNX graphs. PyTorch itself is imported only when one arrives."""

from __future__ import annotations

import importlib.util
import io
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorkiln.errors import UnsupportedError
from tensorkiln.importers.pytorch.registry import has_users_translations, translation

if TYPE_CHECKING:
    from tensorkiln.importers.pytorch.programs import Exported

__all__ = ["DEFAULT_OPSET", "export", "has_users_translations", "is_pytorch", "translation"]

DEFAULT_OPSET = 21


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
    largest: Mapping[str, int] | None = None,
    ranges: Mapping[str, tuple[int, int]] | None = None,
    opset: int = DEFAULT_OPSET,
    input_names: Sequence[str] = (),
    output_names: Sequence[str] = (),
) -> Exported:
    """Translate a module, an `ExportedProgram`, or the path or the bytes of a .pt2 file.

    `ranges` has the least and the greatest value of sizes that `dynamic_shapes` names by strings.
    """
    if importlib.util.find_spec("torch") is None:
        what = source if isinstance(source, str | Path) else "this model"
        raise UnsupportedError(f"{what} needs PyTorch. Run `pip install 'tensorkiln[torch]'`.")
    from tensorkiln.importers.pytorch import builder, capture, programs

    builder.check_opset(opset)
    ranges = ranges or {name: (0, hi) for name, hi in (largest or {}).items()}
    program, size_names = capture.program_of(source, args, kwargs, dynamic_shapes, ranges)
    return programs.translate(program, opset, size_names, input_names, output_names)
