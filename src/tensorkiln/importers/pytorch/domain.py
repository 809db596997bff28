"""The sizes that a model's inputs may have."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import sympy
import torch
from torch.utils._sympy.functions import Max, Min
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from tensorkiln.dtypes import Array
from tensorkiln.importers.pytorch.conditions import evaluate
from tensorkiln.importers.ranges import Range

# A value for each variable.
Point: TypeAlias = dict[sympy.Symbol, int]

_LARGEST_SIZE = 2**31 - 1
_MOST_POINTS = 1 << 18
# Of one variable.
_MOST_VALUES = 1 << 14
# The work of a proof triples with each. What is not proved is checked at run time.
_MOST_VARIABLES_PROVED = 4


class Place(NamedTuple):
    """An axis of one of the flat inputs. An input that is a Python integer has no axis."""

    leaf: int
    axis: int | None

    def of(self, leaves: Sequence[Any]) -> Any:
        return leaves[self.leaf] if self.axis is None else leaves[self.leaf].shape[self.axis]


def places_in(leaves: Sequence[Any]) -> list[Place]:
    return [
        Place(index, axis)
        for index, leaf in enumerate(leaves)
        if isinstance(leaf, torch.Tensor | torch.SymInt)
        for axis in (range(leaf.ndim) if isinstance(leaf, torch.Tensor) else [None])
    ]


def default_name(input_name: str, place: Place) -> str:
    return input_name if place.axis is None else re.sub(r"\W", "_", f"{input_name}_dim{place.axis}")


@dataclass
class Domain:
    """Each varying size is a formula in variables, most often just one of them."""

    sizes: dict[Place, sympy.Expr] = field(default_factory=dict)
    ranges: dict[sympy.Symbol, Range] = field(default_factory=dict)
    # The variables that the user has named.
    named: set[sympy.Symbol] = field(default_factory=set)

    def solved(self, sizes: Mapping[Place, Any]) -> dict[sympy.Symbol, Any]:
        """Each variable from the sizes, which may be numbers or values of the graph."""
        found: dict[sympy.Symbol, Any] = {}
        for place, formula in sorted(self.sizes.items(), key=lambda item: not item[1].is_Symbol):
            offset, term = formula.as_coeff_Add()
            factor, variable = term.as_coeff_Mul()
            if variable.is_Symbol and variable not in found:
                size = sizes[place] - int(offset) if offset else sizes[place]
                found[variable] = size if factor == 1 else size // int(factor)
        return found


def bounds(formula: sympy.Basic, ranges: Mapping[sympy.Symbol, Range]) -> ValueRanges[Any]:
    ends = {x: (lo, _LARGEST_SIZE if hi is None else hi) for x, (lo, hi) in ranges.items()}
    return bound_sympy(formula, {x: ValueRanges(*pair) for x, pair in ends.items()})


def range_of(size: sympy.Expr, ranges: Mapping[sympy.Symbol, Range]) -> Range:
    found = bounds(size, ranges)
    is_open = any(ranges[variable][1] is None for variable in size.free_symbols)
    return max(int(found.lower), 0), None if is_open else int(found.upper)


class Grid:
    """Points of a domain at which to try formulas: all of them, unless there are too many."""

    def __init__(self, domain: Domain, formulas: Iterable[sympy.Basic], near: Point) -> None:
        formulas = list(formulas)
        self._domain, self._near = domain, near
        variables = sorted({x for each in formulas for x in each.free_symbols}, key=str)
        constants = {abs(int(x)) for each in formulas for x in each.atoms(sympy.Integer)}
        self._values = {x: np.asarray([size]) for x, size in near.items()}
        # An open range ends here, so that the product of all sizes fits 64 bits.
        budget, far = _MOST_POINTS, int(2 ** (56 / max(len(variables), 1)))
        for index, variable in enumerate(sorted(variables, key=self._count)):
            share = min(int(budget ** (1 / (len(variables) - index))), _MOST_VALUES)
            self._values[variable] = self._chosen(variable, share, constants, far)
            budget //= len(self._values[variable])
        self._axes = [x for x, values in self._values.items() if len(values) > 1]
        self.shape = tuple(len(self._values[x]) for x in self._axes)
        self.sizes = {x: np.asarray(size) for x, size in near.items()}
        self.sizes |= zip(
            self._axes, np.ix_(*map(self._values.__getitem__, self._axes)), strict=True
        )

    def _count(self, variable: sympy.Symbol) -> float:
        lo, hi = self._domain.ranges[variable]
        return math.inf if hi is None else hi - lo + 1

    def _chosen(self, variable: sympy.Symbol, count: int, constants: set[int], far: int) -> Array:
        """The example's value, the ends, those around the formulas' constants, and the lowest."""
        (lo, hi), near = self._domain.ranges[variable], self._near[variable]
        marks = [mark for mark in sorted(constants) if mark < _MOST_POINTS]
        top = max(min(far, 4 * max([_MOST_VALUES, *marks])), near + 2) if hi is None else hi
        around = [mark + step for mark in marks for step in (0, 1, -1)]
        wanted = [near, lo, lo + 1, lo + 2, top, *around, *range(lo, lo + count)]
        return np.sort([size for size in dict.fromkeys(wanted) if lo <= size <= top][:count])

    def where(self, formulas: Iterable[sympy.Basic]) -> Array:
        """The points at which all hold."""
        mask = np.ones(self.shape, bool)
        for formula in formulas:
            mask &= evaluate(formula, self.sizes)
        return mask

    def points(self, mask: Array) -> dict[sympy.Symbol, Array]:
        return {x: np.broadcast_to(values, self.shape)[mask] for x, values in self.sizes.items()}

    def values(self, variable: sympy.Symbol, mask: Array | None = None) -> Array:
        """Those that a variable takes at the points of the mask, in rising order."""
        if mask is None:
            return self._values[variable]
        others = tuple(axis for axis, x in enumerate(self._axes) if x != variable)
        return np.asarray(self._values[variable][np.ravel(mask.any(others))])

    def most_general(self, mask: Array) -> Point:
        """The point nearest to the example, of those with the fewest sizes of 0 and 1."""
        points = self.points(mask)
        distance = np.sum([abs(values - self._near[x]) for x, values in points.items()], 0)
        best = np.lexsort((distance, np.sum([values < 2 for values in points.values()], 0)))[0]
        return {x: int(values[best]) for x, values in points.items()}

    def hull(self, mask: Array) -> dict[sympy.Symbol, Range]:
        """The ranges without the ends that lie outside the mask."""
        ranges = dict(self._domain.ranges)
        for variable, values in self._values.items():
            kept = self.values(variable, mask)
            below, above = values[values < kept[0]], values[values > kept[-1]]
            lo, hi = ranges[variable]
            ranges[variable] = (
                int(below[-1]) + 1 if below.size else lo,
                int(above[0]) - 1 if above.size else hi,
            )
        return ranges

    def inside(self, ranges: Mapping[sympy.Symbol, Range]) -> Array:
        mask = np.ones(self.shape, bool)
        for variable, (lo, hi) in ranges.items():
            mask &= (self.sizes[variable] >= lo) & (hi is None or self.sizes[variable] <= hi)
        return mask

    def settles(self, formula: sympy.Basic, ranges: Mapping[sympy.Symbol, Range]) -> bool:
        """Whether each comparison is, at any point left out, as at a point of the grid."""
        for comparison in _without_extremes(formula, ranges).atoms(sympy.Rel):
            centred = comparison.func(sympy.expand(comparison.lhs - comparison.rhs), 0)
            for variable in centred.free_symbols:
                values, (lo, hi) = self._values[variable], ranges[variable]
                values = values[values >= lo]
                last = int(values[values == lo + np.arange(len(values))].max(initial=lo - 1))
                if hi is not None and last >= hi:
                    continue
                if len(centred.free_symbols) > _MOST_VARIABLES_PROVED:
                    return False
                pieces = {x: _pieces(ranges[x]) for x in centred.free_symbols}
                pieces[variable] = [(last, hi)]
                for box in itertools.product(*pieces.values()):
                    if not bounds(centred, dict(zip(pieces, box, strict=True))).is_singleton():
                        return False
        return True


def _without_extremes(formula: sympy.Basic, ranges: Mapping[sympy.Symbol, Range]) -> sympy.Basic:
    """min(n, 512) is n if n is at most 512, which interval arithmetic alone cannot use."""

    def decided(extreme: sympy.Expr) -> sympy.Expr:
        wins = sympy.Le if isinstance(extreme, Min) else sympy.Ge
        for each in extreme.args:
            if all(bounds(wins(each, other), ranges).lower for other in extreme.args):
                return each
        return extreme

    return formula.replace(lambda each: isinstance(each, Min | Max), decided)


def _pieces(whole: Range) -> list[Range]:
    """A product is bounded well only if the factors 0 and 1 are taken apart."""
    lo, hi = whole
    return [whole] if lo > 1 else [(0, 0), (1, 1), (2, hi)][lo : None if hi is None else hi + 1]
