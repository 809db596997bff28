"""Arithmetic, comparisons and logic."""

from __future__ import annotations

import functools
import operator as python
from collections.abc import Callable

from tensorkiln import te
from tensorkiln.dtypes import FLOAT64
from tensorkiln.ops.axes import scalar
from tensorkiln.ops.broadcasting import elementwise
from tensorkiln.ops.registry import operator
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.functions import function


def _through_float64(math: Callable[..., Expr]) -> Callable[..., Expr]:
    """Let a floating-point function take integers too."""

    def call(x: Expr, *others: Expr) -> Expr:
        if x.dtype.is_float:
            return math(x, *(te.cast(other, x.dtype) for other in others))
        return te.cast(math(*(te.cast(each, FLOAT64) for each in (x, *others))), x.dtype)

    return call


def _sign(x: Expr) -> Expr:
    return te.where(x > 0, 1, te.where(x < 0, -1, x))


_UNARY: dict[str, Callable[[Expr], Expr]] = {
    "Abs": abs,
    "Neg": python.neg,
    "Not": python.invert,
    "BitwiseNot": python.invert,
    "Reciprocal": lambda x: 1 / x,
    "Sign": _sign,
    "Round": te.rint,
    "IsNaN": te.isnan,
    "Erf": _through_float64(te.erf),
    **{
        name: function(name.lower())
        for name in (
            *("Sqrt", "Exp", "Expm1", "Log", "Log1p", "Floor", "Ceil"),
            *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan"),
            *("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
        )
    },
}

_BINARY: dict[str, Callable[[Expr, Expr], Expr]] = {
    "Add": python.add,
    "Sub": python.sub,
    "Mul": python.mul,
    "Div": python.truediv,
    "Pow": _through_float64(te.power),
    "Equal": te.equal,
    "Less": python.lt,
    "LessOrEqual": python.le,
    "Greater": python.gt,
    "GreaterOrEqual": python.ge,
    "And": python.and_,
    "Or": python.or_,
    "Xor": python.xor,
    "BitwiseAnd": python.and_,
    "BitwiseOr": python.or_,
    "BitwiseXor": python.xor,
}

_VARIADIC: dict[str, Callable[[Expr, Expr], Expr]] = {
    "Sum": python.add,
    "Min": te.minimum,
    "Max": te.maximum,
}


def _folding(combine: Callable[[Expr, Expr], Expr]) -> Callable[..., Expr]:
    return lambda *terms: functools.reduce(combine, terms)


def _define(name: str, element: Callable[..., Expr]) -> None:
    operator(name)(lambda *tensors: elementwise(element, *tensors))


for _name, _element in (_UNARY | _BINARY).items():
    _define(_name, _element)
for _name, _combine in _VARIADIC.items():
    _define(_name, _folding(_combine))


@operator("Mean")
def mean(*tensors: Tensor) -> Tensor:
    return elementwise(lambda *terms: _folding(python.add)(*terms) / len(terms), *tensors)


@operator("Where")
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return elementwise(te.where, condition, x, y)


@operator("Clip")
def clip(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    def element(value: Expr) -> Expr:
        if min is not None:
            value = te.maximum(value, te.cast(scalar(min, "min"), x.dtype))
        if max is not None:
            value = te.minimum(value, te.cast(scalar(max, "max"), x.dtype))
        return value

    return elementwise(element, x)
