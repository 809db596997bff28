"""Between real numbers and their quantized codes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tensorkiln import dtypes, te
from tensorkiln.dtypes import FLOAT8E8M0, FLOAT32, INT32, INT64, UINT8, DType
from tensorkiln.graph.traits import Trait
from tensorkiln.lower.ops.axes import put, require_rank, resolve
from tensorkiln.lower.ops.broadcasting import elementwise
from tensorkiln.lower.ops.casting import convert, real
from tensorkiln.lower.ops.registry import MICROSOFT, operator
from tensorkiln.te import Expr, Operand, Tensor, fixed
from tensorkiln.te.tensor import Constant


def decoded(code: Expr, zero: Operand = 0) -> Expr:
    """The steps from the zero point to a code, as a float."""
    exact = code.dtype.bits < 32 or te.cast(zero, INT32) is te.const(0, INT32)
    if code.dtype.is_float or not exact:
        return real(code) - real(zero)
    return fixed.decode(te.cast(code, INT32) - te.cast(zero, INT32))


def rounded(steps: Expr, zero: Operand, dtype: DType, saturate: bool = True) -> Expr:
    """Round half to even, move to the zero point, and saturate. An integer's NaN is that point."""
    if dtype.is_float:
        # Adding 0 would lose the sign of -0.
        moved = te.where(te.equal(real(zero), 0), real(steps), real(steps) + real(zero))
        return convert(moved, dtype, saturate)
    if dtype.bits < 32:
        exact = steps if steps.dtype is FLOAT32 else te.rint(steps)
        return fixed.saturate(fixed.encode(exact, zero), dtype)
    whole, offset = te.cast(te.rint(steps), INT64), te.cast(zero, INT64)
    return te.cast(te.clamp(whole, dtype.lowest - offset, dtype.highest - offset) + offset, dtype)


def _spread(
    values: Tensor | None, x: Tensor, axis: int, block_size: int, what: str
) -> Callable[[Sequence[Expr]], Operand]:
    """The scale or zero point for each element: one for all, for an axis, or for each block."""
    te.require(block_size >= 0, "block_size cannot be negative")
    if values is None or values.size == 1:
        return lambda _: 0 if values is None else values[(0,) * values.rank]
    element = _varying(values, x, axis, block_size, what)
    if isinstance(values, Constant) and len(distinct := np.unique(values.array)) == 1:
        return lambda _: Constant(distinct)[0]
    return element


def _varying(
    values: Tensor, x: Tensor, axis: int, block_size: int, what: str
) -> Callable[[Sequence[Expr]], Operand]:
    axis = resolve(axis, x.rank)
    if not block_size:
        require_rank(values, 1, what)
        te.require_equal(values.size, x.shape[axis], f"the sizes of {what} and of axis {axis}")
        return lambda i: values[i[axis]]
    require_rank(values, x.rank, what)
    blocks = put(x.shape, axis, te.ceildiv(x.shape[axis], block_size))
    for have, want in zip(values.shape, blocks, strict=True):
        te.require_equal(have, want, f"the sizes of {what} and of the blocks")
    return lambda i: values[put(i, axis, i[axis] // block_size)]


@operator("QuantizeLinear", widens=False, traits=Trait.QUANTIZES)
@operator(MICROSOFT, "QuantizeLinear", widens=False, traits=Trait.QUANTIZES)
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: bool = True,
    precision: int = 0,
) -> Tensor:
    dtype = dtypes.from_onnx(output_dtype) if output_dtype else zero.dtype if zero else UINT8
    te.require(zero is None or zero.dtype is dtype, "output_dtype must be the zero point's type")
    own = scale.dtype if scale.dtype.is_float and scale.dtype is not FLOAT8E8M0 else FLOAT32
    working = dtypes.from_onnx(precision) if precision else own
    te.require(working.is_float, f"precision must be a floating-point type, not {working}")
    scale_at = _spread(scale, x, axis, block_size, "the scale")
    zero_at = _spread(zero, x, axis, block_size, "the zero point")

    def element(*i: Expr) -> Expr:
        steps = te.cast(x[i], working) / te.cast(scale_at(i), working)
        return rounded(te.cast(steps, working.wide), zero_at(i), dtype, saturate)

    return te.compute(x.shape, element)


@operator("DequantizeLinear", widens=False, traits=Trait.QUANTIZED)
@operator(MICROSOFT, "DequantizeLinear", widens=False, traits=Trait.QUANTIZED)
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = dtypes.from_onnx(output_dtype) if output_dtype else scale.dtype
    scale_at = _spread(scale, x, axis, block_size, "the scale")
    zero_at = _spread(zero, x, axis, block_size, "the zero point")
    return te.compute(
        x.shape, lambda *i: te.cast(decoded(x[i], zero_at(i)) * real(scale_at(i)), dtype)
    )


@operator("DynamicQuantizeLinear", traits=Trait.QUANTIZES)
def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    axes = [te.reduce_axis(size) for size in x.shape]
    low = te.compute((), lambda: te.minimum(te.min(x[axes], axes), 0))
    high = te.compute((), lambda: te.maximum(te.max(x[axes], axes), 0))
    scale = elementwise(lambda a, b: te.where(te.equal(a, b), 1, (b - a) / 255), low, high)
    zero = elementwise(lambda least, step: rounded(-least / step, 0, UINT8), low, scale)
    return quantize(x, scale, zero), scale, zero
