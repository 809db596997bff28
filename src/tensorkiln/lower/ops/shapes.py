"""Operators that give or change a shape and leave the order of the elements alone."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import te
from tensorkiln.dtypes import Array
from tensorkiln.graph.traits import Trait
from tensorkiln.lower import flow
from tensorkiln.lower.ops.axes import resolve_all
from tensorkiln.lower.ops.broadcasting import broadcast_shapes, read
from tensorkiln.lower.ops.registry import operator
from tensorkiln.te import Dim, Expr, Shape, Tensor, index
from tensorkiln.te.checks import LARGEST_SIZE, UnboundedSizeError, is_size, max_size
from tensorkiln.te.expr import Const

# Elements. Beyond this, a derived bound is too loose to plan memory with.
_MOST_PLANNED = 1 << 24


def reshaped(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    if tuple(shape) == x.shape:
        return x
    # Leave the unchanged sizes at both ends out of the index, so that they need no simplifying.
    head = _common_length(x.shape, shape)
    tail = _common_length(x.shape[head:][::-1], shape[head:][::-1])
    old, new = slice(head, x.rank - tail), slice(head, len(shape) - tail)

    def element(*i: Expr) -> Expr:
        return x[*i[:head], *te.unravel(te.ravel(i[new], shape[new]), x.shape[old]), *i[new.stop :]]

    return te.compute(shape, element)


def _common_length(a: Sequence[Dim], b: Sequence[Dim]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((axis for axis, (x, y) in pairs if x != y), min(len(a), len(b)))


def sizes_in(tensor: Tensor, what: str) -> Shape:
    """The shape that a tensor spells out."""
    return tuple(te.size(value) for value in te.values(tensor, what))


@operator("Identity", traits=Trait.RESHAPE)
def identity(x: Tensor) -> Tensor:
    return x


@operator("Shape")
def shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    sizes = x.shape[start:end]
    return te.from_values(sizes, [len(sizes)], "int64")


@operator("Size")
def size(x: Tensor) -> Tensor:
    return te.from_values([x.size], [], "int64")


@operator("Reshape", traits=Trait.RESHAPE)
def reshape(x: Tensor, shape: Tensor, *, allowzero: bool = False) -> Tensor:
    asked = te.values(shape, "the shape")
    if not allowzero:
        asked = _with_zeros_copied(asked, x)
    inferred = [te.equal(value, -1) for value in asked]
    te.require(sum(te.cast(flag, "int64") for flag in inferred) <= 1, "only one size may be -1")
    # The size that may be -1 follows from the others, and so does the only one that the data gives.
    open_axes = [axis for axis in range(len(asked)) if _is_open(asked[axis])]
    if len(open_axes) > 1:
        sizes = _several_open_sizes(asked, x)
    else:
        sizes = [1 if axis in open_axes else te.size(value) for axis, value in enumerate(asked)]
        for axis in open_axes:
            sizes[axis] = _open_size(asked[axis], te.product(sizes), x)
    message = f"the shape {list(x.shape)} must have as many elements as {sizes}"
    te.require(te.equal(te.product(sizes), x.size), message)
    return reshaped(x, sizes)


def _with_zeros_copied(asked: list[Expr], x: Tensor) -> list[Expr]:
    """A 0 stands for the input's size on that axis."""
    doubtful = [value for value in asked if not is_size(value) or te.as_index(value).lo < 1]
    whole = all(map(is_size, asked)) and te.product(map(te.as_index, asked)) == x.size
    copied = list(asked)
    for axis, (value, old) in enumerate(zip(asked, x.shape, strict=False)):
        if is_size(value) and te.as_dim(value) == old:
            continue
        if whole and len(doubtful) == 1 and not isinstance(value, Const):
            # The input is empty when this size is 0, so only a copied 0 could be right.
            te.require(~te.equal(value, 0) | te.equal(old, 0), "an empty input must stay empty")
        else:
            copied[axis] = te.where(te.equal(value, 0), te.cast(old, "int64"), value)
    return copied


def _is_open(value: Expr) -> bool:
    return value.reads_memory or (is_size(value) and te.as_index(value).lo < 0)


def _rest(x: Tensor, known: Dim) -> Dim:
    quotient = index.exact_quotient(x.size, known)
    return index.floordiv(x.size, te.maximum(known, 1)) if quotient is None else quotient


def _open_size(value: Expr, others: Dim, x: Tensor) -> Dim:
    inferred = te.equal(value, -1)
    te.require(~inferred | ~te.equal(others, 0), "a size of -1 beside a 0 is ambiguous")
    rest = te.cast(_rest(x, others), "int64")
    if te.lower(others) == 0:
        return te.size(te.where(inferred, rest, value), x.capacity or None)
    te.require(inferred | te.equal(value, rest), "the shape must keep the number of elements")
    return te.size(rest)


def _several_open_sizes(asked: Sequence[Expr], x: Tensor) -> list[Dim]:
    """Memory is planned for the product of their bounds, so `max_size` may tighten each."""
    certain = te.product(te.size(value) for value in asked if not _is_open(value))
    # An empty tensor says nothing about its other sizes.
    bound = x.capacity // max(te.lower(certain), 1) or LARGEST_SIZE
    if max_size() is None and bound ** sum(map(_is_open, asked)) > _MOST_PLANNED:
        raise UnboundedSizeError(sum(value for value in asked if _is_open(value)))
    tight = min(bound, max_size() or bound)
    inferred = [te.equal(value, -1) for value in asked]
    pairs = list(zip(inferred, asked, strict=True))
    stated = [te.size(te.where(flag, 1, value), tight) for flag, value in pairs]
    none_inferred = te.all_of([~flag for flag in inferred])
    known = te.product(stated)
    te.require(none_inferred | ~te.equal(known, 0), "a size of -1 beside a 0 is ambiguous")
    return [
        te.size(te.where(flag, _rest(x, known), size), tight)
        for flag, size in zip(inferred, stated, strict=True)
    ]


@operator("Flatten", traits=Trait.RESHAPE)
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    te.require(abs(axis) <= x.rank, f"axis {axis} is out of range for rank {x.rank}")
    return reshaped(x, (te.product(x.shape[:axis]), te.product(x.shape[axis:])))


@operator("Squeeze", traits=Trait.RESHAPE)
def squeeze(x: Tensor, axes: Tensor | None = None, *, region: flow.Region) -> Tensor:
    if axes is None or axes.size == 0:
        are_one = [flow.decide(region, te.equal(size, 1)) for size in x.shape]
        dropped = [axis for axis, is_one in enumerate(are_one) if is_one]
        for size in (size for size, is_one in zip(x.shape, are_one, strict=True) if is_one is None):
            te.require(~te.equal(size, 1), "without axes, a varying size must not be 1")
    else:
        dropped = resolve_all(axes, x.rank)
    for axis in dropped:
        te.require(te.equal(x.shape[axis], 1), f"axis {axis} of {list(x.shape)} must have size 1")
    return squeezed(x, dropped)


def squeezed(x: Tensor, dropped: Sequence[int]) -> Tensor:
    kept = [axis for axis in range(x.rank) if axis not in dropped]

    def element(*i: Expr) -> Expr:
        return x[[i[kept.index(axis)] if axis in kept else 0 for axis in range(x.rank)]]

    return te.compute([x.shape[axis] for axis in kept], element)


def unsqueezed(x: Tensor, added: Sequence[int]) -> Tensor:
    sizes = iter(x.shape)
    shape = [1 if axis in added else next(sizes) for axis in range(x.rank + len(added))]
    return te.compute(shape, lambda *i: x[[j for axis, j in enumerate(i) if axis not in added]])


@operator("Unsqueeze", traits=Trait.RESHAPE)
def unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    added = te.constants(axes, "the axes")
    return unsqueezed(x, resolve_all(added, x.rank + len(added)))


@operator("Expand", traits=Trait.MOVES)
def expand(x: Tensor, shape: Tensor) -> Tensor:
    sizes = broadcast_shapes(x.shape, sizes_in(shape, "the shape"))
    return te.compute(sizes, lambda *i: read(x, i))


@operator("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Array | None = None) -> Tensor:
    fill = te.constant(0, "float32") if value is None else te.constant(value.reshape(()))
    return te.compute(sizes_in(shape, "the shape"), lambda *_: fill[()])
