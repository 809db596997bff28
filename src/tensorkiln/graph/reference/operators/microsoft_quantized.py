"""The operators that ONNX Runtime's quantizers write, other than attention."""

from __future__ import annotations

from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.graph.reference.arithmetic import (
    as_matrix,
    sigmoid,
    softmax,
)
from tensorkiln.graph.reference.operators.elementwise import leaky_relu
from tensorkiln.graph.reference.operators.microsoft_fused import embed_layer_normalization
from tensorkiln.graph.reference.operators.quantized import (
    dequantize,
    dynamic_quantize,
    matmul_integer,
    quantize,
    rounded,
)
from tensorkiln.graph.reference.operators.recurrent import lstm
from tensorkiln.graph.reference.operators.windows import average_pool, global_average_pool
from tensorkiln.graph.reference.registry import MICROSOFT, operator


def _requantized(y: Array, like: Array, scale: Array, zero: Array | None = None) -> Any:
    return quantize(y, scale, np.zeros((), like.dtype) if zero is None else zero)


def _define_qlinear(op_type: str, operands: int, function: Callable[..., Any]) -> None:
    """An operator whose operands, and then result, each come with a scale and a zero point."""

    @operator(op_type, domain=MICROSOFT)
    def qlinear(*inputs: Any, **attributes: Any) -> Any:
        reals = (dequantize(*inputs[3 * i : 3 * i + 3]) for i in range(operands))
        return _requantized(function(*reals, **attributes), inputs[0], *inputs[3 * operands :])


def _in_either_layout(pool: Callable[..., Any]) -> Callable[..., Any]:
    def pooled(x: Array, *, channels_last: int = 0, **options: Any) -> Any:
        channels = -1 if channels_last else 1
        return np.moveaxis(pool(np.moveaxis(x, channels, 1), **options), 1, channels)

    return pooled


def _softmax(x: Array, *, opset: int, axis: int = -1) -> Any:
    return softmax(x, axis) if opset >= 13 else softmax(as_matrix(x, axis)).reshape(x.shape)


_define_qlinear("QLinearAdd", 2, np.add)
_define_qlinear("QLinearMul", 2, np.multiply)
_define_qlinear("QLinearSigmoid", 1, sigmoid)
_define_qlinear("QLinearLeakyRelu", 1, leaky_relu)
_define_qlinear("QLinearSoftmax", 1, _softmax)
_define_qlinear("QLinearAveragePool", 1, _in_either_layout(average_pool))
_define_qlinear("QLinearGlobalAveragePool", 1, _in_either_layout(global_average_pool))


@operator("QLinearConcat", domain=MICROSOFT)
def qlinear_concat(scale: Array, zero: Array, *inputs: Array, axis: int) -> Any:
    parts = [dequantize(*inputs[i : i + 3]) for i in range(0, len(inputs), 3)]
    return _requantized(np.concatenate(parts, axis), inputs[0], scale, zero)


@operator("QLinearWhere", domain=MICROSOFT)
def qlinear_where(condition: Array, *inputs: Array) -> Any:
    chosen = np.where(condition, dequantize(*inputs[:3]), dequantize(*inputs[3:6]))
    return _requantized(chosen, inputs[0], *inputs[6:])


@operator("QGemm", domain=MICROSOFT)
def qgemm(
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    c: Array | None = None,
    y_scale: Array | None = None,
    y_zero: Array | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    total = matmul_integer(a.T if transA else a, b.T if transB else b, a_zero, b_zero)
    real = (total if c is None else total + c).astype(np.float32)
    if y_scale is None:
        return real * (alpha * a_scale * b_scale)
    dtype = a.dtype if y_zero is None else y_zero.dtype
    return rounded(real * (alpha * a_scale * b_scale / y_scale), y_zero, dtype)


@operator("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    a_zero: Array | None = None,
    b_zero: Array | None = None,
    bias: Array | None = None,
) -> Any:
    y = matmul_integer(a, b, a_zero, b_zero).astype(np.float32) * (a_scale * b_scale)
    return y if bias is None else y + bias


@operator("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    a: Array, b: Array, b_scale: Array, b_zero: Array | None = None, bias: Array | None = None
) -> Any:
    steps, a_scale, a_zero = dynamic_quantize(a)
    return matmul_integer_to_float(steps, b, a_scale, b_scale, a_zero, b_zero, bias)


def fields(packed: Array, bits: int) -> Array:
    """The codes in each row of bytes, the low bits first."""
    shifted = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)
    return (shifted & ((1 << bits) - 1)).reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)


@operator("GatherBlockQuantized", domain=MICROSOFT, widens=False)
def gather_block_quantized(
    data: Array,
    indices: Array,
    scales: Array,
    zeros: Array | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Any:
    """An index that is out of range gives zeros."""
    size = data.shape[gather_axis]
    if data.dtype == np.uint8:
        data = fields(data, bits)
        zeros = np.full(scales.shape, 1 << (bits - 1)) if zeros is None else fields(zeros, bits)
    length = data.shape[quantize_axis]
    blocks = np.arange(length) // (block_size or length)
    table = data.astype(np.float32)
    if zeros is not None:
        zeros = zeros[..., : scales.shape[-1]]
        table -= zeros.astype(np.float32).take(blocks, quantize_axis)
    table *= scales.astype(np.float32).take(blocks, quantize_axis)
    table = np.insert(table, size, 0, gather_axis)
    rows = np.where((-size <= indices) & (indices < size), indices % size, size)
    return table.take(rows, gather_axis).astype(scales.dtype)


@operator("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    a: Array,
    b: Array,
    scales: Array,
    zeros: Array | None = None,
    blocks: Array | None = None,
    bias: Array | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Any:
    def unpacked(packed: Array) -> Array:
        return fields(packed.reshape(N, -1), bits)

    if weight_prepacked or bits not in (2, 4, 8):
        raise NotImplementedError("its weights must have 2, 4 or 8 bits, in the portable packing")
    blocks = np.arange(K) // block_size if blocks is None else blocks[:K]
    weights = unpacked(b)[:, :K].astype(a.dtype)
    if zeros is None:
        weights -= 1 << (bits - 1)
    else:
        weights -= (unpacked(zeros) if zeros.dtype == np.uint8 else zeros.reshape(N, -1))[:, blocks]
    weights *= scales.reshape(N, -1)[:, blocks]
    return a @ weights.T if bias is None else a @ weights.T + bias


@operator("MatMulBnb4", domain=MICROSOFT)
def matmul_bnb4(
    a: Array,
    b: Array,
    absmax: Array,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Any:
    if not transB:
        raise NotImplementedError("without transB it is for training")
    codes = np.stack([b >> 4, b & 15], axis=-1).ravel()[: N * K]
    if quant_type:
        # Quantiles of the normal distribution, 7 below zero and 8 above.
        quantile, top = NormalDist().inv_cdf, 0.9677083
        below = [-quantile(p) for p in np.linspace(top, 0.5, 8)[:-1]]
        levels = np.array([*below, *map(quantile, np.linspace(0.5, top, 9))]) / quantile(top)
    else:
        levels = np.outer([1, -1], [0, 0.0625, 8, 12, 4, 6, 2, 3]).ravel() / 12
    scales = absmax.ravel()[np.arange(N * K) // block_size]
    weights = (levels.astype(a.dtype)[codes] * scales).reshape(N, K)
    return a @ weights.T


@operator("QEmbedLayerNormalization", domain=MICROSOFT)
def quantized_embedding(ids: Array, segment_ids: Array | None, *inputs: Any, **options: Any) -> Any:
    coded = zip(inputs[:5], inputs[6:11], inputs[11:], strict=True)
    tables: list[Any] = [None if each[0] is None else dequantize(*each) for each in coded]
    return embed_layer_normalization(ids, segment_ids, *[*tables, inputs[5]], **options)


@operator("DynamicQuantizeLSTM", domain=MICROSOFT)
def dynamic_quantize_lstm(x: Array, w: Array, r: Array, *inputs: Any, **options: Any) -> Any:
    def weights(codes: Array, scale: Array, zero: Array) -> Any:
        scale, zero = (each.reshape(len(codes), -1, 1) for each in (scale, zero))
        return (codes.mT.astype(x.dtype) - zero) * scale

    def coarse(reals: Array) -> Any:
        return dequantize(*dynamic_quantize(reals))

    w, r = weights(w, *inputs[5:7]), weights(r, *inputs[7:9])
    return lstm(coarse(x), w, r, *inputs[:5], recalled=coarse, **options)
