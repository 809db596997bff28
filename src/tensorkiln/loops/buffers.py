"""Flat memory. A tensor is given a place in a buffer once its layout is chosen."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from tensorkiln.dtypes import Array, DType
from tensorkiln.te import Dim, Expr, Shape, Tensor, index, product
from tensorkiln.te.expr import Load
from tensorkiln.te.traverse import loads

# Buffers start on cache lines, and this much may be read past scratch memory and weights.
ALIGNMENT = 64


class Buffer(Tensor):
    """A stretch of the arena, unless a subclass says otherwise."""

    def __init__(self, capacity: int, dtype: DType, name: str) -> None:
        super().__init__((capacity,), dtype, name)

    @property
    def nbytes(self) -> int:
        return self.capacity * self.dtype.size


class Argument(Buffer):
    """Memory that the caller owns: an input, an output or a state."""

    def __init__(self, capacity: int, dtype: DType, name: str, varies: bool = True) -> None:
        super().__init__(capacity, dtype, name)
        # Whether a call may pass less than the capacity.
        self.varies = varies


class Persistent(Buffer):
    """Arena memory whose contents pass from one iteration to the next, or out of a branch."""


class Scratch(Buffer):
    """Working memory of one kernel. Each thread has its own."""


class Weights(Buffer):
    """Read-only data, as a recipe: `pack` makes it of `source`, a formula of constants.

    It is made only when it is written out: whole, or in pieces.
    """

    def __init__(
        self,
        capacity: int,
        dtype: DType,
        source: Expr,
        pack: Callable[[Expr], Array | Iterator[Array]],
    ) -> None:
        largest = max((load.tensor for load in loads(source)), key=lambda tensor: tensor.capacity)
        super().__init__(capacity, dtype, largest.name)
        self.source, self.pack = source, pack

    def of(self, source: Expr) -> Weights:
        """The same recipe on other constants."""
        return Weights(self.capacity, self.dtype, source, self.pack)

    def pieces(self) -> Iterator[Array]:
        made = self.pack(self.source)
        return made if isinstance(made, Iterator) else iter([made])

    def make(self) -> Array:
        return np.concatenate(list(self.pieces()), axis=None)


@dataclass(frozen=True)
class Storage:
    """Where the elements of a tensor are: at `start` plus each index times its stride."""

    buffer: Buffer
    strides: Shape
    start: Dim = 0

    @classmethod
    def dense(cls, buffer: Buffer, shape: Shape, order: Sequence[int] | None = None) -> Self:
        """Without gaps, with the dimensions in `order` from outermost to innermost."""
        order = range(len(shape)) if order is None else order
        strides = {
            dimension: product(shape[inner] for inner in order[position + 1 :])
            for position, dimension in enumerate(order)
        }
        return cls(buffer, tuple(strides[dimension] for dimension in range(len(shape))))

    def offset(self, indices: Sequence[Dim]) -> Expr:
        steps = (i * stride for i, stride in zip(indices, self.strides, strict=True))
        return index.as_index(sum(steps, self.start))

    def element(self, indices: Sequence[Dim]) -> Load:
        return Load(self.buffer, [self.offset(indices)])

    def starting_at(self, corner: Sequence[Dim]) -> Storage:
        return Storage(self.buffer, self.strides, self.offset(corner))
