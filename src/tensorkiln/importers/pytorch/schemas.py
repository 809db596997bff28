"""What ONNX's own schemas say of a node: its types and shapes, and its form at an opset."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from tensorkiln.graph.traits import Trait, traits_of
from tensorkiln.importers.pytorch.values import FLOAT, INT32, Dims, Type, Value, refuse, tensor

Inputs: TypeAlias = Sequence[Value | None]

# Translations write every operator as it is at this opset.
MODERN = 23
_LARGEST_SHAPE = 64


@functools.cache
def at(name: str, opset: int) -> OpSchema | None:
    try:
        schema = onnx.defs.get_schema(name, opset, "")
    except onnx.defs.SchemaError:
        return None
    return None if schema.deprecated else schema


def modern(name: str) -> OpSchema:
    schema = at(name, MODERN) or at(name, onnx.defs.onnx_opset_version())
    return schema or refuse(f"ONNX has no operator {name}")


@functools.cache
def _formals(schema: OpSchema) -> tuple[list[str], list[str], dict[str, frozenset[Type]]]:
    """The type variable of each input and of each output, and the types that each stands for."""
    by_name = {f"tensor({dtype.name.lower()})": dtype for dtype in ir.DataType}
    allowed = {
        formal.type_str: frozenset(by_name[name] for name in formal.types if name in by_name)
        for formal in (*schema.inputs, *schema.outputs)
    }
    return [x.type_str for x in schema.inputs], [x.type_str for x in schema.outputs], allowed


def input_variables(schema: OpSchema, count: int) -> list[str]:
    names = _formals(schema)[0]
    return (names + names[-1:] * count)[:count]


def output_variables(schema: OpSchema, count: int) -> list[str]:
    names = _formals(schema)[1]
    return (names + names[-1:] * count)[:count]


def allowed_types(schema: OpSchema, variable: str) -> frozenset[Type]:
    return _formals(schema)[2][variable]


def _only_type(schema: OpSchema, variable: str) -> Type | None:
    allowed = allowed_types(schema, variable)
    return next(iter(allowed)) if len(allowed) == 1 else None


def _bound(schema: OpSchema, inputs: Sequence[Any]) -> dict[str, Type]:
    pairs = zip(input_variables(schema, len(inputs)), inputs, strict=True)
    return {variable: x.dtype for variable, x in pairs if isinstance(x, Value)}


def typed_inputs(schema: OpSchema, given: Sequence[Any]) -> list[Value | None]:
    """Numbers take the type of the values that they must agree with."""
    bound = _bound(schema, given)
    return [
        x
        if x is None or isinstance(x, Value)
        else tensor(x, bound.get(variable) or _only_type(schema, variable))
        for variable, x in zip(input_variables(schema, len(given)), given, strict=True)
    ]


def output_types(
    schema: OpSchema, inputs: Inputs, attributes: Mapping[str, Any], count: int
) -> list[Type]:
    if body := attributes.get("then_branch", attributes.get("body")):
        return [output.dtype for output in body.outputs[-count:]]
    stated = attributes.get("to", attributes.get("dtype"))
    if schema.name == "ConstantOfShape":
        stated = ir.tensor(attributes["value"]).dtype if "value" in attributes else FLOAT
    elif schema.name == "DequantizeLinear" and inputs[1] is not None:
        stated = inputs[1].dtype
    bound = _bound(schema, inputs)
    default = INT32 if schema.name == "Multinomial" else next(iter(bound.values()), FLOAT)
    return [
        bound.get(variable) or _only_type(schema, variable) or ir.DataType(stated or default)
        for variable in output_variables(schema, count)
    ]


def output_dims(
    schema: OpSchema, inputs: Inputs, attributes: Mapping[str, Any], count: int
) -> list[Dims]:
    present = {f"input{index}": x for index, x in enumerate(inputs) if x is not None}
    names = [f"input{index}" if x is not None else "" for index, x in enumerate(inputs)]
    node = onnx.helper.make_node(schema.name, names, [f"output{index}" for index in range(count)])
    node.attribute.extend(map(ir.serde.serialize_attribute, attributes_of(attributes)))
    types = {
        name: onnx.helper.make_tensor_type_proto(x.dtype, x.dims) for name, x in present.items()
    }
    data = {
        name: onnx.numpy_helper.from_array(x.constant)
        for name, x in present.items()
        if x.constant is not None and x.constant.size <= _LARGEST_SHAPE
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


def attributes_of(given: Mapping[str, Any]) -> list[ir.Attr]:
    def plain(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [plain(each) for each in item]
        if isinstance(item, np.ndarray):
            return ir.tensor(item)
        return int(item) if isinstance(item, int | Value) else item

    return list(ir.convenience.convert_attributes({key: plain(x) for key, x in given.items()}))


def is_repeatable(name: str, attributes: Mapping[str, Any]) -> bool:
    """Whether two such nodes on the same inputs may be one."""
    is_random = Trait.RANDOM in traits_of(name)
    return not is_random and not any(
        isinstance(x, ir.Graph | np.ndarray) for x in attributes.values()
    )
