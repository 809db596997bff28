"""A node that is written for a modern opset: its types and shapes, and its form at an older one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import onnx
import onnx_ir as ir

from tensorkiln.errors import UnsupportedError
from tensorkiln.graph.building import make_node
from tensorkiln.graph.signatures import NEWEST_OPSET, Signature, is_tiny, signature
from tensorkiln.importers.pytorch.substitutes import SUBSTITUTES
from tensorkiln.importers.pytorch.values import (
    DOUBLE,
    FLOAT,
    INT32,
    INT64,
    Dims,
    Type,
    Value,
    refuse,
    tensor,
)

if TYPE_CHECKING:
    from tensorkiln.importers.pytorch.builder import Builder

Inputs: TypeAlias = Sequence[Value | None]

# Translations write every operator as it is at this opset.
MODERN = 23
_NEGATIVE_AXES_SINCE = 11
# Opsets in which an attribute gained a value.
_VALUES_SINCE = {("reduction", "max"): 18, ("reduction", "min"): 18, ("mode", "wrap"): 19}


class _TooOld(Exception):
    """The operator's schema at some opset lacks what the message names."""


def _at(name: str, opset: int) -> Signature | None:
    found = signature("", name, opset)
    return None if found is None or found.schema.deprecated else found


def modern(name: str) -> Signature:
    return _at(name, MODERN) or _at(name, NEWEST_OPSET) or refuse(f"ONNX has no operator {name}")


def _bound(operator: Signature, inputs: Sequence[Any]) -> dict[str, Type]:
    return operator.bound_types([x.dtype if isinstance(x, Value) else None for x in inputs])


def typed_inputs(operator: Signature, given: Sequence[Any]) -> list[Value | None]:
    """Numbers take the type of the values that they must agree with."""
    bound = _bound(operator, given)
    return [
        x
        if x is None or isinstance(x, Value)
        else tensor(x, bound.get(variable) or operator.only_type(variable))
        for position, x in enumerate(given)
        for variable in [operator.input_type(position)]
    ]


def output_types(
    operator: Signature, inputs: Inputs, attributes: Mapping[str, Any], count: int
) -> list[Type]:
    if body := attributes.get("then_branch", attributes.get("body")):
        return [output.dtype for output in body.outputs[-count:]]
    name, stated = operator.schema.name, attributes.get("to", attributes.get("dtype"))
    if name == "ConstantOfShape":
        stated = ir.tensor(attributes["value"]).dtype if "value" in attributes else FLOAT
    elif name == "DequantizeLinear" and inputs[1] is not None:
        stated = inputs[1].dtype
    bound = _bound(operator, inputs)
    first = next((x.dtype for x in inputs if x is not None), FLOAT)
    default = INT32 if name == "Multinomial" else first
    return [
        bound.get(variable) or operator.only_type(variable) or ir.DataType(stated or default)
        for variable in map(operator.output_type, range(count))
    ]


def output_dims(
    operator: Signature, inputs: Inputs, attributes: Mapping[str, Any], count: int
) -> list[Dims]:
    schema = operator.schema
    present = {f"input{index}": x for index, x in enumerate(inputs) if x is not None}
    node = ir.to_proto(make_node(schema.name, [], attributes, 0, opset=schema.since_version))
    node.input.extend(f"input{index}" if x is not None else "" for index, x in enumerate(inputs))
    node.output.extend(f"output{index}" for index in range(count))
    types = {
        name: onnx.helper.make_tensor_type_proto(x.dtype, x.dims) for name, x in present.items()
    }
    data = {
        name: ir.to_proto(stored)
        for name, x in present.items()
        if (stored := x.onnx.const_value) is not None and is_tiny(stored)
    }
    found = onnx.shape_inference.infer_node_outputs(schema, node, types, data)
    shapes = [ir.serde.deserialize_type_proto_for_shape(found[name]) for name in node.output]
    if schema.name == "Slice" and shapes[0] is None:
        return [(None,) * present["input0"].rank]
    return [
        refuse(f"the rank of what {schema.name} gives is not known")
        if shape is None
        else tuple(size if isinstance(size, int) else size.value for size in shape)
        for shape in shapes
    ]


def express(
    builder: Builder, name: str, inputs: Inputs, attributes: dict[str, Any], types: Sequence[Type]
) -> list[Value]:
    since, substitute = SUBSTITUTES.get(name, (0, None))
    if substitute and builder.opset < since:
        made = substitute(*inputs, **attributes)
        if made is not None:
            return [made] if isinstance(made, Value) else list(made)
    try:
        operator, inputs, attributes = _form(name, builder.opset, inputs, attributes)
    except _TooOld as lack:
        raise _needs_newer(name, builder.opset, inputs, attributes, str(lack)) from None
    return _in_allowed_types(builder, operator, inputs, attributes, types)


def _needs_newer(
    name: str, opset: int, inputs: Inputs, attributes: dict[str, Any], lack: str
) -> UnsupportedError:
    for newer in range(opset + 1, NEWEST_OPSET + 1):
        try:
            _form(name, newer, inputs, attributes)
        except _TooOld:
            continue
        return UnsupportedError(f"it needs {lack}, which opset {opset} lacks; opset {newer} has it")
    return UnsupportedError(f"it needs {lack}, which ONNX lacks")


def _form(
    name: str, opset: int, inputs: Inputs, given: Mapping[str, Any]
) -> tuple[Signature, Inputs, dict[str, Any]]:
    """Older operators have fewer attributes, and take as attributes what are now inputs."""
    if (operator := _at(name, opset)) is None:
        raise _TooOld(name)

    def constant(key: str, x: Value) -> Any:
        if x.constant is None:
            raise _TooOld(f"{name} with `{key}` as an input")
        return x.constant

    inputs, attributes = operator.respelled(inputs, given, constant)
    for key, item in attributes.items():
        if key not in operator.attributes:
            raise _TooOld(f"{name} with `{key}`")
        if isinstance(item, str) and opset < _VALUES_SINCE.get((key, item), 0):
            raise _TooOld(f"{name} with `{key}={item}`")
    most = operator.schema.max_input
    for key, x in list(zip(operator.inputs, inputs, strict=False))[most:]:
        if x is not None:
            raise _TooOld(f"{name} with `{key}` as an input")
    if opset < _NEGATIVE_AXES_SINCE and inputs and (first := inputs[0]) is not None:
        if attributes.get("axis", 0) < 0:
            attributes["axis"] += first.rank
        if any(axis < 0 for axis in attributes.get("axes", ())):
            rank = first.rank + (len(attributes["axes"]) if name == "Unsqueeze" else 0)
            attributes["axes"] = [axis % rank for axis in attributes["axes"]]
    return operator, inputs[:most], attributes


def _in_allowed_types(
    builder: Builder,
    operator: Signature,
    inputs: Inputs,
    attributes: dict[str, Any],
    types: Sequence[Type],
) -> list[Value]:
    """A type that the operator does not take is computed in a wider one."""
    name, variables = operator.schema.name, [*map(operator.input_type, range(len(inputs)))]
    wider = {
        variable: _wider(x.dtype, operator.allowed[variable], name)
        for variable, x in zip(variables, inputs, strict=True)
        if x is not None and x.dtype not in operator.allowed[variable]
    }
    inputs = [
        x.to(wider[variable]) if x is not None and variable in wider else x
        for variable, x in zip(variables, inputs, strict=True)
    ]
    computed = [wider.get(operator.output_type(at), dtype) for at, dtype in enumerate(types)]
    made = builder.node(name, inputs, attributes, computed)
    return [x.to(dtype) for x, dtype in zip(made, types, strict=True)]


def _wider(dtype: Type, allowed: frozenset[Type], name: str) -> Type:
    if dtype.is_floating_point():
        choices = [FLOAT] if dtype != DOUBLE else []
    elif dtype == ir.DataType.BOOL or dtype.bitwidth < 32:
        choices = [INT32, INT64, FLOAT]
    else:
        choices = [INT64, DOUBLE]
    for choice in choices:
        if choice in allowed and name not in ("Cast", "QuantizeLinear", "DequantizeLinear"):
            return choice
    raise UnsupportedError(f"it needs {name} on {dtype.name.lower()}, which this opset lacks")
