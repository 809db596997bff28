"""Layers that take turns, a strip at a time.

A clock ticks, and each stage computes its next strip every so many ticks, as late as its readers
allow. A buffer that only the chain uses shrinks to a window on its rows, which slides on now and
then. A result may overlap an input that dies, if it trails far enough behind.

The periods are a guess that keeps the stages in step. Everything else is worked out from the
ticks and stretches of all strips, so a bad guess costs memory and never the right answer.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple, TypeVar

import numpy as np

from tensorkiln.codegen.plan.memory import aligned, footprint
from tensorkiln.codegen.plan.ram.layers import is_written_once
from tensorkiln.codegen.plan.ram.stages import Access, Stage
from tensorkiln.dtypes import BOOL, Array
from tensorkiln.loops.buffers import Buffer
from tensorkiln.te import Expr

_MOST_TICKS = 8192

Ticks = TypeVar("Ticks", Expr, Array)


@dataclass(frozen=True)
class Window:
    """It slides by `shift` elements before each tick that is `start` modulo `period`."""

    capacity: int
    origin: int = 0
    shift: int = 0
    period: int = 1
    start: int = 0

    @property
    def kept(self) -> int:
        """The elements that a slide must copy."""
        return max(self.capacity - self.shift, 0) if self.shift else 0

    def position(self, ticks: Ticks) -> Ticks:
        """The position of the window's first element in the whole buffer."""
        slides = (ticks + self.period - self.start) // self.period
        first: Ticks = self.origin + slides * self.shift
        return first


class _Use(NamedTuple):
    """An access, with the stretch that it touches in each turn of its stage."""

    stage: Stage
    stride: int
    low: Array
    high: Array


class Chain:
    """A chain that runs `backward` starts at the last row. It counts elements as their negatives.

    `born` are the buffers that nothing before the chain uses, and `dead` nothing after it.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        periods: dict[Stage, int],
        born: Collection[Buffer],
        dead: Collection[Buffer],
        backward: bool = False,
    ) -> None:
        self.stages, self.periods, self.backward = stages, periods, backward
        self._writes: dict[Buffer, list[_Use]] = defaultdict(list)
        self._reads: dict[Buffer, list[_Use]] = defaultdict(list)
        for stage in stages:
            self._writes[stage.write.buffer].append(self._use(stage, stage.write))
            for access in stage.reads:
                self._reads[access.buffer].append(self._use(stage, access))
        self.phases = self._phases()
        fresh = [x for x in self._writes if is_written_once(x) and x in born]
        spent = [
            x for x in self._reads if is_written_once(x) and x in dead and x not in self._writes
        ]
        self.windows = {buffer: self._window(buffer) for buffer in fresh if buffer in dead}
        # The least distance between the starts of two buffers, the lower one first.
        self.overlaps = {
            (source, result) if backward else (result, source): self._distance(result, source)
            for result in fresh
            for source in spent
            if result not in dead
        }

    @property
    def length(self) -> int:
        return max(int(self.ticks(stage)[-1]) for stage in self.stages) + 1

    @property
    def saved_bytes(self) -> int:
        shrunk = (
            footprint(x) - aligned(y.capacity * x.dtype.size) for x, y in self.windows.items()
        )
        shared = (
            min(footprint(low) - aligned(max(distance, 0)), footprint(high))
            for (low, high), distance in self.overlaps.items()
        )
        return sum(shrunk) + max([0, *shared])

    def ticks(self, stage: Stage) -> Array:
        return self.phases[stage] + self.periods[stage] * np.arange(stage.count)

    def _use(self, stage: Stage, access: Access) -> _Use:
        moved = access.stride * np.arange(stage.count)
        low, high = access.low + moved, access.high + moved
        if self.backward:
            low, high = -high[::-1], -low[::-1]
        return _Use(stage, access.stride, low, high)

    def _phases(self) -> dict[Stage, int]:
        """Start the last stages as early as possible, and their producers as late as possible."""
        lags = {stage: list[tuple[Stage, int]]() for stage in self.stages}
        for number, writer in enumerate(self.stages):
            write = self._use(writer, writer.write)
            for read in self._reads.get(writer.write.buffer, ()):
                if read.stage in self.stages[number + 1 :]:
                    lags[writer] += [(read.stage, lag) for lag in self._lag(write, read)]
        phases = dict.fromkeys(self.stages, 0)
        for writer in self.stages:
            for reader, lag in lags[writer]:
                phases[reader] = max(phases[reader], phases[writer] + lag)
        for writer in reversed(self.stages):
            latest = (phases[reader] - lag for reader, lag in lags[writer])
            phases[writer] = min(latest, default=phases[writer])
        return {stage: phase - min(phases.values()) for stage, phase in phases.items()}

    def _lag(self, write: _Use, read: _Use) -> list[int]:
        """By how many ticks the reader must start later, if it ever gets to what is written."""
        first_needed = np.searchsorted(read.high, write.low)
        written = self.periods[write.stage] * np.arange(write.stage.count)
        lags = (written - self.periods[read.stage] * first_needed)[first_needed < read.stage.count]
        return [int(lags.max())] if lags.size else []

    def _window(self, buffer: Buffer) -> Window:
        """Slide by at least the kept length, so that source and destination do not overlap."""
        uses = self._writes[buffer] + self._reads.get(buffer, [])
        ticks = np.concatenate([self.ticks(use.stage) for use in uses])
        low = np.concatenate([use.low for use in uses])
        high = np.concatenate([use.high for use in uses])
        whole = Window(buffer.capacity, 1 - buffer.capacity if self.backward else 0)
        moving = [use for use in uses if use.stride and use.stage.count > 1]
        # A slide may copy elements that are not yet written, which C forbids for bool.
        if not moving or buffer.dtype is BOOL:
            return whole
        slowest = max(moving, key=lambda use: self.periods[use.stage])

        def sliding(turns: int, after: int) -> Window:
            shift, period = turns * slowest.stride, turns * self.periods[slowest.stage]
            start = (after + 1) % period
            moved = Window(0, 0, shift, period, start).position(ticks)
            origin = int((low - moved).min())
            capacity = int((high - moved).max()) - origin + 1
            return Window(capacity, origin, shift, period, start)

        turns, phases = 1, sorted({self.phases[use.stage] for use in moving})
        while True:
            window = min((sliding(turns, phase) for phase in phases), key=lambda x: x.capacity)
            if window.capacity >= buffer.capacity:
                return whole
            if window.kept <= window.shift:
                return window
            turns = -(-window.kept // slowest.stride)

    def _distance(self, result: Buffer, source: Buffer) -> int:
        """The bytes by which the result must trail, not to touch what is still to be read."""

        def turns(use: _Use) -> Array:
            place = self.stages.index(use.stage)
            return np.asarray(self.ticks(use.stage) * len(self.stages) + place)

        # Backward chains negate offsets, so shift by one element.
        first, distances = -self.backward, [-result.nbytes - source.nbytes]
        for write in self._writes[result]:
            ends = (write.high + first + 1) * result.dtype.size
            for read in self._reads[source]:
                upcoming = np.searchsorted(turns(read), turns(write))
                ahead = upcoming < read.stage.count
                starts = (read.low[upcoming[ahead]] + first) * source.dtype.size
                distances += (ends[ahead] - starts).tolist()
        return int(max(distances))


def periods_of(stages: Sequence[Stage]) -> dict[Stage, int] | None:
    """Ticks between strips, such that all stages go through a buffer at the same speed.

    There are none for stages that cannot take turns, or that have nothing to do with each other.
    """
    used: set[Buffer] = set()
    for stage in stages:
        if stage.write.buffer in used and not is_written_once(stage.write.buffer):
            return None
        used.update(access.buffer for access in stage.accesses)
    periods: dict[Stage, Fraction] = {}
    speeds: dict[Buffer, Fraction] = {}
    pending = [stage for stage in stages if stage.count > 1]
    while pending:
        links = ((s, x) for s in pending for x in s.accesses if x.stride and x.buffer in speeds)
        stage, link = next(links, (pending[0], None))
        if link is None and periods:
            return None
        periods[stage] = Fraction(1) if link is None else link.stride / speeds[link.buffer]
        for access in stage.accesses:
            if access.stride:
                speeds.setdefault(access.buffer, access.stride / periods[stage])
        pending.remove(stage)
    scale = math.lcm(*(period.denominator for period in periods.values()))
    whole = {stage: int(periods[stage] * scale) if stage in periods else 1 for stage in stages}
    return whole if all(n * stage.count <= _MOST_TICKS for stage, n in whole.items()) else None
