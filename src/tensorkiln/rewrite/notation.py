"""The notation that the two sides of a pattern share: `op.Add(x, 1.0)`, or `x + 1.0`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Self


class Operators:
    """Has a method for every operator, as operators' names start with a capital."""

    def call(self, op_type: str, /, *inputs: Any, **keywords: Any) -> Any:
        raise NotImplementedError

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if not op_type[:1].isupper():
            raise AttributeError(op_type)
        return functools.partial(self.call, op_type)


class Arithmetic:
    # NumPy then leaves `array * x` to us.
    __array_ufunc__ = None

    def _apply(self, op_type: str, *inputs: Any) -> Self:
        raise NotImplementedError

    def __add__(self, other: Any) -> Self:
        return self._apply("Add", self, other)

    def __radd__(self, other: Any) -> Self:
        return self._apply("Add", other, self)

    def __sub__(self, other: Any) -> Self:
        return self._apply("Sub", self, other)

    def __rsub__(self, other: Any) -> Self:
        return self._apply("Sub", other, self)

    def __mul__(self, other: Any) -> Self:
        return self._apply("Mul", self, other)

    def __rmul__(self, other: Any) -> Self:
        return self._apply("Mul", other, self)

    def __truediv__(self, other: Any) -> Self:
        return self._apply("Div", self, other)

    def __rtruediv__(self, other: Any) -> Self:
        return self._apply("Div", other, self)

    def __pow__(self, other: Any) -> Self:
        return self._apply("Pow", self, other)

    def __neg__(self) -> Self:
        return self._apply("Neg", self)
