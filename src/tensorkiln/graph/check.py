"""What must hold of any graph, whichever operators it uses."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from tensorkiln import limits
from tensorkiln.errors import ModelError
from tensorkiln.graph.naming import describe
from tensorkiln.graph.signatures import subgraphs
from tensorkiln.graph.traits import Trait, has_trait


def check_structure(model: ir.Model) -> None:
    """Refuse undefined values, cycles and excess, and leave the nodes in an order that can run."""
    for root in (model.graph, *(function.graph for function in model.functions.values())):
        for graph in (root, *root.subgraphs()):
            _check_values(graph)
        try:
            root.sort()
        except ValueError:
            raise ModelError("the graph has a cycle, so no order of its nodes can run") from None
    stored = 0
    for node in model.graph.all_nodes():
        stored += 1
        if any(attribute.is_ref() for attribute in node.attributes.values()):
            raise ModelError(f"{describe(node)} refers to a function's attribute outside of one")
    extent = _Inlining(model).extent(model.graph, 0)
    limits.INLINED_NODES.check(extent.nodes - stored, "inlining the local functions would add")
    limits.NESTING.check(extent.levels, "bodies and functions are nested to")
    limits.NESTED_LOOPS.check(extent.loops, "the model nests")


def _check_values(graph: ir.Graph) -> None:
    for node in graph:
        for value in node.inputs:
            if value is not None and not _is_defined(value):
                raise ModelError(f"{describe(node)} reads {value.name!r}, which is undefined")
    for value in graph.outputs:
        if not _is_defined(value):
            raise ModelError(f"nothing computes the output {value.name!r}")


def _is_defined(value: ir.Value) -> bool:
    return value.producer() is not None or value.is_graph_input() or value.is_initializer()


@dataclass
class _Extent:
    nodes: int = 0
    levels: int = 0
    loops: int = 0


class _Inlining:
    """Measures a graph as it would be with its functions inlined, without building that."""

    def __init__(self, model: ir.Model) -> None:
        self._functions = model.functions
        self._known: dict[ir.Graph, _Extent | None] = {}

    def extent(self, graph: ir.Graph, depth: int) -> _Extent:
        if graph in self._known:
            if (known := self._known[graph]) is None:
                raise ModelError("the model's local functions call each other without end")
            return known
        limits.NESTING.check(depth, "bodies and functions are nested to at least")
        self._known[graph] = None
        total = _Extent(len(graph))
        for node in graph:
            called = self._functions.get(node.op_identifier())
            for body in [called.graph] if called else subgraphs(node):
                inner = self.extent(body, depth + 1)
                total.nodes += inner.nodes
                total.levels = max(total.levels, inner.levels + 1)
                total.loops = max(total.loops, inner.loops + has_trait(node, Trait.LOOP))
        self._known[graph] = total
        return total
