"""Sums over codes, and over products of codes, as exact sums of integers.

sum((a - p) * (b - q)) = sum(a * b) - p * sum(b) - q * sum(a - p), so the inner loop multiplies the
codes as they are stored. With constant weights and q = 0 all the rest is a constant.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from tensorkiln import te
from tensorkiln.dtypes import INT8, INT16, INT32, UINT8, UINT16, Array, DType
from tensorkiln.lower.integers.affine import ANY_INT32, NO_STEPS, Term
from tensorkiln.lower.integers.tables import axes_of, lookup
from tensorkiln.te import Axis, Expr
from tensorkiln.te.expr import Const
from tensorkiln.te.interpret import tabulate
from tensorkiln.te.known import is_known
from tensorkiln.te.tensor import Compute, product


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
    a, b = sorted((a, b), key=lambda term: (is_known(term.code), -term.code.dtype.bits))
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


def _is_uniform(term: Term, axes: Sequence[Axis]) -> bool:
    return (term.scale.free | term.zero.free).isdisjoint(axes)


def _signed(term: Term) -> Term:
    """Shift codes and zero point alike. Constant codes absorb the zero point if they still fit."""
    if is_known(term.steps) and term.zero is not NO_STEPS:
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
        return lookup(totals.astype(np.int32), outer, "sums")
    total = te.sum(te.cast(code, INT32), axes)
    if isinstance(total, Const):
        return total
    return Compute(outer := axes_of(total), total, "sums")[outer]


def _totals(known: Expr, axes: Sequence[Axis]) -> tuple[Array, list[Axis]]:
    outer = [axis for axis in axes_of(known) if axis not in axes]
    values = tabulate(known, [*outer, *axes])
    return np.asarray(values.sum(tuple(range(len(outer), values.ndim)), np.int64)), outer
