"""Types and literals in C."""

from __future__ import annotations

import math

import numpy as np

from tensorkiln.dtypes import BOOL, FLOAT32, FLOAT64, INDEX, INT32, DType, utf8
from tensorkiln.te.expr import Const
from tensorkiln.te.narrow import bit_pattern

_SCALARS = {BOOL: "bool", FLOAT32: "float", FLOAT64: "double", INDEX: "ptrdiff_t"}


def short_name(dtype: DType, lanes: int = 1) -> str:
    """As in `f32` and `i32x8`. A vector of truth values is a mask of integers."""
    if dtype is BOOL and lanes > 1:
        dtype = INT32
    spelled_out = dtype in (BOOL, INDEX) or dtype.is_narrow or dtype.is_string
    name = dtype.name if spelled_out else f"{dtype.kind[0]}{dtype.bits}"
    return name if lanes == 1 else f"{name}x{lanes}"


def c_type(dtype: DType, lanes: int = 1) -> str:
    dtype = dtype.carrier if dtype.is_narrow else dtype
    return short_name(dtype, lanes) if lanes > 1 else _SCALARS.get(dtype, f"{dtype.name}_t")


def literal(constant: Const) -> str:
    value, dtype = constant.value, constant.dtype
    if dtype is BOOL:
        return "true" if value else "false"
    if dtype.is_string:
        characters = [f"'{chr(x)}'" if bytes([x]).isalnum() else f"'\\{x:o}'" for x in utf8(value)]
        return f"((string_t){{{len(characters)}, {{{', '.join(characters) or 0}}}}})"
    if dtype.is_narrow:
        return f"{bit_pattern(value, dtype):#x}"
    if dtype.is_float:
        if math.isfinite(value):
            return f"{np.float32(value)!s}f" if dtype is FLOAT32 else repr(value)
        special = "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
        return special if dtype is FLOAT32 else f"(double){special}"
    if dtype.kind == "int" and value == dtype.lowest:
        return f"INT{dtype.bits}_MIN"
    if dtype is INDEX or dtype.bits < 32:
        return str(value)
    if dtype.bits == 64:
        return f"{dtype.kind.upper()}64_C({value})"
    return f"{value}u" if dtype.kind == "uint" else str(value)
