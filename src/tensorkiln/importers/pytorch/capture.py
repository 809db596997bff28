"""Getting an `ExportedProgram`, from a module by `torch.export` or from a .pt2 file."""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import os
import traceback
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import Dim, ExportedProgram
from torch.export.dynamic_shapes import _combine_args, _tree_map_with_path
from torch.export.graph_signature import InputKind
from torch.export.pt2_archive._package import load_pt2
from torch.utils import _pytree as pytree

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.importers.pytorch.failures import users_line
from tensorkiln.importers.pytorch.rehearsal import rehearsed
from tensorkiln.importers.pytorch.tensors import dims_of
from tensorkiln.importers.pytorch.tracing import tracing

_DATA_DEPENDENT = (
    "the module's Python code branches on the values of a tensor. "
    "Use torch.cond or torch.where, or state the fact with torch._check."
)


def program_of(
    source: object,
    args: object,
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    ranges: Mapping[str, tuple[int, int]],
) -> tuple[ExportedProgram, dict[str, str]]:
    """The program, and the user's name for each symbol of its sizes that has one.

    `ranges` bounds the sizes that `dynamic_shapes` gives as strings.
    """
    if isinstance(source, torch.nn.Module):
        if args is None and kwargs is None:
            raise ModelError("a PyTorch module needs example inputs. Give args=(x, ...).")
        positional = () if args is None else args if isinstance(args, tuple | list) else (args,)
        examples = pytree.tree_map_only(
            np.ndarray, torch.tensor, (tuple(positional), dict(kwargs or {}))
        )
        return _capture(source, examples[0], examples[1], dynamic_shapes, ranges)
    if not isinstance(source, ExportedProgram | str | os.PathLike | bytes):
        raise ModelError(
            "a PyTorch model is a torch.nn.Module, an ExportedProgram or a .pt2 file, "
            f"not {type(source).__name__}"
        )
    if any(given is not None for given in (args, kwargs, dynamic_shapes)):
        raise ModelError("an exported program has its inputs already. Give it no examples.")
    return (source if isinstance(source, ExportedProgram) else _load(source)), {}


def _load(source: str | os.PathLike[str] | bytes) -> ExportedProgram:
    label = "the model" if isinstance(source, bytes) else os.fspath(source)
    file = io.BytesIO(source) if isinstance(source, bytes) else Path(source)
    if isinstance(file, Path) and not file.is_file():
        raise ModelError(f"{label} is not a file. Check the path.")
    if not zipfile.is_zipfile(file):
        raise ModelError(f"{label} is damaged or no .pt2 file. Write it with torch.export.save.")
    try:
        _load_own_operators(file)
        with tracing():
            # `torch.export.load` calls this too, and hides why it fails.
            stream = io.BytesIO(source) if isinstance(source, bytes) else label
            return load_pt2(stream).exported_programs["model"]
    except Exception as error:
        raise ModelError(
            f"{label} cannot be read by PyTorch {torch.__version__}: {_summary(error)}\n"
            "Write it with this version's torch.export.save, and load any library of operators "
            "that it uses with --plugin."
        ) from error


def _load_own_operators(file: io.BytesIO | Path) -> None:
    """`tensorkiln.nn` is a plugin like a user's, but one that need not be named."""
    with zipfile.ZipFile(file) as archive:
        graphs = (name for name in archive.namelist() if name.endswith("models/model.json"))
        if any(b"torch.ops.tensorkiln." in archive.read(name) for name in graphs):
            importlib.import_module("tensorkiln.nn")


def _capture(
    module: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    given_shapes: Any,
    ranges: Mapping[str, tuple[int, int]],
) -> tuple[ExportedProgram, dict[str, str]]:
    dynamic_shapes, bounded_shapes = _as_dims(given_shapes, {}), _as_dims(given_shapes, ranges)
    # Tracing takes one tensor that is given twice for one input.
    args, kwargs = pytree.tree_map_only(torch.Tensor, torch.detach, (args, kwargs))
    try:
        with _for_inference(module):
            program = rehearsed(
                lambda: _traced(module, args, kwargs, dynamic_shapes, bounded_shapes),
                lambda: module(*args, **kwargs),
            )
    except Exception as error:
        place = users_line("".join(traceback.format_tb(error.__traceback__)[1:]))
        where = f"\n  at {place}" if place else ""
        if type(error).__name__ == "GuardOnDataDependentSymNode":
            raise UnsupportedError(f"{_DATA_DEPENDENT}{where}") from error
        raise ModelError(
            f"torch.export cannot capture the module: {_summary(error)}{where}"
        ) from error
    return program, _size_names(program, module, args, kwargs, dynamic_shapes)


def _as_dims(dynamic_shapes: Any, ranges: Mapping[str, tuple[int, int]]) -> Any:
    @functools.cache
    def as_dim(name: str) -> Dim:
        if not name.isidentifier():
            raise ModelError(f"the name of a dimension must be an identifier, not {name!r}")
        lo, hi = ranges.get(name, (0, 0))
        return Dim(name, min=lo, max=hi) if lo < hi else Dim(name)

    return pytree.tree_map_only(str, as_dim, dynamic_shapes)


def _traced(
    module: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    dynamic_shapes: Any,
    bounded_shapes: Any,
) -> ExportedProgram:
    def attempt(shapes: Any, sizes_are_alike: bool) -> ExportedProgram:
        with tracing(sizes_are_alike):
            return torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)

    try:
        return attempt(dynamic_shapes, sizes_are_alike=True)
    except Exception:
        # PyTorch's own way takes a size that varies not to be 1. Many modules need that, for
        # instance to tell whether a tensor is contiguous, or whether it broadcasts.
        if dynamic_shapes:
            with contextlib.suppress(Exception):
                return attempt(bounded_shapes, sizes_are_alike=False)
        raise


@contextlib.contextmanager
def _for_inference(module: torch.nn.Module) -> Iterator[None]:
    training = [each for each in module.modules() if each.training]
    for each in training:
        each.training = False
    try:
        yield
    finally:
        for each in training:
            each.training = True


def _summary(error: Exception) -> str:
    """PyTorch's message without its advice on logging."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return "\n".join(x for x in lines if x.strip() and not x.startswith("The error above occurred"))


def _size_names(
    program: ExportedProgram,
    module: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    dynamic_shapes: Any,
) -> dict[str, str]:
    if not dynamic_shapes:
        return {}
    if hasattr(dynamic_shapes, "dynamic_shapes"):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)
    specs = program.graph_signature.input_specs
    nodes = zip(program.graph.find_nodes(op="placeholder"), specs, strict=True)
    traced = (node.meta.get("val") for node, spec in nodes if spec.kind == InputKind.USER_INPUT)
    stand_ins = pytree.tree_map(lambda _: next(traced), (args, kwargs))
    combined = _combine_args(module, *stand_ins)
    names: dict[str, str] = {}

    def note(_path: Any, example: Any, shape: Any) -> None:
        if isinstance(example, torch.Tensor) and shape:
            for axis, dim in shape.items() if isinstance(shape, dict) else enumerate(shape):
                if isinstance(dim, Dim) and dim.__name__.isidentifier():
                    names.setdefault(str(dims_of(example)[axis]), dim.__name__)

    inputs = (
        combined if isinstance(dynamic_shapes, dict) else type(dynamic_shapes)(combined.values())
    )
    _tree_map_with_path(note, inputs, dynamic_shapes, tree_name="inputs")
    return names
