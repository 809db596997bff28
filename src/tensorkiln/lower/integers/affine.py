"""Real values that are known to be scaled integers, and the arithmetic that keeps them so."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln import te
from tensorkiln.dtypes import FLOAT32, INT32
from tensorkiln.te import Expr, fixed
from tensorkiln.te.expr import Const, is_op
from tensorkiln.te.learned import is_number, number

ANY_INT32 = 1 << 31
_MOST_TERMS = 4
ONE, NOTHING, NO_STEPS = Const(1.0, FLOAT32), Const(0.0, FLOAT32), Const(0, INT32)


@dataclass(frozen=True)
class Term:
    """`scale * (code - zero)`, where the difference is at most `bound` in magnitude."""

    scale: Expr
    code: Expr
    zero: Expr = NO_STEPS
    bound: int = ANY_INT32

    @classmethod
    def of(cls, steps: Expr) -> Term:
        """An int32, seen as a code and its zero point if that is how it is written."""
        code, zero = steps.args if is_op(steps, "sub") else (steps, NO_STEPS)
        if not is_op(code, "cast") or not (dtype := code.args[0].dtype).is_integer:
            return cls(ONE, steps)
        if dtype.bits >= INT32.bits:
            return cls(ONE, steps)
        lowest, highest = _range_of(zero)
        bound = max(dtype.highest - lowest, highest - dtype.lowest)
        return cls(ONE, code.args[0], zero, min(int(bound), ANY_INT32))

    @property
    def steps(self) -> Expr:
        return te.cast(self.code, INT32) - self.zero

    def map(self, change: Callable[[Expr], Expr]) -> Term:
        return Term(change(self.scale), change(self.code), change(self.zero), self.bound)


def _range_of(x: Expr) -> tuple[float, float]:
    if isinstance(x, Const):
        return x.value, x.value
    source = x.args[0] if is_op(x, "cast") and x.args[0].dtype.is_integer else x
    return source.dtype.lowest, source.dtype.highest


@dataclass(frozen=True)
class Affine:
    """The sum of the terms and of a constant offset, clamped to a range."""

    terms: tuple[Term, ...] = ()
    offset: Expr = NOTHING
    lo: float = -math.inf
    hi: float = math.inf

    @property
    def is_clamped(self) -> bool:
        return (self.lo, self.hi) != (-math.inf, math.inf)

    @property
    def only_term(self) -> Term | None:
        """The term, if the value is nothing more. A rectifier just raises the code."""
        if len(self.terms) != 1 or self.offset is not NOTHING:
            return None
        (term,) = self.terms
        if (self.lo, self.hi) == (0, math.inf) and number(term.scale) > 0 and is_number(term.zero):
            floor = te.cast(term.zero, term.code.dtype)
            return dataclasses.replace(term, code=te.maximum(term.code, floor))
        return None if self.is_clamped else term

    @property
    def value(self) -> Expr:
        """The same in floating point."""
        terms = [fixed.decode(term.steps) * term.scale for term in self.terms]
        return te.clamp(functools.reduce(operator.add, [*terms, self.offset]), self.lo, self.hi)

    def map(self, change: Callable[[Expr], Expr]) -> Affine:
        terms = tuple(term.map(change) for term in self.terms)
        return Affine(terms, change(self.offset), self.lo, self.hi)

    def scaled(self, op: Callable[[Any, Any], Any], factor: Expr) -> Affine | None:
        """Multiplied or divided."""
        limits = [self.lo, self.hi]
        if self.is_clamped:
            if not 0 < (size := number(factor)) < math.inf:
                return None
            limits = [float(op(np.float32(x), np.float32(size))) for x in limits]
        terms = tuple(dataclasses.replace(x, scale=op(x.scale, factor)) for x in self.terms)
        offset = NOTHING if self.offset is NOTHING else op(self.offset, factor)
        return Affine(terms, offset, *limits)

    def plus(self, other: Affine) -> Affine | None:
        a, b = self._unclamped(), other._unclamped()
        if a is None or b is None or len(a.terms) + len(b.terms) > _MOST_TERMS:
            return None
        return Affine(a.terms + b.terms, a.offset + b.offset)

    def times(self, other: Affine) -> Affine | None:
        a, b = self.only_term, other.only_term
        if a is None or b is None or a.bound * b.bound >= ANY_INT32:
            return None
        return Affine((Term(a.scale * b.scale, a.steps * b.steps, bound=a.bound * b.bound),))

    def clamped(self, lo: float = -math.inf, hi: float = math.inf) -> Affine:
        limits = (min(max(limit, lo), hi) for limit in (self.lo, self.hi))
        return Affine(self.terms, self.offset, *limits)

    def _unclamped(self) -> Affine | None:
        if not self.is_clamped:
            return self
        return None if self.only_term is None else Affine((self.only_term,))
