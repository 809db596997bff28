"""Comparisons, selection, and operators on booleans and bits."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tensorkiln.importers.pytorch.registry import aten
from tensorkiln.importers.pytorch.values import (
    BOOL,
    INT64,
    Compared,
    Operand,
    Value,
    full,
    op,
)


def _comparison(name: str) -> Callable[[Value, Value], Value]:
    def translate(x: Compared, other: Compared) -> Value:
        return op.several(name, 1, x, other)[0]

    return translate


for _names, _operator in {
    ("eq", "prims::eq"): "Equal",
    ("lt", "less", "prims::lt"): "Less",
    ("le", "less_equal", "prims::le"): "LessOrEqual",
    ("gt", "greater", "prims::gt"): "Greater",
    ("ge", "greater_equal", "prims::ge"): "GreaterOrEqual",
}.items():
    aten(*_names)(_comparison(_operator))


@aten("ne", "not_equal", "prims::ne")
def not_equal(x: Compared, other: Compared) -> Value:
    return ~op.Equal(x, other)


@aten("isnan")
def isnan(x: Value) -> Value:
    return op.IsNaN(x) if x.is_float else full(x.shape, False, BOOL)


@aten("isinf")
def isinf(x: Value) -> Value:
    return op.IsInf(x) if x.is_float else full(x.shape, False, BOOL)


@aten("isfinite", "prims::isfinite")
def isfinite(x: Value) -> Value:
    return ~(isnan(x) | isinf(x))


@aten("where.self", "where.Scalar", "where.ScalarSelf", "where.ScalarOther")
def where(condition: Value, self: Operand, other: Operand) -> Value:
    return op.Where(condition.to(BOOL), self, other)


@aten("prims::where")
def primitive_where(pred: Value, a: Operand, b: Operand) -> Value:
    return op.Where(pred, a, b)


@aten("masked_fill")
def masked_fill(x: Operand, mask: Value, value: Operand) -> Value:
    return op.Where(mask.to(BOOL), value, x)


@aten("logical_not", "bitwise_not", "prims::bitwise_not")
def bitwise_not(x: Operand) -> Value:
    return ~x if x.dtype == BOOL else -1 - x


@aten("logical_and", "bitwise_and", "__and__", "prims::bitwise_and")
def bitwise_and(x: Operand, other: Operand) -> Value:
    return x & other if x.dtype == BOOL else op.BitwiseAnd(x, other)


@aten("logical_or", "bitwise_or", "__or__", "prims::bitwise_or")
def bitwise_or(x: Operand, other: Operand) -> Value:
    return x | other if x.dtype == BOOL else op.BitwiseOr(x, other)


@aten("logical_xor", "bitwise_xor", "__xor__", "prims::bitwise_xor")
def bitwise_xor(x: Operand, other: Operand) -> Value:
    return x ^ other if x.dtype == BOOL else op.BitwiseXor(x, other)


def _two_to_the(count: Value, most: int) -> Value:
    """2 ** count in int64, and 0 where that is above 2 ** most. BitShift takes no signed type."""
    powers = np.append(np.int64(1) << np.arange(most + 1), 0)
    count = count.to(INT64)
    return op.Gather(powers, op.Where((count < 0) | (count > most), most + 1, count))


@aten("bitwise_left_shift", "__lshift__")
def left_shift(x: Operand, other: Operand) -> Value:
    return x.to(INT64) * _two_to_the(other, x.dtype.bitwidth - 1)


@aten("bitwise_right_shift", "__rshift__")
def right_shift(x: Operand, other: Operand) -> Value:
    wide, divisor = x.to(INT64), _two_to_the(other, 62)
    is_out, is_negative = op.Equal(divisor, 0), wide < 0
    # A negative number rounds down as its complement does towards zero.
    shifted = op.Where(is_negative, -1 - wide, wide) / (divisor + is_out) * ~is_out
    return op.Where(is_negative, -1 - shifted, shifted)
