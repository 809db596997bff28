"""Normalisation by mean, variance or length."""

from __future__ import annotations

import math
import operator as python
from collections.abc import Sequence

from tensorkiln import te
from tensorkiln.lower.ops.axes import (
    put,
    put_all,
    require_rank,
    require_shape,
    resolve,
    resolve_all,
)
from tensorkiln.lower.ops.broadcasting import elementwise, require_broadcast
from tensorkiln.lower.ops.casting import converted
from tensorkiln.lower.ops.heads import merge_axes, split_axis
from tensorkiln.lower.ops.movement import concat
from tensorkiln.lower.ops.reductions import length, mean_over, square, sum_of
from tensorkiln.lower.ops.registry import MICROSOFT, operator
from tensorkiln.lower.ops.shapes import reshaped, unsqueezed
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.tensor import smooth


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean, and the variance from a second pass, which a large mean cannot cancel away.

    The mean is taken around the first element. So its error follows the spread and not the level,
    and equal elements have no deviation at all.
    """
    ks, zeros = [te.reduce_axis(x.shape[axis]) for axis in axes], [0] * len(axes)
    count = te.product(x.shape[axis] for axis in axes)

    def mean_at(*i: Expr) -> Expr:
        first = te.where(te.as_index(count) > 0, x[put_all(i, axes, zeros)], 0)
        origin = te.where(abs(first) < math.inf, first, 0)
        return origin + te.sum(x[put_all(i, axes, ks)] - origin, ks) / te.cast(count, x.dtype)

    mean = smooth(te.compute(put_all(x.shape, axes, [1] * len(axes)), mean_at))
    return mean, mean_over(elementwise(lambda v, m: (v - m) * (v - m), x, mean), axes)


def inverse_deviation(variance: Tensor, epsilon: float) -> Tensor:
    inverse = elementwise(lambda v: 1 / te.sqrt(v + epsilon), variance)
    return smooth(inverse) if epsilon > 0 else inverse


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
@operator(MICROSOFT, "SimplifiedLayerNormalization")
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
