"""Typed constructors of scalar expressions. They fold constants and apply exact identities."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import numpy as np

from tensorkiln.dtypes import (
    BOOL,
    FLOAT8E8M0,
    FLOAT32,
    FLOAT64,
    INDEX,
    INT32,
    INT64,
    UINT64,
    DType,
    as_strings,
    dtype_of,
)
from tensorkiln.errors import ModelError
from tensorkiln.te import index, semantics
from tensorkiln.te.expr import Apply, Const, Dim, Expr, Operand, is_op

COMPARISONS = ("lt", "le", "eq")
_ZERO_IS_NEUTRAL = ("add", "sub", "shl", "shr")


def const(value: Any, dtype: DType | str) -> Const:
    """A number, rounded or wrapped to `dtype`; or a string, of which 0 means the empty one."""
    dtype = dtype_of(dtype)
    if dtype is INDEX:
        return Const(int(value), INDEX)
    if dtype.is_string:
        return Const(as_strings(np.array(value or "", object), dtype).item(), dtype)
    return Const(semantics.perform("cast", [np.asarray(value)], dtype).item(), dtype)


def as_expr(value: Operand, dtype: DType | None = None) -> Expr:
    """A Python number becomes a constant: of `dtype`, or else of its natural type."""
    if isinstance(value, Expr):
        return value
    if dtype is None:
        kinds = {"b": BOOL, "f": FLOAT32, "U": dtype_of("string")}
        dtype = kinds.get(np.asarray(value).dtype.kind, INDEX)
    return const(value, dtype)


def unify(a: Operand, b: Operand) -> tuple[Expr, Expr]:
    """Give both operands one type. Only numbers and indices convert unasked."""
    if not isinstance(a, Expr) and isinstance(b, Expr):
        return unify(b, a)[::-1]
    x = as_expr(a)
    fraction = isinstance(b, float | np.floating)
    y = as_expr(b, None if fraction and x.dtype is INDEX else x.dtype)
    if x.dtype is y.dtype:
        return x, y
    if INDEX not in (x.dtype, y.dtype):
        raise ModelError(f"the types {x.dtype} and {y.dtype} are mixed; cast one to the other")
    data = y.dtype if x.dtype is INDEX else x.dtype
    common = data if data.is_float else INT64
    return cast(x, common), cast(y, common)


def unary(op: str, x: Operand) -> Expr:
    operand = as_expr(x)
    return apply(op, (operand,), operand.dtype, operand.lanes)


def binary(op: str, a: Operand, b: Operand) -> Expr:
    if op in _INDEX_RULES and _is_index(a) and _is_index(b):
        return _INDEX_RULES[op](index.as_index(a), index.as_index(b))
    x, y = unify(a, b)
    return apply(op, (x, y), BOOL if op in COMPARISONS else x.dtype, max(x.lanes, y.lanes))


def _is_index(x: Operand) -> TypeGuard[Dim]:
    return x.dtype is INDEX if isinstance(x, Expr) else type(x) is int


def where(condition: Operand, a: Operand, b: Operand) -> Expr:
    """`a` if the condition holds, else `b`. The other one is not read, so this can guard a load."""
    operands = (as_expr(condition, BOOL), *unify(a, b))
    return apply("where", operands, operands[1].dtype, max(x.lanes for x in operands))


def cast(x: Operand, dtype: DType | str) -> Expr:
    if not isinstance(x, Expr):
        return const(x, dtype)
    return apply("cast", (x,), dtype_of(dtype), x.lanes)


def bitcast(x: Expr, dtype: DType | str) -> Expr:
    return x if x.dtype is dtype_of(dtype) else apply("bitcast", (x,), dtype_of(dtype), x.lanes)


def equal(a: Operand, b: Operand) -> Expr:
    return binary("eq", a, b)


def minimum(a: Operand, b: Operand) -> Expr:
    """The smaller one; NaN if either is."""
    return binary("min", a, b)


def maximum(a: Operand, b: Operand) -> Expr:
    """The larger one; NaN if either is."""
    return binary("max", a, b)


def clamp(x: Operand, lo: Operand, hi: Operand) -> Expr:
    return minimum(maximum(x, lo), hi)


def isnan(x: Expr) -> Expr:
    return ~equal(x, x)


def all_of(conditions: Sequence[Operand]) -> Expr:
    return functools.reduce(lambda a, b: a & b, conditions, as_expr(True))


def apply(op: str, args: Sequence[Expr], dtype: DType, lanes: int = 1) -> Expr:
    """Build one primitive operation. In a vector one, a scalar argument stands for every lane."""
    if op == "where":
        return _select(args[0], args[1], args[2], lanes)
    if op == "masked" and isinstance(args[0], Const):
        return where(args[0], args[1], -math.inf)
    if op in _INDEX_RULES and args[0].dtype is INDEX:
        return _INDEX_RULES[op](*args)
    constants = [arg for arg in args if isinstance(arg, Const)]
    if len(constants) == len(args) and semantics.is_defined(op):
        arrays = [np.asarray(arg.value, arg.dtype.numpy) for arg in constants]
        return Const(semantics.perform(op, arrays, dtype).item(), dtype)
    if op == "cast":
        return _convert(args[0], dtype)
    if op == "bitcast" and is_op(args[0], "bitcast") and args[0].args[0].dtype is dtype:
        return args[0].args[0]
    if args[0].dtype.is_narrow and op in semantics.OPERATIONS:
        return cast(apply(op, [cast(x, x.dtype.wide) for x in args], dtype.wide, lanes), dtype)
    if len(args) == 2:
        if (simpler := _identity(op, *args)) is not None:
            return simpler
        if (simpler := _on_sizes(op, args, dtype)) is not None:
            return simpler
    if op == "add" and is_op(args[0], "dot") and args[0].args[2] is Const(0, INT32):
        return Apply("dot", (*args[0].args[:2], args[1]), dtype, lanes)
    if op == "not" and is_op(args[0], "not"):
        return args[0].args[0]
    return Apply(op, args, dtype, lanes)


_INDEX_RULES: dict[str, Callable[..., Expr]] = {
    "add": index.add,
    "sub": index.subtract,
    "mul": index.multiply,
    "div": lambda a, b: cast(a, FLOAT32) / cast(b, FLOAT32),
    "floordiv": index.floordiv,
    "mod": index.mod,
    "min": index.minimum,
    "max": index.maximum,
    **{op: functools.partial(index.compare, op) for op in COMPARISONS},
}


def _identity(op: str, a: Expr, b: Expr) -> Expr | None:
    """The result, if a constant operand makes the operation trivial."""
    if isinstance(a, Const) and op in ("add", "mul", "and", "or", "min", "max"):
        a, b = b, a
    if not isinstance(b, Const):
        return None
    if (op in ("mul", "div") and b.value == 1) or (op in _ZERO_IS_NEUTRAL and b.value == 0):
        return a
    if op in ("and", "or") and a.dtype is BOOL:
        return a if b.value == (op == "and") else b
    if op in ("min", "max") and a.dtype.is_float and not math.isnan(b.value):
        if b.value == (math.inf if op == "min" else -math.inf):
            return a
        return Apply("smaller" if op == "min" else "larger", (b, a), a.dtype, a.lanes)
    return None


def _as_size(x: Expr) -> Expr | None:
    """The index expression that an integer value was cast from, if the cast lost nothing."""
    if x.dtype is INDEX:
        return x
    if isinstance(x, Const) and x.dtype.is_integer:
        return Const(x.value, INDEX)
    if is_op(x, "cast") and x.dtype.is_integer and x.args[0].dtype is INDEX:
        return x.args[0] if _fits(x.args[0], x.dtype) else None
    return None


def _fits(size: Expr, dtype: DType) -> bool:
    """Indices are 32 bits wide on small targets."""
    return all(each.lowest <= size.lo and size.hi <= each.highest for each in (dtype, INT32))


def _on_sizes(op: str, args: Sequence[Expr], dtype: DType) -> Expr | None:
    """Arithmetic on sizes stays index algebra, so shape computations simplify."""
    a, b = map(_as_size, args)
    if a is None or b is None:
        return None
    if op in ("div", "rem"):
        if a.lo < 0 or b.lo < 1:
            return None
        op = "floordiv" if op == "div" else "mod"
    if op not in _INDEX_RULES:
        return None
    result = _INDEX_RULES[op](a, b)
    chosen = op in ("min", "max") and result in (a, b)
    if isinstance(result, Const) or chosen or all(_fits(x, args[0].dtype) for x in (a, b)):
        return cast(result, dtype) if dtype is BOOL or _fits(result, dtype) else None
    return None


def _select(condition: Expr, a: Expr, b: Expr, lanes: int) -> Expr:
    if isinstance(condition, Const) or a is b:
        return b if condition is Const(False, BOOL) else a
    if a.dtype is INDEX:
        return Apply("where", (condition, a, b), INDEX, lo=min(a.lo, b.lo), hi=max(a.hi, b.hi))
    x, y = _as_size(a), _as_size(b)
    sizes = x is not None and y is not None and _fits(x, a.dtype) and _fits(y, a.dtype)
    if sizes and lanes == 1 and not condition.reads_memory and _compares_sizes(condition):
        return cast(where(condition, index.as_index(a), index.as_index(b)), a.dtype)
    return Apply("where", (condition, a, b), a.dtype, lanes)


def _compares_sizes(condition: Expr) -> bool:
    return all(variable.dtype is INDEX for variable in condition.free)


def _convert(x: Expr, dtype: DType) -> Expr:
    if x.dtype is dtype:
        return x
    if x.dtype.is_string or dtype.is_string:
        return _convert_string(x, dtype)
    if x.dtype.is_narrow:
        return cast(Apply("cast", (x,), x.dtype.wide, x.lanes), dtype)
    if dtype.is_narrow:
        return _narrow(x, dtype)
    size = _as_size(x)
    if size is not None and size is not x:
        return cast(size, dtype)
    if is_op(x, "cast") and _widens(x.args[0].dtype, x.dtype):
        return cast(x.args[0], dtype)
    if dtype is BOOL:
        return ~equal(x, 0)
    if dtype is INDEX and not x.dtype.is_float:
        return Apply("cast", (x,), INDEX, lo=int(x.dtype.lowest), hi=int(x.dtype.highest))
    return Apply("cast", (x,), dtype, x.lanes)


def _narrow(x: Expr, dtype: DType) -> Expr:
    # By way of float32 it would be rounded twice.
    direct = x.dtype is FLOAT64 and dtype.is_float and dtype is not FLOAT8E8M0
    source = x if direct else cast(x, dtype.wide)
    moved = _without_conversion(source, dtype)
    return Apply("cast", (source,), dtype, x.lanes) if moved is None else moved


def _without_conversion(x: Expr, dtype: DType) -> Expr | None:
    """The narrow value, if `x` only chooses among constants and values widened from it."""
    if isinstance(x, Const):
        return cast(x, dtype)
    if is_op(x, "cast") and x.args[0].dtype is dtype:
        return x.args[0]
    if is_op(x, "where"):
        a, b = (_without_conversion(arg, dtype) for arg in x.args[1:])
        if a is not None and b is not None and not (isinstance(a, Const) and isinstance(b, Const)):
            return where(x.args[0], a, b)
    return None


def _convert_string(x: Expr, dtype: DType) -> Expr:
    """Only the 64-bit types are written and read as text; reading an integer saturates."""
    number = x.dtype if dtype.is_string else dtype
    go_between = UINT64 if number is UINT64 else INT64
    if number.is_float or dtype is BOOL:
        go_between = FLOAT64
    if dtype.is_string:
        return Apply("cast", (cast(x, go_between),), dtype)
    value: Expr = Apply("cast", (x,), go_between)
    if dtype.is_integer and dtype is not go_between:
        value = clamp(value, dtype.lowest, dtype.highest)
    return cast(value, dtype)


def _widens(source: DType, target: DType) -> bool:
    """Whether every value of `source` is one of `target` too, and a cast may skip `target`."""
    if source.is_narrow or source.is_string:
        return False
    if source.is_float or target.is_float:
        return source.is_float and target.is_float and source.bits < target.bits >= 32
    if INDEX in (source, target):
        return False
    return target.lowest <= source.lowest and source.highest <= target.highest
