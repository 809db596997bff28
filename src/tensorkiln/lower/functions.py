"""The specification's own definition of an operator in simpler ones, for those with no other."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from tensorkiln.errors import ModelError
from tensorkiln.graph.signatures import all_schemas, schema_of
from tensorkiln.lower import ops
from tensorkiln.te import Tensor


def is_supported(domain: str, op_type: str, opset: int) -> bool:
    if (domain, op_type) == ("", "Constant") or ops.lookup(domain, op_type, opset):
        return True
    return has_body(schema_of(domain, op_type, opset))


def inlined_operators() -> list[tuple[str, str, int]]:
    """The domain, name and first opset of each operator that is supported with no definition."""
    first = {("", "Constant"): 1}
    for schema in all_schemas():
        key, since = (schema.domain, schema.name), schema.since_version
        if has_body(schema) and ops.lookup(*key, since) is None:
            first.setdefault(key, since)
    return [(*key, since) for key, since in sorted(first.items())]


def has_body(schema: Any) -> bool:
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def body_of(schema: OpSchema, node: ir.Node, opset: int, inputs: Sequence[Any]) -> ir.Graph:
    """The body for this node: its attributes are filled in, and each node knows its opset."""
    function = ir.serde.deserialize_function(_proto(schema, node, opset, inputs))
    given = {
        name: ir.serde.deserialize_attribute(formal.default_value)
        for name, formal in schema.attributes.items()
        if formal.default_value.type
    } | dict(node.attributes)
    for inner in function.all_nodes():
        inner.version = function.opset_imports.get(inner.domain)
        for name, attribute in list(inner.attributes.items()):
            if attribute.is_ref():
                del inner.attributes[name]
                if (source := given.get(attribute.ref_attr_name or "")) is not None:
                    inner.attributes[name] = ir.Attr(name, source.type, source.value)
    return function.graph


def _proto(schema: Any, node: ir.Node, opset: int, inputs: Sequence[Any]) -> onnx.FunctionProto:
    versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
    version = max((each for each in versions if each <= opset), default=min(versions))
    if schema.has_function:
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
    call = onnx.NodeProto(
        op_type=node.op_type,
        domain=node.domain,
        input=["" if value is None else f"x{i}" for i, value in enumerate(inputs)],
        output=[f"y{i}" if value.name else "" for i, value in enumerate(node.outputs)],
        attribute=map(ir.serde.serialize_attribute, node.attributes.values()),
    )
    types = [_type_of(value).SerializeToString() for value in inputs]
    try:
        text = schema.get_context_dependent_function_with_opset_version(
            version, call.SerializeToString(), types
        )
    except (RuntimeError, ValueError, onnx.shape_inference.InferenceError) as error:
        raise ModelError(f"its inputs or attributes do not fit: {error}") from None
    body = onnx.FunctionProto.FromString(text)
    if not body.node:
        raise ModelError("the specification does not define it for these inputs and attributes")
    # It declares all outputs, even those that this node does not ask for and so are not computed.
    computed = {name for inner in body.node for name in inner.output}
    for name in (name for name in body.output if name not in computed):
        body.node.append(onnx.helper.make_node("Constant", [], [name], value_int=0))
    return body


def _type_of(value: Any) -> onnx.TypeProto:
    if not isinstance(value, Tensor):
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else None for size in value.shape]
    return onnx.helper.make_tensor_type_proto(value.dtype.onnx, shape)
