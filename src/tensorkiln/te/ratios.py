"""Floating-point arithmetic on sizes, as exporters write it, turned back into index algebra.

A float holds `n / 2**k` exactly while `n` fits its significand. Only then is anything rewritten.
"""

from __future__ import annotations

import math
from typing import TypeAlias

from tensorkiln.dtypes import FLOAT32, FLOAT64, INDEX
from tensorkiln.te import index
from tensorkiln.te.expr import Apply, Const, Expr, is_op
from tensorkiln.te.scalar import cast
from tensorkiln.te.traverse import rewrite

# A numerator, and a denominator that is a power of two.
Ratio: TypeAlias = tuple[Expr, int]

_LARGEST_EXACT = {FLOAT32: 1 << 24, FLOAT64: (1 << 31) - 1}
_ALIGNED = {
    "add": index.add,
    "sub": index.subtract,
    "min": index.minimum,
    "smaller": index.minimum,
    "max": index.maximum,
    "larger": index.maximum,
}


def without_floats(root: Expr) -> Expr:
    """Replace each cast from a float to an integer whose value index algebra can give."""

    def visit(node: Expr) -> Expr | None:
        if is_op(node, "cast") and node.dtype.is_integer and node.args[0].dtype.is_float:
            whole = _rounded("trunc", node.args[0])
            if (
                whole is not None
                and node.dtype.lowest <= whole.lo <= whole.hi <= node.dtype.highest
            ):
                return cast(whole, node.dtype)
        return None

    return rewrite(root, visit)


def _ratio(x: Expr) -> Ratio | None:
    ratio = _unrounded(x)
    if ratio is None:
        return None
    largest = max(-ratio[0].lo, ratio[0].hi, ratio[1])
    return ratio if largest <= _LARGEST_EXACT.get(x.dtype, 0) else None


def _unrounded(x: Expr) -> Ratio | None:
    if isinstance(x, Const) and math.isfinite(x.value):
        numerator, denominator = x.value.as_integer_ratio()
        return index.as_index(numerator), denominator
    if not isinstance(x, Apply) or x.reads_memory:
        return None
    if x.op == "cast":
        (source,) = x.args
        return (source, 1) if source.dtype is INDEX else _ratio(source)
    if x.op in ("floor", "ceil"):
        whole = _rounded(x.op, x.args[0])
        return None if whole is None else (whole, 1)
    if len(x.args) != 2 or (left := _ratio(x.args[0])) is None:
        return None
    if (right := _ratio(x.args[1])) is None:
        return None
    (a, p), (b, q) = left, right
    if x.op == "mul":
        return a * b, p * q
    if x.op == "div" and b.lo == b.hi > 0 and b.lo.bit_count() == 1:
        return a * q, p * b.lo
    if x.op in _ALIGNED:
        common = max(p, q)
        return _ALIGNED[x.op](a * (common // p), b * (common // q)), common
    return None


def _rounded(direction: str, x: Expr) -> Expr | None:
    """A quotient of exact integers never rounds onto an integer, so it need not be exact itself."""
    dividend, divisor = x.args if is_op(x, "div") else (x, Const(1.0, x.dtype))
    left, right = _ratio(dividend), _ratio(divisor)
    if left is None or right is None:
        return None
    a, b = left[0] * right[1], right[0] * left[1]
    if b.lo < 1 or max(-a.lo, a.hi) > _LARGEST_EXACT[x.dtype]:
        return None
    if direction == "trunc" and a.lo < 0 and b.hi > 1:
        return None
    return index.as_index(index.ceildiv(a, b)) if direction == "ceil" else a // b
