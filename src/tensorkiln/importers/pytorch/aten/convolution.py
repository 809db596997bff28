"""Convolutions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from tensorkiln.importers.pytorch.registry import aten
from tensorkiln.importers.pytorch.values import (
    Operand,
    Size,
    Value,
    along,
    is_fixed,
    op,
    per_axis,
    permute,
    positions,
    product,
    reshape,
    squeeze,
    tensor,
    unsqueeze,
)


def batched(x: Value, spatial: int, apply: Callable[[Value], Value]) -> Value:
    """PyTorch's layers also take one sample, without an axis for the batch."""
    return apply(x) if x.rank == spatial + 2 else squeeze(apply(unsqueeze(x, 0)), 0)


@aten("conv1d", "conv2d", "conv3d", "convolution", "_convolution")
def convolution(
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: list[int],
    padding: list[int] | str,
    dilation: list[int],
    groups: int,
    transposed: bool = False,
    output_padding: Sequence[int] = (0,),
) -> Value:
    if transposed and not isinstance(padding, str):
        return conv_transpose(x, weight, bias, stride, padding, output_padding, groups, dilation)
    count = weight.rank - 2
    kernel, dilations = weight.shape[2:], per_axis(dilation, count)
    if padding == "same":
        totals = [step * (int(size) - 1) for size, step in zip(kernel, dilations, strict=True)]
        pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    else:
        pads = per_axis(0 if isinstance(padding, str) else padding, count) * 2
    stated = kernel if is_fixed(*kernel) else None
    window = {"kernel_shape": stated, "strides": per_axis(stride, count), "dilations": dilations}
    return batched(x, count, lambda x: op.Conv(x, weight, bias, pads=pads, group=groups, **window))


@aten("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def conv_transpose(
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: list[int],
    padding: list[int],
    output_padding: Sequence[int],
    groups: int,
    dilation: list[int],
) -> Value:
    count = weight.rank - 2
    strides, extra = per_axis(stride, count), per_axis(output_padding, count)
    pads = per_axis(padding, count)
    window = {"strides": strides, "dilations": per_axis(dilation, count), "group": groups}

    def apply(x: Value) -> Value:
        if all(added < step for added, step in zip(extra, strides, strict=True)):
            return op.ConvTranspose(x, weight, bias, pads=pads * 2, output_padding=extra, **window)
        # ONNX Runtime takes no output padding as large as the stride.
        ends = [added - pad for added, pad in zip(extra, pads, strict=True)]
        y = op.Pad(op.ConvTranspose(x, weight, **window), [0, 0, *(-p for p in pads), 0, 0, *ends])
        return y if bias is None else y + along(bias, 1, count + 2)

    return batched(x, count, apply)


@aten("conv_tbc")
def conv_tbc(x: Operand, weight: Operand, bias: Operand, pad: int) -> Value:
    y = convolution(permute(x, [1, 2, 0]), permute(weight, [2, 1, 0]), bias, [1], [pad], [1], 1)
    return permute(y, [2, 0, 1])


@aten("im2col")
def im2col(
    x: Value, kernel_size: list[int], dilation: list[int], padding: list[int], stride: list[int]
) -> Value:
    kernel, gaps, pads, strides = (per_axis(x, 2) for x in (kernel_size, dilation, padding, stride))

    def apply(x: Value) -> Value:
        batch, channels, *sizes = x.shape
        x = op.Pad(x, [0, 0, *pads] * 2) if any(pads) else x
        counts = []
        for axis in (1, 0):
            room = sizes[axis] + (2 * pads[axis] - gaps[axis] * (kernel[axis] - 1) - 1)
            counts.append(room // strides[axis] + 1)
            taps = np.arange(kernel[axis])[:, None] * gaps[axis]
            x = op.Gather(x, positions(counts[-1]) * strides[axis] + tensor(taps), axis=axis + 2)
        sizes = [batch, channels * math.prod(kernel), product(counts)]
        return reshape(permute(x, [0, 1, 2, 4, 3, 5]), sizes)

    return batched(x, 2, apply)


@aten("col2im")
def col2im(
    x: Value,
    output_size: list[Size],
    kernel_size: list[int],
    dilation: list[int],
    padding: list[int],
    stride: list[int],
) -> Value:
    kernel, gaps, pads, strides = (per_axis(x, 2) for x in (kernel_size, dilation, padding, stride))
    window = {"dilations": gaps, "pads": pads * 2, "strides": strides}
    images = op.Col2Im(x if x.rank == 3 else unsqueeze(x, 0), output_size, kernel, **window)
    return images if x.rank == 3 else op.Squeeze(images, [0])
