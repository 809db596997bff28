"""Sizes that are not known until a model runs, as polynomials over symbols.

Two sizes compare equal only if they are equal on every run. Whatever cannot be expressed is None,
which the caller turns into a symbol of its own.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

# Larger expressions are forgotten, so that the work for a node does not grow with the graph.
_MOST_SYMBOLS = 24


@dataclass(frozen=True)
class Symbol:
    """A non-negative integer: named by the model, unknown, or a function of other sizes."""

    kind: str
    operands: tuple[Hashable, ...] | frozenset[Dim]


Monomial: TypeAlias = frozenset[tuple[Symbol, int]]


@dataclass(frozen=True)
class Size:
    """A sum of monomials with integer coefficients; never a plain number."""

    terms: frozenset[tuple[Monomial, int]]

    @functools.cached_property
    def symbol(self) -> Symbol | None:
        """The symbol, if the size is nothing more than that."""
        match [(list(monomial), coefficient) for monomial, coefficient in self.terms]:
            case [([(symbol, 1)], 1)]:
                return symbol
        return None

    def __repr__(self) -> str:
        match self.symbol:
            case Symbol("named", (name,)):
                return str(name)
        return "?"


Dim: TypeAlias = int | Size
Shape: TypeAlias = tuple[Dim, ...]


def named(name: str) -> Size:
    return _alone(Symbol("named", (name,)))


def unknown(*identity: Hashable) -> Size:
    """A size that is known to equal only itself."""
    return _alone(Symbol("unknown", identity))


def derived(function: str, *operands: Dim | None) -> Dim | None:
    """A size that depends on nothing but the operands."""
    return None if None in operands else _bounded(_alone(Symbol(function, operands)))


def symbols(size: Hashable) -> Iterator[Symbol]:
    if isinstance(size, Size):
        for monomial, _ in size.terms:
            for symbol, _ in monomial:
                yield symbol
                for operand in symbol.operands:
                    yield from symbols(operand)


def is_non_negative(size: Dim | None) -> bool:
    return size is not None and all(coefficient >= 0 for coefficient in _terms(size).values())


def add(*sizes: Dim | None) -> Dim | None:
    total: Counter[Monomial] = Counter()
    for size in sizes:
        if size is None:
            return None
        total.update(_terms(size))
    return _from_terms(total)


def subtract(left: Dim | None, right: Dim | None) -> Dim | None:
    return add(left, multiply(right, -1))


def multiply(left: Dim | None, right: Dim | None) -> Dim | None:
    if left is None or right is None:
        return None
    if isinstance(left, int) and isinstance(right, int):
        return left * right
    total: Counter[Monomial] = Counter()
    for first, a in _terms(left).items():
        for second, b in _terms(right).items():
            total[frozenset((Counter(dict(first)) + Counter(dict(second))).items())] += a * b
    return _from_terms(total)


def product(sizes: Iterable[Dim | None]) -> Dim | None:
    total: Dim | None = 1
    for size in sizes:
        total = multiply(total, size)
    return total


def divide(dividend: Dim | None, divisor: Dim | None) -> Dim | None:
    """The quotient of two non-negative sizes, rounded down."""
    if dividend is None or divisor is None or divisor == 0:
        return None
    if not (is_non_negative(dividend) and is_non_negative(divisor)):
        return None
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor
    if dividend == divisor:
        return 1
    (factors, scale), *others = _terms(divisor).items()
    quotient = {}
    for monomial, coefficient in _terms(dividend).items():
        powers, removed = Counter(dict(monomial)), Counter(dict(factors))
        if others or coefficient % scale or not removed <= powers:
            return derived("quotient", dividend, divisor)
        quotient[frozenset((powers - removed).items())] = coefficient // scale
    return _from_terms(quotient)


def minimum(left: Dim, right: Dim) -> Dim | None:
    if is_non_negative(subtract(right, left)):
        return left
    if is_non_negative(subtract(left, right)):
        return right
    if not (is_non_negative(left) and is_non_negative(right)):
        return None
    return _bounded(_alone(Symbol("minimum", frozenset((left, right)))))


def broadcast(sizes: Iterable[Dim]) -> Dim | None:
    """The size that results from sizes which are each either equal to it or 1."""
    candidates = {part for size in sizes for part in _parts(size, "broadcast")} - {1}
    fixed = [size for size in candidates if isinstance(size, int)]
    if fixed:
        return fixed[0] if len(fixed) == 1 else None
    # min(n, 512) is 1 whenever n is, so it never widens n.
    candidates -= {size for size in candidates if _clamped(size) in candidates}
    if len(candidates) <= 1:
        return candidates.pop() if candidates else 1
    return _bounded(_alone(Symbol("broadcast", frozenset(candidates))))


def broadcast_shapes(*shapes: Shape) -> tuple[Dim | None, ...]:
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(broadcast(sizes) for sizes in zip(*padded, strict=True))


def _parts(size: Dim, kind: str) -> frozenset[Dim]:
    symbol = size.symbol if isinstance(size, Size) else None
    if symbol and symbol.kind == kind and isinstance(symbol.operands, frozenset):
        return symbol.operands
    return frozenset((size,))


def _clamped(size: Dim) -> Dim | None:
    """n, if the size is the smaller of n and a positive number."""
    varying = [part for part in _parts(size, "minimum") if isinstance(part, Size)]
    return varying[0] if len(varying) == 1 and varying[0] != size else None


def _alone(symbol: Symbol) -> Size:
    return Size(frozenset({(frozenset({(symbol, 1)}), 1)}))


def _terms(size: Dim) -> dict[Monomial, int]:
    return dict(size.terms) if isinstance(size, Size) else {frozenset(): size}


def _from_terms(terms: Mapping[Monomial, int]) -> Dim | None:
    kept = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    if not any(kept):
        return sum(kept.values())
    return _bounded(Size(frozenset(kept.items())))


def _bounded(size: Size) -> Size | None:
    return size if sum(1 for _ in symbols(size)) <= _MOST_SYMBOLS else None
