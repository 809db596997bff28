"""A chain as a loop over its ticks. Each nest is written once, and so becomes one kernel."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field

import numpy as np

from tensorkiln import te
from tensorkiln.codegen.plan.ram.chain import Chain, Ticks, Window
from tensorkiln.codegen.plan.ram.stages import Stage
from tensorkiln.dtypes import Array
from tensorkiln.loops.buffers import Buffer, Persistent
from tensorkiln.loops.statements import Block, For, If, Let, Nest
from tensorkiln.te import Axis, Dim, Expr, Tensor
from tensorkiln.te.expr import Const, Load, Var
from tensorkiln.te.tensor import position_on
from tensorkiln.te.traverse import replace_loads, substitute


def write_chain(chain: Chain) -> For:
    return _Loop(chain).write()


@dataclass
class _Turn:
    """Neighbouring nests that run at the same ticks, and the variables that they share."""

    ticks: range
    nests: list[Nest] = field(default_factory=list)
    lets: dict[Expr, Let] = field(default_factory=dict)

    def named(self, name: str, value: Expr, values: Array) -> Dim:
        """A variable with the value's true range, or a constant if that is one number."""
        low, high = int(values.min()), int(values.max())
        if low == high:
            return low
        return self.lets.setdefault(value, Let(Var(name, lo=low, hi=high), value)).variable

    def block(self, tick: Axis) -> Block:
        first, last, step = self.ticks[0], self.ticks[-1], self.ticks.step
        due = te.equal(tick, first)
        if first < last:
            due = te.equal(tick % step, first % step)
            due &= tick >= first if first >= step else True
            due &= tick <= last if last + step <= tick.hi else True
        block = (*self.lets.values(), *self.nests)
        return block if isinstance(due, Const) else (If(due, block),)


class _Loop:
    def __init__(self, chain: Chain) -> None:
        self._chain, self._tick = chain, Axis("tick", chain.length)
        self._turns: list[_Turn] = []
        self._windows: dict[Tensor, tuple[Window, Buffer]] = {}
        for whole, window in chain.windows.items():
            name = whole.name + " (rows)" * bool(window.shift)
            self._windows[whole] = window, Persistent(window.capacity, whole.dtype, name)

    def write(self) -> For:
        for window, buffer in self._windows.values():
            self._slide(window, buffer)
        for stage in self._chain.stages:
            whole, left = divmod(stage.rows, stage.height)
            self._strips(stage, np.arange(whole), stage.height)
            if left:
                self._strips(stage, np.array([whole]), left)
        return For(self._tick, tuple(x for turn in self._turns for x in turn.block(self._tick)))

    def _turn(self, ticks: range) -> _Turn:
        if not self._turns or self._turns[-1].ticks != ticks:
            self._turns.append(_Turn(ticks))
        return self._turns[-1]

    def _slide(self, window: Window, buffer: Buffer) -> None:
        ticks = range(window.start or window.period, self._chain.length, window.period)
        if ticks and window.kept:
            i = Axis("i", window.kept)
            start, end = Load(buffer, [i]), Load(buffer, [i + window.shift])
            target, source = (end, start) if self._chain.backward else (start, end)
            self._turn(ticks).nests.append(Nest((i,), target, source, strips=len(ticks)))

    def _strips(self, stage: Stage, numbers: Array, height: int) -> None:
        """Those of the stage's strips that have this height."""
        chain, tick = self._chain, self._tick
        period, last = chain.periods[stage], stage.count - 1
        times = chain.ticks(stage)[last - numbers if chain.backward else numbers]
        turn = self._turn(range(times.min(), times.max() + 1, period))
        done = tick // period - chain.phases[stage] // period
        number = last - done if chain.backward else done
        strip = turn.named("strip", number, numbers)

        def relocated(load: Load) -> Expr | None:
            if load.tensor not in self._windows:
                return None
            (window, buffer), stride = self._windows[load.tensor], stage.access(load).stride
            starts = stride * numbers - self._lowest(window, times)
            start = turn.named("at", stride * number - self._lowest(window, tick), starts)
            return Load(buffer, [load.args[0] - stride * strip + start])

        nest = stage.nest.with_expressions(lambda expr: replace_loads(expr, relocated))
        if stage.axis is not None:
            row = Axis(stage.axis.name, height)
            place = {stage.axis: strip * stage.height + position_on(row)}
            axes = [row if axis is stage.axis else axis for axis in nest.axes]
            nest = nest.with_expressions(lambda expr: substitute(expr, place))
            nest = dataclasses.replace(nest, axes=tuple(x for x in axes if x.extent != 1))
        turn.nests.append(dataclasses.replace(nest, strips=len(numbers)))

    def _lowest(self, window: Window, ticks: Ticks) -> Ticks:
        """The element of the whole that is at the bottom of the window."""
        position = window.position(ticks)
        return 1 - window.capacity - position if self._chain.backward else position
