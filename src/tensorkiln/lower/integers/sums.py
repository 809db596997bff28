"""Sums over codes, and over products of codes, as exact sums of integers.

sum((a - p) * (b - q)) = sum(a * b) - p * sum(b) - q * sum(a - p), so the inner loop multiplies the
codes as they are stored. With constant weights and q = 0 all the rest is a constant.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from tensorkiln import te
from tensorkiln.dtypes import FLOAT32, INT8, INT16, INT32, UINT4, UINT8, UINT16, Array, DType
from tensorkiln.lower.integers.affine import ANY_INT32, NO_STEPS, ONE, Term
from tensorkiln.lower.integers.tables import axes_of, lookup
from tensorkiln.te import Axis, Expr, fixed
from tensorkiln.te.expr import Const, is_op
from tensorkiln.te.functions import multiply_add
from tensorkiln.te.interpret import tabulate
from tensorkiln.te.known import is_known
from tensorkiln.te.learned import is_learned
from tensorkiln.te.tensor import Compute, points, product
from tensorkiln.te.traverse import substitute, walk

# Scaling a shorter block's sum would cost more than integers save.
_SHORTEST_BLOCK = 8


def sum_of(term: Term, axes: Sequence[Axis]) -> Term | None:
    count = product(axis.extent for axis in axes)
    bound = term.bound * te.upper(count)
    if bound >= ANY_INT32 or not _is_uniform(term, axes):
        return None
    total = te.sum(te.cast(term.code, INT32), axes) - term.zero * te.cast(count, INT32)
    return Term(term.scale, total, bound=bound)


def sum_of_products(a: Term, b: Term, axes: Sequence[Axis], wraps: bool) -> list[Term] | None:
    """Terms that add up to the sum. Unless it `wraps`, none of them can overflow."""
    if not all(_is_uniform(x, axes) and x.code.dtype.bits <= 16 for x in (a, b)):
        return None
    a, b = _in_order(a, b)
    b = _signed(b)
    a = _signed(a) if a.code.dtype is UINT16 else a
    weight = _magnitude(b, axes)
    parts = [a] if wraps or a.bound * weight < ANY_INT32 else _bytes_of(a)
    if not wraps and max(part.bound for part in parts) * weight >= ANY_INT32:
        return None
    return [
        Term(x.scale * b.scale, _expanded(x, b, axes), bound=min(x.bound * weight, ANY_INT32))
        for x in parts
    ]


def sum_by_blocks(a: Term, b: Term, axes: Sequence[Axis]) -> Expr | None:
    """The sum as a float, if its scales and zero points change only from block to block."""
    lengths = {axis: _block_length(axis, a, b) for axis in axes}
    outer = {x: Axis("block", x.extent // n) for x, n in lengths.items() if n}
    inner = {x: Axis(x.name, n) if n else x for x, n in lengths.items()}
    split = {x: outer[x] * inner[x].extent + inner[x] for x in outer}
    a, b = (term.map(lambda part: substitute(part, split)) for term in _in_order(a, b))
    terms = list(inner.values())
    if not all(_is_uniform(x, terms) and x.code.dtype.bits == 8 for x in (a, b)):
        return None
    if _bits_of(b.code) < 4 or a.bound * b.bound * points(terms) >= ANY_INT32:
        return None
    b = _unsigned_nibbles(b) if _bits_of(b.code) == 4 else _signed(b)
    run = fixed.decode(_expanded(a, dataclasses.replace(b, zero=NO_STEPS), terms))
    if b.zero is NO_STEPS:
        return te.sum(run * a.scale * b.scale, list(outer.values()))
    # What the zero point takes away is worked out for each row, so one instruction adds it.
    zero = te.cast(b.zero, FLOAT32)
    common, own = (zero, ONE) if isinstance(zero, Const) else (ONE, zero)
    offset = fixed.decode(te.sum(a.steps, terms)) * a.scale * -common
    offset = Compute(rows := axes_of(offset), offset, "offsets")[rows]
    return te.sum(multiply_add(run, a.scale, offset * own) * b.scale, list(outer.values()))


def _block_length(axis: Axis, *terms: Term) -> int:
    """The longest run of the axis within which no encoding changes, or 0 if none ever does."""
    parts = walk(*(part for term in terms for part in (term.scale, term.zero)))
    divisors = [x.args[1] for x in parts if is_op(x, "floordiv") and x.args[0] is axis]
    if not divisors or not isinstance(axis.extent, int):
        return 0
    length = math.gcd(axis.extent, *(divisor.lo for divisor in divisors))
    return length if length >= _SHORTEST_BLOCK else 0


def _in_order(a: Term, b: Term) -> list[Term]:
    """The weight comes second."""
    return sorted((a, b), key=lambda term: (is_known(term.code), -term.code.dtype.bits))


def _bits_of(code: Expr) -> int:
    return min(code.dtype.bits, code.args[0].dtype.bits if is_op(code, "cast") else 8)


def _unsigned_nibbles(term: Term) -> Term:
    """Codes from 0 to 15 are what the fastest dot products take, and need no sign extended."""
    if term.code.dtype is UINT8:
        return term
    code = te.cast(te.cast(te.cast(term.code, INT32) + 8, UINT4), UINT8)
    return dataclasses.replace(term, code=code, zero=term.zero + 8)


def _is_uniform(term: Term, axes: Sequence[Axis]) -> bool:
    return (term.scale.free | term.zero.free).isdisjoint(axes)


def _signed(term: Term) -> Term:
    """Shift codes and zero point alike. Constant codes absorb the zero point if they still fit."""
    if is_known(term.steps) and term.zero is not NO_STEPS and not is_learned(term.zero):
        steps = tabulate(term.steps, axes_of(term.steps))
        if not steps.any():
            return dataclasses.replace(term, zero=NO_STEPS, code=te.cast(term.steps, INT8))
        if INT8.lowest <= steps.min() and steps.max() <= INT8.highest:
            code = te.cast(term.steps, INT8) if _moves(term) else term.code
            return dataclasses.replace(term, code=code, zero=NO_STEPS)
    signed: DType | None = {UINT8: INT8, UINT16: INT16}.get(term.code.dtype)
    if signed is None:
        return term
    code = te.cast(te.cast(term.code, INT32) + signed.lowest, signed)
    return dataclasses.replace(term, code=code, zero=term.zero + signed.lowest)


def _moves(term: Term) -> bool:
    return term.code.dtype is not INT8 or bool(tabulate(term.zero, axes_of(term.zero)).any())


def _bytes_of(term: Term) -> list[Term]:
    """A 16-bit code is 256 times its high byte, plus its low one."""
    if term.code.dtype is not INT16:
        return [term]
    code = te.cast(term.code, INT32)
    high = Term(term.scale * 256, te.cast(code >> 8, INT8), term.zero >> 8, 255)
    return [high, Term(term.scale, te.cast(code & 255, UINT8), term.zero & 255, 255)]


def _magnitude(term: Term, axes: Sequence[Axis]) -> int:
    """An upper bound on the sum of |code - zero|."""
    if not is_known(term.steps):
        return term.bound * te.upper(product(axis.extent for axis in axes))
    return int(_totals(abs(term.steps), axes)[0].max(initial=0))


def _expanded(a: Term, b: Term, axes: Sequence[Axis]) -> Expr:
    total = te.sum(te.cast(a.code, INT32) * te.cast(b.code, INT32), axes)
    if a.zero is not NO_STEPS:
        total = total - a.zero * _stored_sum(b.code, axes)
    if b.zero is not NO_STEPS:
        count = te.cast(product(axis.extent for axis in axes), INT32)
        total = total - b.zero * (_stored_sum(a.code, axes) - a.zero * count)
    return total


def _stored_sum(code: Expr, axes: Sequence[Axis]) -> Expr:
    """A sum over one factor. It is made once, for all the products that the factor is in."""
    if is_known(code) and all(isinstance(axis.extent, int) for axis in axes):
        totals, outer = _totals(code, axes)
        return lookup(totals.astype(np.int32), outer, "sums", is_learned(code))
    total = te.sum(te.cast(code, INT32), axes)
    if isinstance(total, Const):
        return total
    return Compute(outer := axes_of(total), total, "sums")[outer]


def _totals(known: Expr, axes: Sequence[Axis]) -> tuple[Array, list[Axis]]:
    outer = [axis for axis in axes_of(known) if axis not in axes]
    values = tabulate(known, [*outer, *axes])
    return np.asarray(values.sum(tuple(range(len(outer), values.ndim)), np.int64)), outer
