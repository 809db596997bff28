"""Elementwise arithmetic and the elementary functions."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tensorkiln.dtypes import type_info
from tensorkiln.importers.pytorch.registry import aten
from tensorkiln.importers.pytorch.values import (
    Number,
    Operand,
    Value,
    op,
    scaled,
    tensor,
)


def unary(name: str) -> Callable[[Value], Value]:
    def translate(x: Operand) -> Value:
        return op.several(name, 1, x)[0]

    return translate


for _name in (
    *("Abs", "Neg", "Reciprocal", "Sqrt", "Exp", "Log", "Erf", "Sin", "Cos", "Tan", "Asin"),
    *("Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
):
    aten(_name.lower(), f"prims::{_name.lower()}")(unary(_name))


@aten("add", "prims::add")
def add(x: Operand, other: Operand, alpha: Number = 1) -> Value:
    return x + scaled(other, alpha)


@aten("sub", "subtract", "prims::sub")
def sub(x: Operand, other: Operand, alpha: Number = 1) -> Value:
    return x - scaled(other, alpha)


@aten("rsub")
def rsub(x: Operand, other: Operand, alpha: Number) -> Value:
    return other - scaled(x, alpha)


@aten("mul", "multiply", "prims::mul")
def mul(x: Operand, other: Operand) -> Value:
    return x * other


@aten("div", "divide", "true_divide", "prims::div")
def div(x: Operand, other: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(x, other)
    return trunc(x / other) if rounding_mode == "trunc" else x / other


def _rounds_up(rest: Value, divisor: Value) -> Value:
    """Whether a division that truncates gave more than one that rounds down."""
    return ~op.Equal(rest, 0) & ((rest < 0) ^ (divisor < 0))


@aten("floor_divide")
def floor_divide(x: Operand, other: Operand) -> Value:
    rest = fmod(x, other)
    correction = _rounds_up(rest, other)
    if not x.is_float:
        return x / other - correction
    # floor(x / other) is one too many where the quotient rounds up to a whole number.
    return op.Where(op.Equal(other, 0), x / other, op.Round((x - rest) / other) - correction)


@aten("fmod", "prims::fmod")
def fmod(x: Operand, other: Operand) -> Value:
    return op.Mod(x, other, fmod=1) if x.is_float else x - x / other * other


@aten("remainder", "prims::remainder")
def remainder(x: Operand, other: Operand) -> Value:
    if not x.is_float:
        return op.Mod(x, other)
    rest = fmod(x, other)
    return op.Where(_rounds_up(rest, other), rest + other, rest)


@aten("addcmul")
def addcmul(x: Operand, tensor1: Operand, tensor2: Operand, value: Number) -> Value:
    return x + scaled(tensor1, value) * tensor2


@aten("addcdiv")
def addcdiv(x: Operand, tensor1: Operand, tensor2: Operand, value: Number) -> Value:
    return x + scaled(tensor1, value) / tensor2


@aten("lerp")
def lerp(x: Operand, end: Operand, weight: Operand) -> Value:
    span = end - x
    return op.Where(op.Abs(weight) < 0.5, x + weight * span, end - span * (1 - weight))


@aten("pow")
def power(x: Operand, exponent: Operand) -> Value:
    return op.Pow(x, exponent)


@aten("prims::pow")
def primitive_power(x: Operand, other: Operand) -> Value:
    return op.Pow(x, other)


@aten("square")
def square(x: Operand) -> Value:
    return x * x


@aten("rsqrt", "prims::rsqrt")
def rsqrt(x: Operand) -> Value:
    return op.Reciprocal(op.Sqrt(x))


@aten("exp2", "prims::exp2")
def exp2(x: Operand) -> Value:
    return op.Pow(tensor(2, x.dtype), x)


@aten("expm1", "prims::expm1")
def expm1(x: Operand) -> Value:
    """tanh(x / 2) = (e^x - 1) / (e^x + 1), and nothing in that product cancels."""
    return op.Tanh(x * 0.5) * (op.Exp(x) + 1)


@aten("log1p", "prims::log1p")
def log1p(x: Operand) -> Value:
    """The factor x / kept corrects for the rounding of 1 + x."""
    logarithm, kept = op.Log(x + 1), (x + 1) - 1
    corrected = op.Where(op.Equal(kept, 0), x, logarithm * (x / kept))
    return op.Where(op.Equal(kept, x), logarithm, corrected)


def _logarithm(x: Value, base: int) -> Value:
    """log(x) = n + log(x / base^n) for the nearest whole n, which is exact on powers."""
    limits = type_info(x.dtype.numpy())
    least = math.ceil(math.log2(limits.smallest_subnormal) / math.log2(base))
    most = math.floor(math.log2(float(limits.max) * 0.99) / math.log2(base))
    whole = op.Clip(op.Round(op.Log(x) / math.log(base)), least, most)
    return whole + op.Log(x / op.Pow(tensor(base, x.dtype), whole)) / math.log(base)


@aten("log2", "prims::log2")
def log2(x: Operand) -> Value:
    return _logarithm(x, 2)


@aten("log10", "prims::log10")
def log10(x: Operand) -> Value:
    return _logarithm(x, 10)


@aten("erfc", "prims::erfc")
def erfc(x: Operand) -> Value:
    return 1 - op.Erf(x)


def _is_negative(x: Value) -> Value:
    """True of -0 too."""
    return (x < 0) | (op.Reciprocal(x) < 0)


@aten("atan2", "prims::atan2")
def atan2(x: Operand, other: Operand) -> Value:
    # 0 / 0 and inf / inf have no quotient, but their signs have.
    slope = op.Where(op.Equal(op.Abs(x), op.Abs(other)), op.Sign(x) * op.Sign(other), x / other)
    half_turn = op.Where(_is_negative(x), tensor(-math.pi, x.dtype), math.pi)
    return op.Atan(slope) + op.Where(_is_negative(other), half_turn, 0)


@aten("hypot", "prims::hypot")
def hypot(x: Operand, other: Operand) -> Value:
    large, small = op.Max(op.Abs(x), op.Abs(other)), op.Min(op.Abs(x), op.Abs(other))
    ratio = op.Where(op.Equal(small, large), 1, small / large)
    return large * op.Sqrt(ratio * ratio + 1)


@aten("signbit", "prims::signbit")
def signbit(x: Value) -> Value:
    return _is_negative(x) if x.is_float else x < 0


@aten("sign", "sgn", "prims::sign")
def sign(x: Operand) -> Value:
    return op.Where(op.IsNaN(x), 0, op.Sign(x)) if x.is_float else op.Sign(x)


@aten("floor", "prims::floor")
def floor(x: Operand) -> Value:
    return op.Floor(x) if x.is_float else x


@aten("ceil", "prims::ceil")
def ceil(x: Operand) -> Value:
    return op.Ceil(x) if x.is_float else x


@aten("trunc", "fix", "prims::trunc")
def trunc(x: Operand) -> Value:
    return op.Where(x < 0, op.Ceil(x), op.Floor(x)) if x.is_float else x


@aten("round", "prims::round")
def round_to_even(x: Operand, decimals: int = 0) -> Value:
    if not x.is_float:
        return x
    if decimals < 0:
        return op.Round(x / 10.0**-decimals) * 10.0**-decimals
    return op.Round(x * 10.0**decimals) / 10.0**decimals if decimals else op.Round(x)


@aten("maximum", "max.other", "prims::maximum")
def maximum(x: Operand, other: Operand) -> Value:
    return op.Max(x, other)


@aten("minimum", "min.other", "prims::minimum")
def minimum(x: Operand, other: Operand) -> Value:
    return op.Min(x, other)


@aten("clamp", "clip", "clamp_min", "clamp_max")
def clamp(x: Operand, min: Operand | None = None, max: Operand | None = None) -> Value:
    # Clip takes an absent limit for the largest finite number, and ignores a NaN.
    limits = [end.constant for end in (min, max) if end is not None]
    if len(limits) == 2 and all(x is not None and not x.ndim and not np.isnan(x) for x in limits):
        return op.Clip(x, min, max)
    x = x if min is None else op.Max(x, min)
    return x if max is None else op.Min(x, max)


@aten("fmax", "prims::fmax")
def fmax(x: Operand, other: Operand) -> Value:
    return op.Max(_known_of(x, other), _known_of(other, x))


@aten("fmin", "prims::fmin")
def fmin(x: Operand, other: Operand) -> Value:
    return op.Min(_known_of(x, other), _known_of(other, x))


def _known_of(x: Value, other: Value) -> Value:
    return op.Where(op.IsNaN(x), other, x) if x.is_float else x
