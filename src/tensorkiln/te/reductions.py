"""Sums, products and extremes over axes. They may stand anywhere in an expression."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from typing import TypeAlias

from tensorkiln.dtypes import BOOL, INDEX, INT64, DType
from tensorkiln.te.expr import Axis, Dim, Expr, Operand, Reduce
from tensorkiln.te.scalar import as_expr, cast, const
from tensorkiln.te.traverse import substitute

Axes: TypeAlias = Axis | Sequence[Axis]


def reduce_axis(extent: Dim, name: str = "k") -> Axis:
    return Axis(name, extent)


def neutral(op: str, dtype: DType) -> Expr:
    """The value that `op` leaves its other operand unchanged with."""
    if op in ("max", "larger"):
        return const(dtype.lowest, dtype)
    if op in ("min", "smaller"):
        return const(dtype.highest, dtype)
    return const(op in ("mul", "and"), dtype)


def reduce(op: str, body: Operand, axis: Axes) -> Expr:
    axes = [axis] if isinstance(axis, Axis) else list(axis)
    term = as_expr(body)
    term = cast(term, INT64) if term.dtype is INDEX else term
    if term.dtype is BOOL:
        op = {"max": "or", "min": "and"}.get(op, op)
    initial = neutral(op, term.dtype)
    if builtins.any(axis.extent == 0 for axis in axes):
        return initial
    term = substitute(term, {axis: 0 for axis in axes if axis.extent == 1})
    axes = [axis for axis in axes if axis.extent != 1]
    return Reduce(op, term, initial, axes) if axes else term


def sum(body: Operand, axis: Axes) -> Expr:
    return reduce("add", body, axis)


def prod(body: Operand, axis: Axes) -> Expr:
    return reduce("mul", body, axis)


def max(body: Operand, axis: Axes) -> Expr:
    return reduce("max", body, axis)


def min(body: Operand, axis: Axes) -> Expr:
    return reduce("min", body, axis)


def all(body: Operand, axis: Axes) -> Expr:
    return reduce("and", body, axis)


def any(body: Operand, axis: Axes) -> Expr:
    return reduce("or", body, axis)
