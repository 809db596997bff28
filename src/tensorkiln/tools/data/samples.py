"""Sample data fitted to a model's inputs, one call at a time."""

from __future__ import annotations

import functools
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.tools.data.arrays import UNNAMED, Stored
from tensorkiln.tools.data.conversion import Conversion
from tensorkiln.tools.data.ports import ports_of
from tensorkiln.tools.data.reading import Data, Reader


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

    def __init__(
        self,
        data: Data,
        inputs: Sequence[ir.Value],
        note: Callable[[str], None],
        conversion: Conversion | None = None,
        *,
        in_order: bool = False,
        labels: str | None = None,
    ) -> None:
        """`labels` names an array, a column or the subfolders, and need not be in the data."""
        super().__init__(in_order)
        self._ports = ports_of(inputs, in_order, conversion or Conversion(), functools.cache(note))
        # The least and the greatest size on each axis of each input.
        self.extents: dict[str, list[tuple[int, int]]] = {}
        # Those of each item that has some, as they are stored.
        self.labels: list[Array] = []
        self._waiting: list[dict[str, Array]] = []
        for where, item in Reader(self._ports, labels).items(data):
            count = 0
            for call in self._calls(where, self._by_name(where, item)):
                self._gather(call)
                count += 1
            if isinstance(item, Mapping) and labels in item:
                found = _as_array(item[labels], where)
                found = found.whole() if isinstance(found, Stored) else found
                self.labels.append(found.repeat(count) if found.size == 1 else found)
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
        if len(names) == 1 and names[0] not in item:
            usual = [key for key in (UNNAMED, "x", "X") if key in item]
            # Of several unnamed arrays, any may be the input.
            if len(usual) == 1 and "arr_1" not in item:
                return {names[0]: item[usual[0]]}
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
            port.name: port.split(_as_array(arrays[port.name], where), where)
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


def _as_array(value: Any, where: str) -> Array | Stored:
    if isinstance(value, Stored):
        value.require_plain()
        return value
    try:
        return np.asarray(value.detach() if hasattr(value, "detach") else value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{where} is not an array of numbers: {error}") from None
