"""Convolutions and pools, of any rank."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.graph.reference.arithmetic import (
    along,
    limits,
    subscript,
)
from tensorkiln.graph.reference.registry import operator

_PATCH_ELEMENTS = 1 << 22  # how much of a convolution's unfolded input is held at a time


class Window:
    """Where a kernel lies on the spatial axes of an input, from the attributes that say so."""

    def __init__(
        self,
        sizes: Sequence[int],
        kernel_shape: Sequence[int],
        *,
        strides: Sequence[int] = (),
        dilations: Sequence[int] = (),
        pads: Sequence[int] = (),
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
    ) -> None:
        rank = len(sizes)
        if len(kernel_shape) != rank:
            raise ValueError(f"the kernel has {len(kernel_shape)} axes, and the input {rank}")
        size = np.array(sizes, int)
        self.strides = np.array(strides or [1] * rank)
        self.dilations = np.array(dilations or [1] * rank)
        if min(*self.strides, *self.dilations, *kernel_shape) < 1:
            raise ValueError("strides, dilations and the kernel's sizes must be positive")
        self.spans = (np.array(kernel_shape) - 1) * self.dilations + 1
        self.axes = tuple(range(-rank, 0))
        if auto_pad.startswith("SAME"):
            self.counts = -(-size // self.strides)
            total = np.maximum((self.counts - 1) * self.strides + self.spans - size, 0)
            self.before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            self.after = total - self.before
        else:
            explicit = pads if pads and auto_pad != "VALID" else [0] * 2 * rank
            self.before, self.after = np.reshape(explicit, (2, rank))
            room = size + self.before + self.after - self.spans
            self.counts = (-(-room // self.strides) if ceil_mode else room // self.strides) + 1
            if ceil_mode:  # no window starts in the padding at the end
                self.counts -= (self.counts - 1) * self.strides >= size + self.before
        if (self.counts < 0).any():
            raise ValueError("the kernel is larger than the padded input")

    def patches(self, x: Array, padding: Any = 0, overhang: Any = None) -> Array:
        """A view `[..., *positions, *kernel]`. `ceil_mode` can overhang even the padding."""
        x = self._padded(x, self.before, self.after, padding)
        reach = np.maximum(self.counts - 1, 0) * self.strides + self.spans
        beyond = np.maximum(reach - x.shape[self.axes[0] :], 0)
        x = self._padded(x, 0 * beyond, beyond, padding if overhang is None else overhang)
        view = np.lib.stride_tricks.sliding_window_view(x, tuple(self.spans), self.axes)
        positions = (slice(0, n * s, s) for n, s in zip(self.counts, self.strides, strict=True))
        taps = (slice(0, None, dilation) for dilation in self.dilations)
        patches: Array = view[subscript(..., *positions, *taps)]
        return patches

    def reduce(self, function: np.ufunc, patches: Array) -> Array:
        taps = (patches[..., *tap] for tap in np.ndindex(patches.shape[self.axes[0] :]))
        result: Array = functools.reduce(function, taps)
        return result

    def _padded(self, x: Array, before: Array, after: Array, value: Any) -> Array:
        if not (before.any() or after.any()):
            return x
        widths = [(0, 0)] * (x.ndim - len(before)) + list(zip(before, after, strict=True))
        return np.pad(x, widths, constant_values=value)


@operator("Conv")
def conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **geometry: Any,
) -> Array:
    if x.ndim != w.ndim or x.shape[1] != w.shape[1] * group or len(w) % group:
        raise ValueError(f"the weights do not fit the input's channels in {group} group(s)")
    window = Window(x.shape[2:], w.shape[2:], **geometry)
    rank, depth = x.ndim - 2, math.prod(w.shape[1:])
    patches = np.moveaxis(window.patches(x), window.axes, range(2, 2 + rank))
    weights = w.reshape(group, len(w) // group, depth)
    y = np.empty((len(x), len(w), *window.counts), x.dtype)
    rows = max(1, _PATCH_ELEMENTS // max(1, group * depth * math.prod(y.shape[3:])))
    for item, row in itertools.product(range(len(x)), range(0, y.shape[2], rows)):
        part = y[item, :, row : row + rows]
        columns = patches[subscript(item, *[slice(None)] * (1 + rank), slice(row, row + rows))]
        columns = np.ascontiguousarray(columns).reshape(group, depth, math.prod(part.shape[1:]))
        part[...] = (weights @ columns).reshape(part.shape)
    return y if bias is None else y + along(bias, 1, y.ndim)


@operator("ConvTranspose")
def conv_transpose(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
) -> Any:
    if x.ndim != w.ndim or x.shape[1] != len(w) or len(w) % group:
        raise ValueError(f"the weights do not fit the input's channels in {group} group(s)")
    rank, size = x.ndim - 2, np.array(x.shape[2:])
    stride, dilation = np.array(strides or [1] * rank), np.array(dilations or [1] * rank)
    full = (size - 1) * stride + (np.array(w.shape[2:]) - 1) * dilation + 1 + (output_padding or 0)
    if output_shape or auto_pad.startswith("SAME"):
        wanted = np.array(output_shape[-rank:]) if output_shape else size * stride
        total = np.maximum(full - wanted, 0)
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    else:
        before, after = np.reshape(pads or [0] * 2 * rank, (2, rank))
        wanted = full - before - after
    if (wanted < 0).any():
        raise ValueError("the padding is larger than the output")

    y = np.zeros((len(x), w.shape[1] * group, *np.maximum(full, before + wanted)), x.dtype)
    columns = x.reshape(len(x), group, len(w) // group, math.prod(x.shape[2:]))
    for tap in np.ndindex(w.shape[2:]):
        weights = np.ascontiguousarray(w[..., *tap]).reshape(group, len(w) // group, w.shape[1])
        start = tap * dilation
        part = y[subscript(..., *map(slice, start, start + size * stride, stride))]
        part += (weights.mT @ columns).reshape(part.shape)
    y = y[subscript(..., *map(slice, before, before + wanted))]
    return y if bias is None else y + along(bias, 1, y.ndim)


@operator("MaxPool")
def max_pool(x: Array, *, storage_order: int = 0, output_count: int, **geometry: Any) -> Any:
    window = Window(x.shape[2:], **geometry)
    patches = window.patches(x, limits(x.dtype)[0])
    y = window.reduce(np.maximum, patches)
    if output_count == 1:
        return y
    area = math.prod(x.shape[2:])
    places = np.arange(area).reshape(x.shape[2:], order="F" if storage_order else "C")
    places = window.patches(places, -1)
    found = np.full(y.shape, -1, np.int64)
    for tap in np.ndindex(places.shape[x.ndim - 2 :]):
        is_peak = (patches[..., *tap] == y) | np.isnan(patches[..., *tap])
        found = np.where(is_peak & (found < 0), places[..., *tap], found)
    planes = np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * (x.ndim - 2))
    return y, found + planes * area


@operator("AveragePool")
def average_pool(x: Array, *, count_include_pad: int = 0, **geometry: Any) -> Any:
    window = Window(x.shape[2:], **geometry)
    counted = window.patches(np.ones(x.shape[2:], x.dtype), count_include_pad, overhang=0)
    return window.reduce(np.add, window.patches(x)) / np.maximum(window.reduce(np.add, counted), 1)


@operator("LpPool")
def lp_pool(x: Array, *, p: float = 2, **geometry: Any) -> Any:
    window = Window(x.shape[2:], **geometry)
    return window.reduce(np.add, window.patches(np.abs(x.astype(np.float64)) ** p)) ** (1 / p)


@operator("GlobalAveragePool")
def global_average_pool(x: Array) -> Any:
    return x.mean(tuple(range(2, x.ndim)), np.float64, keepdims=True).astype(x.dtype)
