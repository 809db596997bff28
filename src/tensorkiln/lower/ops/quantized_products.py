"""Products and convolutions of quantized tensors. Sums of integers are exact, in 32 bits."""

from __future__ import annotations

from typing import Any

from tensorkiln import te
from tensorkiln.dtypes import FLOAT32, INT32, DType
from tensorkiln.errors import ModelError
from tensorkiln.graph.traits import Trait
from tensorkiln.lower.ops.axes import require_rank, scalar
from tensorkiln.lower.ops.broadcasting import elementwise, plus, require_broadcast
from tensorkiln.lower.ops.casting import real
from tensorkiln.lower.ops.convolution import conv, with_bias
from tensorkiln.lower.ops.movement import transpose
from tensorkiln.lower.ops.products import matmul
from tensorkiln.lower.ops.quantization import decoded, dynamic_quantize, rounded
from tensorkiln.lower.ops.registry import MICROSOFT, operator
from tensorkiln.te import Expr, Tensor

_NO_OFFSET = te.constant(0, INT32)


def _along(values: Tensor | None, axis: int, x: Tensor) -> Tensor:
    """A scale or zero point that broadcasts to `x`. A vector runs along `axis`."""
    if values is None:
        return _NO_OFFSET
    if values.size == 1:
        return te.compute((), lambda: scalar(values, "a scale or zero point"))
    spread = values
    if values.rank == 1 and x.rank > 1:
        ones = [1] * (x.rank - 1 - axis % x.rank)
        spread = te.compute((values.size, *ones), lambda i, *_: values[i])
    require_broadcast(spread, x.shape, "a scale or zero point")
    return spread


def _centered(x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    dtype = FLOAT32 if x.dtype.is_float else INT32
    return elementwise(
        lambda code, offset: te.cast(code, dtype) - te.cast(offset, dtype), x, _along(zero, axis, x)
    )


def _requantized(total: Tensor, factor: Tensor, zero: Tensor, dtype: DType) -> Tensor:
    return elementwise(lambda t, f, z: rounded(decoded(t) * f, z, dtype), total, factor, zero)


def _ratio(a: Expr, b: Expr, y: Expr) -> Expr:
    return real(a) * real(b) / real(y)


@operator("MatMulInteger", traits=Trait.QUANTIZED)
@operator(MICROSOFT, "MatMulInteger16", traits=Trait.QUANTIZED)
def matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return matmul(_centered(a, a_zero, -2), _centered(b, b_zero, -1))


@operator("QLinearMatMul", widens=False, traits=Trait.QUANTIZES)
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    left, right = _centered(a, a_zero, -2), _centered(b, b_zero, -1)
    if left.dtype is not right.dtype:
        left, right = elementwise(real, left), elementwise(real, right)
    total = matmul(left, right)
    scales = _along(a_scale, -2, total), _along(b_scale, -1, total), _along(y_scale, -2, total)
    factor = elementwise(_ratio, *scales)
    return _requantized(total, factor, _along(y_zero, -2, total), y_zero.dtype)


@operator("ConvInteger", traits=Trait.QUANTIZED)
def conv_integer(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    **geometry: Any,
) -> Tensor:
    return conv(_centered(x, x_zero, 1), _centered(w, w_zero, 0), **geometry)


@operator("QLinearConv", traits=Trait.QUANTIZES)
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    **geometry: Any,
) -> Tensor:
    total = with_bias(conv_integer(x, w, x_zero, w_zero, **geometry), bias)
    step = scalar(x_scale, "the input's scale")
    scales = _along(w_scale, 1, total), _along(y_scale, 1, total)
    factor = elementwise(lambda weight, result: _ratio(step, weight, result), *scales)
    return _requantized(total, factor, _along(y_zero, 1, total), y_zero.dtype)


@operator(MICROSOFT, "QGemm", traits=Trait.QUANTIZES)
def qgemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None = None,
    b: Tensor | None = None,
    b_scale: Tensor | None = None,
    b_zero: Tensor | None = None,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Tensor:
    if b is None or b_scale is None:
        raise ModelError("B or its scale is missing")
    require_rank(a, 2, "A")
    require_rank(b, 2, "B")
    left, right = transpose(a) if transA else a, transpose(b) if transB else b
    total = plus(matmul_integer(left, right, a_zero, b_zero), c)
    step = alpha * scalar(a_scale, "the scale of A")
    factor = elementwise(lambda column: step * column, _along(b_scale, -1, total))
    if y_scale is None:
        return elementwise(lambda t, f: decoded(t) * f, total, factor)
    factor = elementwise(lambda f: f / scalar(y_scale, "the result's scale"), factor)
    return _requantized(total, factor, _along(y_zero, -1, total), (y_zero or a).dtype)


@operator(MICROSOFT, "MatMulIntegerToFloat", traits=Trait.QUANTIZED)
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    total = matmul_integer(a, b, a_zero, b_zero)
    scales = _along(a_scale, -1, total), _along(b_scale, -1, total)
    return plus(elementwise(lambda t, p, q: decoded(t) * (p * q), total, *scales), bias)


@operator(MICROSOFT, "DynamicQuantizeMatMul", traits=Trait.QUANTIZES)
def dynamic_quantize_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    codes, a_scale, a_zero = dynamic_quantize(a)
    return matmul_integer_to_float(codes, b, a_scale, b_scale, a_zero, b_zero, bias)
