"""Sorting and searching."""

from __future__ import annotations

import math

from tensorkiln.importers.pytorch.aten.indexing import index_add
from tensorkiln.importers.pytorch.aten.reductions import any_true
from tensorkiln.importers.pytorch.calls import Result
from tensorkiln.importers.pytorch.registry import aten
from tensorkiln.importers.pytorch.values import (
    INT32,
    INT64,
    Axis,
    Compared,
    Number,
    Size,
    Value,
    full,
    op,
    reshape,
    tensor,
    unsqueeze,
)


@aten("topk")
def topk(x: Value, k: Size, dim: Axis, largest: bool, sorted: bool = True) -> list[Value]:
    wide = x if x.is_float else x.to(INT64)
    return op.several("TopK", 2, wide, reshape(tensor(k), [1]), axis=dim, largest=largest)


@aten("sort")
def sort(x: Value, dim: Axis, descending: bool, stable: bool | None = None) -> list[Value]:
    """TopK keeps equal elements in their order, either way."""
    return topk(x, x.size(dim), dim, descending)


@aten("argsort")
def argsort(x: Value, dim: Axis, descending: bool, stable: bool | None = None) -> Value:
    return sort(x, dim, descending)[1]


@aten("kthvalue")
def kthvalue(x: Value, k: Size, dim: Axis, keepdim: bool) -> list[Value]:
    last = [k - 1] if keepdim else k - 1
    return [op.Gather(each, last, axis=dim) for each in topk(x, k, dim, False)]


@aten("median.dim")
def median(x: Value, dim: Axis, keepdim: bool) -> list[Value]:
    """A NaN is the median of any values that it is among."""
    middle, place = kthvalue(x, (x.size(dim) + 1) // 2, dim, keepdim)
    if not x.is_float:
        return [middle, place]
    is_nan = op.IsNaN(x)
    has_nan, first = (
        any_true(is_nan, dim, keepdim),
        op.ArgMax(is_nan.to(INT32), axis=dim, keepdims=keepdim),
    )
    return [op.Where(has_nan, math.nan, middle), op.Where(has_nan, first, place)]


@aten("median.default")
def median_of_all(x: Value) -> Value:
    return median(reshape(x, [-1]), 0, False)[0]


@aten("bucketize")
def bucketize(x: Compared, boundaries: Compared, right: bool) -> Value:
    """A NaN goes into the last bucket."""
    if 0 in boundaries.dims:
        return full(x.shape, 0, INT64)
    column = unsqueeze(x, -1)
    beyond = ~(column < boundaries if right else column <= boundaries)
    return op.ReduceSum(beyond.to(INT64), [-1], keepdims=0)


@aten("searchsorted")
def searchsorted(
    sorted_sequence: Compared, self: Compared, right: bool, side: str | None, sorter: Value | None
) -> Value:
    """Counting needs no order, so `sorter` makes no difference."""
    rows = unsqueeze(sorted_sequence, -2) if sorted_sequence.rank > 1 else sorted_sequence
    return bucketize(self, rows, right or side == "right")


@aten("histc")
def histc(x: Value, bins: int, min: Number, max: Number) -> Value:
    """Equal limits stand for the range of the data. The last bin includes its upper edge."""
    flat = reshape(x, [-1])
    low, high = tensor(min, x.dtype), tensor(max, x.dtype)
    if min == max:
        low, high = op.ReduceMin(flat), op.ReduceMax(flat)
        margin = op.Equal(low, high).to(x.dtype)
        low, high = low - margin, high + margin
    is_inside = (low <= flat) & (flat <= high)
    place = op.Where(is_inside, (flat - low) * bins / (high - low), 0).to(INT64)
    place = op.Where(place < bins, place, bins - 1)
    return index_add(full([bins], 0, x.dtype), 0, place, is_inside.to(x.dtype), 1)


@aten("_unique", "_unique2", "unique_dim", folds=False)
def unique(
    x: Value,
    sorted: bool,
    return_inverse: bool,
    result: Result,
    return_counts: bool = False,
    dim: int | None = None,
) -> list[Value]:
    flat = reshape(x, [-1]) if dim is None else x
    values, _, inverse, counts = op.several("Unique", 4, flat, axis=dim)
    if dim is not None:
        return [values, inverse, counts]
    nothing = tensor([], INT64)
    inverse = op.Reshape(inverse, x.shape) if return_inverse else nothing
    return [values, inverse, counts if return_counts else nothing][: result.count]
