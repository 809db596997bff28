"""Arithmetic, comparisons and logic."""

from __future__ import annotations

import functools
import math
import operator as python
from collections.abc import Callable

from tensorkiln import te
from tensorkiln.dtypes import FLOAT64
from tensorkiln.graph.traits import Trait
from tensorkiln.loops import Procedure
from tensorkiln.lower.ops.axes import require_choice, scalar
from tensorkiln.lower.ops.broadcasting import broadcast_shapes, elementwise, read
from tensorkiln.lower.ops.registry import operator
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.expr import Const
from tensorkiln.te.functions import function

# More terms are combined as a tree, which keeps the formula shallow.
_LONGEST_CHAIN = 32


def through_float64(formula: Callable[..., Expr]) -> Callable[..., Expr]:
    """Let a floating-point function take integers too."""

    def call(x: Expr, *others: Expr) -> Expr:
        if x.dtype.is_float:
            return formula(x, *(te.cast(other, x.dtype) for other in others))
        return te.cast(formula(*(te.cast(each, FLOAT64) for each in (x, *others))), x.dtype)

    return call


def _sign(x: Expr) -> Expr:
    return te.where(x > 0, 1, te.where(x < 0, -1, x))


_UNARY: dict[str, Callable[[Expr], Expr]] = {
    "Not": python.invert,
    "BitwiseNot": python.invert,
    "IsNaN": te.isnan,
    **{
        name: function(name.lower())
        for name in ("Expm1", "Sin", "Cos", "Atan", "Sinh", "Cosh", "Asinh")
    },
}

_ABRUPT: dict[str, Callable[[Expr], Expr]] = {
    "Reciprocal": lambda x: 1 / x,
    "Sign": _sign,
    "Round": te.rint,
    **{
        name: function(name.lower())
        for name in (
            "Floor",
            "Ceil",
            "Sqrt",
            "Log",
            "Log1p",
            "Tan",
            "Asin",
            "Acos",
            "Acosh",
            "Atanh",
        )
    },
}

_BINARY: dict[str, Callable[[Expr, Expr], Expr]] = {
    "Div": python.truediv,
    "And": python.and_,
    "Or": python.or_,
    "Xor": python.xor,
    "BitwiseAnd": python.and_,
    "BitwiseOr": python.or_,
    "BitwiseXor": python.xor,
}

_COMPARISONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "Equal": te.equal,
    "Less": python.lt,
    "LessOrEqual": python.le,
    "Greater": python.gt,
    "GreaterOrEqual": python.ge,
}

_VARIADIC: dict[str, Callable[[Expr, Expr], Expr]] = {
    "Sum": python.add,
    "Min": te.minimum,
    "Max": te.maximum,
}


def _folding(combine: Callable[[Expr, Expr], Expr]) -> Callable[..., Expr]:
    def fold(*terms: Expr) -> Expr:
        if len(terms) <= _LONGEST_CHAIN:
            return functools.reduce(combine, terms)
        return combine(fold(*terms[: len(terms) // 2]), fold(*terms[len(terms) // 2 :]))

    return fold


def _define(name: str, element: Callable[..., Expr], traits: Trait = Trait.NONE) -> None:
    operator(name, traits=traits)(lambda *tensors: elementwise(element, *tensors))


_define("Abs", abs, Trait.TABLE | Trait.EXACT)
_define("Neg", python.neg, Trait.TABLE | Trait.EXACT)
_define("Erf", through_float64(te.erf), Trait.TABLE)
_define("Exp", function("exp"), Trait.TABLE)
_define("Tanh", function("tanh"), Trait.TABLE)
_define("Add", python.add, Trait.BROADCASTS | Trait.ARITHMETIC)
_define("Sub", python.sub, Trait.BROADCASTS | Trait.ARITHMETIC)
_define("Mul", python.mul, Trait.BROADCASTS | Trait.ARITHMETIC)
for _name, _unary in _UNARY.items():
    _define(_name, _unary)
for _name, _unary in _ABRUPT.items():
    _define(_name, _unary, Trait.ABRUPT)
for _name, _binary in _COMPARISONS.items():
    _define(_name, _binary, Trait.BROADCASTS | Trait.ABRUPT)
for _name, _binary in _BINARY.items():
    _define(_name, _binary, Trait.BROADCASTS)
for _name, _combine in _VARIADIC.items():
    _define(_name, _folding(_combine), Trait.BROADCASTS)


@operator("Mean", traits=Trait.BROADCASTS)
def mean(*tensors: Tensor) -> Tensor:
    return elementwise(lambda *terms: _folding(python.add)(*terms) / len(terms), *tensors)


@operator("Pow", traits=Trait.BROADCASTS)
def power(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype.is_float or y.dtype.is_float:
        return elementwise(through_float64(te.power), x, y)
    only = y[(0,) * y.rank] if y.size == 1 else None
    if isinstance(only, Const) and only.value >= 0:
        return elementwise(lambda base, _: _by_squaring(base, only.value), x, y)
    return _integer_power(x, y)


def _by_squaring(base: Expr, exponent: int) -> Expr:
    if exponent == 0:
        return te.const(1, base.dtype)
    rest = _by_squaring(base * base, exponent // 2)
    return rest * base if exponent % 2 else rest


def _integer_power(x: Tensor, y: Tensor) -> Tensor:
    """It wraps like a chain of products. A negative power is a truncated reciprocal."""
    code = Procedure()
    result = code.tensor(broadcast_shapes(x.shape, y.shape), x.dtype)
    with code.grid(result.shape) as i:
        base, exponent = read(x, i), read(y, i)
        square = code.variable("square", base)
        bits = code.variable("bits", abs(exponent), "uint64")
        total = code.variable("total", 1, x.dtype)
        with code.while_(bits > 0):
            code.assign(total, te.where(te.equal(bits & 1, 1), total * square, total))
            code.assign(square, square * square)
            code.assign(bits, bits >> 1)
        code.store(result[i], te.where((exponent < 0) & ~te.equal(abs(base), 1), 0, total))
    return result


def _floored_remainder(a: Expr, b: Expr) -> Expr:
    """It has the sign of `b`, even if it is zero."""
    rest = te.remainder(a, b)
    zero = te.where(b < 0, te.const(-0.0, a.dtype), 0)
    return te.where(te.equal(rest, 0), zero, te.where((rest < 0) ^ (b < 0), rest + b, rest))


@operator("Mod", traits=Trait.BROADCASTS | Trait.ABRUPT)
def mod(a: Tensor, b: Tensor, *, fmod: bool = False) -> Tensor:
    truncated = fmod or a.dtype.kind == "uint"
    return elementwise(te.remainder if truncated else _floored_remainder, a, b)


@operator("BitShift", traits=Trait.BROADCASTS)
def bit_shift(x: Tensor, y: Tensor, *, direction: str) -> Tensor:
    require_choice(direction, ("LEFT", "RIGHT"), "direction")
    return elementwise(python.lshift if direction == "LEFT" else python.rshift, x, y)


@operator("IsInf", traits=Trait.ABRUPT)
def is_inf(x: Tensor, *, detect_negative: bool = True, detect_positive: bool = True) -> Tensor:
    def element(value: Expr) -> Expr:
        negative = te.equal(value, -math.inf) & bool(detect_negative)
        return negative | (te.equal(value, math.inf) & bool(detect_positive))

    return elementwise(element, x)


@operator("Where", traits=Trait.BROADCASTS)
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return elementwise(te.where, condition, x, y)


@operator("Clip", traits=Trait.CLAMP)
def clip(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    def element(value: Expr) -> Expr:
        if min is not None:
            value = te.maximum(value, te.cast(scalar(min, "min"), x.dtype))
        if max is not None:
            value = te.minimum(value, te.cast(scalar(max, "max"), x.dtype))
        return value

    return elementwise(element, x)
