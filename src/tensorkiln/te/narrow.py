"""Conversions of the narrow types, as integer arithmetic on their bit patterns."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensorkiln import te
from tensorkiln.dtypes import FLOAT8E8M0, FLOAT16, FLOAT32, INDEX, INT32, UINT32, DType, type_info
from tensorkiln.te import Expr
from tensorkiln.te.expr import is_op
from tensorkiln.te.traverse import rewrite


@dataclass(frozen=True)
class FloatFormat:
    """A sign, an exponent and a mantissa. The fields from `sign` on are bit patterns."""

    mantissa: int
    bias: int
    sign: int
    largest: int
    # What a number that is too large becomes: infinity, NaN or the largest.
    overflow: int
    nan: int

    @classmethod
    def of(cls, dtype: DType) -> FloatFormat:
        info = type_info(dtype.numpy)
        patterns = [bit_pattern(float(value), dtype) for value in (info.max, np.inf, np.nan)]
        return cls(int(info.nmant), 1 - int(info.minexp), 1 << (dtype.bits - 1), *patterns)

    @property
    def has_negative_zero(self) -> bool:
        return self.overflow != self.sign


def bit_pattern(value: float, dtype: DType) -> int:
    return int(np.asarray(value).astype(dtype.numpy).view(dtype.carrier.numpy))


def spelled_out(root: Expr) -> Expr:
    """With each conversion between float32 and a narrow float replaced by its arithmetic.

    Those of float16 stay, since many processors have instructions for them.
    """

    def visit(node: Expr) -> Expr | None:
        if not is_op(node, "cast") or FLOAT16 in (node.dtype, node.args[0].dtype):
            return node if node.dtype is INDEX and node.is_linear else None
        source, dtype = node.args[0].dtype, node.dtype
        if source.is_narrow and dtype is FLOAT32:
            return widen(spelled_out(node.args[0]))
        if source is FLOAT32 and dtype.is_narrow:
            return narrow(spelled_out(node.args[0]), dtype)
        return None

    return rewrite(root, visit)


def widen(x: Expr) -> Expr:
    stored = te.bitcast(x, x.dtype.carrier)
    bits = te.cast(stored, UINT32)
    if is_op(stored, "cast") and stored.args[0].dtype is UINT32:
        # A value that was just narrowed need not leave its 32-bit lane.
        bits = stored.args[0] & int(stored.dtype.highest)
    if x.dtype.is_integer:
        sign = -int(x.dtype.lowest)
        low = te.cast(bits & ((1 << x.dtype.bits) - 1), INT32)
        return te.cast((low ^ sign) - sign if sign else low, x.dtype.wide)
    if x.dtype is FLOAT8E8M0:
        power = te.where(te.equal(bits, 0), 2.0**-127, te.bitcast(bits << 23, FLOAT32))
        return te.where(te.equal(bits, 255), np.nan, power)
    small, single = FloatFormat.of(x.dtype), FloatFormat.of(FLOAT32)
    shift = single.mantissa - small.mantissa
    if small.bias == single.bias:
        return te.bitcast(bits << shift, FLOAT32)
    magnitude = bits & (small.sign - 1)
    smallest = 2.0 ** (1 - small.bias - small.mantissa)
    subnormal = te.cast(te.bitcast(magnitude, INT32), FLOAT32) * smallest
    result = (magnitude << shift) + ((single.bias - small.bias) << single.mantissa)
    result = te.where(magnitude < 1 << small.mantissa, te.bitcast(subnormal, UINT32), result)
    if small.largest < small.sign - 1:
        result = te.where(magnitude > small.largest, magnitude << shift | single.overflow, result)
    if not small.has_negative_zero:
        result = te.where(te.equal(bits, small.nan), single.nan, result)
    return te.bitcast(result | (bits & small.sign) << (32 - x.dtype.bits), FLOAT32)


def narrow(x: Expr, dtype: DType) -> Expr:
    """Integers wrap. Floats round to even, but a power of two is just the exponent."""
    if dtype.is_integer:
        bits = x & ((1 << dtype.bits) - 1)
    elif dtype is FLOAT8E8M0:
        bits = te.bitcast(x, UINT32) >> 23
    else:
        bits = _rounded(x, dtype)
    return te.bitcast(te.cast(bits, dtype.carrier), dtype)


def _rounded(x: Expr, dtype: DType) -> Expr:
    small, large = FloatFormat.of(dtype), FloatFormat.of(x.dtype)
    shift = large.mantissa - small.mantissa
    bits = te.bitcast(x, x.dtype.carrier)
    magnitude = bits & (large.sign - 1)
    rebiased = magnitude - ((large.bias - small.bias) << large.mantissa)
    result = (rebiased + ((1 << (shift - 1)) - 1) + (magnitude >> shift & 1)) >> shift
    if small.bias != large.bias:
        # Adding the number whose last place is the smallest subnormal does the rounding.
        anchor = te.const(2.0 ** (1 - small.bias + shift), x.dtype)
        subnormal = te.bitcast(abs(x) + anchor, bits.dtype) - te.bitcast(anchor, bits.dtype)
        result = te.where(abs(x) < 2.0 ** (1 - small.bias), subnormal, result)
    result = te.where(result > small.largest, small.overflow, result)
    result = te.where(magnitude > large.overflow, small.nan, result)
    signed = result | (bits >> (x.dtype.bits - dtype.bits) & small.sign)
    return signed if small.has_negative_zero else te.where(te.equal(result, 0), 0, signed)
