"""What ONNX's schemas say of an operator, and a node's arguments by name at any opset.

Over the years ONNX turned many attributes (`axes`, `pads`, `min`) into inputs of the same name.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from tensorkiln.dtypes import Array

NEWEST_OPSET: int = onnx.defs.onnx_opset_version()
# The most elements of a tensor whose contents inference follows.
TINY = 64

_TENSOR_TYPES = {f"tensor({dtype.name.lower()})": dtype for dtype in ir.DataType}
_INPUT_FOR_ATTRIBUTE = {("Pad", "value"): "constant_value", ("TopK", "k"): "K"}


@dataclass(frozen=True)
class Signature:
    """One version of an operator, and how it maps to the newest."""

    schema: OpSchema
    inputs: tuple[str, ...]
    """The names of the inputs in the newest version."""
    input_types: tuple[str, ...]
    """The type variable of each input in this version."""
    output_types: tuple[str, ...]
    allowed: Mapping[str, frozenset[ir.DataType]]
    """The element types that each type variable stands for."""
    attributes: Mapping[str, ir.AttributeType]
    defaults: Mapping[str, Any]
    moved: Mapping[str, int]
    """The attributes that later became inputs, with their positions."""

    def input_type(self, position: int) -> str:
        """The last input may repeat."""
        return self.input_types[min(position, len(self.input_types) - 1)] if self.inputs else ""

    def output_type(self, position: int) -> str:
        return self.output_types[min(position, len(self.output_types) - 1)]

    def only_type(self, variable: str) -> ir.DataType | None:
        """The element type of a variable that leaves no choice."""
        allowed = self.allowed.get(variable, frozenset())
        return next(iter(allowed)) if len(allowed) == 1 else None

    def bound_types(self, dtypes: Sequence[ir.DataType | None]) -> dict[str, ir.DataType]:
        """What the inputs of known type make of the type variables. The first one decides."""
        known = [(self.input_type(at), dtype) for at, dtype in enumerate(dtypes) if dtype]
        return dict(reversed(known))

    def respelled(
        self,
        given: Sequence[Any],
        settings: Mapping[str, Any],
        constant: Callable[[str, Any], Any],
    ) -> tuple[list[Any], dict[str, Any]]:
        """The inputs and attributes of this version, from a call that is written for a newer one.

        An input may be among the settings, by name. Where an input has to become an attribute,
        `constant(name, input)` gives its value. What this version cannot say is left as it is.
        """
        inputs, attributes = list(given), dict(settings)
        for position, name in enumerate(self.inputs):
            if name in attributes:
                inputs += [None] * (position + 1 - len(inputs))
                inputs[position] = attributes.pop(name)
        for name, position in self.moved.items():
            if position < len(inputs) and inputs[position] is not None:
                value, inputs[position] = plain(constant(name, inputs[position])), None
                is_list = self.attributes[name].name.endswith("S")
                attributes[name] = value if is_list else np.asarray(value).item()
        for name in attributes.keys() - self.attributes.keys():
            if name in self.defaults and attributes[name] == self.defaults[name]:
                del attributes[name]
        return inputs, attributes


@functools.cache
def schema_of(domain: str, op_type: str, opset: int) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None


def all_schemas() -> list[OpSchema]:
    """Every version of every operator, the oldest first."""
    return sorted(onnx.defs.get_all_schemas_with_history(), key=lambda each: each.since_version)


def first_opset(op_type: str, start: int = 1) -> int | None:
    """The first opset from `start` on that has this standard operator."""
    later = range(start, max(start, NEWEST_OPSET) + 1)
    return next((opset for opset in later if schema_of("", op_type, opset)), None)


@functools.cache
def signature(domain: str, op_type: str, version: int) -> Signature | None:
    if (schema := schema_of(domain, op_type, version)) is None:
        return None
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
        tuple(formal.type_str for formal in schema.outputs),
        {
            formal.type_str: frozenset(_TENSOR_TYPES[x] for x in formal.types if x in _TENSOR_TYPES)
            for formal in (*schema.inputs, *schema.outputs)
        },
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
