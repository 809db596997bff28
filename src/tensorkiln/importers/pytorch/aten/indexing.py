"""Reading and writing at indices."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorkiln.importers.pytorch.aten.movement import diagonal, from_end, strided_positions
from tensorkiln.importers.pytorch.registry import aten
from tensorkiln.importers.pytorch.values import (
    BOOL,
    END,
    INT64,
    Axis,
    Number,
    Operand,
    Size,
    Value,
    along,
    concat,
    cut,
    expand,
    full,
    op,
    permute,
    positions,
    product,
    refuse,
    reshape,
    scaled,
    squeeze,
    tensor,
    unsqueeze,
)

_BEYOND_ANY_AXIS = 2**31 - 1
_REDUCTIONS = {
    None: None,
    "add": "add",
    "sum": "add",
    "mean": "add",
    "multiply": "mul",
    "prod": "mul",
    "amax": "max",
    "amin": "min",
}


def _from_start(index: Value, size: Size) -> Value:
    return tensor(from_end(index.to(INT64), size))


def _wrapped(index: Value, size: Size) -> Value:
    """ONNX takes negative indices from opset 11 on."""
    return index.to(INT64) if op.opset >= 11 else _from_start(index, size)


def non_negative(index: Value) -> Value:
    """Where PyTorch rejects a negative index, ONNX would count from the end. This one fails."""
    if index.constant is not None and (index.constant >= 0).all():
        return index
    return op.Where(index < 0, _BEYOND_ANY_AXIS, index)


@aten("index_select")
def index_select(x: Value, dim: Axis, index: Value) -> Value:
    index = non_negative(index)
    return op.Gather(x, index if index.rank else unsqueeze(index, 0), axis=dim)


@aten("take")
def take(x: Value, index: Value) -> Value:
    return op.Gather(reshape(x, [-1]), _wrapped(index, product(x.shape)))


@aten("gather")
def gather(x: Value, dim: Axis, index: Value) -> Value:
    index = non_negative(index)
    gathered = op.GatherElements(x, index if index.rank else unsqueeze(index, 0), axis=dim)
    return gathered if index.rank else squeeze(gathered, 0)


@aten("nonzero")
def nonzero(x: Value) -> Value:
    found = op.NonZero((x if x.rank else unsqueeze(x, 0)).to(BOOL))
    return cut(permute(found, [1, 0]), 1, 0, END if x.rank else 0)


@aten("nonzero_numpy", "where.default")
def nonzero_columns(x: Value) -> list[Value]:
    found = op.NonZero((x if x.rank else unsqueeze(x, 0)).to(BOOL))
    return [op.Gather(found, axis) for axis in range(max(x.rank, 1))]


def _is_mask(index: Value | None) -> bool:
    return index is not None and index.dtype in (BOOL, ir.DataType.UINT8)


def _by_axis(indices: Sequence[Value | None]) -> dict[int, Value]:
    """The index of each indexed axis. A mask stands for one for each of its axes."""
    spread: list[Value | None] = []
    for index in indices:
        if index is not None and _is_mask(index):
            if not index.rank:
                refuse("a mask of rank 0 has no translation")
            spread += nonzero_columns(index)
        else:
            spread.append(index)
    return {axis: index for axis, index in enumerate(spread) if index is not None}


def _coordinates(indices: Sequence[Value]) -> Value:
    """The indices, broadcast together and stacked along a last axis."""
    indices = [index.to(INT64) for index in indices]
    if any(index.dims != indices[0].dims or None in index.dims for index in indices[1:]):
        common = functools.reduce(op.Add, indices)
        indices = [expand(index, common.shape) for index in indices]
    return concat([unsqueeze(index, -1) for index in indices], -1)


def _result_order(axes: list[int], index_rank: int, rank: int) -> list[int]:
    """Adjacent indices keep their place among the other axes; separated ones go first."""
    lead = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    others = range(index_rank, index_rank + rank - len(axes))
    return [*others[:lead], *range(index_rank), *others[lead:]]


@aten("index.Tensor", "_unsafe_index.Tensor")
def index(x: Value, indices: list[Value | None]) -> Value:
    chosen = _by_axis(indices)
    axes = list(chosen)
    if len(axes) == 1:
        return op.Gather(x, _wrapped(chosen[axes[0]], x.size(axes[0])), axis=axes[0])
    coordinates = _coordinates(list(chosen.values()))
    leading = permute(x, [*axes, *(axis for axis in range(x.rank) if axis not in axes)])
    order = _result_order(axes, coordinates.rank - 1, x.rank)
    return permute(op.GatherND(leading, coordinates), order)


@aten("index_put", "_unsafe_index_put")
def index_put(x: Operand, indices: list[Value | None], values: Operand, accumulate: bool) -> Value:
    *skipped, mask = indices
    is_fill = all(each is None for each in skipped) and all(size == 1 for size in values.dims)
    if mask is not None and _is_mask(mask) and is_fill:
        mask = unsqueeze(mask.to(BOOL), *range(mask.rank, x.rank - len(skipped)))
        return op.Where(mask, x + reshape(values, []) if accumulate else reshape(values, []), x)
    chosen = _by_axis(indices)
    axes, coordinates = list(chosen), _coordinates(list(chosen.values()))
    leading = [*axes, *(axis for axis in range(x.rank) if axis not in axes)]
    sizes = [*coordinates.shape[:-1], *map(x.size, leading[len(axes) :])]
    order = _result_order(axes, coordinates.rank - 1, x.rank)
    values = squeeze(values, *range(values.rank - len(sizes)))
    updates = permute(expand(values, [sizes[axis] for axis in order]), np.argsort(order).tolist())
    reduction = "add" if accumulate else None
    written = op.ScatterND(permute(x, leading), coordinates, updates, reduction=reduction)
    return permute(written, np.argsort(leading).tolist())


@aten("masked_select")
def masked_select(x: Value, mask: Value) -> Value:
    sizes = op.Where(mask, x, x).shape
    return op.Compress(reshape(expand(x, sizes), [-1]), reshape(expand(mask, sizes), [-1]), axis=0)


@aten("masked_scatter")
def masked_scatter(x: Operand, mask: Value, source: Operand) -> Value:
    sizes = op.Where(mask, x, x).shape
    flat = reshape(expand(mask, sizes), [-1]).to(INT64)
    # Position 0 is a spare element, for the places that the mask leaves alone.
    padded = concat([tensor([0], x.dtype), reshape(source, [-1])], 0)
    return op.Where(mask, reshape(op.Gather(padded, op.CumSum(flat, 0) * flat), sizes), x)


@aten("scatter.src", "scatter.reduce")
def scatter(x: Operand, dim: Axis, index: Value, src: Operand, reduce: str | None = None) -> Value:
    if 0 in index.dims:
        return x
    index, src = (each if each.rank else unsqueeze(each, 0) for each in (index, src))
    for axis, size in enumerate(index.dims):
        if size is None or size != src.dims[axis]:
            src = cut(src, axis, 0, index.size(axis))
    return op.ScatterElements(x, non_negative(index), src, axis=dim, reduction=_REDUCTIONS[reduce])


@aten("scatter.value", "scatter.value_reduce")
def scatter_value(
    x: Operand, dim: Axis, index: Value, value: Operand, reduce: str | None = None
) -> Value:
    return scatter(x, dim, index, expand(value, index.shape), reduce)


@aten("scatter_add")
def scatter_add(x: Operand, dim: Axis, index: Value, src: Operand) -> Value:
    return scatter(x, dim, index, src, "add")


@aten("scatter_reduce.two")
def scatter_reduce(
    x: Operand, dim: Axis, index: Value, src: Operand, reduce: str, include_self: bool
) -> Value:
    if not include_self:
        # Any of the updates is a start that changes no maximum or minimum.
        neutral = full(src.shape, reduce == "prod", x.dtype)
        x = scatter(x, dim, index, src if reduce in ("amax", "amin") else neutral)
    total = scatter(x, dim, index, src, reduce)
    if reduce != "mean":
        return total
    counts = scatter_value(
        full(x.shape, include_self, x.dtype), dim, index, tensor(1, x.dtype), "add"
    )
    counts = op.Max(counts, 1)
    return (total if x.is_float else total - op.Mod(total, counts)) / counts


def _spread(x: Value, dim: int, index: Value) -> Value:
    """A vector of indices along one axis, as one index for each element."""
    vector = reshape(index, [-1])
    sizes = [vector.size(0) if axis == dim else size for axis, size in enumerate(x.shape)]
    return expand(along(vector, dim, x.rank), sizes)


@aten("index_add")
def index_add(x: Operand, dim: Axis, index: Value, source: Operand, alpha: Number) -> Value:
    return scatter(x, dim, _spread(x, dim, index), scaled(source, alpha), "add")


@aten("index_copy")
def index_copy(x: Operand, dim: Axis, index: Value, source: Operand) -> Value:
    return scatter(x, dim, _spread(x, dim, index), source)


@aten("index_fill")
def index_fill(x: Operand, dim: Axis, index: Value, value: Operand) -> Value:
    return scatter_value(x, dim, _spread(x, dim, _from_start(index, x.size(dim))), value)


@aten("index_reduce")
def index_reduce(
    x: Operand, dim: Axis, index: Value, source: Operand, reduce: str, include_self: bool
) -> Value:
    return scatter_reduce(x, dim, _spread(x, dim, index), source, reduce, include_self)


@aten("slice_scatter")
def slice_scatter(
    x: Operand, src: Operand, dim: Axis, start: Size | None, end: Size | None, step: Size
) -> Value:
    start, end = 0 if start is None else start, END if end is None else end
    if 0 in src.dims:
        return x
    if step != 1:
        return index_copy(x, dim, cut(positions(x.size(dim)), 0, start, end, step), src)
    head = [] if start == 0 else [cut(x, dim, 0, start)]
    done = (head[0].size(dim) if head else 0) + src.size(dim)
    tail = [] if end == END or done == x.dims[dim] else [cut(x, dim, done)]
    return concat([*head, src, *tail], dim)


@aten("select_scatter")
def select_scatter(x: Operand, src: Operand, dim: Axis, index: Size) -> Value:
    start = from_end(index, x.size(dim))
    return slice_scatter(x, unsqueeze(src, dim), dim, start, start + 1, 1)


@aten("put")
def put(x: Operand, index: Value, source: Operand, accumulate: bool = False) -> Value:
    flat = [reshape(each, [-1]) for each in (x, _from_start(index, product(x.shape)), source)]
    return reshape(scatter(flat[0], 0, flat[1], flat[2], "add" if accumulate else None), x.shape)


@aten("diagonal_scatter")
def diagonal_scatter(x: Operand, src: Operand, offset: int, dim1: Axis, dim2: Axis) -> Value:
    if 0 in src.dims:
        return x
    return put(x, diagonal(reshape(positions(product(x.shape)), x.shape), offset, dim1, dim2), src)


@aten("as_strided_scatter", folds=False)
def as_strided_scatter(
    x: Operand,
    src: Operand,
    size: list[Size],
    stride: list[Size],
    storage_offset: Size | None,
    example: Any,
) -> Value:
    return put(x, tensor(strided_positions(example, size, stride, storage_offset)), src)


@aten("repeat_interleave.Tensor")
def repeated_positions(repeats: Value, output_size: Size | None) -> Value:
    """Index i, repeats[i] times. Element k is the number of runs that end at or before k."""
    repeats = repeats.to(INT64)
    total = op.ReduceSum(repeats, keepdims=0) if output_size is None else output_size
    ends = op.CumSum(repeats, 0)
    return op.ReduceSum((ends <= unsqueeze(positions(total), 1)).to(INT64), [1], keepdims=0)


@aten("repeat_interleave.self_int", "repeat_interleave.self_Tensor")
def repeat_interleave(x: Value, repeats: Size, dim: Axis | None, output_size: Size | None) -> Value:
    if dim is None:
        x, dim = reshape(x, [-1]), 0
    if isinstance(repeats, Value) and repeats.dims not in ((), (1,)):
        return op.Gather(x, repeated_positions(repeats, output_size), axis=dim)
    count = reshape(repeats.to(INT64), []) if isinstance(repeats, Value) else repeats
    before, size, after = x.shape[:dim], x.size(dim), x.shape[dim + 1 :]
    copies = expand(unsqueeze(x, dim + 1), [*before, size, count, *after])
    return reshape(copies, [*before, size * count, *after])
