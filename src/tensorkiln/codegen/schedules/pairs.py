"""Floats as 16-bit integers, two to a word, with a step for each block.

A block is scaled by its Euclidean length. By Cauchy-Schwarz, no partial sum of the products of two
such blocks leaves 32 bits. Element j of a block shares its word with element j + length / 2, so
packing takes no shuffles.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from tensorkiln import te
from tensorkiln.dtypes import INT32, UINT32, Array
from tensorkiln.loops.statements import Nest
from tensorkiln.te import Axis, Expr
from tensorkiln.te.expr import Load
from tensorkiln.te.scalar import binary
from tensorkiln.te.traverse import substitute

LONGEST_BLOCK = 256
# Their product is under 2^31, with room for each element to be rounded up.
_ROW_LENGTH, _WEIGHT_LENGTH = 32_750, 65_500
_LARGEST_CODE = 32_767
# Adding this rounds to a whole number, which is then in the low bits.
_ROUNDER = 1.5 * 2**23
# More than the squares that underflow can add up to.
_LEAST_SQUARES = 1e-35
_SHRINK, _HUGE = 2.0**-10, 2.0**127


def conversion(
    axes: Sequence[Axis],
    term: Axis,
    x: Expr,
    step: Load,
    place: Callable[[Expr], Load],
    temporary: Callable[[str], Load],
) -> list[Nest]:
    """The nests that convert a block of `x` along `term`, at each point of `axes`.

    `place` says where each of its words goes, and `temporary` gives a float for each block.
    """
    squares, sizes, inverse = map(temporary, ("squares", "sizes", "inverse"))
    j, outer = Axis("j", term.extent // 2), tuple(axes)
    halves = (_clamped(substitute(x, {term: j + n}) * inverse) for n in (0, j.extent))
    return [
        Nest(outer, squares, te.sum(x * x, term)),
        Nest(outer, sizes, te.sum(te.minimum(abs(x) * _SHRINK, _HUGE), term)),
        Nest(outer, step, _step_of(squares, sizes)),
        # It is never zero, so that an infinite element gets the largest code.
        Nest(outer, inverse, te.maximum(1 / step, 2.0**-126)),
        Nest((*outer, j), place(j), word(*halves)),
    ]


def _step_of(squares: Expr, sizes: Expr) -> Expr:
    """What one code stands for.

    Where the squares overflow, the sum of magnitudes bounds the length. That stays under `_HUGE`
    for finite elements. One infinite element makes the step infinite, which keeps the sign of
    each product, and several make it NaN.
    """
    large = te.where(sizes < _HUGE, sizes * (1 / _SHRINK / _ROW_LENGTH), math.inf + sizes * 0)
    return te.where(squares < math.inf, te.sqrt(squares + _LEAST_SQUARES) / _ROW_LENGTH, large)


def step_of_weights(largest: Expr, squares: Expr) -> Expr:
    """For the other operand, given bounds on a block's magnitudes and on the sum of its squares."""
    by_length = te.sqrt(squares + _LEAST_SQUARES) * (1 / _WEIGHT_LENGTH)
    return binary("larger", by_length, largest * (1 / _ROW_LENGTH))


def word(low: Expr, high: Expr) -> Expr:
    """Two floats that are within the range of int16, rounded and packed."""
    a, b = (te.bitcast(x + _ROUNDER, UINT32) for x in (low, high))
    return te.bitcast(a & 0xFFFF | b << 16, INT32)


def _clamped(x: Expr) -> Expr:
    return binary("smaller", binary("larger", x, -_LARGEST_CODE), _LARGEST_CODE)


def of_weights(blocks: Array) -> tuple[Array, Array]:
    """The words and the steps of finite weights. Each block runs along the last axis."""
    peak = np.abs(blocks).max(-1, keepdims=True).astype(np.float32)
    unit = blocks / np.where(peak > 0, peak, np.float32(1))
    length = np.sqrt(np.einsum("...k,...k->...", unit, unit))[..., None]
    step = np.maximum(length / _WEIGHT_LENGTH, np.float32(1 / _LARGEST_CODE))
    codes = np.rint(unit / step).astype(np.int32)
    # A weight that became zero would turn an infinite input into NaN.
    vanished = codes == 0
    codes[vanished] = np.sign(blocks[vanished])
    low, high = np.split(codes, 2, -1)
    return low & 0xFFFF | high << 16, (step * peak)[..., 0]
