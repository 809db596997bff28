"""Softmax, and normalisation by mean and variance."""

from __future__ import annotations

import functools
import operator as python
from collections.abc import Sequence

from tensorkiln import te
from tensorkiln.ops.axes import require_rank, resolve
from tensorkiln.ops.broadcasting import elementwise, require_broadcast
from tensorkiln.ops.reductions import mean_over, reduced
from tensorkiln.ops.registry import operator
from tensorkiln.ops.shapes import reshaped, unsqueezed
from tensorkiln.te import Tensor
from tensorkiln.te.reductions import reduce


def softmax_axes(x: Tensor, axis: int | None, opset: int) -> Sequence[int]:
    """Before opset 13, all the axes from `axis` on count as one."""
    if opset >= 13:
        return [resolve(-1 if axis is None else axis, x.rank)]
    return range(resolve(1 if axis is None else axis, x.rank), x.rank)


def _shifted(x: Tensor, axes: Sequence[int]) -> Tensor:
    # This maximum may pass over a NaN, which reaches the whole row through the sum anyway.
    return elementwise(python.sub, x, reduced(functools.partial(reduce, "larger"), x, axes))


@operator("Softmax")
def softmax(x: Tensor, *, axis: int | None = None, opset: int = 13) -> Tensor:
    axes = softmax_axes(x, axis, opset)
    powers = elementwise(te.exp, _shifted(x, axes))
    scale = elementwise(lambda total: 1 / total, reduced(te.sum, powers, axes))
    return elementwise(python.mul, powers, scale)


@operator("LogSoftmax")
def log_softmax(x: Tensor, *, axis: int | None = None, opset: int = 13) -> Tensor:
    axes = softmax_axes(x, axis, opset)
    shifted = _shifted(x, axes)
    total = reduced(te.sum, elementwise(te.exp, shifted), axes)
    return elementwise(python.sub, shifted, elementwise(te.log, total))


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
    stashed = (elementwise(lambda v: te.cast(v, "float32"), each) for each in (mean, inverse))
    return scaled_and_shifted(normal, scale, bias), *stashed


def per_channel(parameter: Tensor, x: Tensor) -> Tensor:
    """A parameter whose first axis is the channels, lined up with `x` for broadcasting."""
    aligned = unsqueezed(parameter, range(parameter.rank, x.rank - 1))
    require_broadcast(aligned, x.shape, "a parameter")
    return elementwise(lambda value: te.cast(value, x.dtype), aligned)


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
            typed = elementwise(lambda value: te.cast(value, mean.dtype), each)
            statistics.append(reshaped(typed, mean.shape))
    factor = elementwise(python.mul, per_channel(scale, x), inverse_deviation(used[1], epsilon))
    centred = elementwise(python.sub, x, used[0])
    return scaled_and_shifted(centred, factor, per_channel(bias, x)), *statistics
