"""The JSON file that describes a compiled folder: its interface, its costs and its files."""

from __future__ import annotations

import base64
import dataclasses
import json
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln import dtypes
from tensorkiln.errors import ModelError
from tensorkiln.stream import Stream

FORMAT_VERSION = 2
ENCODING = struct.Struct("<fi")


@dataclass(frozen=True)
class ContainerInfo:
    """A sequence or an optional. Its tensors' sizes go from `min_shape` to the port's `shape`."""

    optional: bool
    sequence: bool
    max_count: int
    min_shape: list[int]
    # The members of its struct that come before `data`.
    members: list[str]

    @property
    def kind(self) -> str:
        return " ".join(["optional"] * self.optional + ["sequence of"] * self.sequence)


@dataclass(frozen=True)
class PortInfo:
    """A size in `shape` is a number, or the name of one of the manifest's `dims`."""

    name: str
    c_name: str
    dtype: str
    shape: list[int | str]
    capacity: int
    # The most bytes in each element, if they are strings.
    max_string: int = 0
    container: ContainerInfo | None = None
    # For a state, the output that is its next value.
    source: str = ""
    # If it is quantized, an integer stands for scale * (integer - zero_point).
    scale: float | None = None
    zero_point: int | None = None
    # A state's first value in base64: bytes that repeat until they fill it. Empty means zeros.
    first: str = ""
    # Whether a state is a member of `net_state`, and not a parameter of its own.
    in_struct: bool = False
    # If the weights may be replaced, where they hold the scale and the zero point, as `ENCODING`.
    encoding_at: int | None = None
    # The type that the model gives a cache, if half precision stores it in another.
    stands_for: str = ""

    @classmethod
    def of(cls, container: dict[str, Any] | None = None, **fields: Any) -> PortInfo:
        return cls(**fields, container=ContainerInfo(**container) if container else None)

    @property
    def element_type(self) -> dtypes.DType:
        return dtypes.string(self.max_string) if self.max_string else dtypes.dtype_of(self.dtype)

    @property
    def model_type(self) -> dtypes.DType:
        """The type that Python takes and gives."""
        return dtypes.dtype_of(self.stands_for) if self.stands_for else self.element_type

    @property
    def first_bytes(self) -> bytes:
        return base64.b64decode(self.first) or bytes(1)

    @property
    def varies(self) -> bool:
        return any(isinstance(size, str) for size in self.shape)


@dataclass(frozen=True)
class DimInfo:
    name: str
    c_name: str
    min: int
    max: int
    # Whether it is a size of an input or a state, and not only of outputs.
    given: bool
    # Whether it is the size of a state, which each call changes.
    updated: bool = False
    # Whether the call reads it from `net_state`: it changes, and no other argument has it.
    in_struct: bool = False
    # Whether it is a size of outputs that follows from the given sizes, whatever the data are.
    derived: bool = False


@dataclass(frozen=True)
class ErrorInfo:
    name: str
    code: int
    meaning: str
    # What each check that can return this code requires.
    checks: list[str]
    # The options that would relax some of those checks, such as "max_size".
    bounds: list[str] = dataclasses.field(default_factory=list)


@dataclass(frozen=True)
class KernelInfo:
    function: str
    schedule: str
    nodes: list[str]
    # If it computes a layer strip by strip, these are for all of its strips together.
    operations: int
    bytes: int
    strips: int
    # A title that names each of its operators once.
    operators: str = ""


@dataclass(frozen=True)
class BufferInfo:
    name: str
    bytes: int


@dataclass(frozen=True)
class EntryInfo:
    """One of a build's entry points. Its fields mean what the manifest's do."""

    name: str
    inputs: list[PortInfo]
    outputs: list[PortInfo]
    states: list[PortInfo]
    dims: list[DimInfo]
    errors: list[ErrorInfo]
    operations: int
    kernels: list[KernelInfo]
    peak: list[BufferInfo]
    float_nodes: list[str]
    stream: Stream | None

    @classmethod
    def of(cls, **fields: Any) -> EntryInfo:
        return cls(**_with_records(fields))


@dataclass(frozen=True)
class Manifest:
    """A build, or one of its `functions`.

    A build with entries has no inputs or outputs of its own. It lists all their states, with the
    sizes of those, and all their kernels.
    """

    format_version: int
    name: str
    # Several have commas between them, and the best comes first. The kernels are that one's.
    target: str
    cflags: list[str]
    threads: int
    arena_bytes: int
    arena_align: int
    weight_bytes: int
    weights: str
    operations: int
    inputs: list[PortInfo]
    outputs: list[PortInfo]
    states: list[PortInfo]
    dims: list[DimInfo]
    context: list[str]
    errors: list[ErrorInfo]
    kernels: list[KernelInfo]
    # What is in the arena when it is fullest.
    peak: list[BufferInfo]
    files: list[str]
    # The nodes of a quantized model that are not computed in integers.
    float_nodes: list[str] = dataclasses.field(default_factory=list)
    # A hash of the code that reads the weights file, in hexadecimal. The file ends in it too.
    weights_layout: str = ""
    precision: str = "full"
    stream: Stream | None = None
    entries: list[EntryInfo] = dataclasses.field(default_factory=list)
    # If it describes one entry: the entry's name, and the build. Neither is in the file.
    entry: str = ""
    build: Manifest | None = dataclasses.field(default=None, repr=False)

    @property
    def whole(self) -> Manifest:
        return self.build or self

    @property
    def functions(self) -> list[Manifest]:
        """A manifest for each function that runs the model: its entries, or else itself."""
        return [self._view(entry) for entry in self.entries] or [self]

    def _view(self, entry: EntryInfo) -> Manifest:
        own: dict[str, Any] = {**vars(entry), "name": self.name, "entry": entry.name}
        return dataclasses.replace(self, **own, entries=[], build=self)

    @property
    def prefix(self) -> str:
        """What the names of its function, its sizes and its inputs and outputs start with."""
        return f"{self.name}_{self.entry}" if self.entry else self.name

    @property
    def ports(self) -> list[PortInfo]:
        return self.states + self.inputs + self.outputs

    @property
    def max_string(self) -> int:
        return max((port.max_string for x in self.functions for port in x.ports), default=0)

    @property
    def sources(self) -> list[str]:
        return [file for file in self.files if file.endswith(".c") and "/" not in file]

    def largest_shape(self, port: PortInfo) -> list[int]:
        bounds = {dim.name: dim.max for dim in self.dims}
        return [size if isinstance(size, int) else bounds[size] for size in port.shape]

    def first_value(self, state: PortInfo) -> dtypes.Array:
        """A new array of the state's largest shape."""
        value = np.zeros(self.largest_shape(state), state.element_type.numpy)
        if state.first:
            pattern = np.frombuffer(state.first_bytes, np.uint8)
            value.reshape(-1).view(np.uint8).reshape(-1, pattern.size)[...] = pattern
        return value

    def as_json(self) -> dict[str, Any]:
        document = dataclasses.asdict(self.whole)
        del document["entry"], document["build"]
        return document

    def as_stored(self) -> str:
        """The file, which leaves out what new weights would change."""
        document = self.as_json()
        for port in _encoded_ports(document):
            port.update(scale=None, zero_point=None)
        return json.dumps(document, indent=2) + "\n"

    @classmethod
    def read(cls, path: Path, weights: Path | None = None) -> Manifest:
        """Scales that may be replaced come from `weights`, or else from the file beside it."""
        try:
            fields = json.loads(path.read_text(encoding="utf-8"))
            if fields["format_version"] > FORMAT_VERSION:
                raise ModelError(f"{path} was written by a newer Tensorkiln", "Upgrade to read it.")
            _read_encodings(fields, weights or path.with_suffix(".weights"))
            manifest = cls(**_with_records(fields))
            bytes.fromhex(manifest.weights_layout)
            for state in manifest.states:
                if state.capacity * state.element_type.size % len(state.first_bytes):
                    raise ValueError(f"the first value of {state.name!r} has the wrong size")
            if any(".." in Path(x).parts or Path(x).is_absolute() for x in manifest.files):
                raise ValueError("it names files outside its folder")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ModelError(f"{path} is damaged ({error})", "Compile the model again.") from None
        return manifest

    @classmethod
    def find(cls, folder: Path, name: str | None = None) -> Manifest:
        """The manifest of the model in a compiled folder."""
        found = [path for path in sorted(folder.glob("*.json")) if path.with_suffix(".h").exists()]
        found = [path for path in found if name in (None, path.stem)]
        if not found:
            raise ModelError(
                f"{folder} holds no compiled model", "`tensorkiln compile` writes one."
            )
        if len(found) > 1:
            names = ", ".join(path.stem for path in found)
            raise ModelError(f"{folder} holds several models ({names})", "Give one's .json file.")
        return cls.read(found[0])


def weights_stamp(size: int, layout: str) -> bytes:
    """The last bytes of a weights file. Files of format version 1 have no layout, and no stamp."""
    return b"TKWEIGHT" + size.to_bytes(8, "little") + bytes.fromhex(layout) if layout else b""


def _encoded_ports(document: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for function in (document, *document.get("entries", ())):
        ports = (port for role in ("inputs", "outputs", "states") for port in function[role])
        yield from (port for port in ports if dict(port).get("encoding_at") is not None)


def _read_encodings(document: dict[str, Any], weights: Path) -> None:
    """If the weights are missing or damaged, whoever needs them says so."""
    for port in _encoded_ports(document):
        with suppress(OSError, struct.error), weights.open("rb") as file:
            file.seek(port["encoding_at"])
            port["scale"], port["zero_point"] = ENCODING.unpack(file.read(ENCODING.size))


def _with_records(fields: dict[str, Any]) -> dict[str, Any]:
    listed = (key for key in _RECORDS if key in fields)
    records = {key: [_RECORDS[key](**record) for record in fields[key]] for key in listed}
    return fields | records | {"stream": fields.get("stream") and Stream.of(**fields["stream"])}


_RECORDS: dict[str, Callable[..., object]] = {
    "inputs": PortInfo.of,
    "outputs": PortInfo.of,
    "states": PortInfo.of,
    "dims": DimInfo,
    "errors": ErrorInfo,
    "kernels": KernelInfo,
    "peak": BufferInfo,
    "entries": EntryInfo.of,
}
