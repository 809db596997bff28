"""Reading a node's arguments by name, whichever version of its operator it uses.

Over the years ONNX turned many attributes (`axes`, `pads`, `min`) into inputs of the same name.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from tensorkiln.dtypes import Array

NEWEST_OPSET: int = onnx.defs.onnx_opset_version()
# The most elements of a tensor whose contents inference follows.
TINY = 64

_INPUT_FOR_ATTRIBUTE = {("Pad", "value"): "constant_value", ("TopK", "k"): "K"}


@dataclass(frozen=True)
class Signature:
    """One version of an operator, and how it maps to the newest."""

    schema: onnx.defs.OpSchema
    inputs: tuple[str, ...]
    """The names of the inputs in the newest version."""
    input_types: tuple[str, ...]
    """The type variable of each input in this version."""
    attributes: Mapping[str, ir.AttributeType]
    defaults: Mapping[str, Any]
    moved: Mapping[str, int]
    """The attributes that later became inputs, with their positions."""

    def input_type(self, position: int) -> str | None:
        """The last input may repeat."""
        return self.input_types[min(position, len(self.input_types) - 1)] if self.inputs else None


@functools.cache
def signature(domain: str, op_type: str, version: int) -> Signature | None:
    if not onnx.defs.has(op_type, version, domain):
        return None
    schema = onnx.defs.get_schema(op_type, version, domain)
    newest = onnx.defs.get_schema(op_type, domain)
    # Resize-10 has no `roi`, so its inputs are not a prefix of the later ones.
    reordered = (op_type, schema.since_version) == ("Resize", 10)
    inputs = tuple(formal.name for formal in (schema if reordered else newest).inputs)
    formals: dict[str, Any] = schema.attributes
    renamed = {name: _INPUT_FOR_ATTRIBUTE.get((op_type, name), name) for name in schema.attributes}
    return Signature(
        schema,
        inputs,
        tuple(formal.type_str for formal in schema.inputs),
        {name: ir.AttributeType(int(formal.type)) for name, formal in formals.items()},
        {
            name: plain(onnx.helper.get_attribute_value(formal.default_value))
            for name, formal in {**newest.attributes, **schema.attributes}.items()
            if formal.default_value.type
        },
        {name: inputs.index(later) for name, later in renamed.items() if later in inputs},
    )


def imported_opsets(model: ir.Model) -> dict[str, int]:
    imports = model.opset_imports.items()
    return {"" if domain == "ai.onnx" else domain: version for domain, version in imports}


def opset_of(node: ir.Node, opsets: Mapping[str, int]) -> int:
    return node.version or opsets.get(node.domain, 1)


def signature_of(node: ir.Node, opsets: Mapping[str, int]) -> Signature | None:
    return signature(node.domain, node.op_type, opset_of(node, opsets))


def plain(value: Any) -> Any:
    """An attribute or a small array as numbers, strings and tuples."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(plain(element) for element in value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def as_input(attribute: ir.Attr, dtype: ir.DataType | None) -> Array:
    """The tensor that replaced an attribute, on a node whose data has the given type."""
    if attribute.type in (ir.AttributeType.INT, ir.AttributeType.INTS):
        return np.array([attribute.value] if attribute.name == "k" else attribute.value, np.int64)
    follows_data = dtype is not None and attribute.name in ("min", "max", "value")
    with np.errstate(over="ignore"):
        return np.array(attribute.value, dtype.numpy() if dtype and follows_data else np.float32)


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    found: list[ir.Graph] = []
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            found.append(attribute.value)
        elif attribute.type == ir.AttributeType.GRAPHS:
            found.extend(attribute.value)
    return found


def attribute_key(node: ir.Node) -> Hashable:
    """Equal for two nodes only if their attributes are."""
    keys = []
    for name, attribute in node.attributes.items():
        value = attribute.value
        if attribute.type == ir.AttributeType.TENSOR:
            keys.append((name, tensor_key(value)))
        elif isinstance(value, int | float | str | bytes):
            keys.append((name, repr(value)))
        elif attribute.type.name in ("INTS", "FLOATS", "STRINGS"):
            keys.append((name, repr(tuple(value))))
        else:
            keys.append((name, id(attribute)))
    return frozenset(keys)


def is_tiny(tensor: ir.TensorProtocol) -> bool:
    """Whether a tensor is small enough to be a shape, an axis or a scalar, and cheap to read."""
    return tensor.size <= TINY and tensor.dtype != ir.DataType.STRING


def tensor_key(tensor: ir.TensorProtocol) -> Hashable:
    if not is_tiny(tensor):
        return id(tensor)
    return tensor.dtype, str(tensor.shape), tensor.tobytes()
