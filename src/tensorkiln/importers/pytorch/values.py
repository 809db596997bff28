"""The vocabulary of translations: graph values, and `op`, which adds ONNX nodes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np
import onnx_ir as ir

from tensorkiln.dtypes import Array
from tensorkiln.errors import UnsupportedError

if TYPE_CHECKING:
    from tensorkiln.importers.pytorch.builder import Builder

Type: TypeAlias = ir.DataType
BOOL, INT32, INT64 = ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64
FLOAT, DOUBLE = ir.DataType.FLOAT, ir.DataType.DOUBLE

# What is known of a shape at export: for each axis a number, a symbol or nothing.
Dims: TypeAlias = tuple[int | str | None, ...]

# Ambient, so that `op` and arithmetic on values need no builder passed to every translation.
building: ContextVar[Builder] = ContextVar("building")


def refuse(reason: str) -> NoReturn:
    raise UnsupportedError(reason)


def _binary(name: str, *, swapped: bool = False) -> Callable[[Value, Number], Value]:
    def apply(self: Value, other: Number) -> Value:
        operands = (self, tensor(other, self.dtype))
        return op.several(name, 1, *(operands[::-1] if swapped else operands))[0]

    return apply


class Value:
    """A tensor of the graph. In arithmetic, the other operand takes this one's type."""

    def __init__(
        self,
        onnx: ir.Value,
        dtype: Type,
        dims: Dims | Callable[[], Dims],
        constant: Array | None = None,
    ) -> None:
        self.onnx, self.dtype, self.constant = onnx, dtype, constant
        self._dims = dims

    @property
    def dims(self) -> Dims:
        """Few intermediate values are ever asked, so they are inferred on demand."""
        if callable(self._dims):
            self._dims = self._dims()
        return self._dims

    def known_as(self, dims: Dims | Callable[[], Dims]) -> Value:
        if self.constant is None:
            self._dims = dims
        return self

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def shape(self) -> list[Size]:
        """Each size as a number, or as a scalar value if it varies."""
        return [self.size(axis) for axis in range(self.rank)]

    def size(self, axis: int) -> Size:
        known = self.dims[axis]
        return known if isinstance(known, int) else building.get().size(self, axis % self.rank)

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point()

    def to(self, dtype: Type) -> Value:
        return self if dtype == self.dtype else op.Cast(self, to=dtype)

    __add__, __radd__ = _binary("Add"), _binary("Add", swapped=True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", swapped=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", swapped=True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", swapped=True)
    # For sizes, which are never negative.
    __floordiv__, __rfloordiv__ = _binary("Div"), _binary("Div", swapped=True)
    __matmul__ = _binary("MatMul")
    __lt__, __le__ = _binary("Less"), _binary("LessOrEqual")
    __gt__, __ge__ = _binary("Greater"), _binary("GreaterOrEqual")
    __and__, __or__, __xor__ = _binary("And"), _binary("Or"), _binary("Xor")

    def __neg__(self) -> Value:
        return op.Neg(self)

    def __invert__(self) -> Value:
        return op.Not(self)

    def __bool__(self) -> bool:
        refuse("it needs a size or a value that is fixed at export")

    def __index__(self) -> int:
        refuse("it needs a size that is fixed at export")


@dataclass(frozen=True)
class Complex:
    real: Value
    imag: Value


Size: TypeAlias = int | Value
Number: TypeAlias = float | Value

# A parameter with one of these annotations gets its argument prepared, as `calls.py` describes.
Operand: TypeAlias = Value
Compared: TypeAlias = Value
Axis: TypeAlias = int
Axes: TypeAlias = list[int]


class Operators:
    """`op.Conv(x, w, strides=[2, 2])` adds a node, in its form of opset 23 whatever the target.

    An input is a value, None, a number, an array, or a list of numbers and sizes.
    """

    @property
    def opset(self) -> int:
        return building.get().opset

    def __getattr__(self, name: str) -> Callable[..., Value]:
        if not name[0].isupper():
            raise AttributeError(name)
        return lambda *inputs, **attributes: self.several(name, 1, *inputs, **attributes)[0]

    def several(self, name: str, count: int, /, *inputs: Any, **attributes: Any) -> list[Value]:
        """A node with `count` outputs."""
        return building.get().standard(name, count, inputs, attributes)

    def custom(
        self,
        domain: str,
        name: str,
        /,
        *inputs: Any,
        outputs: int = 1,
        domain_version: int = 1,
        **attributes: Any,
    ) -> Any:
        """A node of another domain. It gives one value, or a list if `outputs` is more."""
        made = building.get().custom(domain, domain_version, name, outputs, inputs, attributes)
        return made[0] if outputs == 1 else made


op = Operators()


def tensor(given: Any, dtype: Type | None = None) -> Value:
    """A value from a value, a number, an array, or a list of numbers and sizes."""
    if isinstance(given, Value):
        return given if dtype is None else given.to(dtype)
    if isinstance(given, list | tuple) and any(isinstance(item, Value) for item in given):
        items = [reshape(tensor(item, dtype or INT64), [1]) for item in given]
        return concat(items, 0)
    array = np.asarray(given)
    if dtype is None and not isinstance(given, np.ndarray | np.generic):
        dtype = INT64 if array.size == 0 else FLOAT if array.dtype.kind == "f" else None
    with np.errstate(all="ignore"):
        return building.get().constant(array.astype(dtype.numpy()) if dtype else array)


def is_fixed(*sizes: object) -> bool:
    return all(isinstance(size, int) for size in sizes)


def product(sizes: Sequence[Size]) -> Size:
    fixed: Size = math.prod(size for size in sizes if isinstance(size, int))
    varying = [size for size in sizes if isinstance(size, Value)]
    return functools.reduce(lambda a, b: b if a == 1 else a * b, varying, fixed)


def _dims_of(sizes: Sequence[Size]) -> Dims:
    return tuple(size if isinstance(size, int) and size >= 0 else None for size in sizes)


def reshape(x: Value, sizes: Sequence[Size]) -> Value:
    if -1 in sizes and is_fixed(*sizes, *x.dims) and 0 not in sizes:
        rest = product(x.shape) // -product(sizes)
        sizes = [rest if size == -1 else size for size in sizes]
    if is_fixed(*sizes) and tuple(sizes) == x.dims:
        return x
    if not x.dims and list(sizes) == [1]:
        return unsqueeze(x, 0)
    may_be_zero = 0 in sizes or not is_fixed(*sizes)
    return op.Reshape(x, list(sizes), allowzero=may_be_zero or None).known_as(_dims_of(sizes))


def expand(x: Value, sizes: Sequence[Size]) -> Value:
    if list(sizes) == x.shape:
        return x
    return op.Expand(x, list(sizes)).known_as(_dims_of(sizes))


def full(sizes: Sequence[Size], fill: Number, dtype: Type) -> Value:
    return expand(tensor(fill, dtype), sizes)


def unsqueeze(x: Value, *axes: int) -> Value:
    return op.Unsqueeze(x, sorted(axis % (x.rank + len(axes)) for axis in axes)) if axes else x


def squeeze(x: Value, *axes: int) -> Value:
    return op.Squeeze(x, sorted(axis % x.rank for axis in axes)) if axes else x


def permute(x: Value, order: Sequence[int]) -> Value:
    return x if list(order) == sorted(order) else op.Transpose(x, perm=list(order))


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = [axis for axis in range(x.rank) if axis != source % x.rank]
    order.insert(destination % x.rank, source % x.rank)
    return permute(x, order)


def concat(parts: Sequence[Value], axis: int) -> Value:
    return parts[0] if len(parts) == 1 else op.Concat(*parts, axis=axis)


END = 2**63 - 1


def cut(x: Value, axis: int, start: Size, end: Size = END, step: Size = 1) -> Value:
    if start == 0 and step == 1 and end in (END, x.dims[axis]):
        return x
    return op.Slice(x, [start], [end], [axis % x.rank], None if step == 1 else [step])


def positions(count: Size) -> Value:
    """0, 1, ..., count - 1."""
    if isinstance(count, int):
        return tensor(np.arange(count), INT64)
    return op.Range(0, count, 1)


def along(vector: Value, axis: int, rank: int) -> Value:
    """A vector that broadcasts along one axis of a tensor of this rank."""
    return unsqueeze(vector, *range(1, rank - axis))


def scaled(x: Value, factor: Number) -> Value:
    return x if factor == 1 else x * factor


def per_axis(given: int | Sequence[int], count: int) -> list[int]:
    """PyTorch lets one number stand for every spatial axis."""
    items = [given] if isinstance(given, int) else [int(item) for item in given]
    return items * count if len(items) == 1 else items
