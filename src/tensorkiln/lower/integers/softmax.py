"""Softmax over 8-bit codes: a table of powers, and one division or logarithm for each row."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tensorkiln import te
from tensorkiln.dtypes import FLOAT32, INT32, INT64, UINT8, UINT32
from tensorkiln.lower.integers.affine import Affine, Term
from tensorkiln.lower.ops.broadcasting import elementwise, read
from tensorkiln.lower.ops.reductions import reduced
from tensorkiln.te import Expr, Tensor, fixed
from tensorkiln.te.learned import number

# Powers and reciprocals have this many bits after the point, and logarithms that many.
_BITS, _LOGARITHM_BITS = 30, 24
_TABLE_BITS, _BETWEEN_BITS = 8, 14


class Scores:
    """Codes with a scale, whose softmax is taken along some axes."""

    def __init__(self, codes: Tensor, scale: Expr, axes: Sequence[int]) -> None:
        self._codes, self._scale = codes, scale
        self._peaks = reduced(te.max, codes, axes)
        powers = np.rint(np.exp(-number(scale) * np.arange(256)) * 2**_BITS)
        self._powers = te.constant(powers, INT32, "powers")
        wide = te.compute(codes.shape, lambda *i: te.cast(self._power(i), INT64))
        # Each is at least 1, and at most the length of a row.
        self._totals = reduced(te.sum, wide, axes)
        length = te.upper(te.product(codes.shape[axis] for axis in axes))
        k = te.reduce_axis(length.bit_length())
        self._exponents = elementwise(
            lambda total: te.sum(te.cast(total >> te.cast(k + _BITS + 1, INT64) > 0, INT64), k),
            self._totals,
        )
        self._largest_exponent = length.bit_length()

    def probability(self, position: Sequence[Expr]) -> Affine:
        factors = elementwise(_reciprocal, self._totals, self._exponents)
        share = fixed.rescale(self._power(position), read(factors, position))
        bits = 2 * _BITS - INT32.bits
        return Affine((Term(te.const(2.0**-bits, FLOAT32), share, bound=1 << bits),))

    def log_probability(self, position: Sequence[Expr]) -> Affine:
        below = te.cast(self._below_peak(position), INT32)
        total = read(elementwise(_log2, self._totals, self._exponents), position)
        unit = te.const(-math.log(2) * 2.0**-_LOGARITHM_BITS, FLOAT32)
        own = Term(-self._scale, below, bound=255)
        return Affine((own, Term(unit, total, bound=self._largest_exponent << _LOGARITHM_BITS)))

    def _below_peak(self, position: Sequence[Expr]) -> Expr:
        peak, code = read(self._peaks, position), self._codes[position]
        return te.maximum(te.as_index(peak) - te.as_index(code), 0)

    def _power(self, position: Sequence[Expr]) -> Expr:
        return self._powers[self._below_peak(position)]


def _reciprocal(total: Expr, exponent: Expr) -> Expr:
    """A 64-bit division would need a library on small targets."""
    half = _BITS // 2
    leading = te.cast(total >> (exponent + half), UINT32)
    guess = te.cast((1 << (2 * half + 1)) / leading, INT64) << (_BITS - half - 1) >> exponent
    # One step of Newton's method doubles the 15 bits that the guess has right.
    error = ((1 << 2 * _BITS) - total * guess) >> _BITS
    return te.cast(guess + (guess * error >> _BITS), INT32) & -2


def _log2(total: Expr, exponent: Expr) -> Expr:
    """The exponent, and a straight line between two entries of a table for the rest."""
    size = 1 << _TABLE_BITS
    entries = np.rint(np.log2(1 + np.arange(size + 1) / size) * 2**_LOGARITHM_BITS)
    table = te.constant(entries, INT32, "logarithms")
    fraction = te.cast(total >> (exponent + (_BITS - _TABLE_BITS - _BETWEEN_BITS)), INT32)
    row = te.as_index(te.cast(fraction >> _BETWEEN_BITS, UINT8))
    rise = (table[row + 1] - table[row]) * (fraction & (1 << _BETWEEN_BITS) - 1) >> _BETWEEN_BITS
    return (te.cast(exponent, INT32) << _LOGARITHM_BITS) + table[row] + rise
