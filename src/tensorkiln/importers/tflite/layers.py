"""Convolutions, pools, dense layers and resizing."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx_ir import DataType, Value

from tensorkiln.dtypes import Array
from tensorkiln.errors import UnsupportedError
from tensorkiln.importers.tflite.file import Tensor
from tensorkiln.importers.tflite.graph import Graph, ints
from tensorkiln.importers.tflite.integers import Integers, codes_of, encoded, zero_of
from tensorkiln.importers.tflite.products import has_integer_kernel, product
from tensorkiln.importers.tflite.registry import Channels, Decorated, Numbers, kernel, translates

_SAME = 0

on_images = functools.partial(translates, channels=Channels.FIRST)


def _window(g: Graph, x: Tensor, kernel: Sequence[int]) -> tuple[Value, dict[str, Any]]:
    """The stored input that a window slides over, and the attributes that say how."""
    options, letters = g.operator.options, "dhw"[-len(kernel) :]
    strides = np.array([options[f"stride_{letter}"] for letter in letters])
    dilations = np.array([options.get(f"dilation_{letter}_factor", 1) for letter in letters])
    spans = (ints(*kernel) - 1) * dilations + 1
    window: dict[str, Any] = {"kernel_shape": kernel, "strides": strides}
    if dilations.max() > 1:
        window["dilations"] = dilations
    stored = g.stored(x, g.order)
    if options["padding"] != _SAME or max(kernel) == 1:
        return stored, window
    # Runtimes refuse or misread automatic padding with dilations, or with gaps between windows.
    if dilations.max() == 1 and (spans >= strides).all():
        return stored, window | {"auto_pad": "SAME_UPPER"}
    if ((strides == 1) | (spans == 1)).all():
        return stored, window | {"pads": [*(spans - 1) // 2, *spans // 2]}
    axes = ints(*range(2, 2 + len(kernel)))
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
    return stored, window


def _covered(g: Graph, sizes: Value, spans: Array, strides: Array) -> Value:
    """From the start of the first window to the end of the last, under SAME padding."""
    steps = g.op("Div", g.op("Sub", sizes, ints(1)), ints(*strides))
    return g.op("Add", g.op("Mul", steps, ints(*strides)), ints(*spans))


def _in_integers(
    kind: str, *, data: int = 0, channels: int = 0
) -> Callable[[Decorated], Decorated]:
    """The same translation is the kernel, where `product` has one for its tensors."""

    def register(function: Decorated) -> Decorated:
        @kernel(kind, types=None)
        @functools.wraps(function)
        def if_possible(g: Graph, *inputs: Any, **options: Any) -> Any:
            bias = next(iter(inputs[max(data, 1) + 1 :]), None)
            is_possible = has_integer_kernel(g, inputs[data], inputs[1], bias, channels)
            return function(g, *inputs, **options) if is_possible else None

        return function

    return register


@_in_integers("CONV_2D")
@on_images("CONV_2D")
def conv_2d(g: Graph, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Value:
    (image, window), groups = _window(g, x, w.shape[1:3]), x.shape[3] // w.shape[3]
    return product(g, "Conv", image, x, w, g.order, bias, group=groups, **window)


@_in_integers("DEPTHWISE_CONV_2D", channels=3)
@on_images("DEPTHWISE_CONV_2D")
def depthwise_conv_2d(g: Graph, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Value:
    image, window = _window(g, x, w.shape[1:3])
    return product(g, "Conv", image, x, w, (3, 0, 1, 2), bias, group=x.shape[3], **window)


@on_images("CONV_3D")
def conv_3d(g: Graph, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Value:
    image, window = _window(g, x, w.shape[:3])
    return product(g, "Conv", image, x, w, (4, 3, 0, 1, 2), bias, **window)


@_in_integers("TRANSPOSE_CONV", data=2)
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
    operands = g.stored(x, g.order), x, w, (3, 0, 1, 2), bias
    spread = functools.partial(product, g, "ConvTranspose", *operands, strides=strides)
    if shape.data is None:
        return _cropped_transpose_conv(g, spread, g.int64(shape), kernel, strides, padding)
    sizes = ints(*shape.data[1:3])
    # LiteRT requires that the convolution leads back to the input's sizes.
    steps = (sizes - (1 if padding == _SAME else kernel)) // strides
    excess = steps * strides + kernel - sizes
    before = np.maximum(excess, 0) // 2
    after = excess - before
    pads, extra = [*before, *np.maximum(after, 0)], np.maximum(-after, 0)
    return spread(pads=pads, output_padding=extra)


@on_images("Convolution2DTransposeBias")
def mediapipe_transpose_conv(
    g: Graph, x: Tensor, w: Tensor, bias: Tensor, *, custom_options: Sequence[int]
) -> Value:
    """MediaPipe's. Its options are a C struct, in which 1 stands for SAME."""
    padding, *strides = np.frombuffer(bytes(custom_options), "<i4", 3)
    strides, pads = strides[::-1], ints(0, 0)
    if padding == 1:
        pads = np.maximum(ints(*w.shape[1:3]) - 1 - (ints(*x.shape[1:3]) - 1) % strides, 0)
    operands = g.stored(x, g.order), x, w, (3, 0, 1, 2), bias
    return product(
        g, "ConvTranspose", *operands, strides=strides, pads=[*pads // 2, *pads - pads // 2]
    )


def _cropped_transpose_conv(
    g: Graph,
    spread: Callable[..., Value],
    shape: Value,
    kernel: Array,
    strides: Array,
    padding: int,
) -> Value:
    """The largest result that the input can have, cut down to a shape that is computed."""
    extra = np.maximum(strides - kernel, 0) if padding == _SAME else strides - 1
    whole = spread(output_padding=extra)
    sizes, before = g.op("Slice", shape, ints(1), ints(3)), g.value_of(ints(0, 0))
    if padding == _SAME:
        excess = g.op("Sub", _covered(g, sizes, kernel, strides), sizes)
        before = g.op("Div", g.op("Max", excess, ints(0)), ints(2))
    return g.op("Slice", whole, before, g.op("Add", before, sizes), ints(2, 3))


@on_images("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")
def pool_2d(g: Graph, x: Tensor, *, filter_height: int, filter_width: int) -> Value:
    stored, window = _window(g, x, (filter_height, filter_width))
    image = g.dequantized(stored, x, g.order)
    if g.operator.kind == "L2_POOL_2D":
        return g.op("Sqrt", g.op("AveragePool", g.op("Mul", image, image), **window))
    return g.op("MaxPool" if g.operator.kind == "MAX_POOL_2D" else "AveragePool", image, **window)


@kernel("AVERAGE_POOL_2D", "MAX_POOL_2D")
def integer_pool(g: Graph, x: Tensor, *, filter_height: int, filter_width: int) -> Integers | None:
    """The codes themselves are averaged, so their sign decides a tie."""
    if x.quantization != g.result.quantization:
        return None
    stored, window = _window(g, x, (filter_height, filter_width))
    codes = Integers(g, stored, x.dtype)
    if g.operator.kind == "MAX_POOL_2D":
        largest = codes.own_op("IntegerMaxPool", **window)
        is_activated = g.operator.options.get("fused_activation_function")
        return encoded(g, largest.centered(zero_of(x))) if is_activated else largest
    mean = codes.centered().own_op("IntegerAveragePool", bits=8 * x.dtype.itemsize, **window)
    return encoded(g, mean - zero_of(x))


@_in_integers("FULLY_CONNECTED")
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
    return product(g, "MatMul", rows, x, w, (1, 0), bias)


@_in_integers("BATCH_MATMUL", channels=-1)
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
    if g.raw:
        return product(g, "MatMul", g.stored(a, order(a, adj_x)), a, b, order(b, adj_y), None)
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


@kernel("RESIZE_BILINEAR", types=("INT8",), operands=1)
def integer_bilinear(
    g: Graph,
    x: Tensor,
    size: Tensor,
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Integers | None:
    """Positions have 10 bits after the point."""
    if x.quantization != g.result.quantization:
        return None
    image = codes_of(g, x)

    def neighbours(axis: int) -> list[tuple[Integers, Integers]]:
        old = image.op("Shape", to=np.int64).op("Gather", axis)
        new = Integers(g, g.int64(size), old.dtype).op("Gather", axis - 2)
        ends = (new > 1).cast(np.int64) if align_corners else 0
        scale = (((old - ends) << 10) + (new - ends) / 2) / (new - ends)
        places = Integers.of(g, 0, np.int64).op("Range", new, 1) * scale
        places = places + scale / 2 - 2**9 if half_pixel_centers else places
        before = (places / 2**10).maximum(0)
        after = ((places + 2**10 - 1) / 2**10).minimum(old - 1)
        share = (places - (before << 10)).cast(np.int32).reshaped(-1, *[1] * (3 - axis))
        return [(before.minimum(old - 1), 2**10 - share), (after, share)]

    rows, columns = neighbours(2), neighbours(3)
    terms = (
        image.op("Gather", row, axis=2).op("Gather", column, axis=3).centered() * down * across
        for row, down in rows
        for column, across in columns
    )
    return encoded(g, functools.reduce(operator.add, terms).shifted_to_nearest(20) - zero_of(x))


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
