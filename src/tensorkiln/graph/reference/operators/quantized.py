"""The standard quantized operators. Sums of products are exact."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx

from tensorkiln.dtypes import Array
from tensorkiln.graph.reference.arithmetic import (
    along,
    convert,
    is_half,
    is_integer,
    numpy_type,
)
from tensorkiln.graph.reference.operators.elementwise import cast
from tensorkiln.graph.reference.operators.windows import conv
from tensorkiln.graph.reference.registry import MICROSOFT, operator


def _spread(values: Array, x: Array, axis: int, block_size: int) -> Array:
    """A scale or a zero point of a tensor, an axis or blocks, shaped to broadcast over `x`."""
    if values.size == 1:
        return values.reshape(())
    if block_size:
        return values.take(np.arange(x.shape[axis]) // block_size, axis)
    return along(values, axis, x.ndim)


def centered(x: Array, zero: Array | None) -> Array:
    """`x - zero` in float64, which holds any sum of such products exactly and has a fast matmul."""
    wide = x.astype(np.float64)
    return wide if zero is None else wide - zero.astype(np.float64)


def wrapped(total: Array) -> Array:
    """An exact sum as the 32-bit accumulator would hold it."""
    return np.asarray(total).astype(np.int64).astype(np.int32)


def rounded(steps: Array, zero: Array | None, dtype: np.dtype[Any]) -> Array:
    """Round half to even, move to the zero point, and saturate. NaN counts as 0."""
    whole = np.nan_to_num(np.rint(steps).astype(np.float64))
    return convert(whole if zero is None else whole + zero.astype(np.float64), dtype)


def per_row(values: Array | None, a: Array) -> Any:
    return values[:, None] if values is not None and values.ndim == 1 and a.ndim > 1 else values


@operator("QuantizeLinear", widens=False)
@operator("QuantizeLinear", domain=MICROSOFT, widens=False)
def quantize(
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Any:
    dtype = numpy_type(output_dtype or onnx.TensorProto.UINT8) if zero is None else zero.dtype
    own = scale.dtype if scale.dtype.kind == "f" or is_half(scale) else np.dtype(np.float32)
    working = numpy_type(precision) if precision else own
    steps = x.astype(working) / _spread(scale, x, axis, block_size).astype(working)
    zero = None if zero is None else _spread(zero, x, axis, block_size)
    if is_integer(dtype):
        return rounded(steps, zero, dtype)
    steps = np.asarray(steps, np.float32)
    if zero is not None and zero.astype(np.float32).any():  # adding 0 would lose the sign of -0
        steps = steps + zero.astype(np.float32)
    return cast(steps, to=onnx.helper.np_dtype_to_tensor_dtype(dtype), saturate=saturate)


@operator("DequantizeLinear", widens=False)
@operator("DequantizeLinear", domain=MICROSOFT, widens=False)
def dequantize(
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Any:
    steps = x.astype(np.float32)
    if zero is not None:
        steps = steps - _spread(zero, x, axis, block_size).astype(np.float32)
    y = steps * _spread(scale, x, axis, block_size).astype(np.float32)
    return y.astype(numpy_type(output_dtype) if output_dtype else scale.dtype, copy=False)


@operator("DynamicQuantizeLinear", widens=False)
def dynamic_quantize(x: Array) -> tuple[Array, Array, Array]:
    low, high = x.min(initial=0), x.max(initial=0)
    scale = np.asarray((high - low) / 255 if high != low else 1, np.float32)
    zero = rounded(-low / scale, None, np.dtype(np.uint8))
    return quantize(x, scale, zero), scale, zero


@operator("MatMulInteger")
def matmul_integer(
    a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None
) -> Array:
    return wrapped(centered(a, per_row(a_zero, a)) @ centered(b, b_zero))


@operator("QLinearMatMul")
def qlinear_matmul(
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    y_scale: Array,
    y_zero: Array,
) -> Any:
    total = (centered(a, per_row(a_zero, a)) @ centered(b, b_zero)).astype(np.float32)
    steps = total * (per_row(a_scale, a) * b_scale / per_row(y_scale, a))
    if is_integer(y_zero.dtype):
        return rounded(steps, per_row(y_zero, a), y_zero.dtype)
    return quantize(steps, np.ones((), np.float32), y_zero)


@operator("ConvInteger")
def conv_integer(
    x: Array, w: Array, x_zero: Array | None = None, w_zero: Array | None = None, **options: Any
) -> Array:
    w_zero = None if w_zero is None else along(w_zero, 0, w.ndim)
    return wrapped(conv(centered(x, x_zero), centered(w, w_zero), **options))


@operator("QLinearConv")
def qlinear_conv(
    x: Array,
    x_scale: Array,
    x_zero: Array,
    w: Array,
    w_scale: Array,
    w_zero: Array,
    y_scale: Array,
    y_zero: Array,
    bias: Array | None = None,
    **options: Any,
) -> Any:
    total = conv_integer(x, w, x_zero, w_zero, **options)
    if bias is not None:
        total = total + along(bias, 1, x.ndim)
    factor = along(np.asarray(x_scale * w_scale / y_scale), 1, x.ndim)
    return rounded(total.astype(np.float32) * factor, y_zero, y_zero.dtype)
