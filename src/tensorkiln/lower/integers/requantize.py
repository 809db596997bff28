"""Rounding a sum of scaled integers to whole steps, in fixed point.

The one rule is `fixed.rescale`: multiply by `round(scale * 2**32)` and round the upper half of the
product. Before it is rounded, a result is less than a step from the real value, so afterwards it
is at most one step from the specification's.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

import numpy as np

from tensorkiln import te
from tensorkiln.dtypes import INT32, Array
from tensorkiln.lower.integers.affine import ANY_INT32, Affine, Term
from tensorkiln.lower.integers.tables import Grid, lookup
from tensorkiln.te import Expr, fixed
from tensorkiln.te.known import is_known
from tensorkiln.te.traverse import loads

# Every type that is quantized to has saturated this many steps from its zero point.
_SATURATED = 1 << 17
_LARGEST_BIAS, _LONGEST_BIAS = 1 << 24, 4096
_MOST_FRACTION_BITS, _FEWEST_FRACTION_BITS = 22, 4
# Learned scales get the first of these that fits, so that other values give the same shift.
_USUAL_FRACTION_BITS = 14, 8, _FEWEST_FRACTION_BITS
# The share of a step that may be lost in one place, to save instructions.
_NEGLIGIBLE = 1 / 64


def requantized(steps: Affine, zero: Expr) -> Expr | None:
    """`steps` rounded, plus `zero`. None if the scales vary or 32 bits cannot hold the sum."""
    terms = [term for term in steps.terms if not _is_a_bias(term)]
    rest = Affine(tuple(term for term in steps.terms if term not in terms), steps.offset).value
    constants = [rest, *(term.scale for term in terms)]
    if not terms or not all(map(is_known, constants)):
        return None
    grid = Grid(*constants)
    offset, *scales = map(grid.values, constants)
    if not offset.size or not all(np.isfinite(each).all() for each in (offset, *scales)):
        return None
    if len(terms) == 1:
        result = _one_term(grid, terms[0], scales[0], offset, zero)
    else:
        result = _sum(grid, terms, scales, offset, zero)
    for bound, limit in ((te.maximum, steps.lo), (te.minimum, steps.hi)):
        if result is not None and math.isfinite(limit):
            whole = np.array(round(max(min(limit, _SATURATED), -_SATURATED)), np.int32)
            result = bound(
                result, zero + lookup(whole, [], "limit", grid.is_learned and limit != 0)
            )
    return result


def _is_a_bias(term: Term) -> bool:
    """A large constant, such as a table of positions, stays a term to keep its narrow type."""
    few = all(load.tensor.capacity <= _LONGEST_BIAS for load in loads(term.code))
    return is_known(term.code) and (few or term.code.dtype is INT32)


def _one_term(grid: Grid, term: Term, scale: Array, offset: Array, zero: Expr) -> Expr | None:
    """The offset becomes a bias, which a sum of products can start from."""
    with np.errstate(all="ignore"):
        room = min(ANY_INT32 - min(term.bound + 1, ANY_INT32), _LARGEST_BIAS)
        whole = np.where(np.abs(offset) <= np.abs(scale) * room, 0, np.rint(offset))
        bias = np.clip(np.nan_to_num(np.rint((offset - whole) / scale)), -room, room)
    left = offset - bias * scale
    biased = Term(
        term.scale, term.steps + grid.read(bias, "bias"), bound=term.bound + _largest(bias)
    )
    # A term that stays below a quarter of a step cannot matter.
    idle = np.abs(scale) * term.bound < 1 / 4
    exact_enough = ((np.abs(left - whole) <= _NEGLIGIBLE) | idle).all()
    if exact_enough and np.abs(scale).max() < 0.499 and _largest(whole) < ANY_INT32 // 4:
        return _shrunk(grid, biased.steps, scale, zero + grid.read(whole, "offset"))
    with np.errstate(all="ignore"):
        reach = np.minimum(np.ceil((_SATURATED + np.abs(left)) / np.abs(scale)), biased.bound)
    if (reach < biased.bound).any():
        limit = grid.read(np.minimum(reach, INT32.highest), "limit")
        biased = Term(term.scale, te.clamp(biased.steps, -limit, limit), bound=_largest(reach))
    return _sum(grid, [biased], [scale], left, zero, np.abs(scale) * reach)


def _sum(
    grid: Grid,
    terms: Sequence[Term],
    scales: Sequence[Array],
    offset: Array,
    zero: Expr,
    span: Array | None = None,
) -> Expr | None:
    """Add in units of a small fraction of a step, and round once."""
    if span is None:
        span = np.sum([np.abs(s) * term.bound for term, s in zip(terms, scales, strict=True)], 0)
    # Two bits stay free, for the shift that precedes a multiplier of a half or more.
    bits = 28 - math.ceil(math.log2(float((span + np.abs(offset)).max()) + 1))
    if bits < _FEWEST_FRACTION_BITS:
        return None
    whole = all((each == np.rint(each)).all() for each in (offset, *scales))
    if grid.is_learned:
        bits = next(each for each in _USUAL_FRACTION_BITS if each <= bits)
    else:
        bits = 0 if whole else min(bits, _MOST_FRACTION_BITS)
    unit, parts = 1 << bits, []
    constant = grid.read(np.rint(offset * unit) + unit // 2, "offset")
    for term, scale in zip(terms, scales, strict=True):
        factor = np.rint(scale * unit)
        error = 0.5 / unit if grid.is_learned else np.abs(factor / unit - scale).max()
        if error * term.bound <= _NEGLIGIBLE:
            multiplier = grid.read(factor, "multiplier")
            parts.append(te.cast(term.code, INT32) * multiplier)
            constant = constant - term.zero * multiplier
        else:
            parts.append(_scaled(grid, term.steps, scale * unit))
    total = functools.reduce(operator.add, parts)
    if bits + _SATURATED.bit_length() < INT32.bits or _is_a_byte(zero):
        return (total + (constant + zero * unit)) >> bits
    return ((total + constant) >> bits) + zero


def _scaled(grid: Grid, steps: Expr, scale: Array) -> Expr:
    """`steps * scale`, rounded. A scale of a half or more is partly a power of two."""
    power = 2.0 ** np.maximum(np.frexp(scale / 0.499)[1], 0)
    return _shrunk(grid, steps * grid.read(power, "power"), scale / power)


def _shrunk(grid: Grid, steps: Expr, scale: Array, addend: Expr | int = 0) -> Expr:
    """The same for a scale below a half."""
    return fixed.rescale(steps, grid.read(2 * np.rint(scale * 2.0**31), "multiplier"), addend)


def _largest(values: Array) -> int:
    return int(np.abs(values).max())


def _is_a_byte(zero: Expr) -> bool:
    return zero.lo > -256 and zero.hi < 256
