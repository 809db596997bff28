"""An input of a model, and how stored arrays are cut and converted to fit it."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError, UnsupportedError
from tensorkiln.graph.naming import dimension_name
from tensorkiln.lower.bindings import Bindings
from tensorkiln.tools.data.arrays import Stored
from tensorkiln.tools.data.conversion import EITHER_LAYOUT, FIRST, LAST, Conversion

# A size that may vary is None, and a batch is 1.
Shape: TypeAlias = tuple[int | None, ...]
# The number of calls that an array holds, and a function that gives each one's input.
Pieces: TypeAlias = tuple[int, Callable[[int], Array]]

_SEQUENCE = re.compile(r"seq|time|len|frame|token|point|^t$", re.IGNORECASE)
# Grey, colours or the axes of a sensor, and colours with opacity.
_CHANNEL_COUNTS = (1, 3, 4)


@dataclass(frozen=True)
class Port:
    name: str
    dtype: np.dtype[Any]
    shape: Shape | None
    declared: str
    conversion: Conversion
    note: Callable[[str], None]

    @property
    def size(self) -> int | None:
        """The elements of one sample, if that is fixed."""
        if self.shape is None or None in self.shape:
            return None
        return math.prod(size or 0 for size in self._sample)

    @property
    def is_flat(self) -> bool:
        return self.shape is not None and len(self.shape) < 3 and len(self._sample) < 2

    @property
    def has_channels(self) -> bool:
        """Whether it has an axis for them beside a picture's height and width."""
        return self.shape is None or len(self._sample) > 2

    @property
    def layout(self) -> str | None:
        """Where its channels are, if just one end of a sample has a usual number of them."""
        if len(self._sample) < 2:
            return None
        is_first, is_last = (self._sample[end] in _CHANNEL_COUNTS for end in (0, -1))
        return None if is_first == is_last else FIRST if is_first else LAST

    @property
    def _sample(self) -> Shape:
        """Without the batch axis. Three axes that can be a picture have none."""
        shape = self.shape or ()
        is_picture = len(shape) == 3 and shape[0] != 1 and (shape[0] == 3 or shape[2] == 3)
        return shape if len(shape) < 2 or is_picture else shape[1:]

    def split(self, array: Array | Stored, where: str) -> Pieces:
        if array.dtype.kind in "iu" and self.dtype.kind == "f" and not self.conversion.scales:
            self.note(
                f"the data for {self.name!r} is {array.dtype}; with no --scale it is taken as is"
            )
        if self.shape is None:
            return 1, lambda _: _whole(array)
        if self.layout and self.conversion.layout not in (None, self.layout):
            found = self._turned(array, _pieces) or self._turned(array, _flat_pieces)
        else:
            found = _pieces(array, self.shape) or self._turned(array, _pieces)
            found = found or self._flat(array, where)
        if found:
            return found
        raise InputError(
            f"{where} has the shape {list(array.shape)}, but the input {self.name!r} takes "
            f"{self.declared}",
            _remedy(tuple(array.shape), self.shape),
        )

    def _turned(
        self, array: Array | Stored, cut: Callable[[Array | Stored, Shape], Pieces | None]
    ) -> Pieces | None:
        """The pieces of an array in the stated layout, for an input that has the other one."""
        if self.shape is None or self.conversion.layout is None or len(self._sample) < 2:
            return None
        ends = len(self.shape) - len(self._sample), len(self.shape) - 1
        stored, wanted = ends if self.conversion.layout == FIRST else ends[::-1]
        shape = list(self.shape)
        shape.insert(stored, shape.pop(wanted))
        found = cut(array, tuple(shape))
        return found and (found[0], lambda n: np.moveaxis(found[1](n), stored, wanted))

    def _flat(self, array: Array | Stored, where: str) -> Pieces | None:
        found = _flat_pieces(array, self.shape or ())
        channels = self._sample[0 if self.layout == FIRST else -1] if self.layout else 1
        if found and channels not in (1, self.size) and self.conversion.layout is None:
            raise InputError(
                f"{where} is flat, so it does not show where its channels are",
                f"Add {EITHER_LAYOUT}. The input {self.name!r} takes {self.declared}.",
            )
        return found

    def converted(self, array: Array, where: str) -> Array:
        what = f"{where}, for the input {self.name!r},"
        if array.dtype.kind in "OSUcmM" or array.dtype.fields:
            raise InputError(f"{what} holds {array.dtype}, not real numbers")
        if array.dtype.kind == "f" and np.isnan(array).any():
            raise InputError(f"{what} holds NaN", "Remove that sample, or mend what made it.")
        is_whole = self.dtype.kind in "biu"
        if self.conversion.scales:
            array = np.rint(self._scaled(array)) if is_whole else self._scaled(array)
        with np.errstate(all="ignore"):
            result = np.array(array).astype(self.dtype, order="C", copy=False)
        if is_whole and not np.array_equal(result, array):
            raise InputError(
                f"{what} holds values that are not {self.dtype}",
                "--scale and --mean can bring them into its range.",
            )
        return result

    def _scaled(self, array: Array) -> Array:
        given = self.conversion
        mean = 0 if given.mean is None else self._by_channel(given.mean, array, "--mean")
        std = 1 if given.std is None else self._by_channel(given.std, array, "--std")
        return np.asarray((array.astype(np.float64) * float(given.scale or 1) - mean) / std)

    def _by_channel(self, given: float | Sequence[float], array: Array, option: str) -> Array:
        values = np.array(given, np.float64).ravel()
        if values.size == 1:
            return values.reshape(())
        first = array.ndim - len(self._sample) if self._sample else min(1, array.ndim - 1)
        ends = {FIRST: first, LAST: array.ndim - 1}
        fitting = {x: n for x, n in ends.items() if n >= 0 and array.shape[n] == values.size}
        if not fitting:
            raise InputError(
                f"{option} has {values.size} numbers, but the input {self.name!r} takes "
                f"{self.declared}",
                "Give one number, or one for each channel.",
            )
        if len(set(fitting.values())) > 1:
            if not (layout := self.layout or self.conversion.layout):
                raise InputError(
                    f"{option} fits two axes of {self.name!r}", f"Add {EITHER_LAYOUT}."
                )
            fitting = {layout: fitting[layout]}
        return values.reshape(-1, *[1] * (array.ndim - 1 - min(fitting.values())))


def ports_of(
    inputs: Sequence[ir.Value],
    has_states: bool,
    conversion: Conversion,
    note: Callable[[str], None],
) -> list[Port]:
    for value in inputs:
        if not holds_numbers(value):
            raise UnsupportedError(
                f"the input {value.name!r} is not a tensor of numbers, so no samples can be read "
                "for it",
                "--inputs takes one call's arrays by name, and --activations float needs no data.",
            )
    if conversion.scales and len(inputs) > 1:
        raise InputError(
            f"--scale, --mean and --std are for a model with one input, and this has {len(inputs)}",
            "Fix the others with --const, or scale the arrays before saving them.",
        )
    # Split into calls, the rows of a batch would inherit each other's states.
    is_batched = not has_states and _is_batched([list(value.shape or ()) for value in inputs])
    ports = []
    for value in inputs:
        assert value.dtype is not None
        shape = shape_of(value)
        if is_batched and shape and shape[0] is None:
            shape = (1, *shape[1:])
        name, dtype = value.name or "", value.dtype.numpy()
        ports.append(Port(name, dtype, shape, str(value.shape), conversion, note))
    return ports


def holds_numbers(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.dtype != ir.DataType.STRING


def bound_shape(value: ir.Value, bindings: Bindings) -> ir.Shape | None:
    """The input's shape with the sizes that the user has fixed."""
    if (stated := bindings.shapes.get(value.name or "")) is not None:
        return ir.Shape([size if isinstance(size, int) else None for size in stated])
    if value.shape is None:
        return None
    given = ((bindings.dims.get(dimension_name(size) or ""), size) for size in value.shape)
    return ir.Shape([fixed if isinstance(fixed, int) else size for fixed, size in given])


def shape_of(value: ir.Value) -> Shape | None:
    if value.shape is None:
        return None
    return tuple(x if isinstance(x, int) and not _varies(x) else None for x in value.shape)


def _whole(array: Array | Stored) -> Array:
    return array.whole() if isinstance(array, Stored) else array


def _pieces(array: Array | Stored, wanted: Shape) -> Pieces | None:
    shape = tuple(array.shape)
    if fits(shape, wanted):
        return 1, lambda _: _whole(array)
    if shape and not shape[0]:
        return 0, lambda _: _whole(array)
    rows = wanted[0] if wanted else None
    if rows == 1 or (rows and len(wanted) > 1):
        # Fewer rows than a fixed batch wait for the next ones.
        if shape and fits(shape[1:], wanted[1:]):
            return shape[0], lambda n: array[n : n + 1]
        if fits(shape, wanted[1:]):
            return 1, lambda _: _whole(array)[None]
    if full := _with_unit_axes(shape, wanted):
        return 1, lambda _: _whole(array).reshape(full)
    if shape and (each := _with_unit_axes(shape[1:], wanted)) is not None:
        return shape[0], lambda n: array[n : n + 1].reshape(each)
    if rows == 1 and len(shape) > 1 and fits(shape[2:], wanted[1:]):
        # A stack of batches.
        size = shape[1]
        return shape[0] * size, lambda n: array[n // size : n // size + 1][:, n % size]
    return None


def _flat_pieces(array: Array | Stored, wanted: Shape) -> Pieces | None:
    """Each row holds a sample's elements in order. One column serves as one row."""
    shape = tuple(array.shape)
    if len(shape) not in (1, 2) or wanted.count(None) > 1:
        return None
    count, length = (1, shape[0]) if shape[1:] in ((), (1,)) else shape

    def holds(sizes: Shape) -> bool:
        fixed = math.prod(size for size in sizes if size is not None)
        # With an open size beside fixed ones, any matrix would pass for flat rows.
        is_open = None in sizes and len(shape) == 1
        return fixed > 0 and (length % fixed == 0 if is_open else length == fixed)

    if (found := next(filter(holds, [wanted, (1, *wanted[1:])]), None)) is None:
        return None
    sizes = [-1 if size is None else size for size in found]
    return count, lambda n: (array[n : n + 1] if count > 1 else _whole(array)).reshape(sizes)


def _varies(size: int | ir.SymbolicDim) -> bool:
    return not isinstance(size, int) or size < 0


def _is_batched(shapes: list[list[int | ir.SymbolicDim]]) -> bool:
    """Whether leading sizes that vary count independent samples, as far as their names tell."""
    leading = {dimension_name(shape[0]) or "" for shape in shapes if shape and _varies(shape[0])}
    inner = {dimension_name(size) or "" for shape in shapes for size in shape[1:]} - {""}
    is_elsewhere = leading & inner or any("batch" in name.lower() for name in inner)
    return not is_elsewhere and not any(map(_SEQUENCE.search, leading))


def fits(shape: Sequence[int], wanted: Sequence[int | None]) -> bool:
    pairs = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(want in (None, size) for size, want in pairs)


def _with_unit_axes(shape: Sequence[int], wanted: Sequence[int | None]) -> tuple[int, ...] | None:
    """The shape with the axes of size 1 that it lacks: a batch, or the one channel of a picture."""
    units = [axis for axis, size in enumerate(wanted) if size == 1]
    if (lacking := len(wanted) - len(shape)) >= 0:
        for axes in itertools.combinations(units, lacking):
            sizes = iter(shape)
            full = tuple(1 if axis in axes else next(sizes) for axis in range(len(wanted)))
            if fits(full, wanted):
                return full
    return None


def _remedy(shape: tuple[int, ...], wanted: Sequence[int | None]) -> str:
    count = len(wanted) - 1
    lead, axes = len(shape) - count, range(len(shape))
    if lead >= 0 and 2 <= count <= 4:
        moved = axes[lead:]
        layouts = {(moved[-1], *moved[:-1]): LAST, (*moved[1:], moved[0]): FIRST}
        for order in dict.fromkeys([*layouts, *itertools.permutations(moved)]):
            if order != tuple(moved) and fits([shape[axis] for axis in order], wanted[1:]):
                transposing = f"use array.transpose{(*axes[:lead], *order)}."
                if order not in layouts:
                    return f"Its axes are in another order: {transposing}"
                option = EITHER_LAYOUT if count == 2 else f"--layout {layouts[order]}"
                return f"Its channels are at the other end: add {option}, or {transposing}"
    return "Give samples of that shape, with or without the batch axis."
