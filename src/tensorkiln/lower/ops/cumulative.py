"""Running sums and products."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property

from tensorkiln import te
from tensorkiln.loops import Procedure
from tensorkiln.lower.ops.axes import put, single_axis
from tensorkiln.lower.ops.recurrence import State, recur
from tensorkiln.lower.ops.reductions import SHORT_RUN
from tensorkiln.lower.ops.registry import operator
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.reductions import neutral
from tensorkiln.te.scalar import binary
from tensorkiln.te.tensor import smooth

_RUN = 16


class Accumulation(Procedure):
    def __init__(self, op: str, x: Tensor, axis: int, exclusive: bool, reverse: bool) -> None:
        super().__init__()
        self._problem = op, x, axis, exclusive, reverse

    @cached_property
    def as_recurrence(self) -> Tensor:
        """The same result in formulas, which a stream can run a block at a time."""
        op, x, axis, exclusive, reverse = self._problem
        length, shape = x.shape[axis], put(x.shape, axis)

        def place(number: te.Dim) -> te.Dim:
            return length - 1 - number if reverse else number

        def step(number: te.Dim, state: State) -> State:
            _, before, excess = state
            term = te.compute(shape, lambda *i: x[*i[:axis], place(number), *i[axis:]] - excess[i])
            total = te.compute(shape, lambda *i: binary(op, before[i], term[i]))
            if op == "add" and x.dtype.is_float:
                excess = smooth(te.compute(shape, lambda *i: _excess(total[i], before[i], term[i])))
            return [before if exclusive else total, total, excess]

        start = te.full(shape, neutral(op, x.dtype), x.dtype)
        (shown,), _ = recur(length, [start, start, te.full(shape, 0, x.dtype)], step)
        return te.compute(x.shape, lambda *i: shown[place(i[axis]), *put(i, axis)])


def _excess(total: Expr, before: Expr, term: Expr) -> Expr:
    """What an addition rounded in."""
    error = (total - before) - term
    return te.where(abs(error) < math.inf, error, 0)


def accumulated(op: str, x: Tensor, axis: int, exclusive: bool, reverse: bool) -> Tensor:
    """Each slice along the axis is the one before it combined with a slice of `x`."""
    code = Accumulation(op, x, axis, exclusive, reverse)
    y = code.tensor(x.shape, x.dtype)
    length, inner = x.shape[axis], x.shape[axis + 1 :]
    # Kahan's summation: what the last addition rounded in is taken off the next term.
    is_long_sum = op == "add" and x.dtype.is_float and te.upper(length) > SHORT_RUN

    def at(outer: tuple[Expr, ...], step: te.Dim, i: tuple[Expr, ...]) -> list[te.Dim]:
        return [*outer, length - 1 - step if reverse else step, *i]

    if is_long_sum and te.product(inner) == 1:
        _sum_in_runs(
            code,
            y,
            x,
            axis,
            lambda outer, step: at(outer, step, (te.as_index(0),) * len(inner)),
            exclusive,
        )
        return y
    excess = code.tensor(inner, x.dtype, "excess") if is_long_sum else None
    with code.grid(x.shape[:axis]) as outer:
        with code.loop(te.minimum(length, 1)), code.grid(inner) as i:
            first = at(outer, 0, i)
            code.store(y[first], neutral(op, x.dtype) if exclusive else x[first])
            if excess is not None:
                code.store(excess[i], 0)
        with code.loop(te.maximum(length - 1, 0)) as step, code.grid(inner) as i:
            last, here = at(outer, step, i), at(outer, step + 1, i)
            term = x[last if exclusive else here]
            if excess is None:
                code.store(y[here], binary(op, y[last], term))
            else:
                term = code.let("term", term - excess[i])
                total = code.let("total", y[last] + term)
                code.store(excess[i], _excess(total, y[last], term))
                code.store(y[here], total)
    return y


def _sum_in_runs(
    code: Procedure,
    y: Tensor,
    x: Tensor,
    axis: int,
    at: Callable[..., list[te.Dim]],
    exclusive: bool,
) -> None:
    """A compensated addition has four times the latency, so only whole runs are added that way."""
    length = x.shape[axis]
    with code.grid(x.shape[:axis]) as outer:
        base, excess = (code.variable(name, 0, x.dtype) for name in ("base", "excess"))
        with code.loop(te.ceildiv(length, _RUN)) as number:
            run = code.variable("run", -excess)
            with code.loop(te.minimum(length - number * _RUN, _RUN)) as k:
                here = at(outer, number * _RUN + k)
                earlier = code.let("earlier", run) if exclusive else run
                code.assign(run, run + x[here])
                code.store(y[here], base + earlier)
            total = code.let("total", base + run)
            code.assign(excess, _excess(total, base, run))
            code.assign(base, total)


@operator("CumSum")
def cum_sum(x: Tensor, axis: Tensor, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return accumulated("add", x, single_axis(axis, x.rank), exclusive, reverse)


@operator("CumProd")
def cum_prod(x: Tensor, axis: Tensor, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return accumulated("mul", x, single_axis(axis, x.rank), exclusive, reverse)
