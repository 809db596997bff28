"""A rewritten model as a `ModelProto`, or as files."""

from __future__ import annotations

import filecmp
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import onnx
import onnx_ir as ir

from tensorkiln import seals
from tensorkiln.errors import InputError, ModelError
from tensorkiln.files import refuse_overwriting, replacing
from tensorkiln.importers import load_model
from tensorkiln.importers.onnx_file import external_files, map_external_tensors
from tensorkiln.rewrite.driver import rewrite
from tensorkiln.rewrite.report import Report

# A protocol buffer holds 2 GiB; the rest is left for the graph.
_MOST_INLINE_BYTES = 2**31 - 2**27
# Small tensors stay inline, where runtimes need them for shape inference.
_SMALL_BYTES = 1024


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The model with all its weights inside, since a `ModelProto` has no folder."""
    map_external_tensors(model, _loaded)
    return ir.serde.serialize_model(model)


def rewrite_file(source: Path, destination: Path, **options: object) -> Report:
    """Rewrite one file into another, with the options of `rewrite`.

    Weights go into `DESTINATION.data` if the source kept some outside, or if they are too large.
    """
    model = load_model(source, standard=True)
    external = {Path(t.path) for t in _tensors(model) if isinstance(t, ir.ExternalTensor)}
    for output in (destination, data_file(destination)):
        refuse_overwriting(output, [source, *external])
    report = rewrite(model, **options)  # type: ignore[arg-type]
    save(model, destination, external=bool(external))
    return report


def save(model: ir.Model, destination: Path, external: bool = False) -> None:
    """Weights go into `data_file` if that is asked for, or if they are too large."""
    data = data_file(destination)
    reader = _other_reader(data, destination)
    with replacing(destination, seals.ONNX, earlier=[] if reader else [data.name]) as path:
        if external or is_too_large(model):
            map_external_tensors(model, lambda x: x if x.nbytes > _SMALL_BYTES else _loaded(x))
            ir.save(
                model,
                path,
                "protobuf",
                external_data=data.name,
                size_threshold_bytes=_SMALL_BYTES,
                convert_attributes=True,
            )
            if reader and not filecmp.cmp(data_file(path), data, shallow=False):
                raise InputError(
                    f"{data} holds the weights of {reader}", "Choose another name for the output."
                )
        else:
            path.write_bytes(to_proto(model).SerializeToString())


def _other_reader(data: Path, destination: Path) -> Path | None:
    """A model that was copied or renamed still reads the data file of its first name."""
    for other in sorted(data.parent.glob("*.onnx")) if data.is_file() else ():
        with suppress(ModelError, OSError):
            if other != destination and any(map(data.samefile, external_files(other))):
                return other
    return None


def stored_bytes(model: ir.Model) -> int:
    return sum(tensor.nbytes for tensor in _tensors(model))


def data_file(model: Path) -> Path:
    return model.parent / f"{model.name}.data"


def is_too_large(model: ir.Model) -> bool:
    """Whether the weights are more than a `ModelProto` can hold."""
    return stored_bytes(model) > _MOST_INLINE_BYTES


def _loaded(tensor: ir.ExternalTensor) -> ir.TensorProtocol:
    """The library's own conversion closes the file, which fails while any view of it lives."""
    return ir.Tensor(tensor.numpy().copy(), tensor.dtype, name=tensor.name)


def _tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    for graph in model.graphs():
        yield from graph.initializers.tensors()
        for node in graph:
            for attribute in node.attributes.values():
                if attribute.type == ir.AttributeType.TENSOR:
                    yield attribute.value
