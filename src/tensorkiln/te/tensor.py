"""Tensors: a shape, an element type, and a rule that gives each element."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tensorkiln.dtypes import INDEX, INT64, Array, DType, as_strings, dtype_of
from tensorkiln.te import index
from tensorkiln.te.expr import Axis, Const, Dim, Expr, Load, Operand, Reduce, Shape, serial_numbers
from tensorkiln.te.scalar import all_of, as_expr, cast, equal, where
from tensorkiln.te.traverse import find, substitute

# A tensor of up to this many elements may be a shape, or a list of axes.
SMALL = 64


class Tensor:
    # If set, it is made in the corner of this tensor, which already holds what it starts from.
    home: Tensor | None = None

    def __init__(self, shape: Iterable[Dim], dtype: DType, name: str) -> None:
        self.shape: Shape = tuple(map(index.as_dim, shape))
        self.dtype = dtype
        self.name = name
        self.serial = next(serial_numbers)

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}{list(self.shape)}"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def capacity(self) -> int:
        """The most elements that it can have."""
        return math.prod(map(index.upper, self.shape))

    def __getitem__(self, position: Dim | Sequence[Dim]) -> Expr:
        indices = position if isinstance(position, Sequence) else (position,)
        if len(indices) != self.rank:
            raise IndexError(f"{self} takes {self.rank} indices, not {len(indices)}")
        return self.element(tuple(map(index.as_index, indices)))

    def element(self, indices: tuple[Expr, ...]) -> Expr:
        return Load(self, indices)


class Placeholder(Tensor):
    """Memory that something else fills: the caller, or statements of the loop IR."""


class Mutable(Placeholder):
    """Memory that is written more than once, or bit by bit in the iterations of a loop."""


class Constant(Tensor):
    def __init__(self, array: Array, name: str = "constant") -> None:
        super().__init__(array.shape, dtype_of(array.dtype), name)
        self._array = as_strings(array, self.dtype) if self.dtype.is_string else array

    @property
    def array(self) -> Array:
        return self._array

    def element(self, indices: tuple[Expr, ...]) -> Expr:
        if self.capacity == 1:
            return Const(self.array.item(), self.dtype)
        pairs = zip(indices, self.shape, strict=True)
        if all(0 <= i.lo == i.hi < index.upper(size) for i, size in pairs):
            return Const(self.array.item(*[i.lo for i in indices]), self.dtype)
        return Load(self, indices)


class Compute(Tensor):
    """The element at `axes` is `body`."""

    schedule: Callable[..., object] | None = None
    # See `smooth`.
    is_smooth = False

    def __init__(self, axes: Sequence[Axis], body: Expr, name: str) -> None:
        super().__init__([axis.extent for axis in axes], body.dtype, name)
        self.axes = tuple(axes)
        self.body = body

    def at(self, indices: Sequence[Dim]) -> Expr:
        """The body, written out for one position."""
        return substitute(self.body, dict(zip(self.axes, indices, strict=True)))

    def element(self, indices: tuple[Expr, ...]) -> Expr:
        if self.body.reads_memory or (is_unwieldy(self.body) and self.capacity > SMALL):
            return Load(self, indices)
        # A reduction needs loops, which only a nest of its own is sure to get.
        return Load(self, indices) if find(Reduce, self.body) else self.at(indices)


class Assembly(Tensor):
    """Tensors laid side by side, each at its corner. Together they cover the shape once.

    The planner lets each piece's producer write straight into the whole.
    """

    def __init__(self, shape: Shape, pieces: Sequence[tuple[Shape, Tensor]], name: str) -> None:
        super().__init__(shape, pieces[0][1].dtype, name)
        self.pieces = [(corner, piece) for corner, piece in pieces if piece.size != 0]

    def at(self, indices: Sequence[Dim]) -> Expr:
        element: Expr | None = None
        for corner, piece in reversed(self.pieces):
            inner = [index.subtract(i, start) for i, start in zip(indices, corner, strict=True)]
            inside = is_inside(inner, piece.shape)
            if not isinstance(inside, Const) or inside.value:
                element = piece[inner] if element is None else where(inside, piece[inner], element)
        return as_expr(0, self.dtype) if element is None else element


def is_unwieldy(expr: Expr) -> bool:
    """Whether it has grown so far that nothing more should be written into it, or it into more."""
    return expr.depth > 48 or expr.tree_size > 2000


def product(sizes: Iterable[Dim]) -> Dim:
    return index.as_dim(math.prod(sizes))


def points(axes: Iterable[Axis]) -> int:
    """The most points that the axes run through together."""
    return math.prod(index.upper(axis.extent) for axis in axes)


def is_inside(indices: Sequence[Expr], shape: Sequence[Dim]) -> Expr:
    return all_of([(i >= 0) & (i < size) for i, size in zip(indices, shape, strict=True)])


def placeholder(shape: Iterable[Dim], dtype: DType | str = "float32", name: str = "x") -> Tensor:
    """An input of a computation."""
    return Placeholder(shape, dtype_of(dtype), name)


def constant(values: Any, dtype: DType | str | None = None, name: str = "constant") -> Tensor:
    return Constant(np.asarray(values, None if dtype is None else dtype_of(dtype).numpy), name)


def compute(shape: Iterable[Dim], element: Callable[..., Operand], name: str = "t") -> Tensor:
    """The tensor whose element at (i, j, ...) is `element(i, j, ...)`."""
    axes = [Axis(f"i{number}", extent) for number, extent in enumerate(shape)]
    body = as_expr(element(*map(position_on, axes)))
    return Compute(axes, cast(body, INT64) if body.dtype is INDEX else body, name)


def smooth(tensor: Tensor) -> Tensor:
    """Vouch that its formula magnifies no rounding error, though it compares or divides."""
    if isinstance(tensor, Compute):
        tensor.is_smooth = True
    return tensor


def position_on(axis: Axis) -> Expr:
    return axis if axis.hi else index.as_index(0)


def full(shape: Iterable[Dim], value: Operand, dtype: DType | str) -> Tensor:
    return compute(shape, lambda *_: cast(value, dtype), "fill")


def from_values(values: Sequence[Operand], shape: Sequence[int], dtype: DType | str) -> Tensor:
    """A small tensor from its elements in row-major order, which may be symbolic."""
    elements = [cast(value, dtype) for value in values]
    numbers = [element.value for element in elements if isinstance(element, Const)]
    if len(numbers) == len(elements):
        return Constant(np.array(numbers, dtype_of(dtype).numpy).reshape(shape))

    def element(*indices: Expr) -> Expr:
        position, chosen = ravel(indices, shape), elements[-1]
        for number in reversed(range(len(elements) - 1)):
            chosen = where(equal(position, number), elements[number], chosen)
        return chosen

    return compute(shape, element, "values")


def positions(shape: Sequence[int]) -> Iterable[tuple[int, ...]]:
    return itertools.product(*map(range, shape))


def ravel(indices: Sequence[Dim], shape: Sequence[Dim]) -> Expr:
    """The row-major position of an element."""
    position = index.as_index(0)
    for i, size in zip(indices, shape, strict=True):
        position = position * size + index.as_index(i)
    return position


def unravel(position: Dim, shape: Sequence[Dim]) -> tuple[Expr, ...]:
    """The inverse of `ravel`."""
    if any(size == 0 for size in shape):
        return (index.as_index(0),) * len(shape)
    digits = []
    for number, size in enumerate(shape):
        digit = index.floordiv(position, product(shape[number + 1 :]))
        leading = all(outer == 1 for outer in shape[:number]) and size != 1
        digits.append(digit if leading else digit % size)
    return tuple(digits)
