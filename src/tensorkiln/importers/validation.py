"""What the messages of a file must satisfy before a graph is built from them."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Iterator
from typing import Any

import onnx
import onnx_ir as ir
from onnx import AttributeProto, TensorProto

from tensorkiln import limits
from tensorkiln.errors import ModelError, UnsupportedError

_TYPES = frozenset(ir.DataType) - {ir.DataType.UNDEFINED}
_NUMBER_FIELDS = ("float_data", "int32_data", "int64_data", "double_data", "uint64_data")
_NEWEST_CONCEIVABLE_OPSET = (1 << 31) - 1


def validated(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model itself, or a copy if some of its text had to be escaped to be UTF-8."""
    nodes, has_raw_text = 0, False
    for message, raw_text in _messages(model):
        has_raw_text |= bool(raw_text)
        if isinstance(message, onnx.GraphProto | onnx.FunctionProto):
            limits.NODES.check(nodes := nodes + len(message.node), "the model has at least")
        if check := _CHECKS.get(type(message)):
            check(message)
    if has_raw_text:
        model = copy.deepcopy(model)
        for message, raw_text in _messages(model):
            for field in raw_text:
                _escape(message, field)
    return model


def _messages(root: Any) -> Iterator[tuple[Any, list[str]]]:
    """Each message before its parts, with the names of its strings that are not UTF-8."""
    pending = [root]
    while pending:
        message, raw_text = pending.pop(), []
        for field, value in message.ListFields():
            if field.type == field.TYPE_MESSAGE:
                pending += [value] if hasattr(value, "ListFields") else value
            elif field.type == field.TYPE_STRING and not isinstance(value, str):
                raw = isinstance(value, bytes) or any(isinstance(x, bytes) for x in value)
                raw_text += [field.name] * raw
        yield message, raw_text


def _escape(message: Any, field: str) -> None:
    def text(value: bytes | str) -> str:
        return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value

    value = getattr(message, field)
    if isinstance(value, bytes):
        setattr(message, field, text(value))
    else:
        value[:] = list(map(text, value))


def _check_tensor(tensor: TensorProto) -> None:
    subject = f"the tensor {tensor.name!r}"
    if tensor.data_type not in _TYPES:
        raise ModelError(f"{subject} has the element type {tensor.data_type}, which ONNX lacks")
    limits.check_shape(tensor.dims, subject)
    dtype, count = ir.DataType(tensor.data_type), math.prod(tensor.dims)
    field = onnx.helper.tensor_dtype_to_field(dtype)
    if tensor.data_location == TensorProto.EXTERNAL:
        if dtype.is_string():
            raise ModelError(f"{subject} holds strings, which cannot be external data")
        return
    if dtype.is_string():
        fits = len(tensor.string_data) == count and not tensor.HasField("raw_data")
    elif tensor.HasField("raw_data"):
        fits = len(tensor.raw_data) == -(-count * dtype.bitwidth // 8)
    else:
        # A complex number takes two entries, and a byte of packed numbers takes one.
        entries = -(-count * dtype.bitwidth // 8) if dtype.bitwidth in (2, 4) else count
        fits = len(getattr(tensor, field)) == entries * (2 if "COMPLEX" in dtype.name else 1)
        fits &= not any(getattr(tensor, other) for other in _NUMBER_FIELDS if other != field)
    if not fits:
        raise ModelError(f"the data of {subject} does not fit its shape, {list(tensor.dims)}")


def _check_declared_shape(shape: onnx.TensorShapeProto) -> None:
    limits.check_shape([max(size.dim_value, 0) for size in shape.dim], "a declared shape")


def _check_attribute(attribute: AttributeProto) -> None:
    if attribute.type == AttributeProto.UNDEFINED:
        raise ModelError(f"the attribute {attribute.name!r} has no type")
    if attribute.ref_attr_name and attribute.type in (AttributeProto.GRAPH, AttributeProto.GRAPHS):
        raise UnsupportedError(
            f"a local function cannot be given a graph, as {attribute.name!r} is"
        )
    holds_tensor = attribute.type == AttributeProto.TENSOR and not attribute.ref_attr_name
    if holds_tensor and not attribute.HasField("t"):
        raise ModelError(f"the attribute {attribute.name!r} holds no tensor")


def _check_node(node: onnx.NodeProto) -> None:
    _check_distinct((attribute.name for attribute in node.attribute), "attributes of a node")


def _check_graph(graph: onnx.GraphProto) -> None:
    _check_distinct((value.name for value in graph.input), "inputs of a graph")
    _check_distinct((tensor.name for tensor in graph.initializer), "initializers")
    if not all(value.name for value in (*graph.input, *graph.output)):
        raise ModelError("an input or an output of a graph has no name")


def _check_distinct(names: Iterable[str], kind: str) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise ModelError(f"two {kind} are named {name!r}")
        seen.add(name)


def _check_opset(entry: onnx.OperatorSetIdProto) -> None:
    if not 0 <= entry.version <= _NEWEST_CONCEIVABLE_OPSET:
        raise ModelError(f"there is no version {entry.version} of an operator set")


_CHECKS: dict[type, Any] = {
    TensorProto: _check_tensor,
    onnx.TensorShapeProto: _check_declared_shape,
    AttributeProto: _check_attribute,
    onnx.NodeProto: _check_node,
    onnx.GraphProto: _check_graph,
    onnx.OperatorSetIdProto: _check_opset,
}
