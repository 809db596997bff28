"""Softmaxes and normalisations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.graph.reference.arithmetic import (
    along,
    as_matrix,
    axis_of,
    is_half,
    numpy_type,
    softmax,
)
from tensorkiln.graph.reference.registry import MICROSOFT, operator


def _log_softmax(x: Array, axis: int) -> Any:
    shifted = x - x.max(axis, keepdims=True)
    # Leaving out the peak's 1 keeps a log probability near zero exact.
    others = np.exp(shifted)
    np.put_along_axis(others, x.argmax(axis, keepdims=True), 0, axis)
    return shifted - np.log1p(others.sum(axis, keepdims=True))


def _hardmax(x: Array, axis: int) -> Any:
    y = np.zeros_like(x)
    np.put_along_axis(y, x.argmax(axis, keepdims=True), 1, axis)
    return y


def _define_softmax(
    op_type: str, function: Callable[[Array, int], Any], widens: bool = True
) -> None:
    @operator(op_type, widens=widens)
    def over_trailing_axes(x: Array, *, axis: int = 1) -> Any:
        return function(as_matrix(x, axis), 1).reshape(x.shape) if x.size else x

    @operator(op_type, since=13, widens=widens)
    def over_one_axis(x: Array, *, axis: int = -1) -> Any:
        return function(x, axis) if x.size else x


_define_softmax("Softmax", softmax, widens=False)  # rounds at each step, as its function body does
_define_softmax("LogSoftmax", _log_softmax)
_define_softmax("Hardmax", _hardmax)


def standardize(
    x: Array, axis: int, epsilon: float, centered: bool = True
) -> tuple[Array, Array, Array]:
    """Normalise over the axes from `axis` on. Also gives the mean and the inverse deviation."""
    axes = tuple(range(axis_of(axis, x.ndim), x.ndim))
    x = x.astype(np.float32) if is_half(x) else x
    mean = x.mean(axes, np.float64, keepdims=True).astype(x.dtype)
    deviation = x - mean if centered else x
    variance = np.square(deviation).mean(axes, np.float64, keepdims=True).astype(x.dtype)
    inverse = 1 / np.sqrt(variance + epsilon)
    return deviation * inverse, mean, inverse


@operator("BatchNormalization", since=6, widens=False)
def batch_normalization(
    x: Array,
    *parameters: Array,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    is_test: int = 0,
    training_mode: int = 0,
    opset: int,
    output_count: int,
) -> Any:
    def spread(values: Array) -> Array:
        return values.reshape(*values.shape, *[1] * (x.ndim - 1 - values.ndim))

    wide: Any = np.float64 if x.dtype == np.float64 else np.float32
    x, scale, bias, mean, variance = (each.astype(wide, copy=False) for each in (x, *parameters))
    statistics: tuple[Array, ...] = ()
    if training_mode or (opset < 14 and output_count > 1):
        axes = (0, *range(2, x.ndim)) if spatial else (0,)
        seen = x.mean(axes, np.float64).astype(wide), x.var(axes, np.float64).astype(wide)
        running = (
            old * momentum + new * (1 - momentum)
            for old, new in zip((mean, variance), seen, strict=True)
        )
        statistics = (*running, *seen)
        mean, variance = seen
    y = (x - spread(mean)) * spread(scale / np.sqrt(variance + epsilon)) + spread(bias)
    return y, *statistics


@operator("LayerNormalization", widens=False)  # ONNX Runtime writes it before opset 17, too
def layer_normalization(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    normal, mean, inverse = standardize(x, axis, epsilon)
    y = normal * scale.astype(normal.dtype)
    y = y if bias is None else y + bias.astype(normal.dtype)
    stash = numpy_type(stash_type)
    return y.astype(scale.dtype), mean.astype(stash), inverse.astype(stash)


@operator("RMSNormalization", widens=False)
@operator("SimplifiedLayerNormalization", widens=False)
@operator("SimplifiedLayerNormalization", domain=MICROSOFT, widens=False)
def rms_normalization(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    normal, _, inverse = standardize(x, axis, epsilon, centered=False)
    y = normal * scale.astype(normal.dtype)
    return y.astype(scale.dtype), inverse.astype(numpy_type(stash_type))


@operator("InstanceNormalization", since=6)
def instance_normalization(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Any:
    normal = standardize(x[..., None], 2, epsilon)[0][..., 0]
    return normal * along(scale, 1, x.ndim) + along(bias, 1, x.ndim)


@operator("MeanVarianceNormalization", since=9)
def mean_variance_normalization(
    x: Array, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Any:
    wide, over = x.astype(np.float64), tuple(axes) or None
    deviation = wide - wide.mean(over, keepdims=True)
    return (deviation / (wide.std(over, keepdims=True) + epsilon)).astype(x.dtype)


@operator("GroupNormalization")
def group_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    opset: int,
) -> Any:
    if opset < 21:  # one scale and bias for each group, not each channel
        scale, bias = (np.repeat(each, x.shape[1] // num_groups) for each in (scale, bias))
    groups = x.reshape(len(x), num_groups, math.prod(x.shape[1:]) // num_groups)
    normal = standardize(groups, 2, epsilon)[0].reshape(x.shape)
    return normal * along(scale, 1, x.ndim) + along(bias, 1, x.ndim)
