"""What the integers at a quantized model's inputs and outputs stand for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from tensorkiln.graph.building import ANNOTATION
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
    found |= {value.name: set(_as_written(value)) for value in graph.outputs}
    ports = (*graph.inputs, *graph.outputs)
    found |= {value.name: {pair} for value in ports if (pair := _annotated(value, graph))}
    agreed = {name: each.pop() for name, each in found.items() if name and len(each) == 1}
    return {name: each for name, each in agreed.items() if each}


def _annotated(value: ir.Value, graph: ir.Graph) -> Quantization | None:
    names = value.meta.get(ANNOTATION, {})
    scale, zero_point = (
        graph.initializers.get(names.get(key, "")) for key in ("SCALE_TENSOR", "ZERO_POINT_TENSOR")
    )
    return _of(scale, zero_point)


def _passes_codes(node: ir.Node, position: int) -> bool:
    return node.op_type == "Concat" or (position == 0 and has_trait(node, Trait.MOVES))


def _codes(node: ir.Node) -> Sequence[ir.Value]:
    """The further results of other operators are indices."""
    return node.outputs if node.op_type == "Split" else node.outputs[:1]


def _as_read(value: ir.Value) -> Iterator[Quantization | None]:
    pending, seen = [value], set[ir.Value]()
    while pending:
        for node, position in pending.pop().uses():
            if _passes_codes(node, position):
                pending += [result for result in _codes(node) if result not in seen]
                seen.update(_codes(node))
            elif node.op_type.startswith(("DequantizeLinear", "QLinear", "QGemm")):
                yield _stated(node, position + 1)


def _as_written(value: ir.Value) -> Iterator[Quantization | None]:
    """An input that is passed on, such as a cache, has the meaning of what it is joined with."""
    pending, seen = [value], set[ir.Node]()
    while pending:
        if (node := (value := pending.pop()).producer()) is None or node in seen:
            continue
        seen.add(node)
        sources = [x for n, x in enumerate(node.inputs) if x and _passes_codes(node, n)]
        if value not in _codes(node) or not (sources or node.op_type in _RESULT_SCALE):
            yield None
        elif sources:
            pending += sources
        else:
            yield _stated(node, _RESULT_SCALE[node.op_type])


def _stated(node: ir.Node, position: int) -> Quantization | None:
    return _of(*[*node.inputs[position : position + 2], None, None][:2])


def _of(*scale_and_zero_point: ir.Value | None) -> Quantization | None:
    numbers = []
    for value in scale_and_zero_point:
        if value is not None and (value.const_value is None or value.const_value.size != 1):
            return None
        known = None if value is None else value.const_value
        numbers.append(0.0 if known is None else float(constant_array(known).item()))
    scale, zero_point = numbers
    usable = 0 < scale < float("inf") and zero_point.is_integer()
    return Quantization(scale, int(zero_point)) if usable else None
