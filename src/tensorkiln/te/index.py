"""Index algebra: canonical polynomials whose `//`, `%`, minima and comparisons fold by range.

Division and remainder are Python's (they floor), and divisors are positive.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Mapping

from tensorkiln.dtypes import BOOL, INDEX
from tensorkiln.te import polynomial as poly
from tensorkiln.te.expr import Apply, Axis, Const, Dim, Expr, Sum, is_op
from tensorkiln.te.polynomial import Polynomial

_PROOF_DEPTH = 5


def as_index(value: Dim) -> Expr:
    if not isinstance(value, Expr):
        return _number(operator.index(value))
    if value.dtype is INDEX:
        return value
    if not value.dtype.is_integer:
        raise TypeError(f"an index must be an integer, and {value} is {value.dtype}")
    from tensorkiln.te.scalar import cast

    return cast(value, INDEX)


@functools.lru_cache(maxsize=8192)
def _number(value: int) -> Expr:
    return Const(value, INDEX)


def as_dim(value: Dim) -> Dim:
    """A size in the form that shapes hold: a Python integer whenever it is constant."""
    expr = as_index(value)
    return expr.lo if expr.lo == expr.hi else expr


def lower(value: Dim) -> int:
    return value.lo if isinstance(value, Expr) else value


def upper(value: Dim) -> int:
    return value.hi if isinstance(value, Expr) else value


def terms(value: Dim) -> Polynomial:
    if isinstance(value, int):
        return {(): value} if value else {}
    expr = as_index(value)
    if isinstance(expr, Sum):
        return dict(expr.terms)
    if expr.lo == expr.hi:
        return {(): expr.lo} if expr.lo else {}
    return {(expr,): 1}


def from_terms(polynomial: Polynomial) -> Expr:
    polynomial = _recombine(polynomial)
    lo, hi = poly.interval(polynomial)
    if lo == hi:
        return _number(lo)
    ordered = sorted(polynomial.items(), key=lambda t: (not t[0], [a.order for a in t[0]]))
    (monomial, factor), *others = ordered
    if not others and factor == 1 and len(monomial) == 1:
        return monomial[0]
    return Sum(tuple(ordered), lo, hi)


def add(a: Dim, b: Dim) -> Expr:
    return from_terms(poly.add(terms(a), terms(b)))


def subtract(a: Dim, b: Dim) -> Expr:
    return from_terms(poly.add(terms(a), terms(b), -1))


def multiply(a: Dim, b: Dim) -> Expr:
    return from_terms(poly.multiply(terms(a), terms(b)))


def replace_atoms(expr: Sum, replacements: Mapping[Expr, Expr]) -> Expr:
    total: Polynomial = {}
    for monomial, factor in expr.terms:
        factors = [terms(replacements[atom]) for atom in monomial] or [{(): 1}]
        total = poly.add(total, functools.reduce(poly.multiply, factors), factor)
    return from_terms(total)


def floordiv(a: Dim, b: Dim) -> Expr:
    return _divmod(as_index(a), as_index(b))[0]


def mod(a: Dim, b: Dim) -> Expr:
    return _divmod(as_index(a), as_index(b))[1]


def ceildiv(a: Dim, b: Dim) -> Dim:
    return as_dim(floordiv(a + b - 1, b))


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """a / b, if it is whole for every value of the variables."""
    if not terms(b):
        return None
    quotient, remainder = poly.divide(terms(a), terms(b))
    return None if remainder else as_dim(from_terms(quotient))


def stride(offset: Expr, axis: Expr) -> Dim | None:
    """How far one step of `axis` moves `offset`, or None if that is not always the same."""
    slope: Polynomial = {}
    for monomial, factor in terms(offset).items():
        rest = poly.without(monomial, (axis,))
        if any(axis in atom.free for atom in (monomial if rest is None else rest)):
            return None
        if rest is not None:
            slope[rest] = factor
    return as_dim(from_terms(slope))


def minimum(a: Dim, b: Dim) -> Expr:
    x, y = sorted((as_index(a), as_index(b)), key=lambda expr: expr.order)
    if at_most(x, y) or at_most(y, x):
        return x if at_most(x, y) else y
    return Apply("min", (x, y), INDEX, lo=min(x.lo, y.lo), hi=min(x.hi, y.hi))


def maximum(a: Dim, b: Dim) -> Expr:
    x, y = sorted((as_index(a), as_index(b)), key=lambda expr: expr.order)
    if at_most(x, y) or at_most(y, x):
        return y if at_most(x, y) else x
    return Apply("max", (x, y), INDEX, lo=max(x.lo, y.lo), hi=max(x.hi, y.hi))


def compare(op: str, a: Expr, b: Expr) -> Expr:
    below, above = at_most(a + 1, b), at_most(b + 1, a)
    if op == "eq" and (a is b or below or above or _differ_by_a_remainder(a, b)):
        return Const(a is b, BOOL)
    if op == "lt" and (below or at_most(b, a)):
        return Const(below, BOOL)
    if op == "le" and (above or at_most(a, b)):
        return Const(not above, BOOL)
    return Apply(op, (a, b), BOOL)


def _differ_by_a_remainder(a: Expr, b: Expr) -> bool:
    """As 6 n and 1 do, which is why a size of 6 n never broadcasts."""
    difference = poly.add(terms(a), terms(b), -1)
    constant = difference.pop((), 0)
    return bool(difference) and constant % math.gcd(*difference.values()) != 0


def at_most(a: Dim, b: Dim) -> bool:
    """Whether a <= b can be proved. False means only that no proof was found."""
    if upper(a) <= lower(b):
        return True
    return _nonnegative(poly.add(terms(b), terms(a), -1), _PROOF_DEPTH)


def _nonnegative(polynomial: Polynomial, depth: int) -> bool:
    lo, hi = poly.interval(polynomial)
    if lo >= 0 or hi < 0:
        return lo >= 0
    if _grows_from_corner(polynomial):
        return True
    if not depth:
        return False
    # Replace one atom by a bound that can only make the sum smaller.
    for monomial, factor in sorted(polynomial.items(), key=lambda term: term[1] > 0):
        for position, atom in enumerate(monomial):
            others = monomial[:position] + monomial[position + 1 :]
            bounds = list(_ceilings(atom) if factor < 0 else _floors(atom))
            if bounds and all(other.lo >= 0 for other in others):
                rest = poly.add(polynomial, {monomial: factor}, -1)
                weaker = (poly.add(rest, poly.multiply({others: factor}, terms(b))) for b in bounds)
                return any(_nonnegative(candidate, depth - 1) for candidate in weaker)
    return False


def _grows_from_corner(polynomial: Polynomial) -> bool:
    """With each atom x written as lo + x', where x' >= 0: is no coefficient negative?"""
    if all(len(monomial) < 2 for monomial in polynomial):
        return False
    shifted: Polynomial = {}
    for monomial, factor in polynomial.items():
        product: Polynomial = {(): factor}
        for atom in monomial:
            product = poly.multiply(product, {(atom,): 1, (): atom.lo})
        shifted = poly.add(shifted, product)
    return all(factor >= 0 for factor in shifted.values())


def _ceilings(atom: Expr) -> Iterator[Dim]:
    """Symbolic values that the atom never exceeds."""
    if isinstance(atom, Axis) and isinstance(atom.extent, Expr):
        yield atom.extent - 1
    elif is_op(atom, "min"):
        yield from atom.args
    elif is_op(atom, "mod") and not isinstance(atom.args[1], Const):
        yield atom.args[1] - 1
    elif is_op(atom, "floordiv"):
        # x < q * d implies x // d < q
        for ceiling in _ceilings(atom.args[0]):
            if (quotient := exact_quotient(ceiling + 1, atom.args[1])) is not None:
                yield quotient - 1


def _floors(atom: Expr) -> Iterator[Dim]:
    if is_op(atom, "max"):
        yield from atom.args


@functools.lru_cache(maxsize=4096)
def _divmod(x: Expr, d: Expr) -> tuple[Expr, Expr]:
    if d.hi <= 0:
        raise ZeroDivisionError(f"the divisor {d} is not positive")
    divisor = terms(d)
    for dividend in (*_without_remainders(x, d), terms(x)):
        whole, rest = poly.divide(dividend, divisor)
        if isinstance(d, Const) and (carry := rest.get((), 0) // d.value):
            whole, rest = poly.add(whole, {(): carry}), poly.add(rest, divisor, -carry)
        remainder = from_terms(rest)
        if at_most(0, remainder) and at_most(remainder + 1, d):
            return from_terms(whole), remainder
    if len(divisor) > 1 or (x.lo >= 0 > remainder.lo):
        whole, remainder = {}, x
    quotient, remainder = _divmod_reduced(remainder, d)
    return from_terms(poly.add(whole, terms(quotient))), remainder


def _without_remainders(x: Expr, d: Expr) -> Iterator[Polynomial]:
    """y - y % e = e * (y // e), which shows that a strip's tail starts at a multiple of `d`."""
    for monomial, factor in terms(x).items():
        if factor < 0 and len(monomial) == 1 and is_op(monomial[0], "mod"):
            y, e = monomial[0].args
            if exact_quotient(e * factor, d) is not None:
                zero = poly.add(poly.multiply(terms(floordiv(y, e)), terms(e)), terms(y), -1)
                yield poly.add(terms(x), poly.add(zero, {monomial: 1}), -factor)


def _divmod_reduced(x: Expr, d: Expr) -> tuple[Expr, Expr]:
    if isinstance(d, Const) and x.lo // d.value == x.hi // d.value:
        return Const(x.lo // d.value, INDEX), x - x.lo // d.value * d.value
    for unit in _common_factors(x, d):
        # (g * big + small) divmod (g * e) = big // e, g * (big % e) + small, if 0 <= small < g
        big, small = map(from_terms, poly.divide(terms(x), terms(unit)))
        if at_most(0, small) and at_most(small + 1, unit):
            quotient, remainder = _divmod(big, floordiv(d, unit))
            return quotient, remainder * unit + small
    if is_op(x, "mod") and (ratio := exact_quotient(x.args[1], d)) is not None:
        # (y % (k * d)) divmod d = (y // d) % k, y % d
        quotient, remainder = _divmod(x.args[0], d)
        return mod(quotient, ratio), remainder
    least = max(d.lo, 1)
    corners = [end // divisor for end in (x.lo, x.hi) for divisor in (least, d.hi)]
    if is_op(x, "floordiv"):
        quotient = floordiv(x.args[0], x.args[1] * d)
    else:
        quotient = Apply("floordiv", (x, d), INDEX, lo=min(corners), hi=max(corners))
    most = min(x.hi, d.hi - 1) if x.lo >= 0 else d.hi - 1
    return quotient, Apply("mod", (x, d), INDEX, lo=0, hi=most)


def _common_factors(x: Expr, d: Expr) -> list[Dim]:
    """Factors above 1 that the divisor shares with some term of x, largest first."""
    content = math.gcd(*terms(d).values())
    factors = {math.gcd(factor, content) for monomial, factor in terms(x).items() if monomial}
    return [factor for factor in sorted(factors, reverse=True) if factor > 1]


def _recombine(polynomial: Polynomial) -> Polynomial:
    """Join digits again: d * (x // d) + x % d = x, and d * (x // d % e) + x % d = x % (d * e)."""
    if len(polynomial) < 2:
        return polynomial
    remainders = [atom for monomial in polynomial for atom in monomial if is_op(atom, "mod")]
    for low in remainders:
        x, d = low.args
        quotient = floordiv(x, d)
        pairs = [(quotient, x)] if not isinstance(quotient, Const) else []
        pairs += [(h, mod(x, d * h.args[1])) for h in remainders if h.args[0] is quotient]
        for monomial, factor in polynomial.items():
            if (others := poly.without(monomial, (low,))) is None:
                continue
            for high, joined in pairs:
                digits = poly.add(poly.multiply(terms(high), terms(d)), {(low,): 1})
                scaled = poly.multiply(digits, {others: factor})
                if poly.contains(polynomial, scaled) and terms(joined) != digits:
                    rest = poly.add(polynomial, scaled, -1)
                    whole = poly.multiply(terms(joined), {others: factor})
                    return _recombine(poly.add(rest, whole))
    return polynomial
