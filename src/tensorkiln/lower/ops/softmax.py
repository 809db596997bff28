"""Softmax and its relatives."""

from __future__ import annotations

import functools
import operator as python
from collections.abc import Sequence

import numpy as np

from tensorkiln import te
from tensorkiln.dtypes import INT32
from tensorkiln.graph.traits import Trait
from tensorkiln.lower.ops.activations import log_one_plus
from tensorkiln.lower.ops.axes import resolve
from tensorkiln.lower.ops.broadcasting import elementwise, read
from tensorkiln.lower.ops.reductions import reduced, sum_of
from tensorkiln.lower.ops.registry import operator
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.expr import Reduce
from tensorkiln.te.reductions import reduce
from tensorkiln.te.tensor import Compute, smooth


def softmax_axes(x: Tensor, axis: int | None, opset: int) -> Sequence[int]:
    """Before opset 13, all the axes from `axis` on count as one."""
    if opset >= 13:
        return [resolve(-1 if axis is None else axis, x.rank)]
    return range(resolve(1 if axis is None else axis, x.rank), x.rank)


def _largest(x: Tensor, axes: Sequence[int]) -> Tensor:
    # This maximum may pass over a NaN, which reaches the whole row through the sum anyway.
    return reduced(functools.partial(reduce, "larger"), x, axes)


class Softmax(Compute):
    """A tensor that remembers what it is the softmax of, for quantized scores to take a table."""

    def __init__(
        self, shares: Tensor, scores: Tensor, along: Sequence[int], log: bool = False
    ) -> None:
        assert isinstance(shares, Compute)
        super().__init__(shares.axes, shares.body, shares.name)
        self.scores, self.along, self.is_logarithmic = scores, along, log


@operator("Softmax", traits=Trait.TABLE)
def softmax(x: Tensor, *, axis: int | None = None, opset: int = 13) -> Tensor:
    axes = softmax_axes(x, axis, opset)
    powers = elementwise(lambda value, peak: te.exp(value - peak), x, _largest(x, axes))
    scale = smooth(elementwise(lambda total: 1 / total, reduced(te.sum, powers, axes)))
    return Softmax(elementwise(python.mul, powers, scale), x, axes)


def masked_softmax(x: Tensor, sink: Tensor | None = None) -> Tensor:
    """The same stages along the last axis, but a row of nothing but -inf gives zeros.

    A sink is one more score in each row, whose share is thrown away.
    """
    axes, lowest = [x.rank - 1], float(np.finfo(x.dtype.numpy).min)
    floor, k = te.const(lowest, x.dtype), te.reduce_axis(x.shape[-1])

    def peak_of(*i: Expr) -> Expr:
        peak = reduce("larger", x[*i[:-1], k], k)
        if isinstance(peak, Reduce):
            return peak.rebuild([peak.body, floor])
        return te.maximum(peak, floor)

    largest = te.compute((*x.shape[:-1], 1), peak_of)
    powers = elementwise(lambda value, peak: te.exp(value - peak), x, largest)
    totals = reduced(te.sum, powers, axes)
    if sink is not None:
        totals = elementwise(lambda t, score, peak: t + te.exp(score - peak), totals, sink, largest)
    # The peak contributes 1 to the sum of any row that has one.
    scale = smooth(elementwise(lambda total: 1 / te.maximum(total, 1), totals))
    return elementwise(python.mul, powers, scale)


@operator("LogSoftmax", traits=Trait.TABLE)
def log_softmax(x: Tensor, *, axis: int | None = None, opset: int = 13) -> Tensor:
    axes = softmax_axes(x, axis, opset)
    largest = _largest(x, axes)

    def shifted() -> Tensor:
        """Each reader gets its own, which is quicker to compute again than to store."""
        return elementwise(python.sub, x, largest)

    # Summing the peaks' ones apart keeps a log probability near zero accurate.
    peaks = sum_of(lambda v: te.where(te.equal(v, 0), te.const(1, x.dtype), 0), shifted(), axes)
    rest = sum_of(lambda v: te.where(te.equal(v, 0), 0, te.exp(v)), shifted(), axes)
    total = elementwise(lambda ones, small: log_one_plus(ones - 1 + small), peaks, rest)
    for stage in (peaks, rest, total):
        smooth(stage)
    return Softmax(elementwise(python.sub, shifted(), total), x, axes, log=True)


@operator("Hardmax", traits=Trait.ABRUPT)
def hardmax(x: Tensor, *, axis: int | None = None, opset: int = 13) -> Tensor:
    axes = softmax_axes(x, axis, opset)
    sizes = [x.shape[axis] for axis in axes]
    largest = reduced(te.max, x, axes)

    def number(i: Sequence[Expr]) -> Expr:
        return te.cast(te.ravel([i[axis] for axis in axes], sizes), "int32")

    def candidate(*i: Expr) -> Expr:
        return te.where(te.equal(x[i], read(largest, i)) | te.isnan(x[i]), number(i), INT32.highest)

    first = reduced(te.min, te.compute(x.shape, candidate), axes)
    return te.compute(x.shape, lambda *i: te.cast(te.equal(number(i), read(first, i)), x.dtype))
