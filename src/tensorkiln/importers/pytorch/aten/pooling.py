"""Pooling over fixed and adaptive windows."""

from __future__ import annotations

import math

import numpy as np

from tensorkiln.importers.pytorch.aten.convolution import batched
from tensorkiln.importers.pytorch.calls import Result
from tensorkiln.importers.pytorch.registry import aten
from tensorkiln.importers.pytorch.values import (
    Operand,
    Size,
    Value,
    expand,
    is_fixed,
    op,
    per_axis,
    positions,
    product,
    reshape,
    squeeze,
    tensor,
    unsqueeze,
)


def _overhang(
    x: Value,
    result: Result,
    kernel: list[int],
    strides: list[int],
    pads: list[int],
    gaps: list[int],
) -> list[int]:
    """The further padding at each end that gives the windows of `ceil_mode` without it."""
    sizes, counts = x.dims[-len(kernel) :], result.dims[-len(kernel) :]
    if not is_fixed(*sizes, *counts):
        # Up to a stride, but no window starts in the padding.
        windows = zip(kernel, strides, pads, gaps, strict=True)
        return [min(stride - 1, (taps - 1) * gap - pad) for taps, stride, pad, gap in windows]
    return [
        max((int(count or 0) - 1) * stride + (taps - 1) * gap + 1 - int(size or 0) - 2 * pad, 0)
        for size, count, taps, stride, pad, gap in zip(
            sizes, counts, kernel, strides, pads, gaps, strict=True
        )
    ]


def _define_max_pool(count: int) -> None:
    @aten(f"max_pool{count}d", f"max_pool{count}d_with_indices")
    def max_pool(
        x: Value,
        kernel_size: list[int],
        stride: list[int],
        padding: list[int],
        dilation: list[int],
        ceil_mode: bool,
        result: Result,
    ) -> Value | list[Value]:
        kernel, strides = per_axis(kernel_size, count), per_axis(stride or kernel_size, count)
        pads, gaps = per_axis(padding, count), per_axis(dilation, count)
        ends = pads
        # Padding works at every opset, but ONNX Runtime needs it to be smaller than the kernel.
        if ceil_mode:
            longer = np.add(pads, _overhang(x, result, kernel, strides, pads, gaps))
            if (longer < kernel).all():
                ends, ceil_mode = longer.tolist(), False
        window = {"kernel_shape": kernel, "strides": strides, "pads": pads + ends}
        options = {"dilations": gaps if max(gaps) > 1 else None, "ceil_mode": ceil_mode or None}

        def pooled(output: int) -> Value:
            y = batched(
                x,
                count,
                lambda x: op.several("MaxPool", output + 1, x, **window, **options)[output],
            )
            # Before opset 22, `ceil_mode` keeps a last window that begins in the padding.
            for axis in range(-count, 0) if ceil_mode else ():
                span = (kernel[axis] - 1) * gaps[axis] + 1
                room = x.size(axis) + (pads[axis] + int(longer[axis]) - span)
                y = op.Slice(y, [0], [room // strides[axis] + 1], [axis % x.rank])
            return y

        if result.count == 1:
            return pooled(0)
        # ONNX counts positions through the whole batch, and PyTorch within each plane.
        return [pooled(0), op.Mod(pooled(1), product(x.shape[-count:]))]


def _define_avg_pool(count: int) -> None:
    @aten(f"avg_pool{count}d")
    def avg_pool(
        x: Operand,
        kernel_size: list[int],
        stride: list[int],
        padding: list[int],
        ceil_mode: bool,
        count_include_pad: bool,
        result: Result,
        divisor_override: int | None = None,
    ) -> Value:
        kernel, strides = per_axis(kernel_size, count), per_axis(stride or kernel_size, count)
        pads, none = per_axis(padding, count), [0] * count
        extra = _overhang(x, result, kernel, strides, pads, [1] * count) if ceil_mode else none

        def pool(x: Value, pads: list[int], counted: bool) -> Value:
            window = {"kernel_shape": kernel, "strides": strides, "pads": pads}
            return batched(
                x, count, lambda x: op.AveragePool(x, count_include_pad=counted, **window)
            )

        all_pads = pads + np.add(pads, extra).tolist()
        if divisor_override:
            return pool(x, all_pads, True) * (math.prod(kernel) / divisor_override)
        if count_include_pad and any(extra):
            # The padding counts, but what hangs over it does not.
            padded = op.Pad(x, ([0] * (x.rank - count) + pads) * 2) if any(pads) else x
            return pool(padded, none + extra, False)
        return pool(x, all_pads, count_include_pad)


def _windows(size: Size, count: Size) -> tuple[Value, Value]:
    """The indices of each adaptive window, padded with its last one, and a mask of that padding."""
    if isinstance(size, int) and isinstance(count, int):
        steps = np.arange(count)[:, None]
        starts, ends = steps * size // count, -(-(steps + 1) * size // count)
        reach = starts + np.arange((ends - starts).max())
        return tensor(np.minimum(reach, ends - 1)), tensor(reach >= ends)
    column = unsqueeze(positions(count), 1)
    last = ((column + 1) * size - 1) // count
    places = column * size // count + positions(size // count + 2)
    return op.Min(places, last), places > last


def _even_kernel(x: Value, output_size: list[Size]) -> list[int] | None:
    sizes = x.shape[-len(output_size) :]
    if not is_fixed(*sizes, *output_size):
        return None
    pairs = [divmod(int(size), int(count)) for size, count in zip(sizes, output_size, strict=True)]
    return None if any(rest for _, rest in pairs) else [taps for taps, _ in pairs]


@aten("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d")
@aten("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_avg_pool(x: Operand, output_size: list[Size]) -> Value:
    count = len(output_size)
    if all(size == 1 for size in output_size):
        return batched(x, count, op.GlobalAveragePool)
    if kernel := _even_kernel(x, output_size):
        return batched(x, count, lambda x: op.AveragePool(x, kernel_shape=kernel, strides=kernel))
    rank = x.rank
    for axis, size in enumerate(output_size, rank - count):
        places, repeats = _windows(x.size(axis), size)
        repeats = unsqueeze(repeats, *range(2, rank - axis + 1))
        terms = op.Where(repeats, 0, op.Gather(x, places, axis=axis))
        lengths = op.ReduceSum((~repeats).to(x.dtype), [1], keepdims=0)
        x = op.ReduceSum(terms, [axis + 1], keepdims=0) / lengths
    return x


@aten("adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_max_pool(x: Value, output_size: list[Size]) -> list[Value]:
    count = len(output_size)
    plane = reshape(positions(product(x.shape[-count:])), x.shape[-count:])
    values, places = x, expand(plane, x.shape)
    # From the last axis, so that of equal elements the first in memory wins.
    for axis, size in reversed(list(enumerate(output_size, x.rank - count))):
        windows = _windows(x.size(axis), size)[0]
        values, places = (op.Gather(each, windows, axis=axis) for each in (values, places))
        best = op.ArgMax(values, axis=axis + 1)
        places = squeeze(op.GatherElements(places, best, axis=axis + 1), axis + 1)
        values = op.ReduceMax(values, [axis + 1], keepdims=0)
    if all(size == 1 for size in output_size):
        values = batched(x, count, op.GlobalMaxPool)
    elif kernel := _even_kernel(x, output_size):
        values = batched(x, count, lambda x: op.MaxPool(x, kernel_shape=kernel, strides=kernel))
    return [values, places]


for _count in (1, 2, 3):
    _define_max_pool(_count)
    _define_avg_pool(_count)
