"""Expressions of strings. Positions count UTF-8 bytes, and what does not fit is cut off."""

from __future__ import annotations

from tensorkiln.dtypes import BOOL, INT32, UINT32
from tensorkiln.te import index
from tensorkiln.te.expr import Dim, Expr
from tensorkiln.te.scalar import apply, cast, where


def stated_length(text: Expr) -> Expr:
    """The count in the struct, which a caller may have set above the capacity."""
    return apply("string_length", [text], UINT32)


def length(text: Expr) -> Expr:
    count = index.as_index(cast(stated_length(text), INT32))
    return index.minimum(index.maximum(count, 0), text.dtype.max_string)


def byte(text: Expr, position: Dim) -> Expr:
    """As an int32; -1 outside the string."""
    return apply("string_byte", [text, index.as_index(position)], INT32)


def substring(text: Expr, start: Dim, end: Dim) -> Expr:
    return apply("string_slice", [text, index.as_index(start), index.as_index(end)], text.dtype)


def concat(a: Expr, b: Expr) -> Expr:
    return apply("string_concat", [a, b], a.dtype)


def is_before(a: Expr, b: Expr) -> Expr:
    """In the order of their bytes."""
    return apply("string_is_before", [a, b], BOOL)


def character(text: Expr, position: Dim) -> Expr:
    """The code point that starts at a byte. A byte that is no UTF-8 gives 0xDC00 plus itself."""
    return apply("string_character", [text, index.as_index(position)], INT32)


def width(code_point: Expr) -> Expr:
    """The bytes that a character takes."""
    single = (code_point < 0x80) | ((code_point >= 0xDC80) & (code_point <= 0xDCFF))
    return where(single, 1, where(code_point < 0x800, 2, where(code_point < 0x10000, 3, 4)))


def append(text: Expr, code_point: Expr) -> Expr:
    return apply("string_append", [text, code_point], text.dtype)


def is_number(text: Expr) -> Expr:
    """Whether a cast can read it. One that it cannot read is cast as NaN is."""
    return apply("string_is_number", [text], BOOL)
