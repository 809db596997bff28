"""Reductions over whole axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorkiln import te
from tensorkiln.ops.axes import put_all, resolve_all
from tensorkiln.ops.broadcasting import elementwise
from tensorkiln.ops.registry import operator
from tensorkiln.ops.shapes import squeeze
from tensorkiln.te import Axis, Expr, Tensor

Reducer = Callable[[Expr, Sequence[Axis]], Expr]


def reduced(reducer: Reducer, x: Tensor, axes: Sequence[int]) -> Tensor:
    """The reduced axes stay, with size 1."""
    ks = [te.reduce_axis(x.shape[axis]) for axis in axes]
    shape = put_all(x.shape, axes, [1] * len(axes))
    return te.compute(shape, lambda *i: reducer(x[put_all(i, axes, ks)], ks))


def mean_over(x: Tensor, axes: Sequence[int]) -> Tensor:
    count = te.cast(te.product(x.shape[axis] for axis in axes), x.dtype)
    return elementwise(lambda total: total / count, reduced(te.sum, x, axes))


def reduction(name: str, over: Callable[[Tensor, Sequence[int]], Tensor]) -> None:
    """Define a Reduce operator from its form that keeps the axes."""

    @operator(name)
    def apply(
        x: Tensor,
        axes: Tensor | None = None,
        *,
        keepdims: bool = True,
        noop_with_empty_axes: bool = False,
    ) -> Tensor:
        chosen = sorted(resolve_all(() if axes is None else axes, x.rank))
        if not chosen and not noop_with_empty_axes:
            chosen = list(range(x.rank))
        y = over(x, chosen)
        return y if keepdims else squeeze(y, te.constant(chosen, "int64"))


reduction("ReduceSum", lambda x, axes: reduced(te.sum, x, axes))
reduction("ReduceProd", lambda x, axes: reduced(te.prod, x, axes))
reduction("ReduceMax", lambda x, axes: reduced(te.max, x, axes))
reduction("ReduceMin", lambda x, axes: reduced(te.min, x, axes))
reduction("ReduceMean", mean_over)
