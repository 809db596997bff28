"""Views, joins, splits and padding."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import torch

from tensorkiln.importers.pytorch.calls import Result
from tensorkiln.importers.pytorch.registry import aten
from tensorkiln.importers.pytorch.tensors import dims_of
from tensorkiln.importers.pytorch.values import (
    END,
    INT64,
    Axis,
    Number,
    Operand,
    Size,
    Value,
    concat,
    cut,
    expand,
    is_fixed,
    move_axis,
    op,
    permute,
    positions,
    product,
    refuse,
    reshape,
    squeeze,
    tensor,
    unsqueeze,
)


@aten("view.default", "view_copy.default", "_unsafe_view")
def view(x: Value, size: list[Size]) -> Value:
    return reshape(x, size)


@aten("reshape", "prims::reshape")
def reshaped(x: Value, shape: list[Size]) -> Value:
    return reshape(x, shape)


@aten("view_as", "reshape_as")
def view_as(x: Value, other: Value) -> Value:
    return reshape(x, other.shape)


@aten("flatten.using_ints")
def flatten(x: Value, start_dim: Axis, end_dim: Axis) -> Value:
    sizes = x.shape
    joined = product(sizes[start_dim : end_dim + 1])
    return reshape(x, [*sizes[:start_dim], joined, *sizes[end_dim + 1 :]])


@aten("unflatten.int")
def unflatten(x: Value, dim: Axis, sizes: list[Size]) -> Value:
    return reshape(x, [*x.shape[:dim], *sizes, *x.shape[dim + 1 :]])


@aten("unsqueeze", "unsqueeze_copy")
def unsqueezed(x: Value, dim: int) -> Value:
    return unsqueeze(x, dim)


@aten("squeeze", "squeeze_copy")
def squeezed(x: Value, result: Result, example: Any, dim: int | list[int] | None = None) -> Value:
    if x.rank == len(result.dims):
        return x
    axes = range(x.rank) if dim is None else [dim] if isinstance(dim, int) else dim
    # A varying size is 1 wherever the trace holds, or nowhere.
    sizes = [size if isinstance(size, int) else size.node.hint for size in example.shape]
    return squeeze(x, *(axis for axis in axes if sizes[axis] == 1))


@aten("permute", "permute_copy")
def permuted(x: Value, dims: list[int]) -> Value:
    return permute(x, [axis % x.rank for axis in dims])


@aten("transpose.int", "transpose_copy")
def transpose(x: Value, dim0: Axis, dim1: Axis) -> Value:
    swapped = {dim0: dim1, dim1: dim0}
    return permute(x, [swapped.get(axis, axis) for axis in range(x.rank)])


@aten("t", "t_copy", "numpy_T", "matrix_H")
def reversed_axes(x: Value) -> Value:
    return permute(x, range(x.rank)[::-1])


@aten("mT", "mH", "adjoint")
def transposed_matrices(x: Value) -> Value:
    return move_axis(x, -1, -2) if x.rank else x


@aten("expand", "expand_copy", "broadcast_to")
def expanded(x: Value, size: list[Size]) -> Value:
    kept = [1] * (len(size) - x.rank) + x.shape
    return expand(x, [old if new == -1 else new for old, new in zip(kept, size, strict=True)])


@aten("expand_as")
def expand_as(x: Value, other: Value) -> Value:
    return expand(x, other.shape)


@aten("prims::broadcast_in_dim")
def broadcast_in_dim(a: Value, shape: list[Size], broadcast_dimensions: list[int]) -> Value:
    added = (axis for axis in range(len(shape)) if axis not in broadcast_dimensions)
    return expand(unsqueeze(a, *added), shape)


@aten("repeat")
def repeat(x: Value, repeats: list[Size]) -> Value:
    x = unsqueeze(x, *range(len(repeats) - x.rank))
    return x if all(count == 1 for count in repeats) else op.Tile(x, repeats)


@aten("cat", "concat", "concatenate")
def cat(tensors: list[Operand], dim: int, result: Result) -> Value:
    axis = dim % len(result.dims)
    # An empty vector may be joined to a tensor of any rank.
    parts = [x for x in tensors if x.dims != (0,) and x.dims[axis] != 0]
    return concat(parts or tensors[:1], axis)


@aten("stack")
def stack(tensors: list[Operand], dim: int) -> Value:
    return concat([unsqueeze(x, dim) for x in tensors], dim % (tensors[0].rank + 1))


@aten("slice", "slice_copy")
def sliced(x: Value, dim: Axis, start: Size | None, end: Size | None, step: Size) -> Value:
    return cut(x, dim, 0 if start is None else start, END if end is None else end, step)


def from_end(index: Size, size: Size) -> Size:
    """A position that counts from the end if it is negative, as one from the start."""
    if isinstance(index, Value):
        return op.Where(index < 0, index + size, index)
    return size + index if index < 0 else index


@aten("narrow", "narrow_copy")
def narrow(x: Value, dim: Axis, start: Size, length: Size) -> Value:
    start = from_end(start.to(INT64) if isinstance(start, Value) else start, x.size(dim))
    return cut(x, dim, start, start + length)


@aten("select.int", "select_copy")
def select(x: Value, dim: Axis, index: Size) -> Value:
    return op.Gather(x, index if op.opset >= 11 else from_end(index, x.size(dim)), axis=dim)


@aten("unbind.int", "unbind_copy")
def unbind(x: Value, dim: Axis) -> list[Value]:
    return [select(x, dim, index) for index in range(x.size(dim))]


@aten("split_with_sizes", "unsafe_split_with_sizes", "split_with_sizes_copy")
def split_with_sizes(x: Value, split_sizes: list[Size], dim: Axis) -> list[Value]:
    if is_fixed(*split_sizes) and len(split_sizes) > 1:
        return op.several("Split", len(split_sizes), x, split_sizes, axis=dim)
    ends: list[Size] = [0, *itertools.accumulate(split_sizes)]
    return [cut(x, dim, start, end) for start, end in itertools.pairwise(ends)]


def _pieces(x: Value, dim: int, length: Size, count: int) -> list[Value]:
    last = x.size(dim) - length * (count - 1)
    return split_with_sizes(x, [*[length] * (count - 1), last], dim)


@aten("split", "unsafe_split", "split_copy")
def split(x: Value, split_size: Size | list[Size], dim: Axis, result: Result) -> list[Value]:
    if isinstance(split_size, list):
        return split_with_sizes(x, split_size, dim)
    return _pieces(x, dim, split_size, result.count)


@aten("chunk", "unsafe_chunk")
def chunk(x: Value, chunks: int, dim: Axis, result: Result) -> list[Value]:
    return _pieces(x, dim, (x.size(dim) + (chunks - 1)) // chunks, result.count)


@aten("flip", "prims::rev")
def flip(x: Value, dims: list[int]) -> Value:
    for axis in dims if x.rank else ():
        x = cut(x, axis, -1, -END, -1).known_as(x.dims)
    return x


def _at_least_1(size: Size) -> Size:
    return max(size, 1) if isinstance(size, int) else op.Max(size, 1)


@aten("roll")
def roll(x: Value, shifts: list[Size], dims: list[int]) -> Value:
    if not dims or not x.rank:
        return reshape(roll(reshape(x, [-1]), shifts, [0]), x.shape)
    for shift, axis in zip(shifts, dims, strict=True):
        size = x.size(axis)
        is_known = isinstance(shift, int) and isinstance(size, int)
        start = -int(shift) % int(size) if is_known else op.Mod(tensor(-shift), _at_least_1(size))
        if start != 0:
            parts = [cut(x, axis, start), cut(x, axis, 0, start)]
            x = concat(parts, axis % x.rank).known_as(x.dims)
    return x


@aten("unfold", "unfold_copy")
def unfold(x: Value, dimension: Axis, size: int, step: int) -> Value:
    starts = positions((x.size(dimension) - size) // step + 1) * step
    windows = op.Gather(x, unsqueeze(starts, 1) + positions(size), axis=dimension)
    return move_axis(windows, dimension + 1, -1)


@aten("diagonal.default", "diagonal_copy")
def diagonal(x: Value, offset: int, dim1: Axis, dim2: Axis) -> Value:
    others = [axis for axis in range(x.rank) if axis not in (dim1, dim2)]
    rows, columns = x.size(dim1), x.size(dim2)
    flat = reshape(permute(x, [*others, dim1, dim2]), [*map(x.size, others), rows * columns])
    if offset < 0:
        return cut(flat, -1, columns * -offset, columns * (columns - offset), columns + 1)
    count = op.Max(tensor(columns - offset), 0) if isinstance(columns, Value) else columns - offset
    return cut(flat, -1, offset, count * columns, columns + 1)


def strided_positions(
    example: torch.Tensor, size: list[Size], stride: list[Size], storage_offset: Size | None
) -> Any:
    """Which elements of a tensor lie at these places of its memory."""
    if not is_fixed(*dims_of(example), *size, *stride, storage_offset or 0):
        refuse("it needs sizes that are fixed at export")

    def places(sizes: Any, strides: Any, start: Any) -> Any:
        steps = (np.arange(int(n)) * int(step) for n, step in zip(sizes, strides, strict=True))
        return np.asarray(sum(np.ix_(*steps), np.int64(int(start))))

    start = example.storage_offset()
    held = places(example.shape, example.stride(), start).ravel()
    wanted = places(size, stride, start if storage_offset is None else storage_offset)
    element_at = np.full(max(held.max(initial=0), wanted.max(initial=0)) + 1, -1)
    element_at[held] = np.arange(held.size)
    if (element_at[wanted] < 0).any():
        refuse("it reads memory outside its tensor")
    return np.asarray(element_at[wanted])


@aten("as_strided", "as_strided_copy", "prims::as_strided", folds=False)
def as_strided(
    x: Value, size: list[Size], stride: list[Size], storage_offset: Size | None, example: Any
) -> Value:
    index = strided_positions(example, size, stride, storage_offset)
    if np.array_equal(index.ravel(), np.arange(example.numel())):
        return reshape(x, size)
    return op.Gather(reshape(x, [-1]), index)


@aten("pixel_shuffle")
def pixel_shuffle(x: Value, upscale_factor: int) -> Value:
    images = x if x.rank == 4 else reshape(x, [product(x.shape[:-3]), *x.shape[-3:]])
    shuffled = op.DepthToSpace(images, blocksize=upscale_factor, mode="CRD")
    return shuffled if x.rank == 4 else reshape(shuffled, [*x.shape[:-3], *shuffled.shape[1:]])


@aten("pixel_unshuffle")
def pixel_unshuffle(x: Value, downscale_factor: int) -> Value:
    *batch, channels, height, width = x.shape
    step = downscale_factor
    blocks = reshape(x, [product([*batch, channels]), height // step, step, width // step, step])
    sizes = [*batch, channels * step**2, height // step, width // step]
    return reshape(permute(blocks, [0, 2, 4, 1, 3]), sizes)


_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@aten("pad", "constant_pad_nd")
def pad(x: Value, pad: list[Size], mode: str = "constant", value: Number | None = None) -> Value:
    """PyTorch lists both ends of the last axis first. A negative amount crops."""
    amounts = [*pad, *[0] * (2 * x.rank - len(pad))]
    ends = [*amounts[-2::-2], *amounts[::-2]]
    added = [max(amount, 0) if isinstance(amount, int) else amount for amount in ends]
    if mode == "circular":
        x = _cropped(x, ends)
    if any(amount != 0 for amount in added):
        fill = [tensor(value, x.dtype)] if mode == "constant" and value not in (None, 0) else []
        x = op.Pad(x, added, *fill, mode=_PAD_MODES[mode])
    return x if mode == "circular" else _cropped(x, ends)


def _cropped(x: Value, ends: list[Size]) -> Value:
    cuts = [min(amount, 0) if isinstance(amount, int) else 0 for amount in ends]
    for axis in range(len(cuts) // 2):
        x = cut(x, axis, -cuts[axis], cuts[len(cuts) // 2 + axis] or END)
    return x


@aten("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")
def reflection_pad(x: Value, padding: list[Size]) -> Value:
    return pad(x, padding, "reflect")


@aten("replication_pad1d", "replication_pad2d", "replication_pad3d")
def replication_pad(x: Value, padding: list[Size]) -> Value:
    return pad(x, padding, "replicate")
