"""Reading a node: its opset, its attributes, and whether the specification allows it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.graph import constant_array
from tensorkiln.lower.flow import Optional, TensorList, Value
from tensorkiln.te import Shape, Tensor

_OPTIONAL = onnx.defs.OpSchema.FormalParameterOption.Optional
_LOWERED = "tensorkiln.lowered"


def attribute_values(node: ir.Node) -> dict[str, Any]:
    return {name: _plain(attribute.value) for name, attribute in node.attributes.items()}


def _plain(value: Any) -> Any:
    if isinstance(value, ir.Graph):
        return value
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return constant_array(value) if hasattr(value, "tobytes") else value


def note_type(value: ir.Value, result: Value) -> None:
    """For reports: lowering knows sizes that inference cannot."""
    if isinstance(result, Tensor):
        value.meta[_LOWERED] = result.dtype, result.shape


def noted_type(value: ir.Value) -> tuple[DType, Shape] | None:
    return value.meta.get(_LOWERED)


def constant_value(node: ir.Node) -> Any:
    """The array that a Constant node holds."""
    if len(node.attributes) != 1:
        raise ModelError("it must have exactly one attribute")
    ((name, value),) = attribute_values(node).items()
    kinds = {"value_float": np.float32, "value_int": np.int64, "value_string": object}
    return np.asarray(value, kinds.get(name.removesuffix("s")))


def check_against(schema: onnx.defs.OpSchema, node: ir.Node, inputs: Sequence[Any]) -> None:
    if not schema.min_input <= len(inputs) <= schema.max_input:
        raise ModelError(f"it cannot take {len(inputs)} inputs")
    if not schema.min_output <= len(node.outputs) <= schema.max_output:
        raise ModelError(f"it cannot have {len(node.outputs)} outputs")
    declared = schema.attributes
    for name, attribute in node.attributes.items():
        if name not in declared:
            raise ModelError(f"the operator has no attribute {name!r} at this opset")
        wanted = str(declared[name].type).rpartition(".")[2]
        if attribute.type.name != wanted:
            raise ModelError(f"its attribute {name!r} must be of type {wanted}")
    chosen: dict[str, Any] = {}
    formals = schema.inputs
    for position, tensor in enumerate(inputs):
        formal = formals[min(position, len(formals) - 1)]
        # Exporters leave out Resize's roi and scales even in the opsets that require them.
        if tensor is None and formal.option != _OPTIONAL and node.op_type != "Resize":
            raise ModelError(f"its input {formal.name!r} is missing")
        if tensor is not None and not any(x.startswith(kind_text(tensor)) for x in formal.types):
            kind = "a sequence" if isinstance(tensor, TensorList) else "a tensor"
            kind = "optional" if isinstance(tensor, Optional) else kind
            raise ModelError(f"its input {formal.name!r} cannot be {kind}")
        if isinstance(tensor, Tensor):
            if type_text(tensor) not in formal.types:
                raise ModelError(f"its input {formal.name!r} cannot be of type {tensor.dtype}")
            first = chosen.setdefault(formal.type_str, tensor.dtype)
            if formal.is_homogeneous and first is not tensor.dtype:
                raise ModelError(f"its inputs mix the types {first} and {tensor.dtype}")


def takes_optionals(schema: onnx.defs.OpSchema | None) -> bool:
    formals = schema.inputs if schema else []
    return any(kind.startswith("optional") for formal in formals for kind in formal.types)


def kind_text(value: Value) -> str:
    if isinstance(value, Tensor):
        return "tensor"
    return "seq" if isinstance(value, TensorList) else "optional"


def type_text(tensor: Tensor) -> str:
    return f"tensor({onnx.TensorProto.DataType.Name(tensor.dtype.onnx).lower()})"
