"""Sums of products with a bias: of real numbers, or of codes as TensorFlow Lite Micro has them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx_ir import Value

from tensorkiln.importers.tflite.file import Tensor
from tensorkiln.importers.tflite.graph import Graph, Order, bias_of
from tensorkiln.importers.tflite.integers import (
    ONE,
    Factor,
    Integers,
    encoded,
    scale_of,
    steps_of,
    zero_of,
)

# The type that the field `quantized_bias_type` has for int32.
_INT32 = 2


def has_integer_kernel(g: Graph, x: Tensor, w: Tensor, bias: Tensor | None, channels: int) -> bool:
    """`channels` is the weights' axis of output channels."""
    weights, y = w.quantization, g.result
    if x.kind not in ("INT8", "INT16") or y.kind != x.kind or weights is None:
        return False
    by_channel = w.is_per_tensor or (weights.axis == channels and len(set(weights.zero_point)) == 1)
    has_whole_bias = bias is None or bias.dtype.kind == "i"
    is_signed = w.kind in ("INT2", "INT4", "INT8", x.kind)
    return x.is_per_tensor and y.is_per_tensor and is_signed and by_channel and has_whole_bias


def product(
    g: Graph,
    kind: str,
    rows: Value,
    x: Tensor,
    w: Tensor,
    order: Order | None,
    bias: Tensor | None,
    **geometry: Any,
) -> Value:
    """`rows` are the stored elements of `x`, and `order` is the one that `kind` wants of `w`."""
    if not g.raw:
        scaled = bias_of(bias, x, w)
        operands = g.dequantized(rows, x, g.order), g.real(w, order)
        if kind != "MatMul":
            return g.op(kind, *operands, scaled and g.real(scaled), **geometry)
        y = g.op(kind, *operands)
        return y if scaled is None else g.op("Add", y, g.real(scaled))
    assert w.quantization is not None
    scales = np.reshape(w.quantization.scale, () if w.is_per_tensor else _by_channel(kind))
    factor = scale_of(x) * scales / scale_of(g.result)
    steps = Integers(g, rows, x.dtype).centered(zero_of(x))
    is_wide = _has_wide_sums(g, x, bias)
    total = sum_of_products(g, kind, steps, w, order, bias, is_wide, **geometry)
    return encoded(g, total, Factor.of(factor, 1 if is_wide else 2)).in_graph


def _has_wide_sums(g: Graph, x: Tensor, bias: Tensor | None) -> bool:
    if x.kind != "INT16" or g.operator.kind not in ("CONV_2D", "FULLY_CONNECTED"):
        return x.kind == "INT16"
    return bias.kind != "INT32" if bias else g.operator.options.get("quantized_bias_type") != _INT32


def sum_of_products(
    g: Graph,
    kind: str,
    steps: Integers,
    w: Tensor,
    order: Order | None,
    bias: Tensor | None,
    is_wide: bool,
    **geometry: Any,
) -> Integers:
    """A wide sum has 64 bits, unless the weights show that 32 will do."""
    dtype = np.int64 if is_wide and _may_overflow(g, w, bias) else np.int32
    weights = steps_of(g, w, order or tuple(range(w.rank))).cast(dtype)
    total = steps.cast(dtype).own_op(f"Integer{kind}", weights, **geometry)
    if bias is None:
        return total
    return total + Integers(g, g.stored(bias), bias.dtype).reshaped(*_by_channel(kind)).cast(dtype)


def _by_channel(kind: str) -> tuple[int, ...]:
    """The shape in which a vector broadcasts along the result's channels."""
    return (-1,) if kind == "MatMul" else (-1, 1, 1)


def _may_overflow(g: Graph, w: Tensor, bias: Tensor | None) -> bool:
    offsets: ArrayLike | None = 0 if bias is None else bias.data
    if w.data is None or offsets is None or g.operator.kind == "BATCH_MATMUL":
        return True
    channels = 3 if g.operator.kind == "DEPTHWISE_CONV_2D" else 0
    magnitudes = np.abs(np.moveaxis(w.data, channels, 0).astype(np.int32) - zero_of(w))
    largest = magnitudes.reshape(len(magnitudes), -1).sum(1, np.float64).max(initial=0)
    return bool(largest * 2**15 + np.abs(np.asarray(offsets, np.float64)).max(initial=0) > ONE)
