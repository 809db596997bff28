"""What the integers at a quantized model's inputs and outputs stand for."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from tensorkiln.graph.normalize import constant_array

_VIEWS = ("Flatten", "Identity", "MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
# Which input is the scale of the result. The zero point follows it.
_RESULT_SCALE = {
    "QuantizeLinear": 1,
    **{f"QLinear{op}": 3 for op in ("LeakyRelu", "Sigmoid", "Softmax")},
    **{f"QLinear{op}": 6 for op in ("Add", "Conv", "MatMul", "Mul")},
    "QGemm": 7,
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
    for node, position in value.uses():
        if node.op_type in _VIEWS and position == 0:
            yield from _as_read(node.outputs[0])
        elif node.op_type.startswith(("DequantizeLinear", "QLinear", "QGemm")):
            yield _stated(node, position + 1)


def _as_written(value: ir.Value) -> Quantization | None:
    node = value.producer()
    if node is None or value is not node.outputs[0]:
        return None
    if node.op_type in _VIEWS and node.inputs[0] is not None:
        return _as_written(node.inputs[0])
    return _stated(node, _RESULT_SCALE[node.op_type]) if node.op_type in _RESULT_SCALE else None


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
