"""Operators that make, reshape, pick and place elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.graph.reference.arithmetic import (
    OutOfRangeError,
    along,
    as_matrix,
    axis_of,
    check_range,
    convert,
    integers,
    is_half,
    is_integer,
    subscript,
)
from tensorkiln.graph.reference.registry import operator

_CONSTANT_TYPES = {"float": np.float32, "int": np.int64, "string": object}
_COMBINERS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


@operator("Constant", widens=False)
def constant(**attributes: Any) -> Any:
    ((name, value),) = attributes.items()
    if name == "value":
        return value
    return np.array(value, _CONSTANT_TYPES[name.removeprefix("value_").removesuffix("s")])


@operator("Identity", widens=False)
def identity(x: Any) -> Any:
    return x


@operator("Range", widens=False)
def range_(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Any:
    if delta.item() == 0:
        raise OutOfRangeError("a step of 0")
    if is_integer(start.dtype):
        count = len(range(start.item(), limit.item(), delta.item()))
        return start.item() + np.arange(count) * delta.item()
    first, last, step = (float(each.item()) for each in (start, limit, delta))
    return first + np.arange(math.ceil((last - first) / step)) * step


@operator("Reshape", since=5, widens=False)
def reshape(x: Array, shape: Array, *, allowzero: int = 0) -> Any:
    sizes = integers(shape)
    if min(sizes, default=0) < -1:
        raise ValueError(f"{sizes} is not a shape")
    if not allowzero:
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    return x.reshape(sizes)


@operator("Flatten", widens=False)
def flatten(x: Array, *, axis: int = 1) -> Any:
    return as_matrix(x, axis)


@operator("Squeeze", widens=False)
def squeeze(x: Array, given: Array | None = None, *, axes: Sequence[int] = ()) -> Any:
    return x.squeeze(tuple(integers(axes if given is None else given)) or None)


@operator("Unsqueeze", widens=False)
def unsqueeze(x: Array, given: Array | None = None, *, axes: Sequence[int] = ()) -> Any:
    return np.expand_dims(x, integers(axes if given is None else given))


@operator("Expand", widens=False)
def expand(x: Array, shape: Array) -> Any:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(integers(shape)))).copy()


@operator("Slice", since=10, widens=False)
def slice_(
    x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None
) -> Any:
    index = [slice(None)] * x.ndim
    for start, end, axis, step in zip(
        integers(starts),
        integers(ends),
        range(starts.size) if axes is None else integers(axes),
        [1] * starts.size if steps is None else integers(steps),
        strict=True,
    ):
        # Going backwards from before the start, Python takes nothing and ONNX the first element.
        index[axis_of(axis, x.ndim)] = slice(max(start, -x.shape[axis]), end, step)
    return x[subscript(*index, ...)]


@operator("Split", since=2, widens=False)
def split_(
    x: Array,
    given: Array | None = None,
    *,
    split: Sequence[int] = (),
    axis: int = 0,
    num_outputs: int = 0,
    output_count: int,
) -> Any:
    length = x.shape[axis_of(axis, x.ndim)]
    sizes = integers(split if given is None else given)
    if not sizes:
        return tuple(np.split(x, -(-length // output_count) * np.arange(1, output_count), axis))
    if sum(sizes) != length or min(sizes) < 0:
        raise ValueError(f"the parts {sizes} do not make up an axis of {length}")
    return tuple(np.split(x, np.cumsum(sizes[:-1], dtype=int), axis))


@operator("Pad", since=2, widens=False)
def pad_by_attributes(
    x: Array, *, pads: Sequence[int], value: float = 0.0, mode: str = "constant"
) -> Any:
    return pad(x, np.array(pads), np.array(value), mode=mode)


@operator("Pad", since=11, widens=False)
def pad(
    x: Array,
    pads: Array,
    value: Array | None = None,
    axes: Array | None = None,
    *,
    mode: Any = "constant",
) -> Any:
    widths = np.zeros((x.ndim, 2), int)
    widths[list(range(x.ndim)) if axes is None else integers(axes)] = pads.reshape(2, -1).T
    cuts, added = np.maximum(-widths, 0), np.maximum(widths, 0)
    kept = x[subscript(*map(slice, cuts[:, 0], np.maximum(x.shape - cuts[:, 1], 0)), ...)]
    if mode != "constant":
        return np.pad(kept, added, mode) if added.any() else kept
    blank = "" if x.dtype.kind == "O" else 0
    fill: Any = blank if value is None or not value.size else value.reshape(())
    y = np.full(integers(x.shape + widths.sum(1)), fill, x.dtype)
    y[subscript(*map(slice, added[:, 0], added[:, 0] + kept.shape), ...)] = kept
    return y


@operator("Gather", widens=False)
def gather(x: Array, indices: Array, *, axis: int = 0) -> Any:
    axis = axis_of(axis, x.ndim)
    check_range(indices, -x.shape[axis], x.shape[axis] - 1)
    return np.asarray(x.take(indices, axis), x.dtype)


@operator("GatherElements", widens=False)
def gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Any:
    return x[_element_index(x, indices, axis)]


@operator("GatherND", widens=False)
def gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Any:
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    index = (*batches, *_coordinates(indices, x.shape[batch_dims:]))
    return np.broadcast_to(
        np.asarray(x[index], x.dtype), indices.shape[:-1] + x.shape[len(index) :]
    )


@operator("Scatter", widens=False)
@operator("ScatterElements", widens=False)
def scatter_elements(
    x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none"
) -> Any:
    return _scattered(x, _element_index(x, indices, axis), updates, reduction)


@operator("ScatterND", widens=False)
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Any:
    return _scattered(x, _coordinates(indices, x.shape), updates, reduction)


def _coordinates(indices: Array, shape: Sequence[int]) -> tuple[Array, ...]:
    columns = tuple(indices[..., axis] for axis in range(indices.shape[-1]))
    for column, size in zip(columns, shape, strict=False):
        check_range(column, -size, size - 1)
    return columns


def _element_index(x: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    axis = axis_of(axis, x.ndim)
    if indices.ndim != x.ndim:
        raise ValueError("the indices must have the rank of the data")
    check_range(indices, -x.shape[axis], x.shape[axis] - 1)
    grid = np.indices(indices.shape, sparse=True)
    return (*grid[:axis], indices, *grid[axis + 1 :])


def _scattered(x: Array, index: Any, updates: Array, reduction: str) -> Any:
    if reduction == "mean":  # in Python's integers or float64, so that the sum cannot overflow
        wide = object if is_integer(x.dtype) else np.float64
        total = _scattered(x.astype(wide), index, updates.astype(wide), "add")
        count = _scattered(np.ones(x.shape, int), index, np.ones(updates.shape, int), "add")
        return (total // count if is_integer(x.dtype) else total / count).astype(x.dtype)
    y = x.copy()
    if reduction == "none":
        y[index] = updates
    else:
        _COMBINERS[reduction].at(y, index, updates)
    return y


@operator("OneHot", widens=False)
def one_hot(indices: Array, depth: Array, values: Array, *, axis: int = -1) -> Any:
    count = int(depth.item())
    classes = convert(indices, np.dtype(np.int64))
    classes = np.expand_dims(np.where(classes < 0, classes + count, classes), axis)
    return values[(classes == along(np.arange(count), axis, classes.ndim)).astype(int)]


@operator("ReverseSequence", widens=False)
def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int = 1, time_axis: int = 0) -> Any:
    check_range(lengths, 0, x.shape[time_axis], "length")
    time = along(np.arange(x.shape[time_axis]), time_axis, x.ndim)
    ends = along(lengths, batch_axis, x.ndim)
    source = np.where(time < ends, ends - 1 - time, time)
    return np.take_along_axis(x, source, time_axis)


@operator("TopK", widens=False)
def top_k(
    x: Array,
    given: Array | None = None,
    *,
    k: int = 0,
    axis: int = -1,
    largest: int = 1,
    sorted: int = 1,
) -> Any:
    axis = axis_of(axis, x.ndim)
    count = np.asarray(k if given is None else given)
    check_range(count, 0, x.shape[axis], "count")
    keys = x.astype(np.float32) if is_half(x) else x
    if largest:  # reversed twice, so that ties still go to the lower index
        order = x.shape[axis] - 1 - np.flip(np.flip(keys, axis).argsort(axis, kind="stable"), axis)
    else:
        order = keys.argsort(axis, kind="stable")
    indices = order.take(np.arange(count.item()), axis).astype(np.int64)
    return np.take_along_axis(x, indices, axis), indices


@operator("SpaceToDepth")
def space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    batch, channels, height, width = x.shape
    if height % blocksize or width % blocksize:
        raise ValueError(f"{blocksize} must divide the sizes {height} and {width}")
    rows, columns = height // blocksize, width // blocksize
    blocks = x.reshape(batch, channels, rows, blocksize, columns, blocksize)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(order).reshape(batch, channels * blocksize**2, rows, columns)


@operator("DepthToSpace")
def depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    batch, channels, height, width = x.shape
    depth, left = divmod(channels, blocksize**2)
    if left:
        raise ValueError(f"{blocksize**2} must divide the {channels} channels")
    if mode == "DCR":
        blocks = np.moveaxis(x.reshape(batch, blocksize, blocksize, depth, height, width), 3, 1)
    else:
        blocks = x.reshape(batch, depth, blocksize, blocksize, height, width)
    image = blocks.transpose(0, 1, 4, 2, 5, 3)
    return image.reshape(batch, depth, height * blocksize, width * blocksize)
