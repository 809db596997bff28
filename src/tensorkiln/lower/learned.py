"""Which constants of a graph change when the model is trained or calibrated again."""

from __future__ import annotations

import onnx_ir as ir

from tensorkiln.dtypes import Array
from tensorkiln.graph import constant_array
from tensorkiln.graph.traits import Trait, has_trait
from tensorkiln.te.learned import Learned

# Beside the quantized operators, those whose constant floats are weights, and never settings.
_WEIGHTED = frozenset(
    {"Add", "Sub", "Mul", "Div", "Sum", "Conv", "ConvTranspose", "Gemm", "MatMul", "PRelu"}
    | {"BatchNormalization", "GroupNormalization", "InstanceNormalization"}
    | {"LayerNormalization", "RMSNormalization"}
)


def learned_values(graph: ir.Graph) -> dict[ir.Value, Learned]:
    """Give such operators values of their own, and return the tensor for each.

    A scalar is not shared between readers, since two may be equal by chance.
    """
    tensors: dict[ir.Value, Learned] = {}
    copies: dict[ir.Value, ir.Value] = {}
    data = set(graph.inputs)
    for node in graph.all_nodes():
        own = node.graph.inputs if node.graph is not graph and node.graph else ()
        reads_data = any(value in data or value in own for value in node.inputs)
        has_body = any(x.type is ir.AttributeType.GRAPH for x in node.attributes.values())
        if (reads_data or has_body) and node.op_type not in ("Shape", "Size"):
            data.update(node.outputs)
        is_quantized = has_trait(node, Trait.QUANTIZED)
        # Arithmetic on sizes must stay known.
        if not is_quantized and not (reads_data and node.op_type in _WEIGHTED):
            continue
        for position, value in enumerate(node.inputs):
            if value is None or value.const_value is None:
                continue
            array = constant_array(value.const_value)
            is_float = value.const_value.dtype.is_floating_point()
            if not is_float and (not is_quantized or _is_symmetric(node, position, array)):
                continue
            if array.size == 1 or value not in copies:
                copies[value] = ir.Value(
                    name=value.name,
                    type=value.type,
                    shape=value.shape,
                    const_value=value.const_value,
                )
                tensors[copies[value]] = Learned(array, value.name or "")
            node.replace_input_with(position, copies[value])
    return tensors


def _is_symmetric(node: ir.Node, position: int, array: Array) -> bool:
    """Whether it is a zero point that the scheme fixes at 0: a weight's, or one of 16 bits."""
    earlier = [x.const_value for x in node.inputs[max(position - 2, 0) : position] if x]
    is_of_weights = any(x is not None and x.dtype.is_integer() and x.shape for x in earlier)
    is_shift_or_limit = has_trait(node, Trait.FIXED_POINT) and position > 1
    is_wide = array.dtype.itemsize > 1 and not is_shift_or_limit
    is_zero_point = position > 0 and array.ndim <= 1 and (is_of_weights or is_wide)
    return is_zero_point and not array.any()
