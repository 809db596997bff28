"""Operations that C lacks, or leaves undefined for some inputs, in terms of those it has.

An operation whose name starts with `raw_` is C's own, used where its inputs are known to be safe.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

from tensorkiln import dtypes, te
from tensorkiln.codegen.emit import approximations
from tensorkiln.codegen.emit.approximations import APPROXIMATIONS
from tensorkiln.dtypes import BOOL, FLOAT32, INDEX, DType
from tensorkiln.loops.vectorize import lane, pack
from tensorkiln.te import Expr, narrow, semantics
from tensorkiln.te.expr import Apply, Const, is_op
from tensorkiln.te.functions import multiply_add
from tensorkiln.te.scalar import binary

Expansion = Callable[..., Expr]


def raw(op: str, *args: Expr, dtype: DType | None = None) -> Expr:
    return Apply(f"raw_{op}", args, dtype or args[0].dtype, max(arg.lanes for arg in args))


def unsigned(dtype: DType) -> DType:
    return dtypes.ALL[f"uint{max(dtype.bits, 32)}"]


def safe_form(node: Apply) -> Expr | None:
    """C's own operation, or a cheaper one of ours, if the arguments make it right."""
    op, first, last = node.op, node.args[0], node.args[-1]
    if op == "masked":
        return te.where(first, last, -math.inf)
    if op in ("floordiv", "mod") and first.lo >= 0 and last.lo > 0:
        return raw("div" if op == "floordiv" else "rem", first, last)
    if node.dtype.is_narrow or first.dtype.is_narrow:
        return None
    if op in ("cast", "decode") and (node.dtype.is_float or not first.dtype.is_float):
        return raw("cast", first, dtype=node.dtype)
    if (
        op == "add"
        and node.dtype is FLOAT32
        and first is Const(1.0, FLOAT32)
        and is_op(last, "exp")
    ):
        return Apply("one_plus_exp", last.args, FLOAT32, node.lanes)
    if op == "div" and node.dtype.is_float:
        return raw(op, first, last)
    if isinstance(last, Const) and node.dtype.is_integer:
        if op in ("div", "rem") and last.value > 0:
            return raw(op, first, last)
        if op in ("shl", "shr") and 0 <= last.value < node.dtype.bits:
            return raw(op, first, last)
    return None


def expansion(node: Apply) -> Expansion | None:
    """The body of the C function that stands for the operation, if it needs one."""
    op, dtype = node.op, node.dtype
    if op == "cast" and node.args[0].dtype.is_narrow:
        return narrow.widen
    if op == "cast" and dtype.is_narrow:
        return lambda x: narrow.narrow(x, dtype)
    if op == "cast":
        return lambda x: _truncate(x, dtype)
    if dtype is FLOAT32 and op in APPROXIMATIONS:
        return APPROXIMATIONS[op]
    if node.lanes > 1 and op in ("sin", "cos", "tan"):
        return lambda x: _vector_wave(op, x)
    if node.lanes > 1 and op == "rem" and dtype is FLOAT32:
        return _vector_remainder
    if node.lanes > 1 and op in semantics.LIBRARY:
        return lambda *args: _lane_by_lane(op, *args)
    if node.lanes > 1 and op in _VECTOR:
        return _VECTOR[op]
    if dtype.is_float:
        return _FLOAT.get(op)
    return _INTEGER.get(op)


def _lane_by_lane(op: str, *args: Expr) -> Expr:
    dtype, lanes = args[0].dtype, args[0].lanes
    scalars = [Apply(op, [lane(arg, number) for arg in args], dtype) for number in range(lanes)]
    return Apply("pack", scalars, dtype, lanes)


def _unless_far(far: Expr, near: Expr, op: str, *args: Expr) -> Expr:
    """A formula, and the C library for the rare lanes that are beyond it."""
    flags = raw("bitcast", far, dtype=dtypes.INT32)
    any_far = functools.reduce(operator.or_, (lane(flags, n) for n in range(far.lanes))) < 0
    return te.where(any_far, te.where(far, _lane_by_lane(op, *args), near), near)


def _vector_wave(op: str, x: Expr) -> Expr:
    return _unless_far(abs(x) > approximations.LARGEST_ANGLE, approximations.wave(op, x), op, x)


def _vector_remainder(a: Expr, b: Expr) -> Expr:
    is_ordinary = (abs(b) > 2.0**-100) & (abs(b) < 2.0**100)
    is_near = is_ordinary & (abs(a) < abs(b) * approximations.LARGEST_QUOTIENT)
    return _unless_far(~is_near, approximations.remainder(a, b), "rem", a, b)


def _truncate(x: Expr, dtype: DType) -> Expr:
    limits = dtypes.INT32 if dtype is INDEX else dtype
    lowest, highest = te.const(limits.lowest, dtype), te.const(limits.highest, dtype)
    inside = (x > limits.lowest) & (x < limits.highest)
    if x.lanes == 1:
        outside = te.where(x > 0, highest, te.where(x < 0, lowest, 0))
        return te.where(inside, raw("cast", x, dtype=dtype), outside)
    whole = raw("cast", te.where(inside, x, 0), dtype=dtype)
    return te.where(x >= limits.highest, highest, te.where(x <= limits.lowest, lowest, whole))


def _blend(mask: Expr, a: Expr, b: Expr) -> Expr:
    bits = raw("bitcast", mask, dtype=dtypes.INT32)
    return te.bitcast((bits & te.bitcast(a, "int32")) | (~bits & te.bitcast(b, "int32")), a.dtype)


def _divide(a: Expr, b: Expr) -> Expr:
    quotient = raw("div", a, b)
    if a.dtype.kind == "int":
        quotient = te.where(te.equal(b, -1), -a, quotient)
    return te.where(te.equal(b, 0), 0, quotient)


def _remainder(a: Expr, b: Expr) -> Expr:
    trivial = te.equal(b, 0) | (te.equal(b, -1) if a.dtype.kind == "int" else False)
    return te.where(trivial, 0, raw("rem", a, b))


def _floordiv(a: Expr, b: Expr) -> Expr:
    return te.where(b > 0, raw("div", a, b) - te.where(raw("rem", a, b) < 0, 1, 0), 0)


def _shift(op: str) -> Expansion:
    def shifted(a: Expr, count: Expr) -> Expr:
        beyond = te.where(a < 0, te.const(-1, a.dtype), 0) if op == "shr" else 0
        return te.where((count >= 0) & (count < a.dtype.bits), raw(op, a, count), beyond)

    return shifted


def _pairs(a: Expr, b: Expr) -> Expr:
    return (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16)


def _matrix_dot(rows: Expr, columns: Expr, start: Expr) -> Expr:
    def byte(words: Expr, line: int, k: int) -> Expr:
        return lane(words, 2 * line + k // 4) << 24 - k % 4 * 8 >> 24

    def dot(row: int, column: int) -> Expr:
        products = (byte(rows, row, k) * byte(columns, column, k) for k in range(8))
        return functools.reduce(operator.add, products)

    return pack([dot(row, column) for row in (0, 1) for column in (0, 1)]) + start


_VECTOR: dict[str, Expansion] = {
    "where": _blend,
    "matrix_dot": _matrix_dot,
    "abs": lambda x: te.bitcast(te.bitcast(x, "int32") & 0x7FFFFFFF, x.dtype),
}

_FLOAT: dict[str, Expansion] = {
    "multiply_add": lambda a, b, c: a * b + c,
    "accumulate": multiply_add,
    "larger": lambda a, b: te.where(a > b, a, b),
    "smaller": lambda a, b: te.where(a < b, a, b),
    "max": lambda a, b: te.where(te.isnan(a), a, binary("larger", a, b)),
    "min": lambda a, b: te.where(te.isnan(a), a, binary("smaller", a, b)),
}

_INTEGER: dict[str, Expansion] = {
    "max": lambda a, b: a | b if a.dtype is BOOL else te.where(a > b, a, b),
    "min": lambda a, b: a & b if a.dtype is BOOL else te.where(a < b, a, b),
    "div": _divide,
    "rem": _remainder,
    "floordiv": _floordiv,
    "mod": lambda a, b: a - (a // b) * b,
    "shl": _shift("shl"),
    "shr": _shift("shr"),
    "accumulate": lambda a, b, c: a * b + c,
    "pairs": _pairs,
    "accumulate_pairs": lambda a, b, c: _pairs(a, b) + c,
}
