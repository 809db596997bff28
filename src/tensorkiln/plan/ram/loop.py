"""A chain as a loop over its ticks. Each nest is written once, and so becomes one kernel."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from tensorkiln import te
from tensorkiln.dtypes import Array
from tensorkiln.loops import Builder
from tensorkiln.loops.buffers import Buffer, Persistent
from tensorkiln.loops.statements import Block, If, Let, Nest, Statement
from tensorkiln.plan.ram.chain import Chain, Window
from tensorkiln.plan.ram.stages import Stage
from tensorkiln.te import Axis, Dim, Expr, Tensor
from tensorkiln.te.expr import Const, Load, Var
from tensorkiln.te.traverse import replace_loads, substitute

Position = TypeVar("Position", Expr, Array)


def write_chain(chain: Chain) -> Block:
    return _Loop(chain).write()


class _Loop:
    def __init__(self, chain: Chain) -> None:
        self._chain, self._code = chain, Builder()
        self._tick = Axis("tick", chain.length)
        self._windows: Mapping[Tensor, tuple[Window, Buffer]] = {
            x: (
                window,
                Persistent(window.capacity, x.dtype, x.name + " (rows)" * bool(window.shift)),
            )
            for x, window in chain.windows.items()
        }

    def write(self) -> Block:
        with self._code.over(self._tick):
            for window, buffer in self._windows.values():
                if window.kept:
                    self._slide(window, buffer)
            for stage in self._chain.stages:
                whole, left = divmod(stage.rows, stage.height)
                self._strips(stage, range(whole), stage.height)
                if left:
                    self._strips(stage, range(whole, whole + 1), left)
        return self._code.block

    def _slide(self, window: Window, buffer: Buffer) -> None:
        ticks = range(window.start or window.period, self._chain.length, window.period)
        if ticks:
            i = Axis("i", window.kept)
            start, end = Load(buffer, [i]), Load(buffer, [i + window.shift])
            target, source = (end, start) if self._chain.backward else (start, end)
            self._at(ticks, Nest((i,), target, source, repeats=len(ticks)))

    def _strips(self, stage: Stage, numbers: range, height: int) -> None:
        """Those of the stage's strips that have this height."""
        chain, tick, code = self._chain, self._tick, Builder()
        turns = range(stage.count)[::-1] if chain.backward else range(stage.count)
        period, phase = chain.periods[stage], chain.phases[stage]
        # The tick of each of these strips.
        times = chain.ticks(stage)[[turns[number] for number in numbers]]
        turn = tick // period - phase // period
        number = stage.count - 1 - turn if chain.backward else turn
        strip = _named(code, "strip", number, numbers[0], numbers[-1])
        starts: dict[tuple[Tensor, int], Dim] = {}

        def relocated(load: Load) -> Expr | None:
            if load.tensor not in self._windows:
                return None
            (window, buffer), stride = self._windows[load.tensor], stage.access(load).stride
            if (buffer, stride) not in starts:
                values = stride * np.array(numbers) - self._first(window, window.position(times))
                slides = (tick + window.period - window.start) // window.period - 1
                value = stride * number - self._first(window, window.origin + slides * window.shift)
                starts[buffer, stride] = _named(code, "at", value, values.min(), values.max())
            return Load(buffer, [load.args[0] - stride * strip + starts[buffer, stride]])

        nest = stage.nest.with_expressions(lambda expr: replace_loads(expr, relocated))
        if stage.axis is not None:
            row = Axis(stage.axis.name, height)
            place = {stage.axis: strip * stage.height + (row if height > 1 else 0)}
            axes = [row if axis is stage.axis else axis for axis in nest.axes]
            nest = nest.with_expressions(lambda expr: substitute(expr, place))
            nest = dataclasses.replace(nest, axes=tuple(x for x in axes if x.extent != 1))
        code.add(dataclasses.replace(nest, repeats=len(numbers)))
        self._at(range(int(times.min()), int(times.max()) + 1, period), *code.block)

    def _first(self, window: Window, position: Position) -> Position:
        """The element of the whole that is lowest in the window, from the chain's count of it."""
        return 1 - window.capacity - position if self._chain.backward else position

    def _at(self, ticks: range, *block: Statement) -> None:
        tick, first, last = self._tick, ticks[0], ticks[-1]
        due = te.equal(tick, first)
        if first < last:
            due = te.equal(tick % ticks.step, first % ticks.step)
            due &= tick >= first if first >= ticks.step else True
            due &= tick <= last if last + ticks.step < self._chain.length else True
        self._code.add(*(block if isinstance(due, Const) else [If(due, block)]))


def _named(code: Builder, name: str, value: Expr, low: int, high: int) -> Dim:
    """A variable with the range that the value really has, or else the one number in it."""
    if low == high:
        return int(low)
    variable = Var(name, lo=int(low), hi=int(high))
    code.add(Let(variable, value))
    return variable
