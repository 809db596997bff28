"""Codes of a few bits each, laid end to end with the least significant bit first."""

from __future__ import annotations

import functools
import math
import operator as python

import numpy as np

from tensorkiln import dtypes, te
from tensorkiln.dtypes import UINT8, UINT32, UINT64, Array, DType
from tensorkiln.lower.ops.axes import put, resolve
from tensorkiln.lower.ops.registry import operator
from tensorkiln.te import Dim, Expr, Tensor
from tensorkiln.te.tensor import Constant


def _regroup(x: Tensor, axis: int, have: int, want: int, count: Dim, dtype: DType) -> Tensor:
    """Read fields of `have` bits along an axis as one stream, and cut it into `count` of `want`."""
    working = UINT32 if max(have, want) <= 32 else UINT64
    latest_start = have - math.gcd(have, want)
    fields_touched = -(-(latest_start + want) // have)

    def element(*i: Expr) -> Expr:
        first, skipped = i[axis] * want // have, i[axis] * want % have

        def part(number: int) -> Expr:
            field = te.cast(x[put(i, axis, first + number)], working)
            if have < x.dtype.bits:
                field &= (1 << have) - 1
            if number == 0:
                return field >> te.cast(skipped, working)
            field <<= te.cast(number * have - skipped, working)
            return te.where(first + number < x.shape[axis], field, 0)

        stream = functools.reduce(python.or_, map(part, range(fields_touched)))
        return te.cast(stream & ((1 << want) - 1), dtype)

    return te.compute(put(x.shape, axis, count), element)


def pack_bits(codes: Tensor, axis: int, bits: int, word: DType) -> Tensor:
    count = te.ceildiv(codes.shape[axis] * bits, word.bits)
    return _regroup(codes, axis, bits, word.bits, count, word)


def unpack_bits(words: Tensor, axis: int, bits: int, count: Dim) -> Tensor:
    dtype = UINT8 if bits <= 8 else UINT64
    return _regroup(words, axis, words.dtype.bits, bits, count, dtype)


def fields_of(packed: Tensor, bits: int) -> Tensor:
    """The codes of 2, 4 or 8 bits in the bytes along the last axis, in a type of their width."""
    if bits == 8:
        return packed
    if isinstance(packed, Constant):
        return _Fields(packed, dtypes.dtype_of(f"uint{bits}"))
    codes = unpack_bits(packed, packed.rank - 1, bits, packed.shape[-1] * 8 // bits)
    return te.compute(codes.shape, lambda *i: te.cast(codes[i], f"uint{bits}"))


class _Fields(Constant):
    """It is unpacked whenever it is read, so that a large model's weights stay small."""

    def __init__(self, packed: Constant, dtype: DType) -> None:
        shape = (*packed.shape[:-1], packed.shape[-1] * 8 // dtype.bits)
        Tensor.__init__(self, shape, dtype, packed.name)
        self._packed = packed

    @property
    def array(self) -> Array:
        bits, count = self.dtype.bits, 8 // self.dtype.bits
        words = self._packed.array.astype(f"<u{count}", order="C")
        # Field n moves to the bottom of byte n.
        spread = functools.reduce(python.or_, (words << n * (8 - bits) for n in range(count)))
        fields: Array = spread.view(np.uint8) & (1 << bits) - 1
        return fields.view(self.dtype.numpy)


def _grouping(bits: int | None, radix: int | None, size: int | None) -> tuple[int, int, int]:
    """The radix, the digits in a group, and the bits that a group takes."""
    if bits is not None:
        te.require(radix is None and size is None, "bits excludes radix and group_size")
        te.require(1 <= bits <= 8, f"bits must be from 1 to 8, not {bits}")
        return 1 << bits, 1, bits
    radix, size = radix or 0, size or 0
    fits = 2 <= radix <= 256 and 0 < size < 64 and radix**size < 1 << 63
    te.require(fits, "it needs bits, or a radix of 2 to 256 with radix ** group_size < 2 ** 63")
    return radix, size, (radix**size - 1).bit_length()


@operator("Pack")
def pack(
    x: Tensor,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
    output_type: int = UINT8.onnx,
) -> Tensor:
    axis, word = resolve(axis, x.rank), dtypes.from_onnx(output_type)
    te.require(word in (UINT8, UINT32), f"output_type must be uint8 or uint32, not {word}")
    base, digits, width = _grouping(bits, radix, group_size)

    def group(*i: Expr) -> Expr:
        def term(digit: int) -> Expr:
            place = i[axis] * digits + digit
            value = te.cast(x[put(i, axis, place)], UINT64) * base**digit
            return te.where(place < x.shape[axis], value, 0)

        return functools.reduce(python.add, map(term, range(digits)))

    groups = te.compute(put(x.shape, axis, te.ceildiv(x.shape[axis], digits)), group)
    return pack_bits(groups, axis, width, word)


@operator("Unpack")
def unpack(
    x: Tensor,
    count: Tensor,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
) -> Tensor:
    axis = resolve(axis, x.rank)
    base, digits, width = _grouping(bits, radix, group_size)
    te.require(count.rank == 0, "count must be a scalar")
    most = te.upper(x.shape[axis]) * x.dtype.bits // width * digits
    length = te.size(te.values(count, "count")[0], most, "count")
    groups = unpack_bits(x, axis, width, te.ceildiv(length, digits))
    words = te.ceildiv(groups.shape[axis] * width, x.dtype.bits)
    te.require_equal(words, x.shape[axis], "the words that count needs and those given")
    powers = te.constant([base**digit for digit in range(digits)], UINT64)

    def element(*i: Expr) -> Expr:
        group = te.cast(groups[put(i, axis, i[axis] // digits)], UINT64)
        return te.cast(te.remainder(group / powers[i[axis] % digits], base), UINT8)

    return te.compute(put(x.shape, axis, length), element)
