"""The work of a stream: for each signal, its formulas over one time axis."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from tensorkiln import te
from tensorkiln.dtypes import BOOL
from tensorkiln.lower.ops.recurrence import Recurrence
from tensorkiln.lower.streaming.bands import Bands
from tensorkiln.lower.streaming.positions import NotStreamableError
from tensorkiln.lower.streaming.signals import WHOLE_SIGNAL, Signals, recurrence_of
from tensorkiln.te import Axis, Expr, Operand, Shape, Tensor
from tensorkiln.te.expr import Apply, Load
from tensorkiln.te.tensor import Assembly, Compute, position_on
from tensorkiln.te.traverse import loads, substitute


@dataclass(frozen=True)
class Part:
    """The elements of `tensor` from `corner` on."""

    tensor: Tensor
    axes: tuple[Axis, ...]
    formula: Expr
    corner: Shape = ()


@dataclass(frozen=True)
class Loop:
    """A recurrence along time, or along another axis for all times at once."""

    recurrence: Recurrence
    step: Axis
    initial: Sequence[Part]
    # What one step computes, in order, and the state that it leaves.
    inner: Sequence[Part]
    after: Sequence[Part]


@dataclass(eq=False)
class Stage:
    """It has `parts` that make up one signal, or else a `loop`. An input has neither."""

    label: str
    time: Axis
    # Its signals, each with the number of its time axis.
    results: dict[Tensor, int]
    parts: Sequence[Part] = ()
    loop: Loop | None = None
    sources: dict[Tensor, Stage] = field(default_factory=dict)

    @cached_property
    def formulas(self) -> list[Expr]:
        loop = self.loop
        parts = [*loop.initial, *loop.inner, *loop.after] if loop else self.parts
        return [part.formula for part in parts]

    def time_index(self, load: Load) -> Expr:
        """For a read of one of its sources."""
        return load.args[self.sources[load.tensor].results[load.tensor]]


class Stages:
    """`order` has each stage after its sources."""

    def __init__(self, signals: Signals) -> None:
        self.order: list[Stage] = []
        self._signals, self._bands = signals, Bands(signals)
        self._stages: dict[Tensor, Stage] = {}

    def bounded(self, tensor: Tensor, fill: Operand, label: str) -> Stage:
        """A stage that gives `fill` outside the signal."""
        signals, dependence = self._signals, self._signals.dependence
        with dependence.blaming(label):
            if not signals.time_axes(tensor):
                signals.expanded(tensor[[0] * tensor.rank])
                raise NotStreamableError(WHOLE_SIGNAL)
            along = self._time_axis(tensor)
            valid = Axis("time", signals.shape(tensor)[along])
            axes = signals.axes(tensor, valid)
            element = signals.expanded(tensor[[*map(position_on, axes)]])
            # One step more, so that it waits to learn whether the signal goes on.
            time = Axis("time", valid.extent + 1)
            element = substitute(self._bands.windowed(element, valid), {valid: time})
        # Made as it is, since an axis is never negative, but a block's steps may be.
        has_begun = Apply("le", (te.as_index(0), time), BOOL)
        formula = te.where(has_begun & (time < valid.extent), element, fill)
        part = Part(tensor, tuple(time if axis is valid else axis for axis in axes), formula)
        return self._added(Stage(label, time, {tensor: along}, [part]))

    def _added(self, root: Stage) -> Stage:
        """Put it in order, after all the stages that it needs."""
        pending = [(root, self._unlinked(root))]
        while pending:
            stage, reads = pending[-1]
            if (source := next(reads, None)) is None:
                self.order.append(pending.pop()[0])
                continue
            if source not in self._stages:
                new = self._stage(source, stage.label)
                pending.append((new, self._unlinked(new)))
            stage.sources[source] = self._stages[source]
        return root

    def _unlinked(self, stage: Stage) -> Iterator[Tensor]:
        """The signals that it reads."""
        loop = stage.loop
        own = {*loop.recurrence.before, *(part.tensor for part in loop.inner)} if loop else set()
        read = dict.fromkeys(load.tensor for load in loads(*stage.formulas))
        return (x for x in read if self._signals.dependence.varies(x) and x not in own)

    def _stage(self, tensor: Tensor, reader: str) -> Stage:
        dependence = self._signals.dependence
        label = dependence.labels.get(tensor, reader)
        with dependence.blaming(label):
            recurrence = recurrence_of(tensor)
            stage = self._loop(recurrence, label) if recurrence else self._plain(tensor, label)
        self._stages |= dict.fromkeys(stage.results, stage)
        return stage

    def _time_axis(self, tensor: Tensor) -> int:
        axes = self._signals.time_axes(tensor)
        if len(axes) != 1:
            raise NotStreamableError("it has a value for every pair of times")
        return axes[0]

    def _plain(self, tensor: Tensor, label: str) -> Stage:
        signals, along = self._signals, self._time_axis(tensor)
        time = Axis("time", signals.shape(tensor)[along])
        axes, parts = signals.axes(tensor, time), []
        if isinstance(tensor, Compute | Assembly):
            for box in itertools.product(*self._cuts(tensor, axes, along)):
                corner, own = zip(*box, strict=True)
                element = tensor.at([start + position_on(axis) for start, axis in box])
                formula = self._bands.windowed(signals.expanded(element), time)
                parts.append(Part(tensor, own, formula, corner))
        return Stage(label, time, {tensor: along}, parts)

    def _cuts(
        self, tensor: Tensor, axes: Sequence[Axis], along: int
    ) -> Iterator[list[tuple[int, Axis]]]:
        """The runs of each axis. An assembly is cut where its pieces meet, except in time."""
        pieces = tensor.pieces if isinstance(tensor, Assembly) else []
        for number, axis in enumerate(axes):
            starts = (corner[number] for corner, _ in pieces)
            edges = sorted({0, *(x for x in starts if isinstance(x, int)), axis.hi + 1})
            runs = [(a, Axis("i", b - a)) for a, b in itertools.pairwise(edges)]
            yield [(0, axis)] if number == along or len(runs) == 1 else runs

    def _loop(self, recurrence: Recurrence, label: str) -> Stage:
        signals = self._signals
        results = {x: self._time_axis(x) for x in recurrence.results if signals.time_axes(x)}
        first = recurrence.results[0]
        time = Axis("time", signals.shape(first)[results[first]])
        step = time if results[first] == 0 else Axis("step", signals.shape(first)[0])
        inner = recurrence.inner
        own = frozenset([*inner, *recurrence.before])

        def part(tensor: Tensor, element: Callable[[Sequence[Expr]], Expr]) -> Part:
            axes = signals.axes(tensor, time)
            value = substitute(element([*map(position_on, axes)]), {recurrence.step: step})
            formula = signals.expanded(value, own)
            timed = (
                (x, n)
                for x in loads(formula)
                if x.tensor in own
                for n in signals.time_axes(x.tensor)
            )
            if signals.reduces_over_time(formula) or any(x.args[n] is not time for x, n in timed):
                raise NotStreamableError("its loop carries values from one time to another")
            return Part(tensor, axes, formula)

        initial = [part(x, x.__getitem__) for x in recurrence.initial]
        after = [part(x, x.__getitem__) for x in recurrence.after]
        loop = Loop(recurrence, step, initial, [part(x, x.at) for x in inner], after)
        return Stage(label, time, results, loop=loop)
