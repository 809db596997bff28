"""Choosing the scales of a layer's weights, and rounding the weights."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from tensorkiln.dtypes import INT8, Array, DType
from tensorkiln.tools.quantize.encoding import EMPTY_BLOCK_SCALE, Encoding
from tensorkiln.tools.quantize.graphs import array_of
from tensorkiln.tools.quantize.layers import Layer
from tensorkiln.tools.quantize.scales import Grid
from tensorkiln.tools.quantize.settings import Settings

# The scales that float16 holds to at least 6 bits.
_HALF_RANGE = 2.0**-19, 2.0**15
_COLUMNS_AT_ONCE = 64
_DAMPING = 0.01
# Two products with unsigned bytes fit 16 bits if their weights add up to no more than this.
_LARGEST_PAIR = 128


def partners(layer: Layer, dtype: DType, settings: Settings) -> Array | None:
    """For each column of the layer's matrices, the one whose product AVX2 adds to it in 16 bits.

    Those are neighbouring input channels at one tap. None if their sums need no bound.
    """
    is_bytes = dtype is INT8 and settings.activations in ("int8", "uint8") and layer.source
    if not is_bytes or settings.full_range or settings.block or not settings.symmetric_weights:
        return None
    columns = np.arange(layer.depth).reshape(-1, math.prod(layer.shape[2:]))
    return None if len(columns) % 2 else columns[np.arange(len(columns)) ^ 1].ravel()


def weight_encoding(
    layer: Layer, dtype: DType, settings: Settings, energy: Array | None = None
) -> Encoding:
    """The grid on which the weights lose least. Each matters as much as its input has energy."""
    weights = array_of(layer.weights)
    axis, block = None if settings.granularity == "tensor" else layer.channel_axis, 0
    is_packed = settings.is_dynamic and layer.is_matrix
    if is_packed or 0 < settings.block < layer.shape[layer.input_axis]:
        axis, block = layer.input_axis, settings.block
    if dtype.bits >= 8:
        if (others := partners(layer, dtype, settings)) is not None:
            sizes = np.abs(matrices := layer.matrices(weights))
            pairs = np.abs(matrices + matrices[..., others])
            weights = layer.from_matrices(np.maximum(sizes, pairs))
        encoding = Encoding.of_values(weights, dtype, settings.symmetric_weights, axis, block)
    else:
        importance = None
        if energy is not None:
            damped = _damped(energy)
            relative = (damped / damped.max(1, keepdims=True))[:, None].astype(np.float32)
            shape = layer.matrices(weights).shape
            importance = layer.from_matrices(np.broadcast_to(relative, shape))
        grid = Grid(dtype, settings.symmetric_weights, axis, block, signed=is_packed)
        encoding = grid.fitted(weights, importance)
    return _with_short_scales(encoding, layer) if is_packed else encoding


def _with_short_scales(encoding: Encoding, layer: Layer) -> Encoding:
    """Round the scales to float16, unless a channel is too large or too small for it."""
    sizes = np.abs(encoding.scale)
    largest = sizes.max(layer.input_axis)
    largest = largest[largest != EMPTY_BLOCK_SCALE]
    if (largest < _HALF_RANGE[0]).any() or (largest > _HALF_RANGE[1]).any():
        return encoding
    halves = np.maximum(sizes.astype(np.float16), EMPTY_BLOCK_SCALE)
    return dataclasses.replace(encoding, scale=np.copysign(halves, encoding.scale))


def with_room_for_bias(encoding: Encoding, layer: Layer, input_scale: Array) -> Encoding:
    """A channel of tiny weights needs a coarser grid, or its bias would overflow 32 bits."""
    if layer.bias is None or encoding.block_size:
        return encoding
    least = np.abs(array_of(layer.bias)) / (input_scale * 2.0**29)
    least = least.reshape(-1, encoding.scale.size).max(0).reshape(encoding.scale.shape)
    scale = np.asarray(np.maximum(encoding.scale, least), np.float32)
    return dataclasses.replace(encoding, scale=scale)


def round_by_data(
    layer: Layer, encoding: Encoding, settings: Settings, moment: Array, count: int
) -> Array:
    """GPTQ (Frantar and others, 2022): the later weights make up for the errors of the earlier.

    The error of a row is e H e' for the inputs' second moment H, from `count` positions. With
    H = U D U' and U unit upper triangular, that is a sum of squares, one for each column in turn.
    """
    weights = array_of(layer.weights)
    energy = moment.diagonal(0, 1, 2)
    depth = energy.shape[1]
    # The inputs with most energy go first, while many weights are left to make up for them.
    order = np.argsort(-energy, 1, kind="stable")
    groups = np.arange(len(order))[:, None]
    feedback = _feedback(
        moment[groups[..., None], order[:, :, None], order[:, None]], depth / count
    )
    exact, scale, zero = (
        layer.matrices(each).mT[groups, order].astype(np.float32)
        for each in (weights, *encoding.spread(weights.shape))
    )
    lowest, highest = encoding.dtype.lowest - zero, encoding.dtype.highest - zero
    if encoding.is_symmetric and encoding.dtype.bits >= 8:
        lowest = -highest
    places, others = np.argsort(order, 1), partners(layer, encoding.dtype, settings)
    codes, errors = np.zeros_like(exact), np.zeros_like(exact)
    for start in range(0, depth, _COLUMNS_AT_ONCE):
        part = slice(start, start + _COLUMNS_AT_ONCE)
        targets = exact[:, part] + feedback[:, part, :start] @ errors[:, :start]
        for k in range(depth)[part]:
            recent = feedback[:, k : k + 1, start:k] @ errors[:, start:k]
            steps = np.rint((targets[:, k - start] + recent[:, 0]) / scale[:, k])
            if others is not None:
                # An unrounded partner counts as 0, and is bounded when its turn comes.
                taken = codes[groups, places[groups, others[order[:, k : k + 1]]]][:, 0]
                steps = np.clip(steps, -_LARGEST_PAIR - taken, _LARGEST_PAIR - taken)
            codes[:, k] = np.clip(steps, lowest[:, k], highest[:, k])
            errors[:, k] = exact[:, k] - codes[:, k] * scale[:, k]
    return layer.from_matrices((codes * scale)[groups, places].mT)


def _feedback(moment: Array, scarcity: float) -> Array:
    """U', of which row k says how much of each earlier error goes into weight k.

    With few samples for each input, the covariance is shrunk towards its diagonal.
    """
    energy, diagonal = moment.diagonal(0, 1, 2), np.arange(moment.shape[1])
    moment[:, diagonal, diagonal] = _damped(energy) + scarcity * energy.clip(0)
    upper = np.linalg.cholesky(moment[:, ::-1, ::-1])[:, ::-1, ::-1]
    return np.ascontiguousarray((upper / upper.diagonal(0, 1, 2)[:, None]).mT, np.float32)


def _damped(energy: Array) -> Array:
    """Give inputs that were always 0 in the samples some weight too."""
    energy = energy.clip(0)
    mean = energy.mean(1, keepdims=True)
    return np.asarray(energy + np.where(mean > 0, _DAMPING * mean, 1))


def corrected_bias(layer: Layer, rounded: Array, mean: Array) -> Array:
    """The bias under which rounding the weights leaves each channel's mean as it was."""
    assert layer.bias is not None
    lost = layer.matrices(array_of(layer.weights) - rounded) @ mean[..., None]
    return np.asarray(array_of(layer.bias) + lost.ravel(), np.float32)
