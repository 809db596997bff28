"""Sequences and optionals. Both are made of tensors, so later stages know nothing of them."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tensorkiln import te
from tensorkiln.dtypes import INT64, DType
from tensorkiln.errors import Bound
from tensorkiln.te import Dim, Expr, Status, Tensor
from tensorkiln.te.known import NotConstantError
from tensorkiln.te.tensor import Assembly


@dataclass(frozen=True)
class Span:
    """A size that differs between branches, iterations or items."""

    lo: int
    hi: int


Extent: TypeAlias = "Dim | Span"
Value: TypeAlias = "Tensor | TensorList | Optional"


def span_of(extent: Extent) -> Span:
    if isinstance(extent, Span):
        return extent
    return Span(max(te.lower(extent), 0), max(te.upper(extent), 0))


def hull(a: Extent, b: Extent) -> Extent:
    if a == b:
        return a
    return Span(min(span_of(a).lo, span_of(b).lo), max(span_of(a).hi, span_of(b).hi))


def room_for(extents: Sequence[Extent]) -> tuple[Dim, ...]:
    return tuple(extent.hi if isinstance(extent, Span) else extent for extent in extents)


def zeros(shape: Sequence[Dim], dtype: DType) -> Tensor:
    return te.full(shape, 0, dtype)


@dataclass(frozen=True)
class Items:
    """What the tensors of a sequence have in common. A lower rank is padded with trailing 1s."""

    extents: tuple[Extent, ...]
    ranks_differ: bool = False

    @property
    def ragged(self) -> bool:
        return self.ranks_differ or any(isinstance(each, Span) for each in self.extents)

    def join(self, other: Items | None) -> Items:
        if other is None:
            return self
        pairs = itertools.zip_longest(self.extents, other.extents, fillvalue=1)
        differ = self.ranks_differ or other.ranks_differ or len(self.extents) != len(other.extents)
        return Items(tuple(itertools.starmap(hull, pairs)), differ)


@dataclass(frozen=True, eq=False)
class TensorList:
    """A sequence: item n lies in the corner of `data[n]`, and `shapes[n]` is its rank and sizes.

    `items` is None if it is certain to be empty. `known` holds the tensors themselves if their
    number and order are known at compile time, and then `data` is never computed.
    """

    data: Tensor
    shapes: Tensor
    items: Items | None
    known: tuple[Tensor, ...] | None = None

    @classmethod
    def empty(cls, dtype: DType) -> TensorList:
        return cls(zeros([0], dtype), zeros([0, 1], INT64), None, ())

    @classmethod
    def of_rows(cls, data: Tensor) -> TensorList:
        """The slices along the first axis."""
        row = te.from_values([data.rank - 1, *data.shape[1:]], [data.rank], INT64)
        shapes = te.compute([data.shape[0], data.rank], lambda _, k: row[k], "shapes")
        return cls(data, shapes, Items(data.shape[1:]))

    @classmethod
    def of(cls, tensors: Sequence[Tensor], dtype: DType) -> TensorList:
        singles = [cls.of_rows(_as_row(tensor)) for tensor in tensors]
        whole = cls.chained(singles) if singles else cls.empty(dtype)
        return dataclasses.replace(whole, known=tuple(tensors))

    @classmethod
    def chained(cls, lists: Sequence[TensorList]) -> TensorList:
        filled = [each for each in lists if each.items is not None]
        if not filled:
            return lists[0]
        te.require(len({each.dtype for each in filled}) == 1, "the tensors must be of one type")
        items = functools.reduce(Items.join, (each.items for each in filled if each.items))
        alike = [each.fitted(items, filled[0].dtype) for each in filled]
        data = _concatenated([each.data for each in alike])
        return cls(data, _concatenated([each.shapes for each in alike]), items)

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def count(self) -> Dim:
        return self.data.shape[0]

    def at(self, position: Dim) -> Tensor:
        """The item at a position that is in range."""
        position = te.as_dim(position)
        if self.known is not None and isinstance(position, int):
            return self.known[position]
        assert self.items is not None
        if self.items.ranks_differ:
            raise NotConstantError(self.shapes, "which tensor is taken from those of several ranks")
        shape = [
            te.size(self.size(position, axis), extent.hi) if isinstance(extent, Span) else extent
            for axis, extent in enumerate(self.items.extents)
        ]
        return te.compute(shape, lambda *i: self.data[position, *i])

    def size(self, position: Dim, axis: int) -> Expr:
        assert self.items is not None
        extent = self.items.extents[axis]
        if not isinstance(extent, Span):
            return te.as_index(extent)
        return te.clamp(te.as_index(self.shapes[position, 1 + axis]), extent.lo, extent.hi)

    def fitted(self, items: Items, dtype: DType) -> TensorList:
        """The same sequence, padded or cropped to the room that `items` needs."""
        room, old = room_for(items.extents), self.data.shape[1:]
        if self.items is None:
            return TensorList(zeros([0, *room], dtype), zeros([0, 1 + len(room)], INT64), items)
        if room == old:
            return TensorList(self.data, self.shapes, items)
        for axis, (before, after) in enumerate(zip(old, room, strict=False)):
            if te.upper(before) > te.upper(after):
                self._require_at_most(axis, te.upper(after))
        padded = (*old, *[1] * (len(room) - len(old)))
        filler = zeros([], dtype)[()]

        def element(n: Expr, *i: Expr) -> Expr:
            return te.where(te.is_inside(i, padded), self.data[n, *i[: len(old)]], filler)

        def size(n: Expr, k: Expr) -> Expr:
            return te.where(k <= len(old), self.shapes[n, k], 1)

        shapes = self.shapes
        if len(room) > len(old):
            shapes = te.compute([self.count, 1 + len(room)], size, "shapes")
        return TensorList(te.compute([self.count, *room], element, "items"), shapes, items)

    def _require_at_most(self, axis: int, limit: int) -> None:
        message = f"a size must be at most {limit}; raise --max-size"
        te.require_all(
            [self.count],
            lambda n: self.size(n, axis) <= limit,
            message,
            Status.CAPACITY,
            Bound.SIZE,
        )


@dataclass(frozen=True, eq=False)
class Optional:
    """`content` is None if it is certain to be absent."""

    present: Expr
    content: Tensor | TensorList | None

    @classmethod
    def of(cls, value: Value | None) -> Optional:
        if isinstance(value, Optional):
            return value
        return cls(te.const(value is not None, "bool"), value)


def content_of(value: Value) -> Tensor | TensorList:
    if not isinstance(value, Optional):
        return value
    te.require(value.present, "the optional value must be present", Status.VALUE)
    assert value.content is not None
    return value.content


def _as_row(tensor: Tensor) -> Tensor:
    return te.compute([1, *tensor.shape], lambda _, *i: tensor[i])


def _concatenated(parts: Sequence[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    *starts, end = itertools.accumulate((part.shape[0] for part in parts), initial=0)
    rest = parts[0].shape[1:]
    pieces = [((start, *[0] * len(rest)), part) for start, part in zip(starts, parts, strict=True)]
    return Assembly((end, *rest), pieces, "items")
