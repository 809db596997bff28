"""Simulated quantization, as pairs of QuantizeLinear and DequantizeLinear."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tensorkiln.errors import UnsupportedError
from tensorkiln.importers.pytorch.registry import aten
from tensorkiln.importers.pytorch.values import (
    FLOAT,
    Number,
    Type,
    Value,
    along,
    building,
    op,
    reshape,
    tensor,
)

# Each integer type, the narrowest first, with the opset from which it can be quantized to.
_STORAGE = {
    ir.DataType.UINT4: 21,
    ir.DataType.INT4: 21,
    ir.DataType.UINT8: 10,
    ir.DataType.INT8: 10,
    ir.DataType.UINT16: 21,
    ir.DataType.INT16: 21,
}


def _storage(lowest: int, highest: int) -> Type:
    """Four bits are used only for their whole range, as fewer runtimes have them."""
    for dtype, since in _STORAGE.items():
        is_exact = (dtype.min, dtype.max) == (lowest, highest)
        fits = dtype.bitwidth > 4 and dtype.min <= lowest and highest <= dtype.max
        if (is_exact or fits) and op.opset >= since:
            return dtype
    raise UnsupportedError(f"opset {op.opset} cannot quantize to the range {lowest}..{highest}")


def _narrowed(zero_point: Number, dtype: Type) -> Value:
    known = zero_point.constant if isinstance(zero_point, Value) else zero_point
    return tensor(zero_point if known is None else np.rint(known).astype(np.int64), dtype)


@aten("fake_quantize_per_tensor_affine", "fake_quantize_per_channel_affine", folds=False)
def fake_quantize(
    x: Value,
    scale: Number,
    zero_point: Number,
    quant_min: int,
    quant_max: int,
    axis: int | None = None,
) -> Value:
    dtype = _storage(quant_min, quant_max)
    step, zero = tensor(scale, FLOAT), _narrowed(zero_point, dtype)
    if axis is None:
        step, zero = reshape(step, []), reshape(zero, [])
    x = x.to(FLOAT)
    if (dtype.min, dtype.max) != (quant_min, quant_max):
        x = _limited(x, step, zero, (quant_min, quant_max), axis)
    stored = op.QuantizeLinear(x, step, zero, axis=axis)
    return op.DequantizeLinear(stored, step, zero, axis=axis)


def _limited(x: Value, step: Value, zero: Value, ends: tuple[int, int], axis: int | None) -> Value:
    """Clamped to a range of integers that is less than their type's."""
    if axis is not None:
        step, zero = (along(each, axis % x.rank, x.rank) for each in (step, zero))
    if step.constant is None or zero.constant is None:
        low, high = ((end - zero.to(FLOAT)) * step for end in ends)
        return op.Min(op.Max(x, low), high)
    limits = [(end - zero.constant.astype(np.float32)) * step.constant for end in ends]
    if x.constant is not None:
        return building.get().constant(np.asarray(np.clip(x.constant, *limits)), x.onnx.name)
    return op.Clip(x, *limits) if axis is None else op.Min(op.Max(x, limits[0]), limits[1])


@aten("fake_quantize_per_tensor_affine_cachemask", folds=False)
@aten("fake_quantize_per_channel_affine_cachemask", folds=False)
def fake_quantize_with_mask(
    x: Value,
    scale: Number,
    zero_point: Number,
    quant_min: int,
    quant_max: int,
    axis: int | None = None,
) -> list[Value | None]:
    """The mask serves only the gradient."""
    return [fake_quantize(x, scale, zero_point, quant_min, quant_max, axis), None]
