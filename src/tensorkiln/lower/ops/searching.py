"""Binary search in constant tables of numbers or strings."""

from __future__ import annotations

from tensorkiln import te
from tensorkiln.loops import Builder
from tensorkiln.te import Expr, Tensor, strings


def count_up_to(code: Builder, keys: Tensor, value: Expr) -> Expr:
    """How many of the ascending keys are at most `value`. Strings ascend by their UTF-8."""
    low, high = code.variable("low", 0), code.variable("high", keys.size)
    if keys.size != 0:
        with code.while_(low < high):
            middle = code.let("middle", (low + high) // 2)
            key = keys[middle]
            with code.if_(strings.is_before(value, key) if keys.dtype.is_string else value < key):
                code.assign(high, middle)
            with code.else_():
                code.assign(low, middle + 1)
    return low


def find(code: Builder, keys: Tensor, value: Expr) -> Expr:
    """The position of `value` among the ascending keys, or -1."""
    if keys.size == 0:
        return te.as_index(-1)
    last = code.let("last", te.maximum(count_up_to(code, keys, value) - 1, 0))
    return code.let("found", te.where(te.equal(keys[last], value), last, -1))
