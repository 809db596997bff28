"""Index expressions that move with time.

Sums, constant divisions, minima and comparisons are periodic once every boundary is passed. So a
short signal, evaluated with NumPy, shows all that such an expression ever does.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from tensorkiln.dtypes import BOOL, INDEX, Array
from tensorkiln.errors import UnsupportedError
from tensorkiln.te import Expr, index
from tensorkiln.te.expr import Const, Sum, Var, is_op
from tensorkiln.te.interpret import interpret
from tensorkiln.te.traverse import substitute, walk

ALWAYS, NEVER = Const(True, BOOL), Const(False, BOOL)
# In steps of the input. They bound the time and the memory that the analysis takes.
_LONGEST_PERIOD, _LONGEST_REACH = 1 << 16, 1 << 22
_MOST_POINTS = 1 << 27


class NotStreamableError(UnsupportedError):
    def __init__(self, reason: str, remedy: str = "") -> None:
        remedy = remedy or "Stream the part of the model that comes before it."
        super().__init__(f"it cannot be streamed, since {reason}", remedy)


def is_position(expr: Expr) -> bool:
    """Whether it is index algebra throughout."""
    return not expr.reads_memory and all(x.dtype in (INDEX, BOOL) for x in walk(expr))


def is_converted_position(expr: Expr) -> bool:
    return is_op(expr, "cast") and expr.args[0].dtype is INDEX and is_position(expr.args[0])


def guarded(root: Expr, moving: Collection[Var]) -> Iterator[tuple[Expr, Expr]]:
    """The nodes down to indices and their comparisons, each with when it is evaluated.

    Only conditions on the `moving` variables alone are kept, so a guard may hold too often.
    """
    stack: list[tuple[Expr, Expr]] = [(root, ALWAYS)]
    seen = set()
    while stack:
        node, guard = item = stack.pop()
        if item in seen:
            continue
        seen.add(item)
        yield item
        if is_converted_position(node) or is_leaf(node):
            continue
        guards = [guard] * len(node.args)
        if is_op(node, "where") and is_position(test := node.args[0]) and test.free <= {*moving}:
            guards[1:] = guard & test, guard & ~test
        stack += reversed([*zip(node.args, guards, strict=True)])


def is_leaf(node: Expr) -> bool:
    """An index, or a comparison of two."""
    return (node.dtype is INDEX or is_op(node, "lt", "le", "eq")) and is_position(node)


def positions_in(root: Expr, moving: Collection[Var]) -> Iterator[tuple[Expr, Expr]]:
    """The largest indices and comparisons that move, each with its guard."""
    for node, guard in guarded(root, moving):
        leaf = node.args[0] if is_converted_position(node) else node
        if not leaf.free.isdisjoint(moving) and is_leaf(leaf):
            yield leaf, guard


@dataclass(frozen=True)
class Rhythm:
    """In steps of the input: how far from each end the boundaries lie, and the period between."""

    reach: int
    period: int

    @classmethod
    def of(cls, roots: Iterable[Expr], speeds: Mapping[Var, Fraction]) -> Rhythm:
        """`speeds` says how far each variable moves with one step of the input."""
        leaves = [leaf for root in roots for leaf, _ in positions_in(root, speeds)]
        periods, reach = [speed.denominator for speed in speeds.values()], 0
        # Each node moves by a multiple of this.
        grains: dict[Expr, Fraction] = {}
        for node in walk(*leaves):
            grain = speeds.get(node) if isinstance(node, Var) else _grain(node, grains)
            if grain:
                periods.append(grain.denominator)
                reach = max(reach, math.ceil(_distance(node, speeds) / grain))
            grains[node] = Fraction(0) if not grain or is_op(node, "mod") else grain
        if (period := math.lcm(*periods)) > _LONGEST_PERIOD:
            raise NotStreamableError(f"its steps repeat only after {period:,} of the input")
        if reach > _LONGEST_REACH:
            raise NotStreamableError(f"it reaches over more than {_LONGEST_REACH:,} steps")
        return cls(reach, period)

    @property
    def samples(self) -> tuple[int, int]:
        """Two lengths that show it all. What differs between them grows with the signal."""
        unit = (self.reach // self.period + 3) * self.period
        return 2 * unit, 3 * unit


def _grain(node: Expr, grains: Mapping[Expr, Fraction]) -> Fraction:
    parts = [grains[arg] for arg in node.args]
    if not any(parts):
        return Fraction(0)
    if isinstance(node, Sum):
        terms = [(atoms, k) for atoms, k in node.terms if any(grains[atom] for atom in atoms)]
        if all(len(atoms) == 1 for atoms, _ in terms):
            return _common([k * grains[atoms[0]] for atoms, k in terms])
    elif not is_op(node, "floordiv", "mod"):
        return _common(parts)
    elif isinstance(divisor := node.args[1], Const):
        return parts[0] / int(divisor.value)
    raise NotStreamableError("it mixes the time axis with another, or with the signal's length")


def _common(fractions: Sequence[Fraction]) -> Fraction:
    """The greatest common divisor."""
    numerators, denominators = zip(*(x.as_integer_ratio() for x in fractions), strict=True)
    return Fraction(math.gcd(*numerators), math.lcm(*denominators))


def _distance(node: Expr, moving: Iterable[Var]) -> int:
    """How far from zero, or from a tie of its two sides, it can be when time starts."""
    if is_op(node, "lt", "le", "eq", "min", "max"):
        node = node.args[0] - node.args[1]
    elif not isinstance(node, Sum):
        return 0
    start = substitute(node, dict.fromkeys(moving, 0))
    return max(-start.lo, start.hi)


def sweep(expr: Expr, given: Mapping[Var, Array | int]) -> Array:
    """A row for each of the given values, and a column for each point of the other variables.

    A variable that only ever pushes the result one way takes just its two ends.
    """
    plain = expr.args[0] - expr.args[1] if is_op(expr, "lt", "le") else expr

    def values(variable: Var) -> Sequence[int]:
        is_linear = plain.dtype is INDEX and index.stride(plain, variable) is not None
        return (variable.lo, variable.hi) if is_linear else range(variable.lo, variable.hi + 1)

    others = [*expr.free.difference(given)]
    grid = {variable: np.reshape(value, (-1, 1)) for variable, value in given.items()}
    shape = max(map(len, grid.values())), math.prod(len(values(x)) for x in others)
    if math.prod(shape) > _MOST_POINTS:
        raise NotStreamableError("its windows are too long and too uneven to follow")
    points = np.array([*itertools.product(*map(values, others))], np.int64)
    return np.broadcast_to(interpret(expr, grid | dict(zip(others, points.T, strict=True))), shape)
