"""What the primitive operations on strings mean, one element at a time."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

from tensorkiln.dtypes import DType, from_utf8, utf8

_BLANKS = " \t\n\v\f\r"
_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)", re.I | re.A)
_INTEGER = re.compile(r"[+-]?[0-9]+")


def _is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text.strip(_BLANKS)))


def _parsed(text: str, dtype: DType) -> float | bool:
    real = float(text) if _is_number(text) else math.nan
    if not dtype.is_integer:
        return real
    number = int(text) if _INTEGER.fullmatch(text.strip(_BLANKS)) else real
    return 0 if math.isnan(real) else int(min(max(number, dtype.lowest), dtype.highest))


def _spelled(number: float) -> str:
    text = f"{number:.8g}" if isinstance(number, float) else str(int(number))
    return {"nan": "NaN", "inf": "INF", "-inf": "-INF"}.get(text, text)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "string_length": lambda text: len(utf8(text)),
    "string_byte": lambda text, at: utf8(text)[at] if 0 <= at < len(utf8(text)) else -1,
    "string_slice": lambda text, start, end: from_utf8(utf8(text)[max(start, 0) : max(end, 0)]),
    "string_concat": lambda a, b: a + b,
    "string_append": lambda text, code_point: text + chr(code_point),
    "string_character": lambda text, at: ord(from_utf8(utf8(text)[max(at, 0) :] or "\0")[0]),
    "string_is_before": lambda a, b: utf8(a) < utf8(b),
    "string_is_number": _is_number,
}


def perform(op: str, dtype: DType, *arguments: Any) -> Any:
    result = arguments[0] if op == "cast" else OPERATIONS[op](*arguments)
    if not dtype.is_string:
        return _parsed(result, dtype) if op == "cast" else result
    text = result if isinstance(result, str) else _spelled(result)
    return from_utf8(utf8(text)[: dtype.max_string])
