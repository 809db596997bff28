"""The matrices of Winograd's minimal filtering, F(m, r): m outputs of an r-tap filter.

y = Aᵀ [(G g) ⊙ (Bᵀ d)], from evaluating polynomials at m + r - 2 points and at infinity.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import polynomial

from tensorkiln.dtypes import Array
from tensorkiln.te import Expr
from tensorkiln.te.functions import multiply_add

# Pairs ±p share their even and odd parts. Magnitudes near 1 keep rounding errors small.
_POINTS = {
    4: (0, 1, -1),
    5: (0, 1, -1, 0.5),
    6: (0, 0.625, -0.625, 1.5, -1.5),
    8: (0, 1, -1, 0.5, -0.5, 2, -2),
}
SIZES = tuple(_POINTS)


@dataclass(frozen=True)
class Transform:
    outputs: int
    taps: int

    @property
    def size(self) -> int:
        return self.outputs + self.taps - 1

    @property
    def _points(self) -> tuple[float, ...]:
        return _POINTS[self.size]

    def _others(self, point: float | None) -> list[float]:
        return [other for other in self._points if other != point]

    @functools.cached_property
    def filter_matrix(self) -> Array:
        rows = [
            np.power(float(p), range(self.taps)) / np.prod([p - q for q in self._others(p)])
            for p in self._points
        ]
        return np.array([*rows, np.eye(self.taps)[-1]])

    def of_input(self, data: Sequence[Expr]) -> list[Expr]:
        results = []
        for point in (*self._points, None):
            coefficients = polynomial.polyfromroots(self._others(point)).round(12)
            terms = list(zip(map(float, coefficients), data, strict=False))
            results.append(_combination([_factored(terms[::2]), _factored(terms[1::2])]))
        return results

    def of_output(self, products: Sequence[Expr]) -> list[Expr]:
        at = dict(zip(self._points, products, strict=False))
        results = []
        for power in range(self.outputs):
            terms = [(1.0, products[-1])] if power == self.outputs - 1 else []
            for p, value in at.items():
                if p == 0 or -p not in at:
                    terms.append((p**power, value))
                elif p > 0:
                    terms.append((p**power, value - at[-p] if power % 2 else value + at[-p]))
            results.append(_combination(terms))
        return results


def _factored(terms: Sequence[tuple[float, Expr]]) -> tuple[float, Expr]:
    """The sum as a factor times a sum that the opposite point has too."""
    lead = next((factor for factor, _ in reversed(terms) if factor), 0.0)
    if not lead:
        return 0.0, terms[0][1]
    return lead, _combination([(factor / lead, value) for factor, value in terms])


def _combination(terms: Sequence[tuple[float, Expr]]) -> Expr:
    """Starts from a term that needs no multiplication, so that the rest are multiply-adds."""
    (factor, value), *rest = sorted((t for t in terms if t[0]), key=lambda term: term[0] != 1)
    total = value * float(factor)
    for factor, value in rest:
        if abs(factor) == 1:
            total = total + value if factor == 1 else total - value
        else:
            total = multiply_add(value, float(factor), total)
    return total
