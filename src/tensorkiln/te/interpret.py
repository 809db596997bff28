"""Evaluating an expression over a grid of axes with NumPy; this is how weights are packed."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tensorkiln.dtypes import Array
from tensorkiln.te import index, semantics
from tensorkiln.te.expr import Apply, Axis, Const, Expr, Load, Reduce, Sum, Var
from tensorkiln.te.tensor import Constant
from tensorkiln.te.traverse import substitute


def tabulate(expr: Expr, axes: Sequence[Axis]) -> Array:
    """The value at each point of `axes`, up to their bounds. All its tensors must be constants."""
    shape = [index.upper(axis.extent) for axis in axes]
    grid = dict(zip(axes, np.indices(shape, sparse=True), strict=True))
    return np.broadcast_to(interpret(expr, grid), shape)


def tabulate_in_pieces(expr: Expr, axes: Sequence[Axis], most: int = 1 << 22) -> Iterator[Array]:
    """The same values in row-major order, at most `most` at a time."""
    shape = [index.upper(axis.extent) for axis in axes]
    if math.prod(shape) <= most:
        yield tabulate(expr, axes)
        return
    step = max(most // math.prod(shape[1:]), 1)
    for start in range(0, shape[0], step):
        rows = [Axis("row", count)] if (count := min(step, shape[0] - start)) > 1 else []
        shifted = substitute(expr, {axes[0]: sum(rows, index.as_index(start))})
        yield from tabulate_in_pieces(shifted, [*rows, *axes[1:]], most)


def interpret(root: Expr, values: Mapping[Axis, Array] | Mapping[Var, Array]) -> Array:
    done: dict[Expr, Array] = dict(values.items())

    def visit(node: Expr) -> Array:
        if node not in done:
            done[node] = np.asarray(compute(node), node.dtype.numpy)
        return done[node]

    def compute(node: Expr) -> object:
        match node:
            case Const():
                return node.value
            case Sum():
                return sum(math.prod(map(visit, atoms), start=k) for atoms, k in node.terms)
            case Apply():
                return semantics.perform(node.op, [visit(arg) for arg in node.args], node.dtype)
            case Reduce(op="add"):
                return _total(node, values) + visit(node.initial)
            case Load(tensor=Constant(array=array)):
                view = _strided_view(array, node.args, done)
                if view is not None:
                    return view
                # A guard may hide a position outside the array, whose value is then dropped.
                ends = [size - 1 for size in array.shape]
                positions = map(np.clip, map(visit, node.args), [0] * len(ends), ends)
                nothing = "" if node.dtype.is_string else 0
                return array[tuple(positions)] if array.size else nothing
        raise TypeError(f"{node} has no value at compile time")

    result = visit(root)
    # The closures form a cycle, which would keep every array until the next collection.
    done.clear()
    return result


def _total(reduction: Reduce, values: Mapping[Axis, Array] | Mapping[Var, Array]) -> Array:
    """The sum's own axes become the last dimensions of the grid."""
    shape = [index.upper(axis.extent) for axis in reduction.axes]
    own = tuple(range(-len(shape), 0))
    grid: dict[Var, Array] = {x: np.expand_dims(each, own) for x, each in values.items()}
    rank = max((each.ndim for each in grid.values()), default=len(shape))
    for axis, positions in zip(reduction.axes, np.indices(shape, sparse=True), strict=True):
        grid[axis] = np.array(positions, ndmin=rank)
    terms = interpret(reduction.body, grid)
    terms = np.broadcast_to(terms, np.broadcast_shapes(terms.shape, shape))
    return np.asarray(terms.sum(own, reduction.dtype.numpy))


def _strided_view(array: Array, indices: Sequence[Expr], grid: dict[Expr, Array]) -> Array | None:
    """An affine load is a view, which spares building an index for every element."""
    if array.dtype.hasobject:
        return None
    rank = max((grid[axis].ndim for position in indices for axis in position.free), default=0)
    shape, strides, corner = [1] * rank, [0] * rank, []
    for position, size, step in zip(indices, array.shape, array.strides, strict=True):
        if position.lo < 0 or position.hi >= size:
            return None
        polynomial = index.terms(position)
        corner.append(polynomial.pop((), 0))
        for (atom, *others), factor in polynomial.items():
            if others or not isinstance(atom, Axis) or grid[atom].size != atom.hi + 1:
                return None
            dimension = grid[atom].shape.index(atom.hi + 1)
            shape[dimension] = atom.hi + 1
            strides[dimension] += factor * step
    start = array[tuple(slice(first, None) for first in corner)]
    return as_strided(start.view(f"V{array.itemsize}"), shape, strides).view(array.dtype)
