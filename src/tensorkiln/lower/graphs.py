"""Lowering the nodes of a graph, one by one, with constants and shapes folded on the way."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorkiln import limits, te
from tensorkiln.errors import Error, ModelError, UnsupportedError
from tensorkiln.graph import constant_array, describe, reference
from tensorkiln.graph.naming import node_name
from tensorkiln.graph.rounding import node_showing_rounding
from tensorkiln.graph.signatures import NEWEST_OPSET, opset_of, schema_of, subgraphs
from tensorkiln.graph.traits import is_deterministic
from tensorkiln.lower import functions, narrow, nodes, ops
from tensorkiln.lower.flow import Optional, Region, Undecided, Value, fork
from tensorkiln.lower.flow.values import content_of
from tensorkiln.lower.integers import Integers
from tensorkiln.lower.missing import NotComputedError, refusal
from tensorkiln.te import Tensor
from tensorkiln.te.checks import tracing
from tensorkiln.te.expr import serial_numbers
from tensorkiln.te.known import static_shape, symbolic_values
from tensorkiln.te.tensor import SMALL, Constant


class Lowering:
    def __init__(
        self,
        opsets: Mapping[str, int],
        max_size: int | None,
        max_sequence: int | None = None,
        integers: Integers | None = None,
        exact: bool = False,
    ) -> None:
        self._integers = integers
        self._unrounded: dict[Tensor, Tensor] = {}
        self.opsets, self.max_size = opsets, max_size
        self.region = Region(max_sequence, exact)
        self.values: dict[ir.Value, Any] = {}
        self._refused: dict[ir.Node, Error | None] = {}
        # Nodes that need no definition: they were folded, or lie in a branch that is never taken.
        self._settled: set[ir.Node] = set()
        self._inlining = False
        self._allowance = limits.Allowance(limits.MADE_CONSTANTS.most)

    def main_graph(self, graph: ir.Graph, inputs: Sequence[Any]) -> list[Any]:
        try:
            outputs = self.graph(graph, inputs)
            # A node that was refused for a reason may have left half of its work behind.
            if not any(self._refused.values()):
                return outputs
        except (Error, NotComputedError):
            if not self._refused:
                raise
        self._refused.update(dict.fromkeys(filter(self._is_missing, graph.all_nodes())))
        raise refusal(self._refused)

    def graph(self, graph: ir.Graph, inputs: Sequence[Any]) -> list[Any]:
        self.values.update(zip(graph.inputs, inputs, strict=True))
        return self._sequence(list(graph), graph.outputs)

    def _sequence(self, steps: Sequence[ir.Node], outputs: Sequence[ir.Value]) -> list[Any]:
        for position, node in enumerate(steps):
            # A loop's body is lowered more than once.
            for output in node.outputs:
                self.values.pop(output, None)
            try:
                with suppress(NotComputedError), self._blaming(node):
                    self._define(node)
            except Undecided as undecided:
                return self._forked(undecided.condition, steps[position:], outputs)
        return [self.value(value) for value in outputs]

    def _define(self, node: ir.Node) -> None:
        results = self._node(node, [self.value(value) for value in node.inputs])
        for output, result in zip(node.outputs, results, strict=False):
            self.values[output] = result
            nodes.note_type(output, result)
        if any(output.name for output in node.outputs[len(results) :]):
            raise ModelError(f"it has only {len(results)} outputs")

    def _forked(
        self, condition: te.Expr, steps: Sequence[ir.Node], outputs: Sequence[ir.Value]
    ) -> list[Any]:
        """If the two sides do not end in the same ranks, the first node must do without a fork."""
        refused = dict(self._refused)
        with suppress(Error, NotComputedError), self.region.on_behalf_of(describe(steps[0])):
            results = fork(self.region, condition, lambda: self._sequence(steps, outputs))
            if self._refused == refused:
                return results
        self._refused, self.region.decided[condition] = refused, None
        return self._sequence(steps, outputs)

    def value(self, value: ir.Value | None) -> Any:
        if value is not None and value not in self.values:
            if value.const_value is None:
                raise NotComputedError(value.name)
            self.values[value] = Constant(constant_array(value.const_value), value.name or "")
        return None if value is None else self.values[value]

    def discard(self, graph: ir.Graph) -> None:
        self._settled.update(graph.all_nodes())

    def _is_missing(self, node: ir.Node) -> bool:
        key = node.domain, node.op_type, opset_of(node, self.opsets)
        return node not in self._settled and not functions.is_supported(*key)

    @contextmanager
    def _blaming(self, node: ir.Node) -> Iterator[None]:
        outer = self.region.label
        self.region.label = outer if self._inlining else describe(node)
        try:
            yield
        except Error as error:
            if isinstance(error, UnsupportedError) and not self._inlining:
                self._refused[node] = error
                raise NotComputedError(describe(node)) from None
            error.locate(describe(node), node_name(node))
            raise
        finally:
            self.region.label = outer

    def _node(self, node: ir.Node, inputs: Sequence[Any]) -> list[Any]:
        opset = opset_of(node, self.opsets)
        schema = schema_of(node.domain, node.op_type, opset)
        if any(isinstance(x, Optional) for x in inputs) and not nodes.takes_optionals(schema):
            # A loop that starts from an optional value may end with a plain one.
            with tracing() as trace:
                inputs = [x and content_of(x) for x in inputs]
            self.region.replay(trace)
        # Exporters use some operators in opsets from before the standard had them.
        if rules := schema or schema_of(node.domain, node.op_type, NEWEST_OPSET):
            nodes.check_against(rules, node, inputs)
        if (node.domain, node.op_type) == ("", "Constant"):
            return [Constant(nodes.constant_value(node), node.outputs[0].name or "")]
        definition = ops.lookup(node.domain, node.op_type, opset)
        if definition is None:
            return self._undefined(node, opset, inputs)
        context = {"opset": opset, "outputs": len(node.outputs)}
        attributes = {
            name: Subgraph(self, value) if isinstance(value, ir.Graph) else value
            for name, value in nodes.attribute_values(node).items()
        }
        if definition.takes_region:
            attributes["region"] = self.region
        start = next(serial_numbers)
        with tracing(self.max_size, self.region.sizes) as trace:
            unrounded = {} if node.op_type == "Cast" else self._unrounded
            results, wide = narrow.call_widened(
                definition, schema, inputs, attributes, context, unrounded
            )
        results = results[: len(node.outputs)]
        for result in (each for each in results if isinstance(each, Tensor)):
            limits.check_shape(list(map(te.upper, result.shape)), "its result")
        if self._integers is not None:
            self._integers.convert(x for x in results if isinstance(x, Tensor))
        if not any(map(self._is_dequantized, results)):
            if self._worth_folding(node, inputs, results):
                return self._fold(node, opset, inputs)
            results = [_simplest(result) for result in results]
        self.region.replay(trace)
        for output, result in zip(node.outputs, results, strict=False):
            if isinstance(result, Tensor) and result.serial > start:
                result.name = output.name or result.name
                self.region.realize([result])
                if result in wide and not self.region.exact and not node_showing_rounding([output]):
                    self._unrounded[result] = wide[result]
                    self.region.realize([wide[result]])
        return results

    def _is_dequantized(self, result: Any) -> bool:
        """Folding such a tensor would lose its codes."""
        return self._integers is not None and self._integers.is_dequantized(result)

    def _undefined(self, node: ir.Node, opset: int, inputs: Sequence[Any]) -> list[Any]:
        if self._can_fold(node, inputs):
            return self._fold(node, opset, inputs)
        schema = schema_of(node.domain, node.op_type, opset)
        if schema is None or not functions.has_body(schema):
            self._refused[node] = None
            raise NotComputedError(describe(node))
        body = functions.body_of(schema, node, opset, inputs)
        absent = [None] * (len(body.inputs) - len(inputs))
        outer, self._inlining = self._inlining, True
        try:
            return self.graph(body, [*inputs, *absent][: len(body.inputs)])
        finally:
            self._inlining = outer

    def _can_fold(self, node: ir.Node, inputs: Sequence[Any]) -> bool:
        given = [tensor for tensor in inputs if tensor is not None]
        if not given or not all(isinstance(tensor, Constant) for tensor in given):
            return False
        if subgraphs(node):
            return False
        opsets = {**self.opsets, node.domain: opset_of(node, self.opsets)}
        return is_deterministic(node) and reference.supports(node, opsets)

    def _worth_folding(self, node: ir.Node, inputs: Sequence[Any], results: Sequence[Any]) -> bool:
        """Work on constants is done now, unless it would make the weights much larger."""
        if not self._can_fold(node, inputs):
            return False
        if not all(isinstance(result, Tensor) for result in results):
            return False
        if all(isinstance(_simplest(result), Constant) for result in results):
            return False
        budget = 2 * sum(tensor.capacity for tensor in inputs if tensor is not None) + 16 * SMALL
        static = all(isinstance(result.size, int) for result in results)
        if static and sum(result.capacity for result in results) > budget:
            return False
        return self._allowance.spend(sum(x.capacity * x.dtype.size for x in results))

    def _fold(self, node: ir.Node, opset: int, inputs: Sequence[Any]) -> list[Any]:
        self._settled.add(node)
        arrays = [None if tensor is None else tensor.array for tensor in inputs]
        results = reference.evaluate_node(node, {**self.opsets, node.domain: opset}, arrays)
        return [
            None if result is None else Constant(np.asarray(result), output.name or "")
            for output, result in zip(node.outputs, results, strict=False)
        ]


@dataclass(frozen=True)
class Subgraph:
    """A graph attribute, as control-flow operators take it."""

    lowering: Lowering
    graph: ir.Graph

    def __call__(self, *inputs: Value) -> list[Any]:
        if len(inputs) != len(self.graph.inputs):
            raise ModelError(f"its body takes {len(self.graph.inputs)} inputs, not {len(inputs)}")
        if not self.graph.outputs:
            raise ModelError("its body has no outputs")
        self.lowering.region.flush()
        return self.lowering.graph(self.graph, inputs)

    def discard(self) -> None:
        self.lowering.discard(self.graph)


def _simplest(result: Any) -> Any:
    """A small tensor that depends on sizes alone is replaced by its values."""
    if not isinstance(result, Tensor) or isinstance(result, Constant):
        return result
    values = symbolic_values(result)
    if values is None:
        return result
    return te.from_values(values, static_shape(result, result.name), result.dtype)
