"""The order of layers that has the lowest peak."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tensorkiln.codegen.plan.ram.layers import Layer, is_written_once, lifetimes
from tensorkiln.loops.buffers import Buffer
from tensorkiln.loops.statements import Nest

# The search is exact while no more sets of layers than this can be finished after equally many.
_BEAM = 200


class _Prefix(NamedTuple):
    """Smaller is better. Bytes are relative to those alive before the first layer."""

    peak: int = 0
    alive: int = 0
    order: tuple[int, ...] = ()


def for_least_peak(layers: Sequence[Layer]) -> list[Layer]:
    """Only runs of nests are reordered, and only if that lowers their peak."""
    spans, result = lifetimes(layers), list[Layer]()
    for movable, group in itertools.groupby(layers, lambda layer: isinstance(layer.main, Nest)):
        run = list(group)
        if movable:
            place = range(len(result), len(result) + len(run))
            run = [run[number] for number in _Search(run, place, spans).best()]
        result += run
    return result


class _Search:
    """Sets of layers are bit masks."""

    def __init__(self, run: Sequence[Layer], place: range, spans: dict[Buffer, range]) -> None:
        self._run, self._place, self._spans = run, place, spans
        self._users: dict[Buffer, int] = defaultdict(int)
        self._needs = [0] * len(run)
        for number, layer in enumerate(run):
            for buffer in layer.buffers:
                self._users[buffer] |= 1 << number
            for earlier in range(number):
                self._needs[number] |= _must_follow(layer, run[earlier]) << earlier

    def best(self) -> tuple[int, ...]:
        numbers = range(len(self._run))
        given, prefixes = _Prefix(), {0: _Prefix()}
        for length in numbers:
            given = self._extended(given, (1 << length) - 1, length)
            longer: dict[int, _Prefix] = {}
            for done, prefix in prefixes.items():
                for number in numbers:
                    if not done >> number & 1 and not self._needs[number] & ~done:
                        new, key = self._extended(prefix, done, number), done | 1 << number
                        longer[key] = min(new, longer.get(key, new))
            prefixes = dict(sorted(longer.items(), key=lambda item: item[1])[:_BEAM])
        (found,) = prefixes.values()
        return found.order if found.peak < given.peak else given.order

    def _extended(self, prefix: _Prefix, done: int, number: int) -> _Prefix:
        born = dead = 0
        for buffer in self._run[number].buffers:
            users, span = self._users[buffer], self._spans[buffer]
            born += buffer.nbytes * (span[0] in self._place and not users & done)
            dead += buffer.nbytes * (span[-1] in self._place and users & ~done == 1 << number)
        during = prefix.alive + born
        return _Prefix(max(prefix.peak, during), during - dead, (*prefix.order, number))


def _must_follow(layer: Layer, earlier: Layer) -> bool:
    (result,), (before,) = layer.writes, earlier.writes
    rewrites = result is before and not is_written_once(result)
    return rewrites or before in layer.reads or result in earlier.reads
