"""Saying a modern ONNX node at an older opset, or saying why that cannot be done."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from tensorkiln.errors import UnsupportedError
from tensorkiln.importers.pytorch import schemas
from tensorkiln.importers.pytorch.schemas import Inputs
from tensorkiln.importers.pytorch.substitutes import SUBSTITUTES
from tensorkiln.importers.pytorch.values import DOUBLE, FLOAT, INT32, INT64, Type, Value

if TYPE_CHECKING:
    from tensorkiln.importers.pytorch.builder import Builder

_ATTRIBUTE_OF_INPUT = {"K": "k", "constant_value": "value"}
_NEGATIVE_AXES_SINCE = 11
# Opsets in which an attribute gained a value.
_VALUES_SINCE = {("reduction", "max"): 18, ("reduction", "min"): 18, ("mode", "wrap"): 19}


class _TooOld(Exception):
    """The operator's schema at some opset lacks what the message names."""


def express(
    builder: Builder, name: str, inputs: Inputs, attributes: dict[str, Any], types: Sequence[Type]
) -> list[Value]:
    since, substitute = SUBSTITUTES.get(name, (0, None))
    if substitute and builder.opset < since:
        made = substitute(*inputs, **attributes)
        if made is not None:
            return [made] if isinstance(made, Value) else list(made)
    try:
        schema, inputs, attributes = _form(name, builder.opset, inputs, attributes)
    except _TooOld as lack:
        raise _needs_newer(name, builder.opset, inputs, attributes, str(lack)) from None
    return _in_allowed_types(builder.node, schema, inputs, attributes, types)


def _needs_newer(
    name: str, opset: int, inputs: Inputs, attributes: dict[str, Any], lack: str
) -> UnsupportedError:
    for newer in range(opset + 1, onnx.defs.onnx_opset_version() + 1):
        try:
            _form(name, newer, inputs, attributes)
        except _TooOld:
            continue
        return UnsupportedError(f"it needs {lack}, which opset {opset} lacks; opset {newer} has it")
    return UnsupportedError(f"it needs {lack}, which ONNX lacks")


def _form(
    name: str, opset: int, inputs: Inputs, given: Mapping[str, Any]
) -> tuple[OpSchema, Inputs, dict[str, Any]]:
    """Older operators have fewer attributes, and take as attributes what are now inputs."""
    schema, modern = schemas.at(name, opset), schemas.modern(name)
    if schema is None:
        raise _TooOld(name)
    attributes, known = dict(given), schema.attributes
    for key, item in given.items():
        if key not in known:
            if key not in modern.attributes or item != _default(modern, key):
                raise _TooOld(f"{name} with `{key}`")
            del attributes[key]
        elif isinstance(item, str) and opset < _VALUES_SINCE.get((key, item), 0):
            raise _TooOld(f"{name} with `{key}={item}`")
    for formal, x in list(zip(modern.inputs, inputs, strict=False))[schema.max_input :]:
        if x is not None:
            key = _ATTRIBUTE_OF_INPUT.get(formal.name, formal.name)
            if key not in known or x.constant is None:
                raise _TooOld(f"{name} with `{formal.name}` as an input")
            attributes[key] = _as_attribute(x.constant, known[key].type)
    if opset < _NEGATIVE_AXES_SINCE and inputs and (first := inputs[0]) is not None:
        if attributes.get("axis", 0) < 0:
            attributes["axis"] += first.rank
        if any(axis < 0 for axis in attributes.get("axes", ())):
            rank = first.rank + (len(attributes["axes"]) if name == "Unsqueeze" else 0)
            attributes["axes"] = [axis % rank for axis in attributes["axes"]]
    return schema, inputs[: schema.max_input], attributes


def _default(schema: OpSchema, key: str) -> Any:
    default = schema.attributes[key].default_value
    value = onnx.helper.get_attribute_value(default) if default.type else None
    return value.decode() if isinstance(value, bytes) else value


def _as_attribute(array: Any, kind: OpSchema.AttrType) -> Any:
    if kind == OpSchema.AttrType.INTS:
        return array.tolist()
    return float(array.item()) if kind == OpSchema.AttrType.FLOAT else int(array.item())


def _in_allowed_types(
    make: Callable[..., list[Value]],
    schema: OpSchema,
    inputs: Inputs,
    attributes: dict[str, Any],
    types: Sequence[Type],
) -> list[Value]:
    """A type that the operator does not take is computed in a wider one."""
    variables = schemas.input_variables(schema, len(inputs))
    wider = {
        variable: _wider(x.dtype, schemas.allowed_types(schema, variable), schema.name)
        for variable, x in zip(variables, inputs, strict=True)
        if x is not None and x.dtype not in schemas.allowed_types(schema, variable)
    }
    inputs = [
        x.to(wider[variable]) if x is not None and variable in wider else x
        for variable, x in zip(variables, inputs, strict=True)
    ]
    outputs = schemas.output_variables(schema, len(types))
    computed = [wider.get(variable, dtype) for variable, dtype in zip(outputs, types, strict=True)]
    made = make(schema.name, inputs, attributes, computed)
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
