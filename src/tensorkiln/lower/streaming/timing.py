"""When each step of a signal is computed, and how many past steps must be kept."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeVar

import numpy as np

from tensorkiln import te
from tensorkiln.dtypes import Array
from tensorkiln.lower.streaming.positions import (
    NotStreamableError,
    Rhythm,
    guarded,
    is_position,
    positions_in,
    sweep,
)
from tensorkiln.lower.streaming.signals import WHOLE_SIGNAL, Signals
from tensorkiln.lower.streaming.stages import Stage
from tensorkiln.te import Axis, Dim, Expr, Tensor
from tensorkiln.te.expr import Const, Load, Var
from tensorkiln.te.traverse import replace_loads, substitute, walk

Steps = TypeVar("Steps", int, Expr, Array)


@dataclass(frozen=True)
class Progress:
    """After n steps of the input, a signal at the rate p / q has (p n - lag) // q of its own."""

    rate: Fraction
    lag: int

    def after(self, steps: Steps) -> Steps:
        count: Steps = (steps * self.rate.numerator - self.lag) // self.rate.denominator
        return count

    def counts(self, block: Dim) -> range:
        """How many steps a call can add."""
        least, most = self.rate * te.lower(block), self.rate * te.upper(block)
        return range(math.floor(least), math.ceil(most) + 1)

    def time_of(self, step: Array) -> Array:
        """The fewest steps of the input after which it has this one."""
        p, q = self.rate.as_integer_ratio()
        return np.asarray(((step + 1) * q + self.lag + p - 1) // p)


@dataclass(frozen=True)
class _Read:
    """These steps of a stage read from `first` to `last` of a source."""

    source: Tensor
    steps: Array
    first: Array
    last: Array


@dataclass(frozen=True)
class _Survey:
    """What a stage does for signals of about one length."""

    reads: list[_Read]
    # Lengths, each with the first step that depends on the signal ending there.
    endings: list[tuple[int, int]]


class Timing:
    """Every stage runs as early as it can. All blocks are multiples of `grain` steps."""

    def __init__(
        self, signals: Signals, order: Sequence[Stage], outputs: Sequence[Stage], grain: int
    ) -> None:
        self._signals, self._grain = signals, grain
        self.progress: dict[Stage, Progress] = {}
        self.kept: dict[Tensor, int] = defaultdict(int)
        # The value of all the steps that come before the first of the input, if they are equal.
        self.prefix: dict[Stage, Const] = {}
        self.sees_the_end: set[Stage] = set()
        # All of the stream repeats with this period, once it is so far from both ends.
        self.period, self.reach = 1, 0
        # Nothing reads an output, so those at one rate can wait for each other.
        for group in [*([x] for x in order if x not in outputs), *self._by_rate(outputs)]:
            self._time(group, group[0] in outputs)

    def _by_rate(self, stages: Sequence[Stage]) -> list[list[Stage]]:
        groups = defaultdict(list)
        for stage in stages:
            groups[self._signals.rate(stage.time.extent)].append(stage)
        return [*groups.values()]

    def _time(self, group: Sequence[Stage], are_outputs: bool) -> None:
        blaming = self._signals.dependence.blaming
        rate = self._signals.rate(group[0].time.extent)
        studies, lags = {}, []
        for stage in group:
            with blaming(stage.label):
                studies[stage] = _Study(self._signals, stage, self._grain)
                lags += studies[stage].lags(self.progress)
        # No step of an output comes before the first call.
        lags += [1 - rate.denominator] * are_outputs
        progress = Progress(rate, max(lags, default=0))
        for stage, study in studies.items():
            self.progress[stage] = progress
            with blaming(stage.label):
                for source, steps in study.kept(self.progress).items():
                    self.kept[source] = max(self.kept[source], steps)
            if study.sees_the_end:
                self.sees_the_end.add(stage)
            if (prefix := self._prefix(stage)) is not None:
                self.prefix[stage] = prefix
            self.period = math.lcm(self.period, study.rhythm.period)
            behind = -(-abs(progress.lag) // rate.numerator)
            self.reach = max(self.reach, study.rhythm.samples[0] + behind)

    def _prefix(self, stage: Stage) -> Const | None:
        count = self.progress[stage].after(0)

        def known(load: Load) -> Expr | None:
            source = stage.sources.get(load.tensor)
            if source in self.prefix and stage.time_index(load).hi < self.progress[source].after(0):
                return self.prefix[source]
            return None

        if count <= 0 or stage.loop:
            return None
        early = {stage.time: Axis("time", count)}
        values = {replace_loads(substitute(x, early), known) for x in stage.formulas}
        return value if len(values) == 1 and isinstance(value := values.pop(), Const) else None


class _Study:
    """One stage on two short signals. A need that differs between them has no bound."""

    def __init__(self, signals: Signals, stage: Stage, grain: int) -> None:
        self._stage, self._length = stage, signals.length
        self._rate = signals.rate(stage.time.extent)
        self._speeds = {stage.time: self._rate} | signals.length.speed
        self.rhythm = Rhythm.of([te.as_index(stage.time.extent), *stage.formulas], self._speeds)
        self._surveys = [*map(self._survey, self.rhythm.samples)]
        self._grain = math.gcd(grain, self.rhythm.period)
        self.sees_the_end = any(survey.endings for survey in self._surveys)

    def lags(self, known: dict[Stage, Progress]) -> list[int]:
        """The least that it can lag, if anything holds it back."""
        p, q = self._rate.as_integer_ratio()

        def lags(survey: _Survey) -> Iterator[int]:
            needs = [(np.array(step), np.array(length + 1)) for length, step in survey.endings]
            for read in survey.reads:
                needs.append(
                    (read.steps, known[self._stage.sources[read.source]].time_of(read.last))
                )
            for steps, times in needs:
                # A call that ends before a step can be computed must stop short of it.
                yield int(np.max(p * self._last_call_before(times) - q * (steps + 1) + 1))

        short, long = (sorted(lags(survey))[-1:] for survey in self._surveys)
        if short != long:
            raise NotStreamableError(WHOLE_SIGNAL)
        return short

    def kept(self, known: dict[Stage, Progress]) -> dict[Tensor, int]:
        """For each source, how many of its steps from before a call the call may read."""

        def kept(survey: _Survey) -> dict[Tensor, int]:
            most = dict.fromkeys(self._stage.sources, 0)
            for read in survey.reads:
                start = self._last_call_before(known[self._stage].time_of(read.steps))
                old = known[self._stage.sources[read.source]].after(start)
                most[read.source] = max(most[read.source], int(np.max(old - read.first)))
            return most

        short, long = map(kept, self._surveys)
        if short != long:
            raise NotStreamableError("it reads ever further into the past")
        return short

    def _last_call_before(self, time: Array) -> Array:
        return np.asarray(time - 1 - (time - 1) % self._grain)

    def _survey(self, shortest: int) -> _Survey:
        stage, survey = self._stage, _Survey([], [])
        for formula in stage.formulas:
            for node, guard in guarded(formula, self._speeds):
                if isinstance(node, Load) and node.tensor in stage.sources:
                    survey.reads.extend(self._reads(node, guard, shortest))
            for position, guard in positions_in(formula, self._speeds):
                if self._length.count in position.free:
                    survey.endings.extend(self._endings(position, guard, shortest))
        return survey

    def _reads(self, load: Load, guard: Expr, shortest: int) -> Iterator[_Read]:
        if not is_position(position := self._stage.time_index(load)):
            raise NotStreamableError("it computes the times that it reads, or looks them up")
        for length, steps in self._cases(position, guard, shortest):
            places = sweep(position, self._at(steps, length))
            yield _Read(load.tensor, steps, places.min(1), places.max(1))

    def _endings(self, position: Expr, guard: Expr, shortest: int) -> Iterator[tuple[int, int]]:
        for length, steps in self._cases(position, guard, shortest):
            ended, going = (sweep(position, self._at(steps, n)) for n in (length, 4 * shortest))
            if (differing := steps[(ended != going).any(1)]).size:
                yield length, int(differing[0])

    def _cases(self, position: Expr, guard: Expr, shortest: int) -> Iterator[tuple[int, Array]]:
        """The lengths of one period that differ here, each with the steps where the guard holds."""
        length, size = self._length, te.as_index(self._stage.time.extent)
        lengths = shortest + np.arange(length.remainder, self.rhythm.period, length.multiple)
        mixed = walk(position, guard, where=lambda node: node.free != {length.count})
        terms = [x for node in mixed for x in node.args if x.free == {length.count}]
        terms += [x for x in (position, guard) if x.free == {length.count}]
        counts: dict[Var, Array] = {length.count: lengths // length.multiple}
        keys = np.hstack([sweep(term, counts) for term in (size, *terms)])
        # Of lengths that are alike, the longest says the most about when the end is known.
        cases = dict(zip(map(tuple, keys), lengths.tolist(), strict=True))
        for (count, *_), each in [*cases.items()][0 if terms else -1 :]:
            steps = np.arange(count)
            if (steps := steps[sweep(guard, self._at(steps, each))[:, 0]]).size:
                yield each, steps

    def _at(self, steps: Array, length: int) -> dict[Var, Array | int]:
        return {self._stage.time: steps, self._length.count: length // self._length.multiple}
