"""Tensors made from sizes and numbers, copies, and conversions."""

from __future__ import annotations

import math
from typing import Any

from tensorkiln.importers.pytorch.calls import Result
from tensorkiln.importers.pytorch.registry import aten
from tensorkiln.importers.pytorch.values import (
    DOUBLE,
    FLOAT,
    INT64,
    Axis,
    Number,
    Operand,
    Size,
    Value,
    expand,
    full,
    op,
    positions,
    product,
    reshape,
    scaled,
    tensor,
    unsqueeze,
)


@aten("alias", "clone", "contiguous", "detach", "lift", "lift_fresh", "lift_fresh_copy")
@aten("alias_copy", "detach_copy", "positive", "resolve_conj", "resolve_neg", "conj", "_lazy_clone")
@aten("_to_copy", "to.dtype", "to.device", "to.dtype_layout", "item", "_local_scalar_dense")
@aten("prims::convert_element_type", "prims::clone", "prims::view_of", "prims::device_put")
@aten(*(f"_cast_{x}" for x in ("Byte", "Char", "Short", "Int", "Long", "Half", "Float", "Double")))
def convert(x: Operand, result: Result) -> Value:
    return x if result.dims else reshape(x, [])


@aten("type_as", "to.other")
def type_as(x: Operand, other: Value) -> Value:
    return x


@aten("copy")
def copy(x: Value, src: Operand) -> Value:
    return expand(src, x.shape)


@aten("sym_size.int", "size.int")
def size(x: Value, dim: int) -> Size:
    return x.size(dim)


@aten("sym_numel", "numel")
def numel(x: Value) -> Size:
    return product(x.shape)


@aten("scalar_tensor", "prims::scalar_tensor")
def scalar_tensor(s: Operand) -> Value:
    return s


@aten("full")
def filled(size: list[Size], fill_value: Operand) -> Value:
    return expand(fill_value, size)


@aten("new_full")
def new_full(x: Value, size: list[Size], fill_value: Operand) -> Value:
    return expand(fill_value, size)


@aten("full_like")
def full_like(x: Value, fill_value: Operand) -> Value:
    return expand(fill_value, x.shape)


@aten("fill", "prims::fill")
def fill(x: Value, value: Operand) -> Value:
    return expand(value, x.shape)


def _define_fills(name: str, number: int, folds: bool = True) -> None:
    @aten(name, folds=folds)
    def of_size(size: list[Size], result: Result) -> Value:
        return full(size, number, result.dtype)

    @aten(f"new_{name}", folds=folds)
    def new(x: Value, size: list[Size], result: Result) -> Value:
        return full(size, number, result.dtype)

    @aten(f"{name}_like", folds=folds)
    def like(x: Value, result: Result) -> Value:
        return full(x.shape, number, result.dtype)


_define_fills("zeros", 0)
_define_fills("ones", 1)
# Folding these would put whatever was in memory into the model.
_define_fills("empty", 0, folds=False)


@aten("empty_strided", "empty_permuted", "prims::empty_permuted", folds=False)
def empty_strided(
    size: list[Size], result: Result, stride: Any = None, physical_layout: Any = None
) -> Value:
    return full(size, 0, result.dtype)


@aten("new_empty_strided", folds=False)
def new_empty_strided(x: Value, size: list[Size], stride: Any, result: Result) -> Value:
    return full(size, 0, result.dtype)


@aten("arange.start", "arange.start_step")
def arange(start: Number, end: Number, result: Result, step: Number = 1) -> Value:
    numbers = (start, end, step)
    if not any(x.is_float if isinstance(x, Value) else isinstance(x, float) for x in numbers):
        return op.Range(*(tensor(x, INT64) for x in numbers))
    # Runtimes add the step up, and the errors with it.
    count = op.Ceil((tensor(end, DOUBLE) - start) / step).to(INT64)
    return positions(count).to(DOUBLE) * step + start


@aten("arange.default")
def arange_to(end: Number, result: Result) -> Value:
    return arange(0, end, result)


@aten("prims::iota")
def iota(length: Size, start: Size, step: Size) -> Value:
    return scaled(positions(length), step) + start


@aten("_dim_arange")
def dim_arange(like: Value, dim: Axis) -> Value:
    return positions(like.size(dim))


@aten("linspace")
def linspace(start: Number, end: Number, steps: Size, result: Result) -> Value:
    dtype = DOUBLE if result.dtype == DOUBLE else FLOAT
    first, last, index = tensor(start, dtype), tensor(end, dtype), positions(steps).to(dtype)
    final = op.Max(tensor(steps - 1, dtype), 1)
    step = (last - first) / final
    # Each half counts from its own end, so that both ends are exact.
    return op.Where(index * 2 < final, first + step * index, last - step * (final - index))


@aten("eye")
def eye(n: Size, m: Size | None = None) -> Value:
    return op.Equal(unsqueeze(positions(n), 1), positions(n if m is None else m))


@aten("hann_window")
def hann_window(window_length: Size, result: Result, periodic: bool = True) -> Value:
    dtype = DOUBLE if result.dtype == DOUBLE else FLOAT
    length = tensor(window_length, dtype)
    angles = positions(window_length).to(dtype) * (2 * math.pi) / (length - (not periodic))
    return op.Where(length > 1, 0.5 - op.Cos(angles) * 0.5, 1)


@aten("one_hot")
def one_hot(x: Value, num_classes: Size) -> Value:
    classes = op.ReduceMax(x, keepdims=0) + 1 if num_classes == -1 else num_classes
    return op.Equal(unsqueeze(x, -1), positions(classes))


@aten("tril")
def tril(x: Value, diagonal: Size) -> Value:
    return _triangle(x, diagonal, upper=False)


@aten("triu")
def triu(x: Value, diagonal: Size) -> Value:
    return _triangle(x, diagonal, upper=True)


def _triangle(x: Value, diagonal: Size, upper: bool) -> Value:
    return op.Trilu(x if x.is_float else x.to(INT64), diagonal, upper=upper)
