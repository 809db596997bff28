"""Mathematical functions of floating-point expressions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tensorkiln.dtypes import BOOL
from tensorkiln.errors import ModelError
from tensorkiln.te.expr import Const, Expr, Operand
from tensorkiln.te.scalar import apply, as_expr, binary, equal, unary, unify, where

_LARGEST_MULTIPLIED_POWER = 4


def function(name: str) -> Callable[[Expr], Expr]:
    """The one-argument function of the C library that has this name."""

    def call(x: Expr) -> Expr:
        if not x.dtype.is_float:
            raise ModelError(f"{name} takes floating-point values, not {x.dtype}")
        return unary(name, x)

    call.__name__ = name
    return call


sqrt = function("sqrt")
exp = function("exp")
expm1 = function("expm1")
log = function("log")
log1p = function("log1p")
erf = function("erf")
tanh = function("tanh")
sin = function("sin")
cos = function("cos")
floor = function("floor")
ceil = function("ceil")
rint = function("rint")


def multiply_add(a: Expr, b: Operand, c: Operand) -> Expr:
    """`a * b + c`, with one rounding where the processor has the instruction."""
    operands = [a, as_expr(b, a.dtype), as_expr(c, a.dtype)]
    return apply("multiply_add", operands, a.dtype, max(x.lanes for x in operands))


def masked(visible: Operand, score: Expr) -> Expr:
    """The score, or else minus infinity. Unlike `where` it guards nothing, so it vectorizes."""
    condition = as_expr(visible, BOOL)
    return apply("masked", [condition, score], score.dtype, max(condition.lanes, score.lanes))


def horner(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The polynomial with these coefficients, the constant one first."""
    total = as_expr(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = multiply_add(x, total, coefficient)
    return total


def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + exp(-x))


def remainder(a: Operand, b: Operand) -> Expr:
    """What is left of a division that truncates: it has the sign of `a`."""
    return binary("rem", a, b)


def power(base: Operand, exponent: Operand) -> Expr:
    x, y = unify(base, exponent)
    if isinstance(y, Const) and y.value in range(1, _LARGEST_MULTIPLIED_POWER + 1):
        return x if y.value == 1 else x * power(x, y.value - 1)
    if y is Const(0.5, x.dtype):
        # Left to itself, gcc vectorizes this as a bare square root.
        return where(equal(x, -math.inf), math.inf, abs(sqrt(x)))
    return binary("pow", x, y)
