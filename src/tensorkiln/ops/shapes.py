"""Operators that give or change a shape and leave the order of the elements alone."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import te
from tensorkiln.dtypes import Array
from tensorkiln.ops.axes import resolve_all
from tensorkiln.ops.broadcasting import broadcast_shapes, read
from tensorkiln.ops.registry import operator
from tensorkiln.te import Dim, Expr, Shape, Tensor, index
from tensorkiln.te.expr import Const


def reshaped(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    if tuple(shape) == x.shape:
        return x
    # Leading sizes that stay are kept apart, which spares the simplifier their products.
    pairs = enumerate(zip(x.shape, shape, strict=False))
    kept = next((axis for axis, (a, b) in pairs if a != b), min(x.rank, len(shape)))

    def element(*i: Expr) -> Expr:
        return x[*i[:kept], *te.unravel(te.ravel(i[kept:], shape[kept:]), x.shape[kept:])]

    return te.compute(shape, element)


def sizes_in(tensor: Tensor, what: str) -> Shape:
    """The shape that a tensor spells out."""
    return tuple(te.size(value) for value in te.values(tensor, what))


@operator("Identity")
def identity(x: Tensor) -> Tensor:
    return x


@operator("Shape")
def shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    sizes = x.shape[start:end]
    return te.from_values(sizes, [len(sizes)], "int64")


@operator("Size")
def size(x: Tensor) -> Tensor:
    return te.from_values([x.size], [], "int64")


@operator("Reshape")
def reshape(x: Tensor, shape: Tensor, *, allowzero: bool = False) -> Tensor:
    asked = te.values(shape, "the shape")
    if not allowzero:
        asked[: x.rank] = [
            te.where(te.equal(value, 0), te.cast(old, "int64"), value)
            for value, old in zip(asked, x.shape, strict=False)
        ]
    inferred = [te.equal(value, -1) for value in asked]
    te.require(sum(te.cast(flag, "int64") for flag in inferred) <= 1, "only one size may be -1")
    bound = None if allowzero or te.lower(x.size) == 0 else x.capacity
    sizes = [
        te.size(te.where(flag, 1, value), bound)
        for flag, value in zip(inferred, asked, strict=True)
    ]
    known = te.product(sizes)
    if any(not isinstance(flag, Const) or flag.value for flag in inferred):
        te.require(~te.equal(known, 0) | ~_any(inferred), "a size of -1 beside a 0 is ambiguous")
        rest = index.exact_quotient(x.size, known)
        rest = index.floordiv(x.size, known) if rest is None else rest
        sizes = [
            te.size(te.where(flag, rest, size), x.capacity)
            for flag, size in zip(inferred, sizes, strict=True)
        ]
    message = f"the shape {list(x.shape)} must have as many elements as {sizes}"
    te.require(te.equal(te.product(sizes), x.size), message)
    return reshaped(x, sizes)


def _any(conditions: Sequence[Expr]) -> Expr:
    return ~te.all_of([~condition for condition in conditions])


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    te.require(abs(axis) <= x.rank, f"axis {axis} is out of range for rank {x.rank}")
    return reshaped(x, (te.product(x.shape[:axis]), te.product(x.shape[axis:])))


@operator("Squeeze")
def squeeze(x: Tensor, axes: Tensor | None = None) -> Tensor:
    if axes is None:
        dropped = [axis for axis, size in enumerate(x.shape) if size == 1]
        for size in (size for size in x.shape if size != 1):
            te.require(~te.equal(size, 1), "without axes, a varying size must not be 1")
    else:
        dropped = resolve_all(axes, x.rank)
    for axis in dropped:
        te.require(te.equal(x.shape[axis], 1), f"axis {axis} of {list(x.shape)} must have size 1")
    kept = [axis for axis in range(x.rank) if axis not in dropped]

    def element(*i: Expr) -> Expr:
        return x[[i[kept.index(axis)] if axis in kept else 0 for axis in range(x.rank)]]

    return te.compute([x.shape[axis] for axis in kept], element)


def unsqueezed(x: Tensor, added: Sequence[int]) -> Tensor:
    sizes = iter(x.shape)
    shape = [1 if axis in added else next(sizes) for axis in range(x.rank + len(added))]
    return te.compute(shape, lambda *i: x[[j for axis, j in enumerate(i) if axis not in added]])


@operator("Unsqueeze")
def unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    added = te.constants(axes, "the axes")
    return unsqueezed(x, resolve_all(added, x.rank + len(added)))


@operator("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    sizes = broadcast_shapes(x.shape, sizes_in(shape, "the shape"))
    return te.compute(sizes, lambda *i: read(x, i))


@operator("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Array | None = None) -> Tensor:
    fill = te.constant(0, "float32") if value is None else te.constant(value.reshape(()))
    return te.compute(sizes_in(shape, "the shape"), lambda *_: fill[()])
