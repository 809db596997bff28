"""ONNX Runtime's operators on weights that have a scale for each block."""

from __future__ import annotations

import numpy as np

from tensorkiln import te
from tensorkiln.dtypes import FLOAT16, FLOAT32, INT8, INT64, UINT8
from tensorkiln.errors import UnsupportedError
from tensorkiln.graph.traits import Trait
from tensorkiln.lower.flow import Region
from tensorkiln.lower.ops.axes import put, require_rank, require_shape, resolve
from tensorkiln.lower.ops.broadcasting import elementwise, plus
from tensorkiln.lower.ops.casting import real
from tensorkiln.lower.ops.packing import fields_of
from tensorkiln.lower.ops.products import matmul
from tensorkiln.lower.ops.quantization import decoded, rounded
from tensorkiln.lower.ops.registry import MICROSOFT, operator
from tensorkiln.lower.ops.shapes import reshaped
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.tensor import Constant

# The `accuracy_level` that lets the first operand be rounded to 8 bits.
INT8_LEVEL = 4


@operator(MICROSOFT, "MatMulNBits", traits=Trait.QUANTIZED)
def matmul_n_bits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    region: Region,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    if weight_prepacked or bits not in (2, 4, 8):
        raise UnsupportedError("its weights must have 2, 4 or 8 bits, in the portable packing")
    te.require(min(K, N, block_size) > 0, "K, N and block_size must be positive")
    te.require(b.dtype is UINT8, f"B must be uint8, not {b.dtype}")
    blocks = -(-K // block_size)

    def unpacked(packed: Tensor, count: int, what: str) -> Tensor:
        return fields_of(_rows(packed, N, -(-count * bits // 8), what), bits)

    codes = unpacked(b, blocks * block_size, "B")
    steps = _in_two_bytes(_rows(scales, N, blocks, "scales"))
    if zeros is None:
        offsets = te.full((N, blocks), 1 << (bits - 1), UINT8)
    elif zeros.dtype is UINT8:
        offsets = unpacked(zeros, blocks, "zero_points")
    else:
        offsets = _rows(zeros, N, blocks, "zero_points")
    if groups is not None:
        te.require(groups.rank == 1 and te.lower(groups.size) >= K, "g_idx must have K elements")
        message = "each g_idx must be a block's number"
        te.require_all([K], lambda k: (groups[k] >= 0) & (groups[k] < blocks), message)

    def weight(k: Expr, n: Expr) -> Expr:
        block = k // block_size if groups is None else groups[k]
        return _dequantized(codes[n, k], offsets[n, block], steps[n, block])

    left, has_integer_form = a, bits > 2 and groups is None and offsets.dtype.is_integer
    if accuracy_level == INT8_LEVEL and has_integer_form and not region.exact:
        require_rank(a, 1, "A", or_more=True)
        te.require_equal(a.shape[-1], K, "the inner sizes")
        left = region.once((_in_int8, a, block_size), lambda: _in_int8(a, blocks, block_size))
    depth = K if left is a else blocks * block_size
    return plus(matmul(left, te.compute((depth, N), weight)), bias)


@operator(MICROSOFT, "GatherBlockQuantized", widens=False, traits=Trait.QUANTIZED)
def gather_block_quantized(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Tensor:
    te.require(data.dtype.bits <= 8, f"the data cannot be of type {data.dtype}")
    te.require(zeros is None or zeros.dtype is data.dtype, "zero_points must have the data's type")
    te.require(
        bits in (2, 4, 8) and block_size >= 0, "bits must be 2, 4 or 8, and block_size not negative"
    )
    axis, in_bytes = resolve(quantize_axis, data.rank), data.dtype is UINT8
    codes = fields_of(data, bits) if in_bytes else data
    block_size = block_size or max(te.upper(codes.shape[axis]), 1)
    blocks = put(codes.shape, axis, te.ceildiv(codes.shape[axis], block_size))
    require_shape(scales, blocks, "the scales")
    if zeros is None:
        offsets = te.full(blocks, in_bytes << (bits - 1), UINT8)
    else:
        last = te.ceildiv(blocks[-1] * bits, 8) if in_bytes else blocks[-1]
        require_shape(zeros, (*blocks[:-1], last), "zero_points")
        offsets = fields_of(zeros, bits) if in_bytes else zeros
    steps = _in_two_bytes(scales)

    along = resolve(gather_axis, data.rank)
    size, end = codes.shape[along], along + indices.rank

    def element(*i: Expr) -> Expr:
        index = te.cast(indices[i[along:end]], INT64)
        row = te.clamp(te.as_index(te.where(index < 0, index + size, index)), 0, size - 1)
        place = (*i[:along], row, *i[end:])
        block = put(place, axis, place[axis] // block_size)
        value = _dequantized(codes[place], offsets[block], steps[block])
        # ONNX Runtime, whose operator this is, gives zeros for an index that is out of range.
        return te.cast(te.where((-size <= index) & (index < size), value, 0), scales.dtype)

    return te.compute(put(codes.shape, along, *indices.shape), element)


def _dequantized(code: Expr, zero: Expr, step: Expr) -> Expr:
    steps = decoded(code) - real(zero) if zero.dtype.is_float else decoded(code, zero)
    return steps * real(step)


def _rows(x: Tensor, rows: int, columns: int, what: str) -> Tensor:
    te.require_equal(x.size, rows * columns, f"the elements that {what} has and needs")
    if isinstance(x, Constant):
        return Constant(x.array.reshape(rows, columns), x.name)
    return reshaped(x, (rows, columns))


def _in_two_bytes(scales: Tensor) -> Tensor:
    """As float16, if that changes none of them."""
    if not isinstance(scales, Constant) or scales.dtype is not FLOAT32:
        return scales
    with np.errstate(over="ignore"):
        short = scales.array.astype(FLOAT16.numpy)
    return Constant(short, scales.name) if np.array_equal(short, scales.array) else scales


def _in_int8(x: Tensor, blocks: int, length: int) -> Tensor:
    """Each block of the last axis, rounded to steps of 1/127 of its largest magnitude.

    Zeros fill up the last block.
    """
    outer, j = x.shape[:-1], te.reduce_axis(length)

    def element(*i: Expr) -> Expr:
        k = i[-2] * length + i[-1]
        return te.where(k < x.shape[-1], x[*i[:-2], k], 0)

    def real_number(*i: Expr) -> Expr:
        block = (*i[:-1], i[-1] // length)
        return decoded(codes[*block, i[-1] % length]) * steps[block]

    peaks = te.compute((*outer, blocks), lambda *i: te.max(abs(element(*i, j)), j), "peaks")
    steps = elementwise(lambda peak: peak * (1 / INT8.highest), peaks)
    codes = te.compute(
        (*outer, blocks, length), lambda *i: rounded(element(*i) / steps[i[:-1]], 0, INT8), "codes"
    )
    return te.compute((*outer, blocks * length), real_number)
