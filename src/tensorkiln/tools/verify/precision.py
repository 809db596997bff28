"""Following rounding through a graph, to know how closely each value can be reproduced."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable

import onnx_ir as ir

from tensorkiln.graph.signatures import subgraphs
from tensorkiln.graph.traits import Trait, has_trait, is_deterministic
from tensorkiln.lower.ops.block_quantized import INT8_LEVEL
from tensorkiln.tools.verify.comparison import Precision, coarser

_FLOAT_TYPES: dict[int, str] = {
    ir.DataType.FLOAT: "float32",
    ir.DataType.FLOAT16: "float16",
    ir.DataType.BFLOAT16: "bfloat16",
    ir.DataType.DOUBLE: "float64",
}
_NARROW_FLOATS = {x for x in ir.DataType if x.is_floating_point() and x not in _FLOAT_TYPES}
_WITHOUT_PRODUCTS = Trait.MOVES | Trait.BROADCASTS | Trait.CLAMP | Trait.TABLE | Trait.ABRUPT
# They quantize, and give floats.
_ROUNDING_INSIDE = frozenset({"DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "QAttention"})


def precisions(graph: ir.Graph, half: bool = False, foreign: bool = False) -> dict[str, Precision]:
    """The precision of each value that depends on an input or on chance, by name.

    With `half`, any operator that may hold a sum of products counts as one of float16. A
    `foreign` runtime rounds in its own way where the graph has fixed-point arithmetic.
    """
    known = {value: _stored_as(value.dtype) for value in graph.inputs}
    _follow(graph, known, half, foreign)
    return {x.name: precision for x, precision in known.items() if x.name and x.graph is graph}


def _follow(graph: ir.Graph, known: dict[ir.Value, Precision], half: bool, foreign: bool) -> None:
    for node in graph:
        sources = [known[value] for value in node.inputs if value in known]
        for body in subgraphs(node):
            known.update(dict.fromkeys(body.inputs, _joined(sources)))
            _follow(body, known, half, foreign)
            sources += [known[value] for value in body.outputs if value in known]
        if not is_deterministic(node):
            sources.append(Precision(random=True))
        if half and sources and not has_trait(node, _WITHOUT_PRODUCTS):
            sources.append(Precision("float16"))
        if sources:
            known.update(dict.fromkeys(node.outputs, _after(node, sources, foreign)))
        for body in subgraphs(node):
            # A loop's body has its condition before the results.
            for value, inner in zip(node.outputs[::-1], body.outputs[::-1], strict=False):
                if inner in known and known[inner].steps:
                    known[value] = dataclasses.replace(known[value], steps=True)


def _after(node: ir.Node, sources: list[Precision], foreign: bool) -> Precision:
    name = node.op_type
    if name in ("Shape", "Size"):
        return Precision()
    if name == "Cast":
        sources = [*sources, _stored_as(node.attributes.get_int("to"))]
    precision = _joined(sources)
    if name in _ROUNDING_INSIDE or node.attributes.get_int("accuracy_level") == INT8_LEVEL:
        return dataclasses.replace(precision, quantized=True)
    if rounds(node) or (foreign and has_trait(node, Trait.FIXED_POINT)):
        return dataclasses.replace(precision, steps=True)
    moved = sources if name == "Concat" else sources[:1] if has_trait(node, Trait.MOVES) else []
    if any(x.steps for x in moved):
        quantized = any(x.quantized for x in sources)
        return dataclasses.replace(precision, quantized=quantized, steps=True)
    return precision


def rounds(node: ir.Node) -> bool:
    """Whether its result is quantized: to integer codes, or to floats of 8 bits or fewer."""
    if node.op_type == "Cast":
        return node.attributes.get_int("to") in _NARROW_FLOATS
    return has_trait(node, Trait.QUANTIZES) and node.op_type not in _ROUNDING_INSIDE


def _stored_as(code: int | None) -> Precision:
    return Precision(_FLOAT_TYPES.get(code or 0, "float64"))


def _joined(sources: Iterable[Precision]) -> Precision:
    def join(a: Precision, b: Precision) -> Precision:
        coarsest = coarser(a.coarsest, b.coarsest)
        return Precision(
            coarsest, a.quantized or b.quantized or b.steps, random=a.random or b.random
        )

    return functools.reduce(join, sources, Precision())
