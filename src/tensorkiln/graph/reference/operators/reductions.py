"""Reductions, running totals and matrix products."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.graph.reference.arithmetic import (
    axis_of,
    convert,
    integers,
    limits,
)
from tensorkiln.graph.reference.registry import operator


def _mean(x: Array, axes: tuple[int, ...]) -> Any:
    total = x.sum(axes, keepdims=True, dtype=np.float64 if x.dtype.kind == "f" else None)
    count = math.prod(x.shape[axis] for axis in axes)
    if x.dtype.kind == "f":  # dividing first keeps the largest float64 values from overflowing
        return total / count if np.isfinite(total).all() else _sum(x / count, axes)
    return (total - np.fmod(total, count)) // count


def _sum(x: Array, axes: tuple[int, ...]) -> Any:
    return x.sum(axes, keepdims=True, dtype=np.float64 if x.dtype.kind == "f" else x.dtype)


def _peak(x: Array, axes: tuple[int, ...], otherwise: float) -> Any:
    peak = x.max(axes, keepdims=True, initial=-np.inf)
    return np.where(np.isfinite(peak) & (peak != 0), peak, otherwise)


def _length(x: Array, axes: tuple[int, ...]) -> Any:
    wide = np.abs(x.astype(np.float64))
    unit = _peak(wide, axes, 1) if x.dtype == np.float64 else 1
    return unit * np.sqrt(_sum(np.square(wide / unit), axes))


def _log_sum_exp(x: Array, axes: tuple[int, ...]) -> Any:
    wide = x.astype(np.float64)
    shift = _peak(wide, axes, 0)
    return shift + np.log(_sum(np.exp(wide - shift), axes))


_REDUCTIONS: dict[str, Callable[[Array, tuple[int, ...]], Any]] = {
    "ReduceL1": lambda x, axes: _sum(np.abs(x), axes),
    "ReduceL2": _length,
    "ReduceLogSum": lambda x, axes: np.log(_sum(x.astype(np.float64), axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": lambda x, axes: x.max(axes, keepdims=True, initial=limits(x.dtype)[0]),
    "ReduceMean": _mean,
    "ReduceMin": lambda x, axes: x.min(axes, keepdims=True, initial=limits(x.dtype)[1]),
    "ReduceProd": lambda x, axes: x.prod(axes, keepdims=True, dtype=x.dtype),
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum(np.square(x), axes),
}


def _reduce(
    function: Callable[[Array, tuple[int, ...]], Any],
    x: Array,
    given: Array | None = None,
    *,
    axes: Sequence[int] = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Any:
    named = {axis_of(axis, x.ndim) for axis in integers(axes if given is None else given)}
    reduced = tuple(named if named or noop_with_empty_axes else range(x.ndim))
    y = convert(function(x, reduced), x.dtype)
    return y if keepdims else y.squeeze(reduced)


for _op_type, _function in _REDUCTIONS.items():
    operator(_op_type)(functools.partial(_reduce, _function))


def _accumulate(
    function: np.ufunc, x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0
) -> Any:
    order = slice(None, None, -1 if reverse else 1)
    wide = np.float64 if x.dtype.kind == "f" and function is np.add else x.dtype
    y = function.accumulate(np.moveaxis(x, axis.item(), 0)[order], dtype=wide).astype(x.dtype)
    if exclusive:
        y = np.concatenate([np.full_like(y[:1], function.identity), y[:-1]])
    return np.moveaxis(y[order], 0, axis.item())


operator("CumSum")(functools.partial(_accumulate, np.add))
operator("CumProd")(functools.partial(_accumulate, np.multiply))


@operator("LogCumSumExp")
def log_cum_sum_exp(x: Array, *, axis: int = 0) -> Any:
    return np.logaddexp.accumulate(x, axis_of(axis, x.ndim), np.float64).astype(x.dtype)


@operator("MatMul")
def matmul(a: Array, b: Array) -> Any:
    return a @ b


@operator("Gemm", since=7)
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    y = (a.mT if transA and a.ndim > 1 else a) @ (b.T if transB else b)
    y = y if alpha == 1 else y * alpha  # a factor of 1.0 would make integers inexact
    if c is not None and beta != 0:
        y = y + np.broadcast_to(c if beta == 1 else c * beta, np.shape(y))
    return convert(y, a.dtype)
