"""Finding a pattern's graph in a model's, by backtracking.

Every function yields each way in which it can extend a match. A match is never changed, so
what one attempt binds cannot leak into the next.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from tensorkiln.dtypes import type_info
from tensorkiln.graph import Inference, constant_array
from tensorkiln.graph.building import make_constant
from tensorkiln.graph.folding import LARGE
from tensorkiln.graph.signatures import as_input, is_tiny, plain, signature_of, tensor_key
from tensorkiln.rewrite.constants import FLOATS, holds, is_close, uniform
from tensorkiln.rewrite.terms import (
    COMMUTATIVE,
    POWERS,
    PRODUCTS,
    Bound,
    Call,
    Either,
    Link,
    Literal,
    Output,
    Term,
    Variable,
)

_Factor: TypeAlias = tuple[ir.Value, int]
_Cut: TypeAlias = tuple[tuple[_Factor, ...], tuple[ir.Node, ...]]


@dataclass(frozen=True, slots=True)
class Match:
    bound: dict[Term, Any]
    nodes: tuple[ir.Node, ...] = ()
    outputs: tuple[ir.Value, ...] = ()

    def binding(self, term: Term, value: Any) -> Match:
        return Match({**self.bound, term: value}, self.nodes, self.outputs)

    def covering(self, *nodes: ir.Node) -> Match:
        return Match(self.bound, self.nodes + nodes, self.outputs)

    def ending_in(self, output: ir.Value) -> Match:
        return Match(self.bound, self.nodes, (*self.outputs, output))


Observer: TypeAlias = Callable[[Match, ir.Node | None, str], None]


class Matcher:
    """Matches within one graph. `observer` hears of every dead end."""

    def __init__(
        self, graph: ir.Graph, facts: Inference, exact: bool, observer: Observer | None = None
    ) -> None:
        self._graph, self._facts, self._exact, self._observer = graph, facts, exact, observer

    def matches(self, outputs: Sequence[Term], node: ir.Node) -> Iterator[Match]:
        """The matches whose first output comes from the node."""
        for value in node.outputs:
            for match in self._value(outputs[0], value, Match({})):
                yield from self._other_outputs(outputs[1:], match.ending_in(value))

    def _other_outputs(self, outputs: Sequence[Term], match: Match) -> Iterator[Match]:
        if not outputs:
            yield match
            return
        for value in self._candidates(outputs[0], match):
            if value not in match.outputs and self._producer(value):
                for extended in self._value(outputs[0], value, match):
                    yield from self._other_outputs(outputs[1:], extended.ending_in(value))

    def _candidates(self, term: Term | None, match: Match) -> list[ir.Value]:
        """The values that a term could be, found by walking down from those already bound."""
        if term in match.bound:
            found = match.bound[term]
            return list(found.outputs) if isinstance(found, ir.Node) else [found]
        match term:
            case Output(call=inner) | Bound(term=inner):
                return self._candidates(inner, match)
            case Either(options):
                return [value for option in options for value in self._candidates(option, match)]
            case Call():
                for operand in term.inputs:
                    if sources := self._candidates(operand, match):
                        users = [user for value in sources if value for user in value.consumers()]
                        fitting = [user for user in users if user.op_type in term.roots]
                        return [output for user in fitting for output in user.outputs]
        return []

    def _value(self, term: Term | None, value: ir.Value | None, match: Match) -> Iterator[Match]:
        if term is None or value is None:
            if term is None and value is None:
                yield match
            elif isinstance(term, Variable) and term.optional:
                yield from self._bind(term, None, match)
            else:
                self._miss(match, None, "an input is " + ("missing" if term else "not expected"))
        elif isinstance(term, Call):
            yield from self._call(term, value, 0, match)
        elif isinstance(term, Variable):
            yield from self._bind(term, value, match)
        elif isinstance(term, Literal):
            if holds(self._facts[value].tensor, term.value):
                yield match.binding(Literal(term.value), value)
            elif self._observer:
                self._miss_number(match, value, f"the constant {term.value}")
        elif isinstance(term, Either):
            for option in term.options:
                yield from self._value(option, value, match)
        elif isinstance(term, Bound):
            for extended in self._value(term.term, value, match):
                yield from self._bind(term.variable, value, extended)
        elif isinstance(term, Output):
            node = self._producer(value)
            if node is None or len(node.outputs) <= term.count:
                yield from self._call(term.call, value, term.index, match)

    def _bind(self, variable: Variable, value: Any, match: Match) -> Iterator[Match]:
        if variable not in match.bound:
            yield match.binding(variable, value)
        elif self._same(match.bound[variable], value):
            yield match
        elif self._observer:
            first, second = self._show(match.bound[variable]), self._show(value)
            self._miss(match, None, f"{variable.name} would be both {first} and {second}")

    def _same(self, left: Any, right: Any) -> bool:
        if left is right or not (isinstance(left, ir.Value) and isinstance(right, ir.Value)):
            return left is right or bool(left == right)
        first, second = self._facts[left].tensor, self._facts[right].tensor
        return first is not None and second is not None and tensor_key(first) == tensor_key(second)

    def _producer(self, value: ir.Value) -> ir.Node | None:
        node = value.producer()
        return node if node is not None and node.graph is self._graph else None

    def _call(self, call: Call, value: ir.Value, index: int, match: Match) -> Iterator[Match]:
        node = self._producer(value)
        if node is None or node.op_type not in call.roots or node.domain != call.domain:
            if self._observer:
                self._miss(match, None, f"{self._show(value)} does not come from {call.op_type}")
        elif value.index() != index:
            self._miss(match, node, "another of its outputs is used")
        elif match.bound.get(call) is node:
            yield match
        elif call.family and self._regroups(call, value):
            for chain in call.chains:
                if self._observer:
                    # Check numbers last, so that a near miss is reported by its wrong number.
                    chain = sorted(chain, key=lambda link: isinstance(link[0], Literal))
                for factors, nodes in self._opened(value, 1, call.family, len(chain)):
                    if len(factors) == len(chain):
                        extended = match.binding(call, node).covering(*nodes)
                        yield from self._assign(chain, factors, extended)
        elif node.op_type == call.op_type:
            yield from self._node(call, node, match.binding(call, node).covering(node))

    def _regroups(self, call: Call, value: ir.Value) -> bool:
        """Products regroup only in floating point, where a quotient is a product."""
        if call.family != "Mul":
            return True
        dtype = self._facts[value].dtype
        if any(sign < 0 for chain in call.chains for _, sign in chain) and dtype not in FLOATS:
            return False
        return not (self._exact and dtype in (*FLOATS, None))

    def _node(self, call: Call, node: ir.Node, match: Match) -> Iterator[Match]:
        known = signature_of(node, self._facts.opsets)
        inputs = list(node.inputs)
        attributes = dict(node.attributes)
        defaults = known.defaults if known else {}
        for name, position in known.moved.items() if known else ():
            if name in attributes:
                dtype = self._facts[inputs[0]].dtype if inputs and inputs[0] else None
                inputs += [None] * (position + 1 - len(inputs))
                inputs[position] = make_constant(as_input(attributes.pop(name), dtype))

        for name, wanted in call.keywords.items():
            if known and name in known.inputs:
                position = known.inputs.index(name)
                given = inputs[position] if position < len(inputs) else None
                setting = None
                if given is not None:
                    tensor, inputs[position] = self._facts[given].tensor, None
                    if tensor is None or not is_tiny(tensor):
                        return self._miss(match, node, f"{name} is not a constant")
                    setting = plain(constant_array(tensor))
            elif name in attributes:
                setting = plain(attributes.pop(name).value)
            else:
                setting = defaults.get(name)
            if isinstance(wanted, Variable):
                extended = next(self._bind(wanted, setting, match), None)
                if extended is None:
                    return None
                match = extended
            elif not self._is_setting(node, name, setting, plain(wanted)):
                return self._miss(match, node, f"{name} is {setting}, not {wanted}")

        others = {name: plain(attribute.value) for name, attribute in attributes.items()}
        if call.other_attributes:
            match = match.binding(call.other_attributes, others)
        else:
            for name, setting in others.items():
                if setting != defaults.get(name):
                    return self._miss(match, node, f"{name} is {setting}, which is not the default")

        if call.all_inputs:
            yield from self._bind(call.all_inputs, inputs, match)
            return None
        yield from self._inputs(list(itertools.zip_longest(call.inputs, inputs)), match)
        if call.op_type in COMMUTATIVE and len(inputs) == len(call.inputs) == 2:
            yield from self._inputs(list(zip(call.inputs, inputs[::-1], strict=True)), match)

    def _is_setting(self, node: ir.Node, name: str, setting: Any, wanted: Any) -> bool:
        if setting is None or wanted is None or setting == wanted:
            return bool(setting == wanted)
        if isinstance(setting, float) and isinstance(wanted, float):
            return is_close(setting, wanted, ir.DataType.FLOAT)
        # Unsqueeze counts axes in its result; all others in their first input.
        counted = node.outputs[0] if node.op_type == "Unsqueeze" else next(iter(node.inputs), None)
        shape = self._facts[counted].shape if counted else None
        if name in ("axis", "axes") and shape:
            return np.array_equal(np.mod(setting, len(shape)), np.mod(wanted, len(shape)))
        return False

    def _inputs(
        self, pairs: Sequence[tuple[Term | None, ir.Value | None]], match: Match
    ) -> Iterator[Match]:
        if not pairs:
            yield match
            return
        for extended in self._value(*pairs[0], match):
            yield from self._inputs(pairs[1:], extended)

    def _cuts(self, value: ir.Value, sign: int, family: str, most: int) -> Iterator[_Cut]:
        """Each way to see a value as a chain of at most so many operands."""
        yield ((value, sign),), ()
        yield from self._opened(value, sign, family, most)

    def _opened(self, value: ir.Value, sign: int, family: str, most: int) -> list[_Cut]:
        node = self._producer(value)
        operands = self._operands(node, sign, family) if node else []
        if node is None or not 0 < len(operands) <= most:
            return []
        cuts: list[_Cut] = [((), (node,))]
        for position, operand in enumerate(operands):
            room = most - (len(operands) - position - 1)
            cuts = [
                (factors + more_factors, nodes + more_nodes)
                for factors, nodes in cuts
                for more_factors, more_nodes in self._cuts(*operand, family, room - len(factors))
            ]
        return cuts

    def _operands(self, node: ir.Node, sign: int, family: str) -> list[_Factor]:
        if node.op_type not in (PRODUCTS if family == "Mul" else (family,)):
            return []
        inputs = [value for value in node.inputs if value is not None]
        if node.domain or node.attributes or len(inputs) < 1 + (node.op_type != "Reciprocal"):
            return []
        if node.op_type == family:
            return [(value, sign) for value in inputs]
        if self._facts[node.outputs[0]].dtype not in FLOATS:
            return []
        if node.op_type == "Pow":
            exponent = uniform(self._facts[inputs[1]].tensor)
            if exponent in POWERS:
                return [(inputs[0], sign)] * int(exponent)
            return [(inputs[0], -1)] if exponent == -1 and sign > 0 else []
        if node.op_type == "Div" and uniform(self._facts[inputs[0]].tensor) != 1:
            return [(inputs[0], sign), (inputs[1], -sign)]
        # Look through one reciprocal only, since a chain of them could be any length.
        return [(inputs[-1], -1)] if sign > 0 else []

    def _assign(
        self, chain: Sequence[Link], factors: tuple[_Factor, ...], match: Match
    ) -> Iterator[Match]:
        if not chain:
            yield match
            return
        term, wanted_sign = chain[0]
        for position, (value, sign) in enumerate(factors):
            if (value, sign) in factors[:position]:
                continue
            if sign == wanted_sign:
                found = self._value(term, value, match)
            else:
                found = self._inverse(term, value, match)
            for extended in found:
                rest = factors[:position] + factors[position + 1 :]
                yield from self._assign(chain[1:], rest, extended)

    def _inverse(self, term: Term, value: ir.Value, match: Match) -> Iterator[Match]:
        """Match `x * c` where the graph has `x / (1 / c)`, or the other way round."""
        tensor = self._facts[value].tensor
        if tensor is None or tensor.size > LARGE or term.roots:
            return
        if isinstance(term, Literal):
            if np.all(term.value) and holds(tensor, 1 / np.asarray(term.value, np.float64)[()]):
                yield match.binding(Literal(term.value), value)
            elif self._observer:
                self._miss_number(match, value, f"1 / {term.value}")
            return
        with np.errstate(all="ignore"):
            inverse = np.asarray(np.reciprocal(constant_array(tensor)))
        limits = type_info(inverse.dtype)
        if ((limits.smallest_normal <= abs(inverse)) & (abs(inverse) <= limits.max)).all():
            yield from self._value(term, make_constant(inverse), match)

    def _show(self, value: Any) -> str:
        if not isinstance(value, ir.Value):
            return str(value)
        number = uniform(self._facts[value].tensor)
        return repr(value.name) if number is None else f"{number:.8g}"

    def _miss_number(self, match: Match, value: ir.Value, wanted: str) -> None:
        user = next((node for node in match.nodes if value in node.inputs), None)
        self._miss(match, user, f"{self._show(value)} is not {wanted}")

    def _miss(self, match: Match, node: ir.Node | None, reason: str) -> None:
        if self._observer:
            self._observer(match, node, reason)
