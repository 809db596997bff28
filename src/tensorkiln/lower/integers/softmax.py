"""Softmax over 8-bit codes: a table of powers, and one division for each row."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorkiln import te
from tensorkiln.dtypes import FLOAT32, INT32, INT64, UINT32
from tensorkiln.lower.integers.affine import Term
from tensorkiln.ops.broadcasting import elementwise, read
from tensorkiln.ops.reductions import reduced
from tensorkiln.te import Expr, Tensor, fixed

# Powers and reciprocals have this many bits after the point.
_BITS = 30


def softmax(codes: Tensor, scale: float, axes: Sequence[int], position: Sequence[Expr]) -> Term:
    """The probability at a position."""
    table = te.constant(np.rint(np.exp(-scale * np.arange(256)) * 2**_BITS), INT32, "powers")
    peaks = reduced(te.max, codes, axes)

    def power(*i: Expr) -> Expr:
        return table[te.maximum(te.as_index(read(peaks, i)) - te.as_index(codes[i]), 0)]

    totals = reduced(te.sum, te.compute(codes.shape, lambda *i: te.cast(power(*i), INT64)), axes)
    count = te.upper(te.product(codes.shape[axis] for axis in axes))
    factors = _reciprocals(totals, count)
    share = fixed.rescale(power(*position), read(factors, position))
    bits = 2 * _BITS - INT32.bits
    return Term(te.const(2.0**-bits, FLOAT32), share, bound=1 << bits)


def _reciprocals(totals: Tensor, largest: int) -> Tensor:
    """Of numbers from 1 to `largest`. A 64-bit division would need a library on small targets."""
    half, k = _BITS // 2, te.reduce_axis(largest.bit_length())

    def exponent(total: Expr) -> Expr:
        return te.sum(te.cast(total >> te.cast(k + _BITS + 1, INT64) > 0, INT64), k)

    def reciprocal(total: Expr, shift: Expr) -> Expr:
        leading = te.cast(total >> (shift + half), UINT32)
        guess = te.cast((1 << (2 * half + 1)) / leading, INT64) << (_BITS - half - 1) >> shift
        # One step of Newton's method doubles the 15 bits that the guess has right.
        error = ((1 << 2 * _BITS) - total * guess) >> _BITS
        return te.cast(guess + (guess * error >> _BITS), INT32) & -2

    return elementwise(reciprocal, totals, elementwise(exponent, totals))
