"""Writing the stages for one block: the same formulas, at the steps that this call adds."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln import te
from tensorkiln.dtypes import INDEX, INT64
from tensorkiln.lower.flow import Region
from tensorkiln.lower.ops.axes import put
from tensorkiln.lower.ops.recurrence import State, recur
from tensorkiln.lower.streaming.clock import Moment
from tensorkiln.lower.streaming.memory import History, Plan
from tensorkiln.lower.streaming.positions import (
    ALWAYS,
    NEVER,
    NotStreamableError,
    guarded,
    is_converted_position,
    is_leaf,
)
from tensorkiln.lower.streaming.stages import Loop, Part, Stage
from tensorkiln.lower.streaming.timing import Progress
from tensorkiln.te import Axis, Dim, Expr, Size, Tensor
from tensorkiln.te.expr import Load, Var, is_op
from tensorkiln.te.interpret import interpret
from tensorkiln.te.tensor import Assembly, Compute, position_on
from tensorkiln.te.traverse import replace, replace_loads, substitute

_STILL = te.as_index(0)


@dataclass(frozen=True)
class _Block:
    """The steps of a signal from `start` on. `history` holds them too, after older ones."""

    tensor: Tensor
    along: int
    start: Dim
    history: History | None = None

    def element(self, position: Sequence[Expr], is_certain: bool) -> Expr:
        time = position[self.along] - self.start
        if not is_certain:
            oldest = -self.history.kept if self.history else 0
            time = te.clamp(time, oldest, max(te.upper(self.tensor.shape[self.along]) - 1, oldest))
        place = [time if axis == self.along else i for axis, i in enumerate(position)]
        return self.history.element(place) if self.history else self.tensor[place]


class Blocks:
    """Writes `stages`. Any other that they read has only its prefix so far, or nothing at all."""

    def __init__(self, region: Region, plan: Plan, moment: Moment, stages: Sequence[Stage]) -> None:
        self._region, self._plan, self._moment, self._stages = region, plan, moment, stages
        self._blocks: dict[Tensor, _Block] = {}
        self._last_states: list[tuple[Tensor, Tensor]] = []
        self._counts: dict[Progress, Dim] = {}
        # All sizes are defined first, so that no definition parts two nests.
        for stage in stages:
            self._count(stage)
            for history in filter(None, map(plan.histories.get, stage.results)):
                history.open(region)

    def write(self, inputs: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        """The block of each signal, from those of the inputs."""
        for stage in self._stages:
            self._region.label = stage.label
            with self._plan.signals.dependence.blaming(stage.label):
                made = self._computed(stage, inputs)
            for signal, along in stage.results.items():
                self._keep(signal, _Block(made[signal], along, self._start(stage)))
        self._region.label = ""
        return {signal: block.tensor for signal, block in self._blocks.items()}

    def commit(self) -> None:
        """Until now, the state means what it did before the call."""
        region = self._region
        # A block of their own, so that no kernel mixes these writes with reads of the old values.
        with region.over(Axis("once", 1)):
            for memory, value in self._last_states:
                region.write(memory, value)
            for stage in self._stages:
                for history in filter(None, map(self._plan.histories.get, stage.results)):
                    history.advance(region, self._count(stage))

    def _start(self, stage: Stage) -> Expr:
        return self._plan.timing.progress[stage].after(self._moment.now)

    def _count(self, stage: Stage) -> Dim:
        progress, moment = self._plan.timing.progress[stage], self._moment
        key = dataclasses.replace(progress, lag=progress.lag % progress.rate.denominator)
        if key not in self._counts:
            phase, possible = te.as_index(moment.phase), key.counts(moment.block)
            count = te.as_dim(key.after(phase + moment.block) - key.after(phase))
            if key.rate.denominator > 1:
                count = self._region.define("steps", count, possible[0], possible[-1])
            self._counts[key] = count
        return self._counts[key]

    def _computed(self, stage: Stage, inputs: Mapping[Tensor, Tensor]) -> Mapping[Tensor, Tensor]:
        if stage.loop:
            return self._looped(stage, stage.loop)
        if not stage.parts:
            return inputs
        ((signal, along),) = stage.results.items()
        pieces = [(part.corner, self._part(stage, part)) for part in stage.parts]
        shape = put(self._plan.signals.shape(signal), along, self._count(stage))
        return {signal: Assembly(shape, pieces, signal.name) if pieces[1:] else pieces[0][1]}

    def _keep(self, signal: Tensor, block: _Block) -> None:
        self._region.realize([block.tensor])
        self._blocks[signal] = block
        if history := self._plan.histories.get(signal):
            history.append(self._region, block.tensor)
            # A padded signal has the same block. If all read it here, it is computed in place.
            for name, other in self._blocks.items():
                if other.tensor is block.tensor and other.history is None:
                    self._blocks[name] = dataclasses.replace(other, history=history)

    def _looped(self, stage: Stage, loop: Loop) -> Mapping[Tensor, Tensor]:
        recurrence, start = loop.recurrence, self._start(stage)
        is_along_time = loop.step is stage.time
        steps = self._count(stage) if is_along_time else loop.step.extent
        first = [self._part(stage, part, step=start) for part in loop.initial]

        def advanced(number: Dim, before: State) -> State:
            step = start + number if is_along_time else te.as_index(number)
            own = dict(zip(recurrence.before, before, strict=True))
            for part in loop.inner:
                own[part.tensor] = self._part(stage, part, own, step)
            after = [self._part(stage, part, own, step) for part in loop.after]
            # A signal that lags has steps before its first, which must leave the state alone.
            return _chosen(step < 0, before, after) if is_along_time else after

        carried = self._plan.carried.get(stage, ())
        initial = _chosen(start <= 0, first, carried) if carried else first
        histories, last = recur(steps, initial, advanced, recurrence.recorded)
        self._last_states += zip(carried, map(self._region.snapshot, last), strict=False)
        return dict(zip(recurrence.results, [*histories, *last], strict=True))

    def _part(
        self,
        stage: Stage,
        part: Part,
        own: Mapping[Tensor, Tensor] | None = None,
        step: Expr | None = None,
    ) -> Tensor:
        """`own` has the tensors of one `step` of a loop, as they are made for this block."""
        time, start = Axis("time", self._count(stage)), self._start(stage)
        axes = [time if axis is stage.time else axis for axis in part.axes]
        values: dict[Var, Expr] = {stage.time: start + position_on(time)}
        if stage.loop and step is not None:
            values[stage.loop.step] = step
        length, moment = self._plan.signals.length, self._moment
        left = moment.left if stage in self._plan.timing.sees_the_end else moment.far
        values[length.count] = (moment.now + left) // length.multiple
        formula = self._localized(stage, substitute(part.formula, values), own or {})
        moving = {variable for value in values.values() for variable in value.free}
        formula = self._in_bounds(self._numbered(formula), moving)
        if isinstance(formula, Load) and formula.args == tuple(map(position_on, axes)):
            is_block = any(formula.tensor is block.tensor for block in self._blocks.values())
            if is_block and formula.tensor.shape == tuple(axis.extent for axis in axes):
                return formula.tensor
        made = Compute(axes, formula, part.tensor.name)
        made.is_smooth = isinstance(part.tensor, Compute) and part.tensor.is_smooth
        return made

    def _localized(self, stage: Stage, formula: Expr, own: Mapping[Tensor, Tensor]) -> Expr:
        """Read blocks and histories in place of whole signals."""
        moment, timing = self._moment, self._plan.timing
        clock = te.as_index(moment.turn).free | te.as_index(moment.left).free
        certain = {node for node, guard in guarded(formula, formula.free) if guard is ALWAYS}

        def local(load: Load) -> Expr:
            tensor, position = load.tensor, [*load.args]
            if tensor in own:
                for axis in self._plan.signals.time_axes(tensor):
                    position[axis] -= self._start(stage)
                return own[tensor][position]
            if (source := stage.sources.get(tensor)) is None:
                return tensor[position]
            if (block := self._blocks.get(tensor)) is None:
                return timing.prefix.get(source, te.const(0, tensor.dtype))
            is_periodic = clock.isdisjoint((position[block.along] - block.start).free)
            return block.element(position, is_periodic and load in certain)

        return replace_loads(formula, local)

    def _in_bounds(self, formula: Expr, moving: set[Var]) -> Expr:
        """Steps outside the signal are computed too, from anything, and before any check."""

        def clamped(load: Load) -> Expr:
            is_table = not self._plan.signals.dependence.varies(load.tensor)
            position = [
                te.clamp(i, 0, size - 1) if i.reads_memory or (is_table and i.free & moving) else i
                for i, size in zip(load.args, load.tensor.shape, strict=True)
            ]
            return load.tensor[position]

        return replace_loads(formula, clamped)

    def _numbered(self, formula: Expr) -> Expr:
        """Add the skipped periods to each position that becomes a number."""
        turn, skipped = self._moment.turn, self._moment.skipped
        if skipped is None or not isinstance(turn, Size) or turn not in formula.free:
            return formula
        true = {}
        for node, guard in guarded(formula, formula.free):
            if turn not in node.free or substitute(guard, {turn: turn.hi}) is NEVER:
                continue
            if is_converted_position(node) and (drift := _drift(node.args[0], turn)) is not _STILL:
                whole = te.cast(node.args[0], INT64) + skipped * te.cast(drift, INT64)
                true[node] = te.cast(whole, node.dtype)
            elif node.dtype is INDEX and is_leaf(node) and _drift(node, turn) is not _STILL:
                raise NotStreamableError(
                    "it looks up the position in the whole signal, and a stream has no end",
                    "Compute what it needs from the position, without a table.",
                )
        return replace(formula, true)


def _drift(position: Expr, turn: Size) -> Expr:
    """How far it moves in each period after the clock's last."""
    if turn not in position.free:
        return _STILL
    if is_op(position, "where"):
        return te.where(position.args[0], *(_drift(side, turn) for side in position.args[1:]))
    others = [*position.free - {turn}]
    points = itertools.product(*({x.lo, min(x.lo + 1, x.hi), x.hi} for x in others))
    grid = dict(zip(others, np.array([*points], np.int64).T, strict=True))
    turns = turn.hi + np.arange(3)[:, None]
    drifts = np.unique(np.diff(interpret(position, grid | {turn: turns}), axis=0))
    if len(drifts) > 1:
        raise NotStreamableError("it depends on the position in an uneven way")
    return te.as_index(drifts[0])


def _chosen(condition: Expr, yes: State, no: State) -> State:
    def chosen(a: Tensor, b: Tensor) -> Tensor:
        return te.compute(a.shape, lambda *i: te.where(condition, a[i], b[i]), b.name)

    return no if condition is NEVER else [*map(chosen, yes, no)]
