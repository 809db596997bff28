"""Following rounding through a graph, to know how closely each value can be reproduced."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable

import onnx_ir as ir

from tensorkiln.graph.signatures import subgraphs
from tensorkiln.graph.traits import Trait, has_trait, is_deterministic
from tensorkiln.tools.verify.comparison import Precision, coarser

_FLOAT_TYPES = {
    ir.DataType.FLOAT: "float32",
    ir.DataType.FLOAT16: "float16",
    ir.DataType.BFLOAT16: "bfloat16",
    ir.DataType.DOUBLE: "float64",
}


def precisions(graph: ir.Graph) -> dict[str, Precision]:
    """The precision of each value that depends on an input or on chance, by name."""
    known = {value: _stored_as(value.dtype) for value in graph.inputs}
    _follow(graph, known)
    return {x.name: precision for x, precision in known.items() if x.name and x.graph is graph}


def _follow(graph: ir.Graph, known: dict[ir.Value, Precision]) -> None:
    for node in graph:
        sources = [known[value] for value in node.inputs if value in known]
        for body in subgraphs(node):
            known.update(dict.fromkeys(body.inputs, _joined(sources)))
            _follow(body, known)
            sources += [known[value] for value in body.outputs if value in known]
        if not is_deterministic(node):
            sources.append(Precision(random=True))
        if sources:
            known.update(dict.fromkeys(node.outputs, _after(node, sources)))


def _after(node: ir.Node, sources: list[Precision]) -> Precision:
    name = node.op_type
    if name in ("Shape", "Size"):
        return Precision()
    if name == "Cast":
        sources = [*sources, _stored_as(node.attributes.get_int("to"))]
    precision = _joined(sources)
    if has_trait(node, Trait.QUANTIZES):
        return dataclasses.replace(precision, quantized=True, steps=True)
    moves = has_trait(node, Trait.MOVES) or name == "Concat"
    return dataclasses.replace(precision, steps=moves and sources[0].steps)


def _stored_as(code: int | None) -> Precision:
    if code not in tuple(ir.DataType) or not (dtype := ir.DataType(code)).is_floating_point():
        return Precision()
    return Precision(_FLOAT_TYPES[dtype]) if dtype in _FLOAT_TYPES else Precision(quantized=True)


def _joined(sources: Iterable[Precision]) -> Precision:
    def join(a: Precision, b: Precision) -> Precision:
        coarsest = coarser(a.coarsest, b.coarsest)
        return Precision(coarsest, a.quantized or b.quantized, random=a.random or b.random)

    return functools.reduce(join, sources, Precision())
