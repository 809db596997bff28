"""Choosing which layers to chain: first the lowest peak, then the fewest strips that reach it."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorkiln.codegen.plan.kernels import replaceable
from tensorkiln.codegen.plan.memory import footprint
from tensorkiln.codegen.plan.ram.chain import Chain, periods_of
from tensorkiln.codegen.plan.ram.layers import Layer, lifetimes
from tensorkiln.codegen.plan.ram.stages import Stage, stages_of
from tensorkiln.loops.buffers import Buffer
from tensorkiln.loops.statements import Block, Nest


@dataclass(frozen=True)
class Effort:
    # The fewest pixels in a strip, and the most layers in a chain.
    pixels: int
    layers: int
    # The share of the lowest peak that may be given up for fewer strips.
    slack: float


# Strips this large run as fast as whole layers, and a layer on its own has no rows to copy.
IN_PLACE = Effort(pixels=64, layers=1, slack=0.1)
IN_STRIPS = Effort(pixels=4, layers=16, slack=0)


def partition(layers: Sequence[Layer], effort: Effort, enough: int) -> Iterator[Chain | Block]:
    """The layers in order: some in chains, and the others as they are."""
    planner = _Planner(layers, effort)
    limit = max(int(planner.least_peak(enough) * (1 + effort.slack)), enough)
    lowered: set[Buffer] = set()
    for span, is_chain in planner.cheapest(limit):
        chain = planner.chain(span, False) if is_chain else None
        if chain is None:
            yield layers[span.start].block
            continue
        # Overlapping results drift down the arena, so alternate the direction.
        if any(source in lowered for _, source in chain.overlaps):
            turned = planner.chain(span, True)
            chain = turned if turned and planner.peak(span, turned) <= limit else chain
        lowered.update(low for low, _ in chain.overlaps if not chain.backward)
        yield chain
        running = {stage.nest for stage in chain.stages}
        yield tuple(x for number in span for x in layers[number].borders if x not in running)


class _Planner:
    def __init__(self, layers: Sequence[Layer], effort: Effort) -> None:
        self._layers, self._effort = layers, effort
        self._spans = lifetimes(layers)
        self._stages = [stages_of(layer, effort.pixels) for layer in layers]
        self._alone = [self._peak_alone(number) for number in range(len(layers))]
        self.chain = functools.cache(self._chain)

    def least_peak(self, enough: int) -> int:
        uncut = (peak for peak, stages in zip(self._alone, self._stages, strict=True) if not stages)
        floor, peaks = max([enough, *uncut]), [0]
        for stop, alone in enumerate(self._alone, 1):
            best = max(peaks[-1], alone, floor)
            for span in self._spans_until(stop):
                before = max(peaks[span.start], floor)
                if max(before, self._bound(span)) < best and (chain := self.chain(span, False)):
                    best = min(best, max(before, self.peak(span, chain)))
            peaks.append(best)
        return peaks[-1]

    def cheapest(self, limit: int) -> list[tuple[range, bool]]:
        """The parts, and whether each is a chain, that stay within the limit with fewest calls."""
        plans: list[tuple[float, list[tuple[range, bool]]]] = [(0, [])]
        for stop, alone in enumerate(self._alone, 1):
            calls, parts = plans[-1]
            best = (calls if alone <= limit else math.inf, [*parts, (range(stop - 1, stop), False)])
            for span in self._spans_until(stop):
                calls, parts = plans[span.start]
                calls += sum(stage.count for stage in self._stages_in(span))
                if calls < best[0] and self._bound(span) <= limit:
                    chain = self.chain(span, False)
                    if chain and self.peak(span, chain) <= limit:
                        best = (calls, [*parts, (span, True)])
            plans.append(best)
        return plans[-1][1]

    def peak(self, span: range, chain: Chain) -> int:
        return sum(map(footprint, self._alive(span))) - chain.saved_bytes

    def _peak_alone(self, number: int) -> int:
        layer, alive = self._layers[number], self._alive(range(number, number + 1))
        if not isinstance(layer.main, Nest):
            # The buffers local to a branch or a loop are not all alive at once.
            return sum(footprint(x) for x in alive if len(self._spans[x]) > 1)
        sources = [
            x for x in alive if x in replaceable(layer.main) and self._spans[x][-1] == number
        ]
        return sum(map(footprint, alive)) - sum(map(footprint, sources[:1]))

    def _bound(self, span: range) -> int:
        """A chain needs at least the bytes of its inputs, and those of its outputs."""
        edges = (range(edge - 1, edge + 1) for edge in (span.start, span.stop))
        crossing = ([x for x, y in self._spans.items() if a in y and b in y] for a, b in edges)
        return max(sum(map(footprint, buffers)) for buffers in crossing)

    def _alive(self, span: range) -> list[Buffer]:
        return [x for x, y in self._spans.items() if y.start < span.stop and span.start < y.stop]

    def _spans_until(self, stop: int) -> Iterator[range]:
        for start in reversed(range(max(stop - self._effort.layers, 0), stop)):
            if self._stages[start] is None:
                return
            yield range(start, stop)

    def _stages_in(self, span: range) -> list[Stage]:
        """A border that no layer of the chain reads can wait until the chain is through."""
        read = {tensor for number in span for tensor in self._layers[number].reads}
        layers = (self._stages[number] or [] for number in span)
        return [x for each in layers for x in (each if each[0].write.buffer in read else each[:1])]

    def _chain(self, span: range, backward: bool) -> Chain | None:
        stages, alive = self._stages_in(span), self._alive(span)
        born = {x for x in alive if self._spans[x][0] in span}
        dead = {x for x in alive if self._spans[x][-1] in span}
        periods = periods_of(stages)
        return None if periods is None else Chain(stages, periods, born, dead, backward)
