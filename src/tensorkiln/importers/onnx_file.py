"""Reading ONNX from a path, from bytes or from a `ModelProto`; and TensorFlow Lite as ONNX."""

from __future__ import annotations

import contextlib
import logging
import os
import stat
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeAlias, TypeVar

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from tensorkiln import limits
from tensorkiln.errors import ModelError
from tensorkiln.graph import check_structure
from tensorkiln.importers import pytorch, tflite
from tensorkiln.importers.maps import without_maps
from tensorkiln.importers.sparse import densified
from tensorkiln.importers.spconv import spell_out_sites
from tensorkiln.importers.validation import validated

ModelSource: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto

# It would print a file's names as they are, about faults that get a message of ours.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())

_LOOKALIKES = {
    b"version https://git-lfs": "is a Git LFS pointer, not the model. Run `git lfs pull`.",
    b"PK\x03\x04": (
        "is a zip archive (a PyTorch checkpoint?), not ONNX. Save the module with "
        "torch.export.save, or export it to ONNX first."
    ),
    b"<!DOCTYPE html": "is a web page, not ONNX. Download the raw file instead.",
}

_Tensor = TypeVar("_Tensor", bound=ir.TensorProtocol)


def signature_keys(source: object) -> list[str]:
    """The entry points of a TensorFlow Lite file. Any other model has none."""
    label = "the model"
    if isinstance(source, str | os.PathLike) and Path(source).is_file():
        with contextlib.suppress(OSError), Path(source).open("rb") as file:
            if tflite.is_tflite(start := file.read(8)):
                label, source = os.fspath(source), start + file.read()
    if isinstance(source, bytes | bytearray | memoryview) and tflite.is_tflite(bytes(source[:8])):
        return list(tflite.signatures(bytes(source), label))
    return []


def load_model(
    source: ModelSource,
    signature: str | None = None,
    *,
    standard: bool = False,
    replaceable: bool = False,
) -> ir.Model:
    """Return a checked graph that the caller may change. External data stays on disk.

    `signature` is one of the source's `signature_keys`. `standard` asks for a graph that other
    tools can read, at the price of a TensorFlow Lite file's own rounding. With `replaceable`, such
    a file gives the same nodes whatever its scales are.
    """
    label, path = "the model", None
    if isinstance(source, str | os.PathLike):
        label, path = os.fspath(source), Path(source)
        source = _read(path)
    if pytorch.is_pytorch(source):
        return pytorch.export(path or source)
    if isinstance(source, bytes | bytearray | memoryview):
        source = _parse(bytes(source), label, signature, standard, replaceable)
    if not isinstance(source, onnx.ModelProto):
        raise ModelError(
            f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}"
        )
    if not source.HasField("graph"):
        raise ModelError(f"{label} holds no graph, so it is not an ONNX model", "Export it again.")
    if not source.opset_import:
        raise ModelError(f"{label} names no operator set; it may be truncated", "Fetch it again.")
    try:
        with warnings.catch_warnings(action="ignore"):
            model = ir.from_proto(densified(without_maps(validated(source))))
    except (ir.serde.SerdeError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise ModelError(f"{label} is not valid ONNX: {_root_cause(error)}") from error
    for imports in (
        model.opset_imports,
        *(each.opset_imports for each in model.functions.values()),
    ):
        if "ai.onnx" in imports:
            imports.setdefault("", imports.pop("ai.onnx"))
    map_external_tensors(model, lambda tensor: _located(tensor, path, label))
    check_structure(model)
    spell_out_sites(model)
    return model


def external_files(path: Path) -> list[Path]:
    """The other files that the model in `path` keeps weights in."""
    # Each external tensor has this key, so most models need not be parsed to find out.
    if path.is_file() and not _contains(path, b"\x0a\x08location"):
        return []
    tensors = map_external_tensors(load_model(path), lambda tensor: tensor)
    return sorted({Path(tensor.path) for tensor in tensors})


def _contains(path: Path, text: bytes) -> bool:
    with path.open("rb") as file:
        window = b""
        while chunk := file.read(1 << 20):
            if text in (window := window[-len(text) :] + chunk):
                return True
    return False


def _read(path: Path) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            kind = "a folder" if path.is_dir() else "a pipe or a device"
            raise ModelError(f"{path} is {kind}", "Give the .onnx file itself.")
        with path.open("rb") as file:
            start = file.read(16)
        if not start.startswith(b"PK") and not tflite.is_tflite(start):
            limits.FILE.check(status.st_size, f"{path} has", "Export it with external data.")
        return path.read_bytes()
    except FileNotFoundError:
        raise ModelError(f"{path} does not exist", "Check the path.") from None
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}") from None


def _parse(
    content: bytes, label: str, signature: str | None, standard: bool, replaceable: bool
) -> onnx.ModelProto:
    if not content:
        raise ModelError(f"{label} is empty", "Export or fetch it again.")
    if tflite.is_tflite(content):
        return tflite.translate(content, label, signature, standard, replaceable)
    for prefix, explanation in _LOOKALIKES.items():
        if content.startswith(prefix):
            raise ModelError(f"{label} {explanation}")
    try:
        return onnx.ModelProto.FromString(content)
    except DecodeError:
        # Every exporter writes field 1, the IR version, first.
        if content[0] == 0x08:
            raise ModelError(f"{label} is truncated or damaged", "Fetch it again.") from None
        raise ModelError(f"{label} is not an ONNX model", "Export it to ONNX first.") from None


def _root_cause(error: BaseException) -> BaseException:
    return _root_cause(error.__cause__) if error.__cause__ else error


def map_external_tensors(
    model: ir.Model, change: Callable[[ir.ExternalTensor], _Tensor]
) -> list[_Tensor]:
    changed = []
    roots = [model.graph, *(function.graph for function in model.functions.values())]
    for graph in (graph for root in roots for graph in (root, *root.subgraphs())):
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                changed.append(change(value.const_value))
                value.const_value = changed[-1]
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if isinstance(attribute.value, ir.ExternalTensor):
                    changed.append(change(attribute.value))
                    node.attributes[name] = ir.AttrTensor(name, changed[-1])
                elif attribute.type is ir.AttributeType.TENSORS:
                    _refuse_external(attribute.value or (), f"the list {name!r}")
    for function in model.functions.values():
        defaults = (attribute.value for attribute in function.attributes.values())
        _refuse_external(defaults, f"a default of the function {function.name!r}")
    return changed


def _refuse_external(tensors: Iterable[object], place: str) -> None:
    if any(isinstance(tensor, ir.ExternalTensor) for tensor in tensors):
        raise ModelError(
            f"{place} holds external data", "Save that tensor in the model's own file."
        )


def _located(tensor: ir.ExternalTensor, path: Path | None, label: str) -> ir.ExternalTensor:
    """The tensor with the real place of its file, which must be in the model's own folder."""
    location = Path(tensor.location)
    if path is None:
        raise ModelError(
            f"{label} keeps weights in the file {location}",
            "Give the model's path, so that the file can be found beside it.",
        )
    if location.anchor or ".." in location.parts:
        raise ModelError(f"{label} points outside its own folder for weights: {location}")
    file = path.parent / location
    if not os.path.isfile(file):  # noqa: PTH113, as `is_file` raises on a name that is too long
        raise ModelError(f"{label} keeps weights in {file}, which is missing", "Copy it there.")
    if (tensor.offset or 0) < 0 or tensor.length not in (None, tensor.nbytes):
        raise ModelError(
            f"the place of the tensor {tensor.name!r} in {file} does not fit its shape"
        )
    if file.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
        raise ModelError(f"{file} is too short for the weights of {label}", "Fetch it again.")
    # A model hub links the model and its data into one folder of blobs.
    real, homes = file.resolve(), (path.parent.resolve(), path.resolve().parent)
    home = next((home for home in homes if real.is_relative_to(home)), None)
    if home is None or real.stat().st_nlink > 1:
        raise ModelError(
            f"{file} is a link to a file away from {label}", "Put a copy in its place."
        )
    return ir.ExternalTensor(
        real.relative_to(home),
        tensor.offset,
        tensor.length,
        tensor.dtype,
        shape=tensor.shape,
        name=tensor.name or "",
        doc_string=tensor.doc_string,
        metadata_props=tensor.metadata_props,
        base_dir=home,
    )
