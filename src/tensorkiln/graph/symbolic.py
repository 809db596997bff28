"""Sizes that are not known until a model runs, in the index algebra of `te`.

Two sizes compare equal only if they are equal on every run. Whatever cannot be expressed is None,
which the caller turns into a symbol of its own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeAlias
from weakref import WeakValueDictionary

from tensorkiln.te import index
from tensorkiln.te.checks import LARGEST_SIZE
from tensorkiln.te.expr import Const, Expr, Var, is_op

Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]

# Larger expressions are forgotten, so that the work for a node does not grow with the graph.
_MOST_PARTS = 32


class Symbol(Var):
    """A size that is named by the model, unknown, or a function that the algebra lacks."""

    def __init__(self, kind: str, operands: tuple[Hashable, ...] | frozenset[Dim]) -> None:
        name = str(*operands) if kind == "named" else "?"
        super().__init__(name, lo=0, hi=LARGEST_SIZE)
        self.kind, self.operands = kind, operands
        self.tree_size = 1 + sum(x.tree_size for x in operands if isinstance(x, Expr))


_symbols: WeakValueDictionary[Hashable, Symbol] = WeakValueDictionary()


def _symbol(kind: str, operands: tuple[Hashable, ...] | frozenset[Dim]) -> Symbol:
    return _symbols.setdefault((kind, operands), Symbol(kind, operands))


def named(name: str) -> Symbol:
    return _symbol("named", (name,))


def unknown(*identity: Hashable) -> Symbol:
    """A size that is known to equal only itself."""
    return _symbol("unknown", identity)


def derived(function: str, *operands: Dim | None) -> Dim | None:
    """A size that depends on nothing but the operands."""
    return None if None in operands else _bounded(_symbol(function, operands))


def symbols(size: Hashable) -> Iterator[Symbol]:
    for symbol in size.free if isinstance(size, Expr) else ():
        assert isinstance(symbol, Symbol)
        yield symbol
        for operand in symbol.operands:
            yield from symbols(operand)


def is_non_negative(size: Dim | None) -> bool:
    return size is not None and index.at_most(0, size)


def _applied(operation: Callable[[Dim, Dim], Dim], a: Dim | None, b: Dim | None) -> Dim | None:
    return None if a is None or b is None else _bounded(operation(a, b))


def add(left: Dim | None, right: Dim | None) -> Dim | None:
    return _applied(index.add, left, right)


def subtract(left: Dim | None, right: Dim | None) -> Dim | None:
    return _applied(index.subtract, left, right)


def multiply(left: Dim | None, right: Dim | None) -> Dim | None:
    return _applied(index.multiply, left, right)


def total(sizes: Iterable[Dim | None]) -> Dim | None:
    return functools.reduce(add, [0, *sizes])


def product(sizes: Iterable[Dim | None]) -> Dim | None:
    return functools.reduce(multiply, [1, *sizes])


def minimum(left: Dim, right: Dim) -> Dim | None:
    return _applied(index.minimum, left, right)


def divide(dividend: Dim | None, divisor: Dim | None) -> Dim | None:
    """The quotient of two non-negative sizes, rounded down."""
    if dividend is None or divisor is None or divisor == 0:
        return None
    if not (is_non_negative(dividend) and is_non_negative(divisor)):
        return None
    exact = index.exact_quotient(dividend, divisor)
    return _bounded(index.floordiv(dividend, divisor) if exact is None else exact)


def broadcast(sizes: Iterable[Dim]) -> Dim | None:
    """The size that results from sizes which are each either equal to it or 1."""
    candidates = {part for size in sizes for part in _broadcast_parts(size)} - {1}
    fixed = [size for size in candidates if isinstance(size, int)]
    if fixed:
        return fixed[0] if len(fixed) == 1 else None
    # min(n, 512) is 1 whenever n is, so it never widens n.
    candidates -= {size for size in candidates if _clamped(size) in candidates}
    if len(candidates) <= 1:
        return candidates.pop() if candidates else 1
    return _bounded(_symbol("broadcast", frozenset(candidates)))


def broadcast_shapes(*shapes: Shape) -> tuple[Dim | None, ...]:
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(broadcast(sizes) for sizes in zip(*padded, strict=True))


def _broadcast_parts(size: Dim) -> frozenset[Dim]:
    if isinstance(size, Symbol) and isinstance(size.operands, frozenset):
        return size.operands
    return frozenset((size,))


def _clamped(size: Dim) -> Dim | None:
    """n, if the size is the smaller of n and a positive number. Constants sort first."""
    if isinstance(size, Expr) and is_op(size, "min") and isinstance(size.args[0], Const):
        return size.args[1]
    return None


def _bounded(size: Dim) -> Dim | None:
    size = index.as_dim(size)
    parts = sum(atom.tree_size for monomial in index.terms(size) for atom in monomial)
    return size if parts <= _MOST_PARTS else None
