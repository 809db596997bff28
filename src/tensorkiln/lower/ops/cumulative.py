"""Running sums and products."""

from __future__ import annotations

import math

from tensorkiln import te
from tensorkiln.loops import Procedure
from tensorkiln.lower.ops.axes import single_axis
from tensorkiln.lower.ops.reductions import SHORT_RUN
from tensorkiln.lower.ops.registry import operator
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.reductions import neutral
from tensorkiln.te.scalar import binary


def accumulated(op: str, x: Tensor, axis: int, exclusive: bool, reverse: bool) -> Tensor:
    """Each slice along the axis is the one before it combined with a slice of `x`."""
    code = Procedure()
    y = code.tensor(x.shape, x.dtype)
    length, inner = x.shape[axis], x.shape[axis + 1 :]
    # Kahan's summation: what the last addition rounded in is taken off the next term.
    is_long_sum = op == "add" and x.dtype.is_float and te.upper(length) > SHORT_RUN
    excess = code.tensor(inner, x.dtype, "excess") if is_long_sum else None

    def at(outer: tuple[Expr, ...], step: te.Dim, i: tuple[Expr, ...]) -> list[te.Dim]:
        return [*outer, length - 1 - step if reverse else step, *i]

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


@operator("CumSum")
def cum_sum(x: Tensor, axis: Tensor, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return accumulated("add", x, single_axis(axis, x.rank), exclusive, reverse)


@operator("CumProd")
def cum_prod(x: Tensor, axis: Tensor, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return accumulated("mul", x, single_axis(axis, x.rank), exclusive, reverse)
