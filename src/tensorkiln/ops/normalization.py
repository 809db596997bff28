"""Softmax, and normalisation by mean, variance or length."""

from __future__ import annotations

import functools
import operator as python
from collections.abc import Sequence

import numpy as np

from tensorkiln import te
from tensorkiln.dtypes import INT32
from tensorkiln.ops.activations import log_one_plus
from tensorkiln.ops.axes import put, require_rank, require_shape, resolve, resolve_all
from tensorkiln.ops.broadcasting import elementwise, read, require_broadcast
from tensorkiln.ops.heads import merge_axes, split_axis
from tensorkiln.ops.movement import concat
from tensorkiln.ops.reductions import converted, length, mean_over, reduced, square, sum_of
from tensorkiln.ops.registry import operator
from tensorkiln.ops.shapes import reshaped, unsqueezed
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.expr import Reduce
from tensorkiln.te.reductions import reduce
from tensorkiln.te.tensor import Compute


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

    def __init__(self, shares: Tensor, scores: Tensor, along: Sequence[int]) -> None:
        assert isinstance(shares, Compute)
        super().__init__(shares.axes, shares.body, shares.name)
        self.scores, self.along = scores, along


@operator("Softmax")
def softmax(x: Tensor, *, axis: int | None = None, opset: int = 13) -> Tensor:
    axes = softmax_axes(x, axis, opset)
    powers = elementwise(lambda value, peak: te.exp(value - peak), x, _largest(x, axes))
    scale = elementwise(lambda total: 1 / total, reduced(te.sum, powers, axes))
    return Softmax(elementwise(python.mul, powers, scale), x, axes)


def masked_softmax(x: Tensor, sink: Tensor | None = None) -> Tensor:
    """The same stages along the last axis, but a row of nothing but -inf gives zeros.

    A sink is one more score in each row, whose share is thrown away.
    """
    axes, lowest = [x.rank - 1], float(np.finfo(x.dtype.numpy).min)
    floor, k = te.const(lowest, x.dtype), te.reduce_axis(x.shape[-1])

    def peak_of(*i: Expr) -> Expr:
        peak = reduce("larger", x[*i[:-1], k], k)
        return (
            peak.rebuild([peak.body, floor])
            if isinstance(peak, Reduce)
            else te.maximum(peak, floor)
        )

    largest = te.compute((*x.shape[:-1], 1), peak_of)
    powers = elementwise(lambda value, peak: te.exp(value - peak), x, largest)
    totals = reduced(te.sum, powers, axes)
    if sink is not None:
        totals = elementwise(lambda t, score, peak: t + te.exp(score - peak), totals, sink, largest)
    # The peak contributes 1 to the sum of any row that has one.
    scale = elementwise(lambda total: 1 / te.maximum(total, 1), totals)
    return elementwise(python.mul, powers, scale)


@operator("LogSoftmax")
def log_softmax(x: Tensor, *, axis: int | None = None, opset: int = 13) -> Tensor:
    axes = softmax_axes(x, axis, opset)
    shifted = elementwise(python.sub, x, _largest(x, axes))
    # Summing the peaks' ones apart keeps a log probability near zero accurate.
    peaks = sum_of(lambda v: te.where(te.equal(v, 0), te.const(1, x.dtype), 0), shifted, axes)
    rest = sum_of(lambda v: te.where(te.equal(v, 0), 0, te.exp(v)), shifted, axes)
    total = elementwise(lambda ones, small: log_one_plus(ones - 1 + small), peaks, rest)
    return elementwise(python.sub, shifted, total)


@operator("Hardmax")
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


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean, and the variance from a second pass, which a large mean cannot cancel away."""
    mean = mean_over(x, axes)
    return mean, mean_over(elementwise(lambda v, m: (v - m) * (v - m), x, mean), axes)


def inverse_deviation(variance: Tensor, epsilon: float) -> Tensor:
    return elementwise(lambda v: 1 / te.sqrt(v + epsilon), variance)


def scaled_and_shifted(x: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    require_broadcast(scale, x.shape, "the scale")
    y = elementwise(lambda v, s: v * te.cast(s, v.dtype), x, scale)
    if bias is None:
        return y
    require_broadcast(bias, x.shape, "the bias")
    return elementwise(lambda v, b: v + te.cast(b, v.dtype), y, bias)


@operator("LayerNormalization")
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, ...]:
    mean, variance = moments(x, range(resolve(axis, x.rank), x.rank))
    inverse = inverse_deviation(variance, epsilon)
    normal = elementwise(lambda v, m, s: (v - m) * s, x, mean, inverse)
    stashed = (converted(each, "float32") for each in (mean, inverse))
    return scaled_and_shifted(normal, scale, bias), *stashed


@operator("RMSNormalization")
@operator("SimplifiedLayerNormalization")
@operator("com.microsoft", "SimplifiedLayerNormalization")
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor]:
    power = mean_over(elementwise(square, x), range(resolve(axis, x.rank), x.rank))
    inverse = inverse_deviation(power, epsilon)
    y = scaled_and_shifted(elementwise(python.mul, x, inverse), scale, None)
    return converted(y, scale.dtype), converted(inverse, "float32")


def per_channel(parameter: Tensor, x: Tensor) -> Tensor:
    """A parameter whose first axis is the channels, lined up with `x` for broadcasting."""
    aligned = unsqueezed(parameter, range(parameter.rank, x.rank - 1))
    require_broadcast(aligned, x.shape, "a parameter")
    return converted(aligned, x.dtype)


@operator("BatchNormalization")
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: bool = True,
    training_mode: bool = False,
    outputs: int = 1,
) -> tuple[Tensor, ...]:
    require_rank(x, 1, "the input", or_more=True)
    running = [per_channel(mean, x), per_channel(variance, x)]
    used: Sequence[Tensor] = running
    statistics: list[Tensor] = []
    if training_mode or outputs > 1:
        used = moments(x, [0, *range(2, x.rank)] if spatial else [0])
        updated = [
            elementwise(lambda old, new: old * momentum + new * (1 - momentum), *pair)
            for pair in zip(running, used, strict=True)
        ]
        for each in (*updated, *used):
            statistics.append(reshaped(converted(each, mean.dtype), mean.shape))
    factor = elementwise(python.mul, per_channel(scale, x), inverse_deviation(used[1], epsilon))
    centred = elementwise(python.sub, x, used[0])
    return scaled_and_shifted(centred, factor, per_channel(bias, x)), *statistics


def _standardized(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    """Over all axes but the first two."""
    mean, variance = moments(x, range(2, x.rank))
    factor = elementwise(python.mul, per_channel(scale, x), inverse_deviation(variance, epsilon))
    return scaled_and_shifted(elementwise(python.sub, x, mean), factor, per_channel(bias, x))


@operator("InstanceNormalization")
def instance_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    require_rank(x, 2, "the input", or_more=True)
    require_shape(scale, x.shape[1:2], "the scale")
    require_shape(bias, x.shape[1:2], "the bias")
    return _standardized(x, scale, bias, epsilon)


@operator("GroupNormalization")
def group_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    opset: int = 21,
) -> Tensor:
    require_rank(x, 2, "the input", or_more=True)
    grouped = split_axis(x, 1, num_groups, "the channels")
    # Before opset 21, the channels of a group share their scale and bias.
    shape = grouped.shape[1:3] if opset >= 21 else (num_groups,)
    require_shape(scale, [te.product(shape)], "the scale")
    require_shape(bias, [te.product(shape)], "the bias")
    y = _standardized(grouped, reshaped(scale, shape), reshaped(bias, shape), epsilon)
    return merge_axes(y, 1)


@operator("MeanVarianceNormalization")
def mean_variance_normalization(
    x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    mean, variance = moments(x, sorted(resolve_all(axes or range(x.rank), x.rank)))
    deviation = elementwise(lambda v: te.sqrt(v) + epsilon, variance)
    return elementwise(lambda v, m, d: (v - m) / d, x, mean, deviation)


@operator("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    te.require(p in (1, 2), f"p must be 1 or 2, not {p}")
    axes = [resolve(axis, x.rank)]
    norm = sum_of(abs, x, axes) if p == 1 else length(x, axes)
    return elementwise(lambda v, n: te.where(te.equal(n, 0), 0, v / n), x, norm)


@operator("LRN")
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    require_rank(x, 2, "the input", or_more=True)
    te.require(size > 0, f"size must be positive, not {size}")
    before, after = (
        te.full(put(x.shape, 1, count), 0, x.dtype) for count in ((size - 1) // 2, size // 2)
    )
    squares = concat(before, elementwise(square, x), after, axis=1)
    k = te.reduce_axis(size)

    def element(*i: Expr) -> Expr:
        base = bias + te.sum(squares[put(i, 1, i[1] + k)], k) * (alpha / size)
        # The logarithm vectorizes and `power` does not, but it needs a positive base.
        positive = bias > 0 and alpha > 0 and beta != 0
        return x[i] * (te.exp(te.log(base) * -beta) if positive else te.power(base, -beta))

    return te.compute(x.shape, element)
