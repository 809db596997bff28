"""Sums, extremes, moments, norms and running totals."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx.experimental.symbolic_shapes import statically_known_true

from tensorkiln.importers.pytorch.aten.logic import isnan
from tensorkiln.importers.pytorch.registry import aten
from tensorkiln.importers.pytorch.values import (
    BOOL,
    FLOAT,
    INT32,
    INT64,
    Axes,
    Axis,
    Operand,
    Value,
    along,
    concat,
    cut,
    expand,
    full,
    op,
    positions,
    product,
    reshape,
    squeeze,
    tensor,
    unsqueeze,
)


def reduce(name: str, x: Value, axes: Sequence[int], keepdim: bool = False) -> Value:
    if not axes:
        return x
    # Few runtimes reduce booleans or narrow integers.
    wide = x.to(INT32) if x.dtype == BOOL or (not x.is_float and x.dtype.bitwidth < 32) else x
    return op.several(name, 1, wide, list(axes), keepdims=keepdim)[0].to(x.dtype)


def _reduction(name: str) -> Callable[..., Value]:
    def translate(x: Operand, dim: Axes, keepdim: bool = False) -> Value:
        return reduce(name, x, dim, keepdim)

    return translate


aten("sum")(_reduction("ReduceSum"))
aten("prod")(_reduction("ReduceProd"))
aten("amax", "max.default")(_reduction("ReduceMax"))
aten("amin", "min.default")(_reduction("ReduceMin"))


def _nan_if_empty(mean: Value, x: Value, axes: Sequence[int], example: Any) -> Value:
    """ONNX leaves the mean of nothing undefined."""
    sizes = [example.shape[axis] for axis in axes] if example.ndim else []
    if all(statically_known_true(size > 0) for size in sizes):
        return mean
    return op.Where(op.Equal(tensor(product([x.size(axis) for axis in axes])), 0), math.nan, mean)


@aten("mean")
def mean(x: Operand, dim: Axes, example: Any, keepdim: bool = False) -> Value:
    return _nan_if_empty(reduce("ReduceMean", x, dim, keepdim), x, dim, example)


@aten("aminmax")
def aminmax(x: Operand, dim: Axes, keepdim: bool) -> list[Value]:
    return [reduce(name, x, dim, keepdim) for name in ("ReduceMin", "ReduceMax")]


@aten("any")
def any_true(x: Value, dim: int | list[int] | None = None, keepdim: bool = False) -> Value:
    """Here an empty list of axes means none."""
    axes = range(x.rank) if dim is None or not x.rank else [dim] if isinstance(dim, int) else dim
    return reduce("ReduceMax", x.to(BOOL).to(INT32), axes, keepdim) > 0


@aten("all")
def all_true(x: Value, dim: int | list[int] | None = None, keepdim: bool = False) -> Value:
    return ~any_true(~x.to(BOOL), dim, keepdim)


def _define_extreme(name: str) -> None:
    @aten(f"arg{name.lower()}")
    def position(x: Value, dim: Axis | None, keepdim: bool) -> Value:
        if dim is None:
            return reshape(position(reshape(x, [-1]), 0, False), [1] * x.rank * keepdim)
        wide = x if x.is_float or x.dtype == INT64 else x.to(INT32)
        return op.several(f"Arg{name}", 1, wide, axis=dim, keepdims=keepdim)[0]

    @aten(f"{name.lower()}.dim")
    def with_position(x: Value, dim: Axis, keepdim: bool) -> list[Value]:
        return [reduce(f"Reduce{name}", x, [dim], keepdim), position(x, dim, keepdim)]


_define_extreme("Max")
_define_extreme("Min")


@aten("logsumexp", "special_logsumexp")
def logsumexp(x: Operand, dim: Axes, keepdim: bool) -> Value:
    """Some runtimes overflow in ReduceLogSumExp, or give NaN for infinities."""
    top = reduce("ReduceMax", x, dim, True)
    top = op.Where(op.IsInf(top), 0, top)
    total = op.Log(reduce("ReduceSum", op.Exp(x - top), dim, True)) + top
    return total if keepdim else squeeze(total, *dim)


def var_mean(
    x: Operand,
    dim: Axes,
    correction: float | None = None,
    keepdim: bool = False,
    unbiased: bool = True,
) -> list[Value]:
    mean = reduce("ReduceMean", x, dim, True)
    variance = reduce("ReduceMean", (x - mean) * (x - mean), dim, keepdim)
    lost = unbiased if correction is None else correction
    if lost:
        count = product([x.size(axis) for axis in dim])
        if isinstance(count, int):
            variance *= count / (count - lost) if count > lost else math.inf
        else:
            variance *= count.to(FLOAT) / op.Relu(count.to(FLOAT) - lost)
    return [variance, mean if keepdim else squeeze(mean, *dim)]


def _moments(name: str, finish: Callable[[Value, Value], Any]) -> None:
    @aten(name)
    def translate(
        x: Operand,
        dim: Axes,
        example: Any,
        correction: float | None = None,
        keepdim: bool = False,
        unbiased: bool = True,
    ) -> Any:
        moments = var_mean(x, dim, correction, keepdim, unbiased)
        return finish(*(_nan_if_empty(each, x, dim, example) for each in moments))


_moments("var_mean", lambda variance, mean: [variance, mean])
_moments("var", lambda variance, mean: variance)
_moments("std", lambda variance, mean: op.Sqrt(variance))
_moments("std_mean", lambda variance, mean: [op.Sqrt(variance), mean])


@aten("linalg_vector_norm")
def vector_norm(x: Operand, ord: float, dim: Axes, keepdim: bool) -> Value:
    if ord in (1, 2):
        return reduce(f"ReduceL{int(ord)}", x, dim, keepdim)
    if math.isinf(ord):
        return reduce("ReduceMax" if ord > 0 else "ReduceMin", op.Abs(x), dim, keepdim)
    if ord == 0:
        return reduce("ReduceSum", x.to(BOOL).to(x.dtype), dim, keepdim)
    total = reduce("ReduceSum", op.Pow(op.Abs(x), tensor(ord, x.dtype)), dim, keepdim)
    return op.Pow(total, tensor(1 / ord, x.dtype))


@aten("norm", "frobenius_norm")
def norm(x: Operand, dim: Axes, p: float | None = None, keepdim: bool = False) -> Value:
    return vector_norm(x, 2 if p is None else p, dim, keepdim)


@aten("cdist", "_cdist_forward")
def cdist(x1: Operand, x2: Operand, p: float, compute_mode: int | None) -> Value:
    differences = unsqueeze(x1, -2) - unsqueeze(x2, -3)
    if 0 in differences.dims:
        return full(differences.shape[:-1], 0, x1.dtype)
    return vector_norm(differences, p, [differences.rank - 1], False)


@aten("cumsum")
def cumsum(x: Operand, dim: Axis) -> Value:
    return op.CumSum(x, dim)


def _running(combine: Callable[..., list[Value]], parts: list[Value], dim: int) -> list[Value]:
    """A Hillis-Steele scan: each round doubles the distance between the combined elements."""
    reach, size = 1, int(parts[0].size(dim))
    while reach < size:
        combined = combine(
            *(cut(x, dim, 0, -reach) for x in parts), *(cut(x, dim, reach) for x in parts)
        )
        parts = [
            concat([cut(x, dim, 0, reach), y], dim) for x, y in zip(parts, combined, strict=True)
        ]
        reach *= 2
    return parts


@aten("cumprod")
def cumprod(x: Operand, dim: Axis) -> Value:
    return _running(lambda earlier, later: [earlier * later], [x], dim)[0]


@aten("logcumsumexp", "_logcumsumexp")
def logcumsumexp(x: Operand, dim: Axis) -> Value:
    def add(earlier: Value, later: Value) -> list[Value]:
        return [logsumexp(concat([unsqueeze(earlier, 0), unsqueeze(later, 0)], 0), [0], False)]

    return _running(add, [x], dim)[0]


def _running_extreme(wins: Callable[[Value, Value], Value]) -> Callable[..., list[Value]]:
    def choose(
        earlier: Value, earlier_place: Value, later: Value, later_place: Value
    ) -> list[Value]:
        is_later = wins(later, earlier) | isnan(later)
        return [op.Where(is_later, later, earlier), op.Where(is_later, later_place, earlier_place)]

    def translate(x: Value, dim: Axis) -> list[Value]:
        places = expand(along(positions(x.size(dim)), dim, x.rank), x.shape)
        return _running(choose, [x, places], dim)

    return translate


aten("cummax")(_running_extreme(op.GreaterOrEqual))
aten("cummin")(_running_extreme(op.LessOrEqual))
