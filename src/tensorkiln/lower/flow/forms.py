"""Forms: the type and size ranges that cover every value of a variable."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tensorkiln import te
from tensorkiln.dtypes import BOOL, INT64, DType
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.lower.flow.values import (
    Extent,
    Items,
    Optional,
    Span,
    TensorList,
    Value,
    hull,
    room_for,
    span_of,
    zeros,
)
from tensorkiln.te import Expr, Tensor


class RankError(UnsupportedError):
    """A variable would have to hold tensors of different ranks."""


@dataclass(frozen=True)
class Form:
    """A tensor has `items` alone, and a sequence a `count` too. What is None is not known yet."""

    dtype: DType | None
    items: Items | None
    count: Extent | None = None
    optional: bool = False

    @classmethod
    def of(cls, value: Value | None) -> Form:
        match value:
            case Optional():
                return dataclasses.replace(cls.of(value.content), optional=True)
            case TensorList():
                return cls(value.dtype, value.items, value.count)
            case Tensor():
                return cls(value.dtype, Items(value.shape))
        return cls(None, None)

    @property
    def extents(self) -> list[Extent]:
        leading = [] if self.count is None else [self.count]
        return [*leading, *(self.items.extents if self.items else ())]

    def with_extents(self, extents: Iterable[Extent]) -> Form:
        rest = iter(extents)
        count = None if self.count is None else next(rest)
        items = self.items and dataclasses.replace(self.items, extents=tuple(rest))
        return dataclasses.replace(self, items=items, count=count)

    def outside_scope(self, serial: int) -> Form:
        """The form with ranges in place of the sizes that were defined from `serial` on."""
        return self.with_extents(
            extent if is_older(extent, serial) else _fixed_if_possible(span_of(extent))
            for extent in self.extents
        )

    def join(self, other: Form) -> Form:
        optional = self.optional or other.optional
        if self.dtype is None or other.dtype is None:
            return dataclasses.replace(other if self.dtype is None else self, optional=optional)
        if (self.count is None) != (other.count is None):
            raise ModelError("a value is a tensor in one place and a sequence in another")
        if self.items and other.items and self.dtype is not other.dtype:
            raise ModelError(f"a value is {self.dtype} in one place and {other.dtype} in another")
        items = self.items.join(other.items) if self.items else other.items
        dtype = self.dtype if self.items else other.dtype
        if self.count is not None and other.count is not None:
            return Form(dtype, items, hull(self.count, other.count), optional)
        if items and items.ranks_differ:
            raise RankError(
                f"a value has rank {len(self.extents)} in one place and {len(other.extents)} in "
                "another, and ranks must be known at compile time"
            )
        return Form(dtype, items, None, optional)

    @property
    def parts(self) -> list[tuple[DType, Sequence[Extent]]]:
        """The tensors that a value of this form is kept in."""
        parts: list[tuple[DType, Sequence[Extent]]] = [(BOOL, ())] * self.optional
        if self.dtype is None or self.items is None:
            return parts
        extents = self.items.extents
        if self.count is None:
            return [*parts, (self.dtype, extents)]
        parts.append((self.dtype, (self.count, *room_for(extents))))
        return parts + [(INT64, (self.count, 1 + len(extents)))] * self.items.ragged

    def split(self, value: Value) -> list[Tensor]:
        flags = [te.full([], Optional.of(value).present, BOOL)] * self.optional
        content = Optional.of(value).content
        if isinstance(content, Tensor):
            return [*flags, content]
        if content is not None and self.items and self.dtype:
            fitted = content.fitted(self.items, self.dtype)
            return [*flags, fitted.data, fitted.shapes][: len(self.parts)]
        return flags + [
            zeros([each.lo if isinstance(each, Span) else each for each in extents], dtype)
            for dtype, extents in self.parts[len(flags) :]
        ]

    def assemble(self, parts: Sequence[Tensor]) -> Value:
        if self.optional:
            plain = dataclasses.replace(self, optional=False)
            if self.dtype is None:
                return Optional.of(None)
            content = plain.assemble(parts[1:])
            assert not isinstance(content, Optional)
            return Optional(parts[0][()], content)
        if self.count is None:
            return parts[0]
        assert self.dtype is not None
        if self.items is None:
            return TensorList.empty(self.dtype)
        if not self.items.ragged:
            return TensorList.of_rows(parts[0])
        return TensorList(parts[0], parts[1], self.items)


def is_older(extent: Extent, serial: int) -> bool:
    """Whether all of its variables were made before that serial number."""
    return not isinstance(extent, Expr) or all(each.serial < serial for each in extent.free)


def _fixed_if_possible(span: Span) -> Extent:
    return span.hi if span.lo == span.hi else span
