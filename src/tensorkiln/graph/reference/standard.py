"""What the `onnx` package knows of an operator: its schema, its NumPy code, its function body."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

_PACKAGES = {
    "": "onnx.reference.ops",
    "ai.onnx.ml": "onnx.reference.ops.aionnxml",
    "ai.onnx.preview": "onnx.reference.ops.aionnx_preview",
    "ai.onnx.preview.training": "onnx.reference.ops.aionnx_preview_training",
}


@functools.cache
def find_schema(domain: str, op_type: str, opset: int) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None


@functools.cache
def find_class(domain: str, op_type: str, opset: int) -> type | None:
    """The class that runs the operator in `onnx.reference`."""
    if domain not in _PACKAGES or find_schema(domain, op_type, opset) is None:
        return None
    try:
        found = importlib.import_module(_PACKAGES[domain]).load_op(domain, op_type, opset)
    except (RuntimeError, ValueError, AssertionError):  # the last, where it has only a body
        return None
    return found if isinstance(found, type) else None


def instantiate(
    runner: type, node: ir.Node, attributes: Iterable[ir.Attr], opsets: Mapping[str, int]
) -> Callable[..., Any]:
    def evaluator(*arguments: Any, **options: Any) -> Any:
        from onnx.reference import ReferenceEvaluator

        return ReferenceEvaluator(*arguments, **options)

    settings = {"opsets": dict(opsets), "new_ops": {}, "evaluator_cls": evaluator}
    instance = runner(_proto(node, attributes), {**settings, "log": lambda *_: None})
    run: Callable[..., Any] = instance.run
    return run


def has_body(schema: OpSchema | None) -> bool:
    return schema is not None and (
        schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]
    )


def function_body(
    schema: OpSchema, node: ir.Node, attributes: Iterable[ir.Attr], inputs: Sequence[Any]
) -> ir.Function:
    """The specification's definition of the node in simpler operators, for inputs like these."""
    if schema.has_function:  # type: ignore[attr-defined]
        body = schema.function_body
    else:
        types = [_type_of(array).SerializeToString() for array in inputs]
        body = onnx.FunctionProto.FromString(
            schema.get_context_dependent_function(  # type: ignore[attr-defined]
                _proto(node, attributes).SerializeToString(), types
            )
        )
    body.attribute_proto.extend(
        each.default_value for each in schema.attributes.values() if each.default_value.type
    )
    return ir.serde.deserialize_function(body)


@functools.cache
def type_sources(domain: str, op_type: str, opset: int) -> tuple[int | None, ...]:
    """For each output, the position of an input that must have the same element type."""
    schema = find_schema(domain, op_type, opset)
    if schema is None:
        return ()
    inputs = [formal.type_str if formal.is_homogeneous else None for formal in schema.inputs]
    return tuple(
        inputs.index(formal.type_str) if formal.type_str in inputs else None
        for formal in schema.outputs
    )


def _type_of(array: Any) -> onnx.TypeProto:
    if not isinstance(array, np.ndarray):
        return onnx.TypeProto()
    element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return onnx.helper.make_tensor_type_proto(element, array.shape)


def _proto(node: ir.Node, attributes: Iterable[ir.Attr]) -> onnx.NodeProto:
    return onnx.NodeProto(
        op_type=node.op_type,
        domain=node.domain,
        input=["" if value is None else f"x{i}" for i, value in enumerate(node.inputs)],
        output=["" if value.name == "" else f"y{i}" for i, value in enumerate(node.outputs)],
        attribute=[ir.serde.serialize_attribute(attribute) for attribute in attributes],
    )
