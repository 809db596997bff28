"""Operators whose positions come from a tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tensorkiln import te
from tensorkiln.graph.traits import Trait
from tensorkiln.lower.ops.axes import put, require_below, require_rank, require_shape, resolve
from tensorkiln.lower.ops.registry import operator
from tensorkiln.te import Dim, Expr, Tensor
from tensorkiln.te.known import NotConstantError, symbolic_values
from tensorkiln.te.tensor import Constant


def _between(value: Expr, least: Dim, most: Dim) -> Expr:
    return (te.cast(value, "int64") >= least) & (te.cast(value, "int64") <= most)


def require_between(values: Tensor, least: Dim, most: Dim, what: str) -> None:
    message = f"{what} must lie between {least} and {most}"
    known = symbolic_values(values)
    if known is None and isinstance(values, Constant):
        known = [te.const(end, "int64") for end in (values.array.min(), values.array.max())]
    if known is None:
        te.require_all(values.shape, lambda *i: _between(values[i], least, most), message)
    else:
        valid = te.all_of([_between(value, least, most) for value in known])
        te.require(valid, message, te.Status.INDEX)


def _from_front(index: Expr, size: Dim) -> Expr:
    value = te.cast(index, "int64")
    return te.where(value < 0, value + size, value)


def positions_in(indices: Tensor, size: Dim) -> Tensor:
    """The indices counted from the front, after a check that all of them are in range."""
    require_between(indices, -size, size - 1, "every index")
    return te.compute(indices.shape, lambda *i: _from_front(indices[i], size))


def element_positions(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Indices along one axis, each for its own place on the others."""
    require_rank(indices, x.rank, "the indices")
    for mine, size in zip(put(indices.shape, axis), put(x.shape, axis), strict=True):
        te.require(te.as_index(mine) <= size, "off the axis, the indices must fit in the data")
    return positions_in(indices, x.shape[axis])


def coordinates_in(indices: Tensor, shape: Sequence[Dim]) -> Callable[..., list[Expr]]:
    """Check the tuples along the last axis of `indices`, and give a function that reads one."""
    require_rank(indices, 1, "the indices", or_more=True)
    *outer, length = indices.shape
    if not isinstance(length, int):
        raise NotConstantError(indices, "the last size of the indices")
    te.require(length <= len(shape), f"an index cannot have {length} components")
    sizes = list(enumerate(shape[:length]))

    def valid(*i: Expr) -> Expr:
        return te.all_of([_between(indices[*i, axis], -size, size - 1) for axis, size in sizes])

    te.require_all(outer, valid, f"every index must lie inside {list(shape[:length])}")
    return lambda *i: [_from_front(indices[*i, axis], size) for axis, size in sizes]


@operator("Gather", traits=Trait.MOVES)
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = resolve(axis, x.rank)
    positions = positions_in(indices, x.shape[axis])
    if repeats := _repeats(indices):
        positions = te.compute(indices.shape, lambda i: te.cast(i // repeats, "int64"))
    return taken(x, positions, axis)


def _repeats(indices: Tensor) -> int | None:
    """k, if the indices are i // k, as in upsampling. The result is then a view, with no table."""
    if not isinstance(indices, Constant) or indices.rank != 1 or indices.array.size < 2:
        return None
    count = np.count_nonzero(indices.array == 0)
    regular = count and np.array_equal(indices.array, np.arange(indices.array.size) // count)
    return int(count) if regular else None


def taken(x: Tensor, positions: Tensor, axis: int) -> Tensor:
    """The slices at positions that are known to be in range."""
    end = axis + positions.rank
    shape = put(x.shape, axis, *positions.shape)
    return te.compute(shape, lambda *i: x[*i[:axis], positions[i[axis:end]], *i[end:]])


def looked_up(table: Tensor, rows: Tensor, what: str) -> Tensor:
    """The rows of a table, by numbers that cannot count from the end."""
    require_rank(table, 2, f"the table of each {what}")
    require_below(rows, table.shape[0], what)
    return taken(table, rows, 0)


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = resolve(axis, x.rank)
    chosen = element_positions(x, indices, axis)
    return te.compute(indices.shape, lambda *i: x[put(i, axis, chosen[i])])


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    te.require(0 <= batch_dims < min(x.rank, indices.rank), "batch_dims must be below both ranks")
    for a, b in zip(x.shape[:batch_dims], indices.shape, strict=False):
        te.require_equal(a, b, "the batch sizes of the data and the indices")
    coordinates = coordinates_in(indices, x.shape[batch_dims:])
    outer = indices.rank - 1

    def element(*i: Expr) -> Expr:
        return x[*i[:batch_dims], *coordinates(*i[:outer]), *i[outer:]]

    inner = x.shape[batch_dims + te.upper(indices.shape[-1]) :]
    return te.compute((*indices.shape[:-1], *inner), element)


@operator("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    require_rank(x, 2, "the input", or_more=True)
    te.require({batch_axis, time_axis} == {0, 1}, "batch_axis and time_axis must be 0 and 1")
    require_shape(lengths, [x.shape[batch_axis]], "the lengths")
    require_between(lengths, 0, x.shape[time_axis], "every length")

    def element(*i: Expr) -> Expr:
        time, end = i[time_axis], te.as_index(lengths[i[batch_axis]])
        return x[put(i, time_axis, te.where(time < end, end - 1 - time, time))]

    return te.compute(x.shape, element)
