"""Convolutions, pools, dense layers and resizing."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from onnx_ir import Value

from tensorkiln.errors import UnsupportedError
from tensorkiln.importers.tflite.file import Tensor
from tensorkiln.importers.tflite.graph import Graph, bias_of, ints
from tensorkiln.importers.tflite.registry import Channels, translates

_SAME = 0

on_images = functools.partial(translates, channels=Channels.FIRST)


def _window(g: Graph, x: Tensor, kernel: Sequence[int]) -> dict[str, Any]:
    """The attributes that say how a window slides."""
    options, letters = g.operator.options, "dhw"[-len(kernel) :]
    strides = [options[f"stride_{letter}"] for letter in letters]
    dilations = [options.get(f"dilation_{letter}_factor", 1) for letter in letters]
    window: dict[str, Any] = {"kernel_shape": list(kernel), "strides": strides}
    if max(dilations) > 1:
        window["dilations"] = dilations
    if options["padding"] != _SAME or max(kernel) == 1:
        return window
    # Runtimes refuse or misread automatic padding with dilations, or with gaps between windows.
    if max(dilations) == 1 and all(k >= s for k, s in zip(kernel, strides, strict=True)):
        return window | {"auto_pad": "SAME_UPPER"}
    totals = []
    for axis, (taps, stride, dilation) in enumerate(zip(kernel, strides, dilations, strict=True)):
        if axis + 1 in x.varying and stride > 1 and taps > 1:
            raise UnsupportedError("its padding depends on a size that varies")
        totals.append(_same_padding(x.shape[axis + 1], (taps - 1) * dilation + 1, stride))
    return window | {"pads": [n // 2 for n in totals] + [n - n // 2 for n in totals]}


def _same_padding(size: int, span: int, stride: int) -> int:
    return max((size - 1) // stride * stride + span - size, 0)


def _bias(g: Graph, bias: Tensor | None, x: Tensor, weights: Tensor) -> Value | None:
    return None if (scaled := bias_of(bias, x, weights)) is None else g.real(scaled)


@on_images("CONV_2D")
def conv_2d(g: Graph, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Value:
    window, groups = _window(g, x, w.shape[1:3]), x.shape[3] // w.shape[3]
    return g.op("Conv", x, w, _bias(g, bias, x, w), group=groups, **window)


@on_images("DEPTHWISE_CONV_2D")
def depthwise_conv_2d(g: Graph, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Value:
    filters, window = g.real(w, (3, 0, 1, 2)), _window(g, x, w.shape[1:3])
    return g.op("Conv", x, filters, _bias(g, bias, x, w), group=x.shape[3], **window)


@on_images("CONV_3D")
def conv_3d(g: Graph, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Value:
    filters, window = g.real(w, (4, 3, 0, 1, 2)), _window(g, x, w.shape[:3])
    return g.op("Conv", x, filters, _bias(g, bias, x, w), **window)


@on_images("TRANSPOSE_CONV")
def transpose_conv(
    g: Graph,
    shape: Tensor,
    w: Tensor,
    x: Tensor,
    bias: Tensor | None = None,
    *,
    padding: int,
    stride_h: int,
    stride_w: int,
) -> Value:
    """It is padded like the convolution that leads from its result back to its input."""
    before, after = [], []
    for axis, stride in ((1, stride_h), (2, stride_w)):
        whole = (x.shape[axis] - 1) * stride + w.shape[axis]
        size = g.result.shape[axis] if shape.data is None else int(shape.data[axis])
        if shape.data is None and axis in g.result.varying:
            size = x.shape[axis] * stride + (padding != _SAME) * max(w.shape[axis] - stride, 0)
        before.append(_same_padding(size, w.shape[axis], stride) // 2 if padding == _SAME else 0)
        after.append(whole - before[-1] - size)
    return g.op(
        "ConvTranspose",
        x,
        g.real(w, (3, 0, 1, 2)),
        _bias(g, bias, x, w),
        strides=[stride_h, stride_w],
        pads=before + [max(n, 0) for n in after],
        output_padding=[max(-n, 0) for n in after],
    )


@on_images("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")
def pool_2d(g: Graph, x: Tensor, *, filter_height: int, filter_width: int) -> Value:
    window = _window(g, x, (filter_height, filter_width))
    if g.operator.kind == "L2_POOL_2D":
        return g.op("Sqrt", g.op("AveragePool", g.op("Mul", x, x), **window))
    return g.op("MaxPool" if g.operator.kind == "MAX_POOL_2D" else "AveragePool", x, **window)


@translates("FULLY_CONNECTED")
def fully_connected(
    g: Graph,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    keep_num_dims: bool = False,
    weights_format: int = 0,
) -> Value:
    if weights_format:
        raise UnsupportedError("its weights are shuffled")
    rows = g.stored(x)
    if not keep_num_dims and x.shape[1:] != w.shape[1:]:
        rows = g.op("Reshape", rows, ints(-1, w.shape[1]))
    product = g.op("MatMul", g.dequantized(rows, x), g.real(w, (1, 0)))
    return product if bias is None else g.op("Add", product, _bias(g, bias, x, w))


@translates("BATCH_MATMUL")
def batch_matmul(
    g: Graph, a: Tensor, b: Tensor, *, adj_x: bool = False, adj_y: bool = False
) -> Value:
    def matrices(x: Tensor, adjoint: bool) -> Value:
        return g.real(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2) if adjoint else None)

    return g.op("MatMul", matrices(a, adj_x), matrices(b, adj_y))


@on_images("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def resize(
    g: Graph,
    x: Tensor,
    size: Tensor,
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Value:
    centred = "half_pixel" if half_pixel_centers else "asymmetric"
    return g.op(
        "Resize",
        x,
        None,
        None,
        g.int64(size),
        axes=[2, 3],
        mode="linear" if g.operator.kind == "RESIZE_BILINEAR" else "nearest",
        coordinate_transformation_mode="align_corners" if align_corners else centred,
        nearest_mode="round_prefer_ceil" if align_corners or half_pixel_centers else "floor",
    )


@on_images("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(
    g: Graph, x: Tensor, *, radius: int, bias: float, alpha: float, beta: float
) -> Value:
    size = 2 * radius + 1
    return g.op("LRN", x, size=size, bias=bias, alpha=alpha * size, beta=beta)
