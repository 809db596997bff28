"""Running sums and products."""

from __future__ import annotations

import math
from collections.abc import Callable

from tensorkiln import te
from tensorkiln.loops import Procedure
from tensorkiln.lower.ops.axes import single_axis
from tensorkiln.lower.ops.reductions import SHORT_RUN
from tensorkiln.lower.ops.registry import operator
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.reductions import neutral
from tensorkiln.te.scalar import binary

_RUN = 16


def accumulated(op: str, x: Tensor, axis: int, exclusive: bool, reverse: bool) -> Tensor:
    """Each slice along the axis is the one before it combined with a slice of `x`."""
    code = Procedure()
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
                error = code.let("error", (total - y[last]) - term)
                code.store(excess[i], te.where(abs(error) < math.inf, error, 0))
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
            error = code.let("error", (total - base) - run)
            code.assign(excess, te.where(abs(error) < math.inf, error, 0))
            code.assign(base, total)


@operator("CumSum")
def cum_sum(x: Tensor, axis: Tensor, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return accumulated("add", x, single_axis(axis, x.rank), exclusive, reverse)


@operator("CumProd")
def cum_prod(x: Tensor, axis: Tensor, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return accumulated("mul", x, single_axis(axis, x.rank), exclusive, reverse)
