"""Convolutions, pools, dense layers and resizing."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx_ir import DataType, Value

from tensorkiln.dtypes import Array
from tensorkiln.errors import UnsupportedError
from tensorkiln.importers.tflite.file import Tensor
from tensorkiln.importers.tflite.graph import Graph, bias_of, ints
from tensorkiln.importers.tflite.registry import Channels, Numbers, translates

_SAME = 0

on_images = functools.partial(translates, channels=Channels.FIRST)


def _window(g: Graph, x: Tensor, kernel: Sequence[int]) -> tuple[Value, dict[str, Any]]:
    """The input that a window slides over, and the attributes that say how."""
    options, letters = g.operator.options, "dhw"[-len(kernel) :]
    strides = np.array([options[f"stride_{letter}"] for letter in letters])
    dilations = np.array([options.get(f"dilation_{letter}_factor", 1) for letter in letters])
    spans = (ints(*kernel) - 1) * dilations + 1
    window: dict[str, Any] = {"kernel_shape": kernel, "strides": strides}
    if dilations.max() > 1:
        window["dilations"] = dilations
    if options["padding"] != _SAME or max(kernel) == 1:
        return g.value_of(x), window
    # Runtimes refuse or misread automatic padding with dilations, or with gaps between windows.
    if dilations.max() == 1 and (spans >= strides).all():
        return g.value_of(x), window | {"auto_pad": "SAME_UPPER"}
    if ((strides == 1) | (spans == 1)).all():
        return g.value_of(x), window | {"pads": [*(spans - 1) // 2, *spans // 2]}
    stored, axes = g.stored(x, g.order), ints(*range(2, 2 + len(kernel)))
    sizes = g.op("Shape", stored, start=2)
    covered = _covered(g, sizes, spans, strides)
    if dilations.max() == 1:
        # With the gap after the last window cut off, the padding cannot come out negative.
        stored = g.op("Slice", stored, 0 * axes, covered, axes)
        window["auto_pad"] = "SAME_UPPER"
    else:
        total = g.op("Max", g.op("Sub", covered, sizes), ints(0))
        before = g.op("Div", total, ints(2))
        pads = g.op("Concat", before, g.op("Sub", total, before), axis=0)
        zero = np.array(x.quantization.zero_point[0] if x.quantization else 0, x.dtype)
        stored = g.op("Pad", stored, pads, zero, axes)
    return g.dequantized(stored, x, g.order), window


def _covered(g: Graph, sizes: Value, spans: Array, strides: Array) -> Value:
    """From the start of the first window to the end of the last, under SAME padding."""
    steps = g.op("Div", g.op("Sub", sizes, ints(1)), ints(*strides))
    return g.op("Add", g.op("Mul", steps, ints(*strides)), ints(*spans))


def _bias(g: Graph, bias: Tensor | None, x: Tensor, weights: Tensor) -> Value | None:
    return None if (scaled := bias_of(bias, x, weights)) is None else g.real(scaled)


@on_images("CONV_2D")
def conv_2d(g: Graph, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Value:
    (image, window), groups = _window(g, x, w.shape[1:3]), x.shape[3] // w.shape[3]
    return g.op("Conv", image, w, _bias(g, bias, x, w), group=groups, **window)


@on_images("DEPTHWISE_CONV_2D")
def depthwise_conv_2d(g: Graph, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Value:
    filters, (image, window) = g.real(w, (3, 0, 1, 2)), _window(g, x, w.shape[1:3])
    return g.op("Conv", image, filters, _bias(g, bias, x, w), group=x.shape[3], **window)


@on_images("CONV_3D")
def conv_3d(g: Graph, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Value:
    filters, (image, window) = g.real(w, (4, 3, 0, 1, 2)), _window(g, x, w.shape[:3])
    return g.op("Conv", image, filters, _bias(g, bias, x, w), **window)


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
    strides, kernel = ints(stride_h, stride_w), ints(*w.shape[1:3])
    operands = x, g.real(w, (3, 0, 1, 2)), _bias(g, bias, x, w)
    if shape.data is None:
        return _cropped_transpose_conv(g, operands, g.int64(shape), kernel, strides, padding)
    sizes = ints(*shape.data[1:3])
    # LiteRT requires that the convolution leads back to the input's sizes.
    steps = (sizes - (1 if padding == _SAME else kernel)) // strides
    excess = steps * strides + kernel - sizes
    before = np.maximum(excess, 0) // 2
    after = excess - before
    pads, extra = [*before, *np.maximum(after, 0)], np.maximum(-after, 0)
    return g.op("ConvTranspose", *operands, strides=strides, pads=pads, output_padding=extra)


def _cropped_transpose_conv(
    g: Graph, operands: Sequence[Any], shape: Value, kernel: Array, strides: Array, padding: int
) -> Value:
    """The largest result that the input can have, cut down to a shape that is computed."""
    extra = np.maximum(strides - kernel, 0) if padding == _SAME else strides - 1
    whole = g.op("ConvTranspose", *operands, strides=strides, output_padding=extra)
    sizes, before = g.op("Slice", shape, ints(1), ints(3)), g.value_of(ints(0, 0))
    if padding == _SAME:
        excess = g.op("Sub", _covered(g, sizes, kernel, strides), sizes)
        before = g.op("Div", g.op("Max", excess, ints(0)), ints(2))
    return g.op("Slice", whole, before, g.op("Add", before, sizes), ints(2, 3))


@on_images("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")
def pool_2d(g: Graph, x: Tensor, *, filter_height: int, filter_width: int) -> Value:
    image, window = _window(g, x, (filter_height, filter_width))
    if g.operator.kind == "L2_POOL_2D":
        return g.op("Sqrt", g.op("AveragePool", g.op("Mul", image, image), **window))
    return g.op("MaxPool" if g.operator.kind == "MAX_POOL_2D" else "AveragePool", image, **window)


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
) -> Value | list[Value]:
    def order(x: Tensor, adjoint: bool) -> tuple[int, ...] | None:
        return (*range(x.rank - 2), x.rank - 1, x.rank - 2) if adjoint else None

    if (a.kind, g.result.kind) == ("INT8", "INT32"):
        # This kernel multiplies the codes themselves, with no zero point and no scale.
        codes = g.stored(a, order(a, adj_x)), g.stored(b, order(b, adj_y))
        g.define(g.result, g.op("MatMulInteger", *codes))
        return []
    return g.op("MatMul", g.real(a, order(a, adj_x)), g.real(b, order(b, adj_y)))


@on_images("RESIZE_BILINEAR")
def resize_bilinear(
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
        mode="linear",
        coordinate_transformation_mode="align_corners" if align_corners else centred,
    )


@on_images("RESIZE_NEAREST_NEIGHBOR", numbers=Numbers.STORED)
def resize_nearest(
    g: Graph,
    x: Tensor,
    size: Tensor,
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Value:
    """LiteRT multiplies by old / new in float32. Resize divides, and can be one pixel off."""

    def real(value: Value) -> Value:
        return g.op("Cast", value, to=DataType.FLOAT)

    image = g.value_of(x)
    for axis in (2, 3):
        old, new = g.size(image, axis), g.op("Gather", g.int64(size), np.int64(axis - 2))
        last = g.op("Sub", old, ints(1))
        scale = g.op("Div", real(old), real(new))
        if align_corners:
            steps = real(g.op("Sub", new, ints(1)))
            scale = g.op("Where", g.op("Less", 0.0, steps), g.op("Div", real(last), steps), scale)
        positions = real(g.op("Range", np.int64(0), new, np.int64(1)))
        place = g.op("Mul", g.op("Add", positions, half_pixel_centers / 2), scale)
        nearest = g.op("Floor", place)
        if align_corners:
            rounds_up = g.op("GreaterOrEqual", g.op("Sub", place, nearest), 0.5)
            nearest = g.op("Add", nearest, real(rounds_up))
        sources = g.op("Min", g.op("Cast", nearest, to=DataType.INT64), last)
        image = g.op("Gather", image, sources, axis=axis)
    return image


@on_images("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(
    g: Graph, x: Tensor, *, radius: int, bias: float, alpha: float, beta: float
) -> Value:
    size = 2 * radius + 1
    return g.op("LRN", x, size=size, bias=bias, alpha=alpha * size, beta=beta)
