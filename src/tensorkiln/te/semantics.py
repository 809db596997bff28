"""What each primitive operation means, in NumPy. Every one is defined for all of its inputs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorkiln.dtypes import ALL, FLOAT8E8M0, FLOAT32, Array, DType
from tensorkiln.te import string_semantics


def _divide(a: Array, b: Array) -> Any:
    """Integers truncate, and give 0 for a divisor of 0."""
    if a.dtype.kind == "f":
        return a / b
    return np.floor_divide(a - np.fmod(a, b), b)


def _shift(a: Array, count: Array, shift: np.ufunc) -> Any:
    """A count outside the type's width shifts every bit out."""
    width = 8 * a.dtype.itemsize
    return shift(a, np.where((count < 0) | (count > width), width, count).astype(a.dtype))


def _erf(x: Array) -> Any:
    return np.vectorize(math.erf, otypes=[np.float64])(x).astype(x.dtype)


def convert(x: Array, dtype: DType) -> Array:
    """Integers wrap; a float truncates and saturates on its way to an integer, and NaN gives 0."""
    if x.dtype.name in ALL:
        x = x.astype(ALL[x.dtype.name].wide.numpy, copy=False)
    if dtype is FLOAT8E8M0:
        return np.asarray(convert(x, FLOAT32).view(np.uint32) >> 23).astype("u1").view(dtype.numpy)
    if dtype.is_narrow and dtype.is_integer:
        return convert(x, dtype.wide).astype(dtype.numpy)
    if x.dtype.kind != "f" or dtype.is_float or dtype.kind == "bool":
        return x.astype(dtype.numpy)
    inside = np.where((x > dtype.lowest) & (x < dtype.highest), x, 0).astype(dtype.numpy)
    lowest, highest = np.array([dtype.lowest, dtype.highest], dtype.numpy)
    return np.where(x >= dtype.highest, highest, np.where(x <= dtype.lowest, lowest, inside))


# Every type that is quantized to has saturated long before this many steps.
MOST_STEPS = 1 << 22


def _encode(steps: Array, zero: Array) -> Any:
    return np.rint(np.clip(np.nan_to_num(steps), -MOST_STEPS, MOST_STEPS)).astype(np.int32) + zero


def _rescale(x: Array, multiplier: Array, addend: Array) -> Any:
    return ((x.astype(np.int64) * multiplier + (1 << 31)) >> 32).astype(np.int32) + addend


def _scale_down(x: Array, multiplier: Array, addend: Array, count: Array) -> Any:
    return (
        ((x.astype(np.int64) * multiplier + (1 << 30)) >> 32).astype(np.int32) + addend
    ) >> count


def _pairs(a: Array, b: Array) -> Any:
    return (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16)


# Operations that the C library has under the same name.
LIBRARY: dict[str, Callable[..., Any]] = {
    "sqrt": np.sqrt,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "erf": _erf,
    "tanh": np.tanh,
    "floor": np.floor,
    "ceil": np.ceil,
    "rint": np.rint,
    "pow": np.power,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
}

OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    # Compiled code rounds this once if the processor can, and else twice.
    "multiply_add": lambda a, b, c: a * b + c,
    # The same as a step of a sum, whose total should stay in its register.
    "accumulate": lambda a, b, c: a * b + c,
    "div": _divide,
    "rem": np.fmod,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    # These two give their second argument if either is NaN, which is one instruction on x86.
    "smaller": lambda a, b: np.where(a < b, a, b),
    "larger": lambda a, b: np.where(a > b, a, b),
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": lambda a, count: _shift(a, count, np.left_shift),
    "shr": lambda a, count: _shift(a, count, np.right_shift),
    "where": np.where,
    "masked": lambda visible, score: np.where(visible, score, -np.inf),
    "decode": lambda steps: steps,
    "encode": _encode,
    "rescale": _rescale,
    "round_shift": lambda x, count, addend: ((x >> count) + addend) >> 1,
    "scale_down": _scale_down,
    "pairs": _pairs,
    "accumulate_pairs": lambda a, b, c: _pairs(a, b) + c,
    **LIBRARY,
}


def is_defined(op: str) -> bool:
    conversion = op in ("cast", "bitcast", "saturate")
    return conversion or op in OPERATIONS or op in string_semantics.OPERATIONS


def perform(op: str, arguments: list[Array], dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        textual = dtype.is_string or arguments[0].dtype.hasobject
        if op in string_semantics.OPERATIONS or (op == "cast" and textual):
            element = functools.partial(string_semantics.perform, op, dtype)
            results = np.frompyfunc(element, len(arguments), 1)(*arguments)
            return np.asarray(results, object).astype(dtype.numpy)
        if op == "cast":
            return convert(arguments[0], dtype)
        if op == "bitcast":
            return arguments[0].view(dtype.numpy)
        if op == "saturate":
            return np.asarray(np.clip(arguments[0], dtype.lowest, dtype.highest), dtype.numpy)
        return np.asarray(OPERATIONS[op](*arguments), dtype.numpy)
