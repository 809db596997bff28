"""Reductions over whole axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tensorkiln import te
from tensorkiln.dtypes import FLOAT64
from tensorkiln.graph.traits import Trait
from tensorkiln.loops import Procedure
from tensorkiln.lower.ops.activations import log_one_plus
from tensorkiln.lower.ops.axes import put, put_all, resolve, resolve_all
from tensorkiln.lower.ops.broadcasting import elementwise
from tensorkiln.lower.ops.casting import converted
from tensorkiln.lower.ops.registry import operator
from tensorkiln.lower.ops.shapes import squeezed
from tensorkiln.te import Axis, Expr, Tensor

Reducer = Callable[[Expr, Sequence[Axis]], Expr]
Over = Callable[[Tensor, Sequence[int]], Tensor]

# Up to this many terms, a plain running sum in float32 is within 1e-5 of the true one.
SHORT_RUN = 128


def reduced(reducer: Reducer, x: Tensor, axes: Sequence[int]) -> Tensor:
    """The reduced axes stay, with size 1."""
    ks = [te.reduce_axis(x.shape[axis]) for axis in axes]
    shape = put_all(x.shape, axes, [1] * len(axes))
    return te.compute(shape, lambda *i: reducer(x[put_all(i, axes, ks)], ks))


def mean_over(x: Tensor, axes: Sequence[int]) -> Tensor:
    count = te.cast(te.product(x.shape[axis] for axis in axes), x.dtype)
    return elementwise(lambda total: total / count, reduced(te.sum, x, axes))


def sum_of(term: Callable[[Expr], Expr], x: Tensor, axes: Sequence[int]) -> Tensor:
    return reduced(lambda value, ks: te.sum(term(value), ks), x, axes)


def square(x: Expr) -> Expr:
    return x * x


def length(x: Tensor, axes: Sequence[int]) -> Tensor:
    return elementwise(te.sqrt, sum_of(square, x, axes))


def _log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    largest = reduced(te.max, x, axes)
    shift = elementwise(lambda peak: te.where(abs(peak) < math.inf, peak, 0), largest)
    total = sum_of(te.exp, elementwise(lambda value, by: value - by, x, shift), axes)
    return elementwise(lambda each, by: te.log(each) + by, total, shift)


def _in_floats(over: Over) -> Over:
    def apply(x: Tensor, axes: Sequence[int]) -> Tensor:
        return converted(over(x if x.dtype.is_float else converted(x, "float64"), axes), x.dtype)

    return apply


def reduction(name: str, over: Over, traits: Trait = Trait.NONE) -> None:
    """Define a Reduce operator from its form that keeps the axes."""

    @operator(name, traits=traits)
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
        return y if keepdims else squeezed(y, chosen)


reduction("ReduceSum", lambda x, axes: reduced(te.sum, x, axes))
reduction("ReduceProd", lambda x, axes: reduced(te.prod, x, axes))
reduction("ReduceMax", lambda x, axes: reduced(te.max, x, axes), Trait.MOVES)
reduction("ReduceMin", lambda x, axes: reduced(te.min, x, axes), Trait.MOVES)
reduction("ReduceMean", mean_over, Trait.ARITHMETIC)
reduction("ReduceL1", lambda x, axes: sum_of(abs, x, axes))
reduction("ReduceSumSquare", lambda x, axes: sum_of(square, x, axes))
reduction("ReduceL2", _in_floats(length))
reduction("ReduceLogSum", _in_floats(lambda x, axes: elementwise(te.log, reduced(te.sum, x, axes))))
reduction("ReduceLogSumExp", _in_floats(_log_sum_exp))


@operator("LogCumSumExp")
def log_cum_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    """The sum so far is exp(peak) * (1 + rest), so that a large peak rounds nothing away."""
    axis = resolve(axis, x.rank)
    # Each new peak rescales the rest, and no compensated sum could make up for those roundings.
    working = x.dtype if te.upper(x.shape[axis]) <= SHORT_RUN else FLOAT64
    code = Procedure()
    y = code.tensor(x.shape, x.dtype)
    with code.grid(put(x.shape, axis, 1)) as line:
        peak = code.variable("peak", -math.inf, working)
        rest = code.variable("rest", 0, working)
        with code.loop(x.shape[axis]) as k:
            value = code.let("value", te.cast(x[put(line, axis, k)], working))
            # Equal infinities have no difference.
            ratio = code.let(
                "ratio", te.where(te.equal(value, peak), 1, te.exp(-abs(value - peak)))
            )
            code.assign(rest, te.where(value > peak, (1 + rest) * ratio, rest + ratio))
            code.assign(peak, te.maximum(peak, value))
            code.store(y[put(line, axis, k)], te.cast(peak + log_one_plus(rest), x.dtype))
    return y
