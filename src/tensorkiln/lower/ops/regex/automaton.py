"""From the tree to a deterministic automaton, by the subset construction."""

from __future__ import annotations

import bisect
from dataclasses import dataclass
from typing import Literal, TypeAlias

from tensorkiln.errors import UnsupportedError
from tensorkiln.lower.ops.regex.characters import LAST, NEWLINE, PERL, Characters
from tensorkiln.lower.ops.regex.syntax import Assertion, Chain, Choice, Node, OneOf, Repeat, parse

# What stands on one side of a position, as far as assertions care.
Neighbour: TypeAlias = Literal["edge", "newline", "word", "other"]

_MOST_STATES = 20_000
_ACCEPTED = 0


@dataclass(frozen=True)
class Automaton:
    """The code points from `starts[i]` on are of `kinds[i]`. It begins in state 0."""

    starts: list[int]
    kinds: list[int]
    # The next state, by state and kind.
    moves: list[list[int]]
    accepts: list[bool]


def _require_small(states: int) -> None:
    if states > _MOST_STATES:
        raise UnsupportedError(f"the pattern needs more than {_MOST_STATES} states", "Simplify it.")


def _holds(kind: str, before: Neighbour, after: Neighbour) -> bool:
    if kind in "bB":
        return ((before == "word") != (after == "word")) == (kind == "b")
    side = before if kind in "A^" else after
    return side == "edge" or (side == "newline" and kind in "^$")


class _Graph:
    """A nondeterministic automaton. Each place has a test, or none, and the places after it."""

    def __init__(self, tree: Node) -> None:
        self.places: list[tuple[OneOf | Assertion | None, list[int]]] = [(None, [])]
        self.start = self._entry(tree, _ACCEPTED)

    def _place(self, test: OneOf | Assertion | None, *following: int) -> int:
        _require_small(len(self.places))
        self.places.append((test, list(following)))
        return len(self.places) - 1

    def _entry(self, node: Node, then: int) -> int:
        """The place that matches the node and goes on to `then`."""
        match node:
            case OneOf() | Assertion():
                return self._place(node, then)
            case Choice(options):
                return self._place(None, *[self._entry(option, then) for option in options])
            case Chain(items):
                for item in reversed(items):
                    then = self._entry(item, then)
                return then
            case Repeat(item, least, most):
                rest = self._place(None, then)
                if most is None:
                    self.places[rest][1].append(self._entry(item, rest))
                for _ in range(least, most or 0):
                    rest = self._place(None, self._entry(item, rest), then)
                return self._entry(Chain((item,) * least), rest)

    def closure(self, places: frozenset[int], before: Neighbour, after: Neighbour) -> set[int]:
        """All that can be reached without reading a character."""
        reached, pending = set(places), list(places)
        while pending:
            test, following = self.places[pending.pop()]
            if test is None or (isinstance(test, Assertion) and _holds(test.kind, before, after)):
                pending += set(following) - reached
                reached.update(following)
        return reached


def _partition(sets: list[Characters]) -> tuple[list[int], list[frozenset[int]]]:
    """Where the runs of like code points start, and the numbers of the sets that hold each."""
    ends = {point for ranges in sets for first, last in ranges for point in (first, last + 1)}
    starts = sorted({0, *ends} - {LAST + 1})
    holders: list[set[int]] = [set() for _ in starts]
    for number, ranges in enumerate(sets):
        for first, last in ranges:
            for run in range(bisect.bisect_left(starts, first), bisect.bisect_right(starts, last)):
                holders[run].add(number)
    return starts, list(map(frozenset, holders))


def compile_pattern(pattern: str) -> Automaton:
    graph = _Graph(parse(pattern))
    tests = {place: x.ranges for place, (x, _) in enumerate(graph.places) if isinstance(x, OneOf)}
    asserts = any(isinstance(test, Assertion) for test, _ in graph.places)
    context: dict[Characters, Neighbour] = (
        {NEWLINE: "newline", PERL["w"]: "word"} if asserts else {}
    )
    sets = {ranges: n for n, ranges in enumerate(dict.fromkeys([*context, *tests.values()]))}
    set_at = {place: sets[ranges] for place, ranges in tests.items()}
    starts, holders = _partition(list(sets))
    kinds = {holding: number for number, holding in enumerate(dict.fromkeys(holders))}
    sides: list[Neighbour] = [
        next((context[x] for x in context if sets[x] in kind), "other") for kind in kinds
    ]
    states: list[tuple[frozenset[int], Neighbour]] = [(frozenset([graph.start]), "edge")]
    numbers = {states[0]: 0}
    moves: list[list[int]] = []
    for places, before in states:
        _require_small(len(states))
        closures = {side: graph.closure(places, before, side) for side in set(sides)}
        moves.append([])
        for kind, side in zip(kinds, sides, strict=True):
            passed = (place for place in closures[side] if set_at.get(place) in kind)
            state = (frozenset(graph.places[place][1][0] for place in passed), side)
            if numbers.setdefault(state, len(states)) == len(states):
                states.append(state)
            moves[-1].append(numbers[state])
    accepts = [_ACCEPTED in graph.closure(places, before, "edge") for places, before in states]
    return Automaton(starts, [kinds[holding] for holding in holders], moves, accepts)
