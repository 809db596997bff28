"""The range of an expression of any type, from which the bound of a size is derived.

It ignores wrapping and NaN, so whoever relies on a range must check it during the run.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

from tensorkiln.dtypes import INDEX
from tensorkiln.te import index
from tensorkiln.te.expr import Apply, Const, Expr, Load, Reduce, Sum, Var
from tensorkiln.te.tensor import Assembly, Compute, Constant, Tensor

Range: TypeAlias = tuple[float, float]

_ANYTHING = (-math.inf, math.inf)
# How many tensors deep the definitions are followed.
_DEPTH = 12
# More than the rounding error of one float32 operation.
_SLACK = 2.0**-23


def _times(a: float, b: float) -> float:
    return a * b if a and b else 0


def _rounding(direction: Callable[[float], int]) -> Callable[[float], float]:
    return lambda x: direction(x) if math.isfinite(x) else x


# Each takes its extremes at the corners of its arguments' ranges.
_MONOTONIC: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": _times,
    "neg": operator.neg,
    "min": min,
    "smaller": min,
    "max": max,
    "larger": max,
    "floor": _rounding(math.floor),
    "ceil": _rounding(math.ceil),
    "rint": _rounding(round),
}


def value_range(root: Expr, facts: Mapping[Expr, Range]) -> Range:
    """The least and the greatest value. `facts` holds the ranges that are known already."""
    return _Ranges(facts).of(root, _DEPTH)


class _Ranges:
    def __init__(self, facts: Mapping[Expr, Range]) -> None:
        self._known = dict(facts)

    def of(self, node: Expr, depth: int) -> Range:
        if node not in self._known:
            lo, hi = self._derive(node, depth)
            # The limits of a wider type are no useful bound.
            if node.dtype.bits <= 8 and not node.dtype.is_float:
                lo, hi = max(lo, node.dtype.lowest), min(hi, node.dtype.highest)
            elif node.dtype.kind == "uint":
                lo = max(lo, 0)
            self._known[node] = (lo, hi) if lo <= hi else _ANYTHING
        return self._known[node]

    def _derive(self, node: Expr, depth: int) -> Range:
        match node:
            case Const():
                return node.value, node.value
            case Var():
                return node.lo, node.hi
            case Load():
                return self._elements(node.tensor, depth)
            case Sum():
                total: Range = (0, 0)
                for atoms, factor in node.terms:
                    term: Range = (factor, factor)
                    for atom in atoms:
                        term = _corners(_times, term, self.of(atom, depth))
                    total = _corners(operator.add, total, term)
                return total
            case Reduce(op="add"):
                count = (index.lower(node.count), index.upper(node.count))
                return _corners(_times, self.of(node.body, depth), count)
            case Reduce(op="min" | "max"):
                return self.of(node.body, depth)
            case Apply():
                return _applied(node, [self.of(arg, depth) for arg in node.args])
        return _ANYTHING

    def _elements(self, tensor: Tensor, depth: int) -> Range:
        if isinstance(tensor, Constant) and tensor.array.size and tensor.dtype.kind != "string":
            return float(tensor.array.min()), float(tensor.array.max())
        if isinstance(tensor, Compute) and depth:
            return self.of(tensor.body, depth - 1)
        if isinstance(tensor, Assembly) and depth and tensor.pieces:
            return _hull(self._elements(piece, depth - 1) for _, piece in tensor.pieces)
        return _ANYTHING


def _applied(node: Apply, args: list[Range]) -> Range:
    whole = not node.dtype.is_float
    if node.op == "where":
        return _hull(args[1:])
    if node.op == "cast":
        lo, hi = _corners(_rounding(math.trunc), args[0]) if whole else args[0]
    elif node.op == "abs":
        lo, hi = 0, max(map(abs, args[0]))
    elif node.op in _MONOTONIC:
        lo, hi = _corners(_MONOTONIC[node.op], *args)
    elif node.op in ("div", "floordiv") and (args[1][0] > 0 or args[1][1] < 0):
        lo, hi = _corners(operator.truediv, *args)
        if whole:
            direction = math.floor if node.dtype is INDEX else math.trunc
            lo, hi = _corners(_rounding(direction), (lo, hi))
    elif node.op in ("rem", "mod"):
        hi = max(map(abs, args[1])) - whole
        lo = -hi
    else:
        return _ANYTHING
    if not whole and node.op in ("add", "sub", "mul", "div"):
        return lo - abs(lo) * _SLACK, hi + abs(hi) * _SLACK
    return lo, hi


def _corners(function: Callable[..., float], first: Range, second: Range | None = None) -> Range:
    if second is None:
        values = [function(a) for a in first]
    else:
        values = [function(a, b) for a in first for b in second]
    # Infinities that cancel lie between the other corners.
    numbers = [_bounded(value) for value in values if value == value]
    return (min(numbers), max(numbers)) if numbers else _ANYTHING


def _bounded(value: float) -> float:
    """Integers could grow past what a float holds."""
    return value if abs(value) < 2**128 else math.inf if value > 0 else -math.inf


def _hull(ranges: Iterable[Range]) -> Range:
    lows, highs = zip(*ranges, strict=True)
    return min(lows), max(highs)
