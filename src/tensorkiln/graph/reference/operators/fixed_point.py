"""The fixed-point operators of translated TensorFlow Lite files, computed in 64 bits."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.graph.reference.operators.quantized import rounded
from tensorkiln.graph.reference.operators.windows import (
    average_pool,
    conv,
    conv_transpose,
    max_pool,
)
from tensorkiln.graph.reference.registry import operator

fixed_point = functools.partial(operator, domain="tensorkiln", widens=False)


def _exactly(product: Callable[..., Any], x: Array, w: Array, **geometry: Any) -> Any:
    """A float64 holds any sum of products of codes."""
    total = product(x.astype(np.float64), w.astype(np.float64), **geometry)
    return np.asarray(total).astype(np.int64).astype(x.dtype)


fixed_point("IntegerConv")(functools.partial(_exactly, conv))
fixed_point("IntegerConvTranspose")(functools.partial(_exactly, conv_transpose))
fixed_point("IntegerMatMul")(functools.partial(_exactly, np.matmul))
fixed_point("IntegerMaxPool")(max_pool)


def _nearest(x: Array) -> Any:
    """Ties go away from zero."""
    return np.trunc(x + np.copysign(0.5, x))


@fixed_point("Center")
def center(codes: Array, zero: Array) -> Any:
    return codes.astype(np.int32) - zero.astype(np.int32)


@fixed_point("Quantize")
def quantize(x: Array, scale: Array, zero: Array) -> Any:
    return rounded(_nearest((x / scale).astype(np.float64)), zero, zero.dtype)


@fixed_point("Requantize")
def requantize(
    x: Array,
    zero: Array,
    multiplier: Array | None = None,
    shift: Array | None = None,
    low: Array | None = None,
    high: Array | None = None,
    *,
    roundings: int = 2,
) -> Any:
    if multiplier is not None and shift is not None:
        wide = multiplier.astype(np.int64)
        if roundings == 1:
            short, count = np.minimum((wide + 2**15) >> 16, 2**15 - 1), 15 - shift.astype(np.int64)
            x = (x * short + (1 << count - 1)) >> count
        else:
            product = ((x << np.maximum(shift, 0)) * wide + 2**30) >> 31
            x = _nearest(np.ldexp(product, np.minimum(shift, 0))).astype(np.int64)
    limits = np.iinfo(zero.dtype)
    moved = np.clip((x + zero.astype(np.int64)).astype(np.int32), low, high)
    return np.clip(moved, limits.min, limits.max).astype(zero.dtype)


@fixed_point("Shift")
def shift_bits(x: Array, count: Array, *, direction: str) -> Any:
    if direction == "NEAREST":
        return _nearest(np.ldexp(x.astype(np.float64), -np.maximum(count, 0))).astype(x.dtype)
    return x << count if direction == "LEFT" else x >> count


@fixed_point("BitLength")
def bit_length(x: Array) -> Any:
    powers = 1 << np.arange(64, dtype=np.uint64)
    return np.searchsorted(powers, x.astype(np.uint64), side="right").astype(np.int32)


@fixed_point("Lookup")
def lookup(table: Array, key: Array, origin: Array | None = None, *, first: int = 0) -> Any:
    return table.take(key.astype(np.int64) - (0 if origin is None else origin) - first, mode="clip")


@fixed_point("IntegerAveragePool")
def integer_average_pool(x: Array, *, bits: int, **geometry: Any) -> Any:
    return _nearest(average_pool(x.astype(np.float64), **geometry)).astype(x.dtype)
