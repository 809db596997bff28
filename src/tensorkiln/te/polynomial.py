"""Integer polynomials as dictionaries from monomial to coefficient. The atoms are expressions."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from tensorkiln.te.expr import Expr, Monomial

Polynomial: TypeAlias = "dict[Monomial, int]"


def add(a: Polynomial, b: Polynomial, scale: int = 1) -> Polynomial:
    """a + scale * b"""
    total = dict(a)
    for monomial, factor in b.items():
        total[monomial] = total.get(monomial, 0) + scale * factor
        if not total[monomial]:
            del total[monomial]
    return total


def multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    product: Polynomial = {}
    for left, p in a.items():
        for right, q in b.items():
            monomial = left + right
            if left and right:
                monomial = tuple(sorted(monomial, key=lambda atom: atom.order))
            product[monomial] = product.get(monomial, 0) + p * q
    return {monomial: factor for monomial, factor in product.items() if factor}


def divide(dividend: Polynomial, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
    """A quotient and a remainder with dividend = quotient * divisor + remainder."""
    leading = max(divisor, key=lambda monomial: (len(monomial), [a.order for a in monomial]))
    quotient: Polynomial = {}
    remainder = dividend
    # Each step trades a term for lower ones in the graded order, so the loop ends.
    while True:
        for monomial, factor in remainder.items():
            rest = without(monomial, leading)
            if rest is not None and factor % divisor[leading] == 0:
                step = {rest: factor // divisor[leading]}
                quotient = add(quotient, step)
                remainder = add(remainder, multiply(step, divisor), -1)
                break
        else:
            return quotient, remainder


def without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    """The monomial divided by `factors`, if it has them all."""
    rest: list[Expr] = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def contains(whole: Polynomial, part: Polynomial) -> bool:
    return all(whole.get(monomial) == factor for monomial, factor in part.items())


def interval(polynomial: Polynomial) -> tuple[int, int]:
    lo = hi = 0
    for monomial, factor in polynomial.items():
        least = most = factor
        for atom in monomial:
            corners = (least * atom.lo, least * atom.hi, most * atom.lo, most * atom.hi)
            least, most = min(corners), max(corners)
        lo, hi = lo + least, hi + most
    return lo, hi
