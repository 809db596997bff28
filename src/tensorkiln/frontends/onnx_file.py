"""Reading ONNX from a path, from bytes or from a `ModelProto`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from tensorkiln.errors import ModelError
from tensorkiln.frontends.sparse import densified
from tensorkiln.graph import check_structure

ModelSource: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto

_LOOKALIKES = {
    b"version https://git-lfs": "is a Git LFS pointer, not the model. Run `git lfs pull`.",
    b"PK\x03\x04": "is a zip archive (a PyTorch checkpoint?), not ONNX. Export it to ONNX first.",
    b"<!DOCTYPE html": "is a web page, not ONNX. Download the raw file instead.",
}


def load_model(source: ModelSource) -> ir.Model:
    """Return a checked graph that the caller may change. External data stays on disk."""
    label, folder = "the model", None
    if isinstance(source, str | os.PathLike):
        label, folder = os.fspath(source), Path(source).parent
        source = _read(Path(source))
    if isinstance(source, bytes | bytearray | memoryview):
        source = _parse(bytes(source), label)
    if not isinstance(source, onnx.ModelProto):
        raise ModelError(
            f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}"
        )
    if not source.HasField("graph"):
        raise ModelError(f"{label} holds no graph, so it is not an ONNX model. Export it again.")
    if not source.opset_import:
        raise ModelError(f"{label} names no operator set; it may be truncated. Fetch it again.")
    try:
        model = ir.from_proto(densified(source))
    except (ir.serde.SerdeError, ValueError, TypeError) as error:
        raise ModelError(f"{label} is not valid ONNX: {_root_cause(error)}") from error
    for tensor in _tensors(model):
        if isinstance(tensor, ir.ExternalTensor):
            _attach_external_data(tensor, folder, label)
    check_structure(model)
    return model


def external_files(path: Path, content: bytes) -> list[Path]:
    """The other files that the model in `path` keeps weights in."""
    # Each external tensor has this key, so most models need not be parsed to find out.
    if b"\x0a\x08location" not in content:
        return []
    tensors = _tensors(load_model(path))
    return sorted({Path(each.path) for each in tensors if isinstance(each, ir.ExternalTensor)})


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise ModelError(f"{path} does not exist. Check the path.") from None
    except IsADirectoryError:
        raise ModelError(f"{path} is a folder. Give the .onnx file itself.") from None
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}") from None


def _parse(content: bytes, label: str) -> onnx.ModelProto:
    if not content:
        raise ModelError(f"{label} is empty. Export or fetch it again.")
    for prefix, explanation in _LOOKALIKES.items():
        if content.startswith(prefix):
            raise ModelError(f"{label} {explanation}")
    try:
        return onnx.ModelProto.FromString(content)
    except DecodeError:
        # Every exporter writes field 1, the IR version, first.
        if content[0] == 0x08:
            raise ModelError(f"{label} is truncated or damaged. Fetch it again.") from None
        raise ModelError(f"{label} is not an ONNX model. Export it to ONNX first.") from None


def _root_cause(error: BaseException) -> BaseException:
    return _root_cause(error.__cause__) if error.__cause__ else error


def _tensors(model: ir.Model) -> Iterator[ir.TensorProtocol | None]:
    for graph in model.graphs():
        yield from (value.const_value for value in graph.initializers.values())
    for body in (model.graph, *(function.graph for function in model.functions.values())):
        for node in body.all_nodes():
            for attribute in node.attributes.values():
                if attribute.type == ir.AttributeType.TENSOR:
                    yield attribute.value


def _attach_external_data(tensor: ir.ExternalTensor, folder: Path | None, label: str) -> None:
    location = Path(tensor.location)
    if folder is None:
        raise ModelError(
            f"{label} keeps weights in the file {location}. Give the model's path, "
            "so that the file can be found beside it."
        )
    if location.is_absolute() or ".." in location.parts:
        raise ModelError(f"{label} points outside its own folder for weights: {location}")
    file = folder / location
    if not file.is_file():
        raise ModelError(f"{label} keeps weights in {file}, which is missing. Copy it there.")
    if file.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
        raise ModelError(f"{file} is too short for the weights of {label}. Fetch it again.")
    tensor.base_dir = folder
