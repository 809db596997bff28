"""What the integers at a quantized model's inputs and outputs stand for."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from tensorkiln.graph.normalize import constant_array
from tensorkiln.graph.traits import Trait, has_trait

# Which input is the scale of the result. The zero point follows it.
_RESULT_SCALE = {
    "QLinearConcat": 0,
    "QuantizeLinear": 1,
    **{f"QLinear{op}": 3 for op in ("AveragePool", "GlobalAveragePool")},
    **{f"QLinear{op}": 3 for op in ("LeakyRelu", "Sigmoid", "Softmax")},
    **{f"QLinear{op}": 6 for op in ("Add", "Conv", "MatMul", "Mul")},
    "QGemm": 7,
    "QLinearWhere": 7,
}


class Quantization(NamedTuple):
    """real = scale * (integer - zero_point)"""

    scale: float
    zero_point: int


def boundary_quantization(graph: ir.Graph) -> dict[str, Quantization]:
    """By name, for each input and output that has just one scale and zero point."""
    found = {value.name: set(_as_read(value)) for value in graph.inputs}
    found |= {value.name: {_as_written(value)} for value in graph.outputs}
    agreed = {name: each.pop() for name, each in found.items() if name and len(each) == 1}
    return {name: each for name, each in agreed.items() if each}


def _as_read(value: ir.Value) -> Iterator[Quantization | None]:
    pending = [value]
    while pending:
        for node, position in pending.pop().uses():
            if has_trait(node, Trait.MOVES) and position == 0:
                pending += node.outputs[:1]
            elif node.op_type.startswith(("DequantizeLinear", "QLinear", "QGemm")):
                yield _stated(node, position + 1)


def _as_written(value: ir.Value | None) -> Quantization | None:
    while value is not None and (node := value.producer()) and value is node.outputs[0]:
        if node.op_type in _RESULT_SCALE:
            return _stated(node, _RESULT_SCALE[node.op_type])
        value = node.inputs[0] if has_trait(node, Trait.MOVES) and node.inputs else None
    return None


def _stated(node: ir.Node, position: int) -> Quantization | None:
    numbers = []
    for value in [*node.inputs[position : position + 2], None, None][:2]:
        if value is not None and (value.const_value is None or value.const_value.size != 1):
            return None
        known = None if value is None else value.const_value
        numbers.append(0.0 if known is None else float(constant_array(known).item()))
    scale, zero_point = numbers
    usable = 0 < scale < float("inf") and zero_point.is_integer()
    return Quantization(scale, int(zero_point)) if usable else None
