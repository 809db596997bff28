"""Reductions over all of time whose terms count only near the present, as in windowed attention.

With j = i + first + w, a tensor over two times i and j becomes one over i and a window's w.
"""

from __future__ import annotations

import functools
import math
import operator

import numpy as np

from tensorkiln import te
from tensorkiln.dtypes import Array
from tensorkiln.lower.streaming.positions import NEVER, NotStreamableError, Rhythm, is_position
from tensorkiln.lower.streaming.signals import WHOLE_SIGNAL, Signals
from tensorkiln.te import Axis, Expr, Tensor
from tensorkiln.te.expr import Const, Load, Reduce, Var, is_op
from tensorkiln.te.interpret import interpret
from tensorkiln.te.ranges import value_range
from tensorkiln.te.tensor import Assembly, Compute, points
from tensorkiln.te.traverse import replace, replace_loads, substitute

# Masks add this, or less, in place of minus infinity.
_HIDING = -1e9
_IDLE_TERMS = {"add": 0, "or": 0, "max": -math.inf, "larger": -math.inf}
_POINTS_AT_ONCE, _MOST_PIECES = 1 << 20, 1 << 12


class Bands:
    def __init__(self, signals: Signals) -> None:
        self._signals = signals
        self._when = functools.cache(self._condition)
        self._window = functools.cache(self._measured)
        self._band = functools.cache(self._narrow_tensor)

    def windowed(self, formula: Expr, time: Axis) -> Expr:
        """The formula, with each reduction over time cut down to a window."""
        totals = self._signals.reduces_over_time(formula)
        formula = replace(formula, {total: self._reduction(total, time) for total in totals})
        if self._signals.reduces_over_time(formula):
            raise NotStreamableError(WHOLE_SIGNAL)
        return formula

    def _reduction(self, total: Reduce, time: Axis) -> Expr:
        other, *more = (axis for axis in total.axes if isinstance(axis.extent, Expr))
        rate = self._signals.rate
        if more or total.op not in _IDLE_TERMS or rate(other.extent) != rate(time.extent):
            raise NotStreamableError(WHOLE_SIGNAL)
        idle = 0 if value_range(total.body, {})[0] >= 0 else _IDLE_TERMS[total.op]
        window = self._window(self._when(total.body, idle), time, other, idle != 0)
        offset = Axis("window", len(window))
        place = time + window.start + offset
        term = self._narrowed(substitute(total.body, {other: place}), time, window)
        inside = te.is_inside([place], [other.extent])
        axes = [offset if axis is other else axis for axis in total.axes]
        term = te.where(inside, term, max(idle, total.dtype.lowest))
        return Reduce(total.op, term, total.initial, axes)

    def _is_square(self, tensor: Tensor) -> bool:
        return self._signals.dependence.varies(tensor) and len(self._signals.time_axes(tensor)) > 1

    def _element(self, tensor: Tensor, position: tuple[Expr, ...]) -> Expr:
        assert isinstance(tensor, Compute | Assembly)
        return self._signals.expanded(tensor.at(position))

    def _condition(self, expr: Expr, value: float) -> Expr:
        """A condition on positions under which `expr` is `value`: 0, or minus infinity."""
        when, args = self._when, expr.args
        if not expr.reads_memory and not expr.reduces:
            if value == 0:
                return te.equal(expr, 0)
            return expr <= max(_HIDING, expr.dtype.lowest) if expr.dtype.is_float else NEVER
        if isinstance(expr, Load) and self._is_square(expr.tensor):
            return when(self._element(expr.tensor, args), value)
        if is_op(expr, "masked"):
            return when(te.where(args[0], args[1], -math.inf), value)
        if is_op(expr, "where"):
            yes, no = (when(side, value) for side in args[1:])
            return (args[0] & yes) | (~args[0] & no) if is_position(args[0]) else yes & no
        if is_op(expr, "mul" if value == 0 else "add"):
            return functools.reduce(operator.or_, (when(arg, value) for arg in args))
        if value == 0 and is_op(expr, "exp", "sigmoid"):
            return when(args[0], -math.inf)
        is_scaled = is_op(expr, "mul", "div") and isinstance(args[1], Const) and args[1].value > 0
        if is_scaled or is_op(expr, "cast", "div" if value == 0 else "sub"):
            return when(args[0], value)
        return NEVER

    def _measured(self, hidden: Expr, time: Axis, other: Axis, needs_a_term: bool) -> range:
        """The values of `other - time` at which some term is not hidden."""
        length, rate = self._signals.length, self._signals.rate(time.extent)
        rhythm = Rhythm.of([hidden], {time: rate, other: rate} | length.speed)
        rest = [x for x in hidden.free - {time, other} if isinstance(x, Axis)]

        def window(steps: int) -> range:
            rows, columns = (np.arange(length.size_at(x.extent, steps)) for x in (time, other))
            ends = []
            pieces = -(-len(rows) * len(columns) * points(rest) // _POINTS_AT_ONCE)
            if pieces > _MOST_PIECES:
                raise NotStreamableError("its window is too long to follow", "Shorten it.")
            for some in np.array_split(rows, max(min(pieces, len(rows)), 1)):
                grid = np.ix_(some, columns, *(np.arange(x.hi + 1) for x in rest))
                values: dict[Var, Array] = dict(zip([time, other, *rest], grid, strict=True))
                values[length.count] = np.array(steps // length.multiple)
                seen = ~np.broadcast_arrays(interpret(hidden, values), *grid)[0]
                if needs_a_term and not seen.any(1).all():
                    raise NotStreamableError("its mask hides every step from some steps")
                i, j = np.nonzero(seen.reshape(len(some), len(columns), -1).any(2))
                if i.size:
                    ends += [int(end(j - some[i])) for end in (np.min, np.max)]
            return range(min(ends, default=0), max(ends, default=0) + 1)

        short, long = map(window, rhythm.samples)
        if short != long:
            raise NotStreamableError(
                WHOLE_SIGNAL if short.stop != long.stop else "it needs all the earlier steps",
                "Limit it to a window, with a mask that is computed from the positions.",
            )
        return short

    def _narrowed(self, expr: Expr, time: Expr, window: range) -> Expr:
        def narrow(load: Load) -> Expr | None:
            if not self._is_square(load.tensor):
                return None
            axes = self._signals.time_axes(load.tensor)
            for row, column in (axes, axes[::-1]) if len(axes) == 2 else ():
                offset = load.args[column] - time - window.start
                if load.args[row] is time and offset.lo >= 0 and offset.hi < len(window):
                    position = [offset if n == column else i for n, i in enumerate(load.args)]
                    return Load(self._band(load.tensor, row, column, window), position)
            raise NotStreamableError("it moves elements across the diagonal of two time axes")

        return replace_loads(expr, narrow)

    def _narrow_tensor(self, square: Tensor, row: int, column: int, window: range) -> Tensor:
        shape = self._signals.shape(square)
        axes = [Axis("i", len(window) if n == column else size) for n, size in enumerate(shape)]
        place = axes[row] + window.start + axes[column]
        position = tuple(place if n == column else axis for n, axis in enumerate(axes))
        body = self._narrowed(self._element(square, position), axes[row], window)
        band = Compute(axes, body, square.name)
        band.is_smooth = isinstance(square, Compute) and square.is_smooth
        labels = self._signals.dependence.labels
        labels[band] = labels.get(square, "")
        return band
