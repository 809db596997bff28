"""Sample data fitted to a model's inputs, one call at a time."""

from __future__ import annotations

import itertools
import re
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError, UnsupportedError
from tensorkiln.graph.naming import dimension_name
from tensorkiln.tools.quantize.graphs import callers_ports, name_of
from tensorkiln.tools.quantize.reading import UNNAMED, Data, Stored, items_of

_SEQUENCE = re.compile(r"seq|time|len|frame|token|point|^t$", re.IGNORECASE)


class Spool:
    """Dicts of arrays in a temporary file, to be gone through many times in little memory."""

    def __init__(self, in_order: bool = False) -> None:
        # Whether each call depends on those before it.
        self.in_order = in_order
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._names: list[str] = []
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def chosen(self, most: int | None) -> range:
        """At most that many positions: evenly spaced, or the first if none may be skipped."""
        if most is None or self.in_order:
            return range(self._count)[:most]
        return range(0, self._count, -(-self._count // most))

    def append(self, arrays: Mapping[str, Array]) -> None:
        self._names = list(arrays)
        try:
            self._file.seek(0, 2)
            for array in arrays.values():
                np.save(self._file, array, allow_pickle=False)
        except OSError as error:
            raise InputError(
                f"the samples cannot be kept in {tempfile.gettempdir()}: {error.strerror or error}",
                "Set TMPDIR to a folder with more room.",
            ) from None
        self._count += 1

    def __iter__(self) -> Iterator[dict[str, Array]]:
        position = 0
        for _ in range(self._count):
            self._file.seek(position)
            arrays = {name: np.load(self._file, allow_pickle=False) for name in self._names}
            position = self._file.tell()
            yield arrays


class Samples(Spool):
    """The inputs of each call, checked. Batches are split into the least that the model takes."""

    def __init__(self, data: Data, model: ir.Model, note: Callable[[str], None]) -> None:
        inputs, _ = callers_ports(model)
        super().__init__(in_order=len(inputs) < len(model.graph.inputs))
        self._note, self._noted = note, set[str]()
        self._ports = _ports(inputs, self.in_order)
        # The least and the greatest size on each axis of each input.
        self.extents: dict[str, list[tuple[int, int]]] = {}
        self._waiting: list[dict[str, Array]] = []
        for where, item in items_of(data):
            for call in self._calls(where, self._by_name(where, item)):
                self._gather(call)
        if self._waiting and not len(self):
            raise InputError(
                f"the data holds {len(self._waiting)} samples, too few for the model's fixed batch"
            )
        if self._waiting:
            note(f"the last {len(self._waiting)} samples do not fill a batch, and are left out")
        if not len(self):
            raise InputError("the data holds no samples", "Give a hundred or so typical inputs.")

    def _by_name(self, where: str, item: Any) -> dict[str, Any]:
        names = [port.name for port in self._ports]
        if not isinstance(item, Mapping):
            is_several = isinstance(item, tuple | list) and all(hasattr(x, "shape") for x in item)
            arrays = item if is_several else [item]
            if len(arrays) != len(names):
                raise InputError(
                    f"{where} has {len(arrays)} arrays, but the model's inputs are {names}",
                    "Give a dict by input name, without labels.",
                )
            return dict(zip(names, arrays, strict=True))
        if list(item) == [UNNAMED] and len(names) == 1:
            return dict(zip(names, item.values(), strict=True))
        if missing := [name for name in names if name not in item]:
            raise InputError(
                f"{where} has no array for the input {missing[0]!r}",
                f"It has {list(item)}, and the model's inputs are {names}. Name the arrays after "
                "them.",
            )
        return {name: item[name] for name in names}

    def _calls(self, where: str, arrays: dict[str, Any]) -> Iterator[dict[str, Array]]:
        """An input that is given only once, such as a sample rate, goes into every call."""
        pieces = {
            port.name: port.split(_as_array(arrays[port.name], where), where, self._note_once)
            for port in self._ports
        }
        counts = {name: count for name, (count, _) in pieces.items()}
        several = set(counts.values()) - {1}
        if len(several) > 1:
            raise InputError(f"{where} has different numbers of samples for the inputs: {counts}")
        for position in range(several.pop() if several else 1):
            call = {}
            for port, (count, piece) in zip(self._ports, pieces.values(), strict=True):
                label = where if count == 1 else f"sample {position} of {where}"
                call[port.name] = port.converted(piece(position % count), label)
            yield call

    def _gather(self, call: dict[str, Array]) -> None:
        """Single samples are joined into the batch that the model has fixed."""
        short = {
            port.name: port.shape[0]
            for port in self._ports
            if port.shape and port.shape[0] and len(call[port.name]) < port.shape[0]
        }
        self._waiting.append(call)
        if len(self._waiting) >= max(short.values(), default=1):
            rows = {name: [each[name] for each in self._waiting] for name in short}
            if any(len({x.shape for x in parts}) > 1 for parts in rows.values()):
                raise InputError("samples of different shapes cannot fill the model's fixed batch")
            self._record(call | {name: np.concatenate(parts) for name, parts in rows.items()})
            self._waiting = []

    def _record(self, call: dict[str, Array]) -> None:
        for name, array in call.items():
            known = self.extents.setdefault(name, [(size, size) for size in array.shape])
            if len(known) != array.ndim:
                raise InputError(f"the samples for {name!r} differ in their number of axes")
            known[:] = [
                (min(a, n), max(b, n)) for (a, b), n in zip(known, array.shape, strict=True)
            ]
        self.append(call)

    def _note_once(self, message: str) -> None:
        if message not in self._noted:
            self._noted.add(message)
            self._note(message)


def _as_array(value: Any, where: str) -> Array | Stored:
    if isinstance(value, Stored):
        value.require_plain()
        return value
    try:
        return np.asarray(value.detach() if hasattr(value, "detach") else value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{where} is not an array of numbers: {error}") from None


@dataclass(frozen=True)
class _Port:
    name: str
    dtype: np.dtype[Any]
    # A size that may vary is None, and a batch is 1.
    shape: tuple[int | None, ...] | None
    declared: str

    def split(
        self, array: Array | Stored, where: str, note: Callable[[str], None]
    ) -> tuple[int, Callable[[int], Array]]:
        """The number of calls that the array holds, and a function that gives each one's input."""
        shape = tuple(array.shape)
        if array.dtype.kind in "iu" and self.dtype.kind == "f":
            note(f"the data for {self.name!r} is {array.dtype}; it is taken as it is, not scaled")

        def whole() -> Array:
            return array.whole() if isinstance(array, Stored) else array

        if self.shape is None or _fits(shape, self.shape):
            return 1, lambda _: whole()
        if shape and not shape[0]:
            return 0, lambda _: whole()
        rows = self.shape[0] if self.shape else None
        if rows == 1 or (rows and len(self.shape) > 1):
            # Fewer rows than a fixed batch wait for the next ones.
            if shape and _fits(shape[1:], self.shape[1:]):
                return shape[0], lambda n: array[n : n + 1]
            if _fits(shape, self.shape[1:]):
                return 1, lambda _: whole()[None]
        if full := _with_unit_axes(shape, self.shape):
            return 1, lambda _: whole().reshape(full)
        if shape and (each := _with_unit_axes(shape[1:], self.shape)) is not None:
            return shape[0], lambda n: array[n : n + 1].reshape(each)
        if rows == 1 and len(shape) > 1 and _fits(shape[2:], self.shape[1:]):
            # A stack of batches.
            size = shape[1]
            return shape[0] * size, lambda n: array[n // size : n // size + 1][:, n % size]
        raise InputError(
            f"{where} has the shape {list(shape)}, but the input {self.name!r} takes "
            f"{self.declared}",
            f"{_remedy(shape, self.shape)}",
        )

    def converted(self, array: Array, where: str) -> Array:
        what = f"{where}, for the input {self.name!r},"
        if array.dtype.kind in "OSUcmM" or array.dtype.fields:
            raise InputError(f"{what} holds {array.dtype}, not real numbers")
        if array.dtype.kind == "f" and np.isnan(array).any():
            raise InputError(f"{what} holds NaN", "Remove that sample, or mend what made it.")
        with np.errstate(all="ignore"):
            result = array.astype(self.dtype, order="C")
        if self.dtype.kind in "biu" and not np.array_equal(result, array):
            raise InputError(f"{what} holds values that are not {self.dtype}")
        return result


def _ports(inputs: Sequence[ir.Value], has_states: bool) -> list[_Port]:
    for value in inputs:
        if not isinstance(value.type, ir.TensorType) or value.dtype == ir.DataType.STRING:
            raise UnsupportedError(
                f"the input {value.name!r} is not a tensor of numbers, so the model cannot be "
                "calibrated",
                "--activations float needs no data.",
            )
    # Split into calls, the rows of a batch would inherit each other's states.
    is_batched = not has_states and _is_batched([list(value.shape or ()) for value in inputs])
    ports = []
    for value in inputs:
        sizes = [None if _varies(size) else size for size in value.shape or ()]
        if is_batched and sizes and sizes[0] is None:
            sizes[0] = 1
        assert value.dtype is not None
        shape = None if value.shape is None else tuple(sizes)
        ports.append(_Port(name_of(value), value.dtype.numpy(), shape, str(value.shape)))  # type: ignore[arg-type]
    return ports


def _varies(size: int | ir.SymbolicDim) -> bool:
    return not isinstance(size, int) or size < 0


def _is_batched(shapes: list[list[int | ir.SymbolicDim]]) -> bool:
    """Whether leading sizes that vary count independent samples, as far as their names tell."""
    leading = {dimension_name(shape[0]) or "" for shape in shapes if shape and _varies(shape[0])}
    inner = {dimension_name(size) or "" for shape in shapes for size in shape[1:]} - {""}
    is_elsewhere = leading & inner or any("batch" in name.lower() for name in inner)
    return not is_elsewhere and not any(map(_SEQUENCE.search, leading))


def _fits(shape: Sequence[int], wanted: Sequence[int | None]) -> bool:
    pairs = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(want in (None, size) for size, want in pairs)


def _with_unit_axes(shape: Sequence[int], wanted: Sequence[int | None]) -> tuple[int, ...] | None:
    """The shape with the axes of size 1 that it lacks: a batch, or the one channel of a picture."""
    units = [axis for axis, size in enumerate(wanted) if size == 1]
    if (lacking := len(wanted) - len(shape)) >= 0:
        for axes in itertools.combinations(units, lacking):
            sizes = iter(shape)
            full = tuple(1 if axis in axes else next(sizes) for axis in range(len(wanted)))
            if _fits(full, wanted):
                return full
    return None


def _remedy(shape: tuple[int, ...], wanted: Sequence[int | None]) -> str:
    count = len(wanted) - 1
    lead, axes = len(shape) - count, range(len(shape))
    if lead >= 0 and 2 <= count <= 4:
        moved = axes[lead:]
        last_first, first_last = (moved[-1], *moved[:-1]), (*moved[1:], moved[0])
        causes = dict.fromkeys(itertools.permutations(moved), "Its axes are in another order")
        if count > 2:
            causes = {
                last_first: "Its channels come last, and the model's first",
                first_last: "Its channels come first, and the model's last",
            } | {key: x for key, x in causes.items() if key not in (last_first, first_last)}
        for order, cause in causes.items():
            if order != tuple(moved) and _fits([shape[axis] for axis in order], wanted[1:]):
                return f"{cause}: use array.transpose{(*axes[:lead], *order)}."
    return "Give samples of that shape, with or without the batch axis."
