"""Reading the flatbuffer into plain records, so that all damage shows here and at once."""

from __future__ import annotations

import contextlib
import functools
import math
import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import ml_dtypes
import numpy as np

from tensorkiln import limits
from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError, UnsupportedError

_SCHEMA_VERSION = 3
_ABSENT = -1
# Parts of the format that are newer than the `tflite` package. Fields count from 0.
_NEWER_TYPES = {19: "INT2", 20: "UINT4"}
_BUILTIN_CODE_FIELD = 3
_BLOCKWISE, _MULTI_AXIS = 2, 3
_AXES_FIELD = 3
_INDEX_VECTORS = {1: "Int32Vector", 2: "Uint16Vector", 3: "Uint8Vector"}
# The custom operators that hold a program for an accelerator.
_NPUS = {
    "ethos-u": "Arm's Ethos-U, by Vela",
    "edgetpu-custom-op": "Coral's Edge TPU",
    "NeutronGraph": "NXP's Neutron",
    "vsi-npu": "VeriSilicon's",
    "DISPATCH_OP": "by LiteRT's compiler",
}
_PACKED_BITS = {"INT2": 2, "INT4": 4, "UINT4": 4}
_NUMPY_TYPES = {
    name.upper(): np.dtype(getattr(ml_dtypes, name, name))
    for name in (
        *("float16", "bfloat16", "float32", "float64", "bool", "int4", "int8", "int16"),
        *("int32", "int64", "uint4", "uint8", "uint16", "uint32", "uint64"),
    )
} | {"INT2": np.dtype(ml_dtypes.int4)}
# What the generated accessors, and NumPy, raise when an offset or a length is wrong.
_DAMAGE = (struct.error, ArithmeticError, LookupError, TypeError, ValueError)

Item = TypeVar("Item")


@dataclass(frozen=True)
class Quantization:
    """real = scale * (stored - zero_point), with one pair in all or one for each of `axis`."""

    scale: tuple[float, ...]
    zero_point: tuple[int, ...]
    axis: int = 0


@dataclass(frozen=True, eq=False)
class Blocks:
    """Weights with a scale and a zero point for each run of `size` along an axis."""

    axis: int
    size: int
    scale: Array
    zero_point: Array | None


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    kind: str
    # A size that varies is given here as it was when the model was converted.
    shape: tuple[int, ...]
    varying: frozenset[int] = frozenset()
    quantization: Quantization | None = None
    data: Array | None = None
    is_variable: bool = False
    blocks: Blocks | None = None
    # The quantized constant whose real numbers this tensor holds.
    codes: Tensor | None = None

    @property
    def is_constant(self) -> bool:
        return self.data is not None or self.codes is not None

    @property
    def is_per_tensor(self) -> bool:
        """Whether it is quantized, with one scale."""
        return self.quantization is not None and len(self.quantization.scale) == 1

    @property
    def may_lack_rank(self) -> bool:
        """The file cannot tell a scalar from a tensor whose rank the converter did not know."""
        return not self.shape and not self.is_constant

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.kind not in _NUMPY_TYPES:
            raise UnsupportedError(f"{self.name!r} has the element type {self.kind}")
        return _NUMPY_TYPES[self.kind]

    def code(self, zero_point: int) -> Array:
        if (stored := np.array(zero_point).astype(self.dtype)).item() != zero_point:
            raise ModelError(f"the zero point of {self.name!r} does not fit {self.kind}")
        return stored


@dataclass(frozen=True)
class Operator:
    kind: str
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    options: dict[str, Any]


@dataclass(frozen=True)
class Subgraph:
    tensors: tuple[Tensor, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    operators: tuple[Operator, ...]


@dataclass(frozen=True)
class Signature:
    """An entry point: a subgraph, and the names of its ports by their tensors' numbers."""

    subgraph: int
    inputs: tuple[tuple[str, int], ...]
    outputs: tuple[tuple[str, int], ...]


def is_tflite(content: bytes) -> bool:
    return content[4:8] == b"TFL3"


def read(content: bytes, label: str) -> list[Subgraph]:
    """The main graph, and then those of other signatures and those that operators call."""
    with _reading(content, label) as reader:
        return reader.subgraphs()


def signatures(content: bytes, label: str) -> dict[str, Signature]:
    with _reading(content, label) as reader:
        return reader.signatures()


@contextlib.contextmanager
def _reading(content: bytes, label: str) -> Iterator[_Reader]:
    try:
        import tflite
    except ImportError:
        raise UnsupportedError(
            f"{label} is a TensorFlow Lite file", "To read it, run `pip install tflite`."
        ) from None
    try:
        yield _Reader(tflite, content, label)
    except _DAMAGE:
        raise ModelError(f"{label} is truncated or damaged", "Fetch it again.") from None


class _Reader:
    def __init__(self, schema: Any, content: bytes, label: str) -> None:
        self._schema, self._content, self._label = schema, content, label
        self._model = schema.Model.GetRootAs(content)
        self._densified = 0

    def subgraphs(self) -> list[Subgraph]:
        if (version := self._model.Version()) != _SCHEMA_VERSION:
            raise ModelError(f"{self._label} has the schema version {version}", "Convert it again.")
        for kind in map(self._kind, _tables(self._model, "OperatorCodes")):
            if kind in _NPUS:
                raise UnsupportedError(
                    f"{self._label} was compiled for an NPU ({_NPUS[kind]}), and holds that "
                    "chip's program in place of its layers",
                    "Give the .tflite file that went into the NPU's compiler.",
                )
        graphs = [self._subgraph(each) for each in _tables(self._model, "Subgraphs")]
        if not any(graph.outputs for graph in graphs):
            raise ValueError("there is nothing to compute")
        return graphs

    def signatures(self) -> dict[str, Signature]:
        def signature(table: Any) -> Signature:
            graph = _tables(self._model, "Subgraphs")[table.SubgraphIndex()]

            def ports(side: str) -> tuple[tuple[str, int], ...]:
                named = [(_text(x.Name()), x.TensorIndex()) for x in _tables(table, side)]
                order = _numbers(graph, side)
                if {number for _, number in named} != set(order):
                    raise ValueError("the signature does not fit its graph")
                return tuple(sorted(named, key=lambda port: order.index(port[1])))

            return Signature(table.SubgraphIndex(), ports("Inputs"), ports("Outputs"))

        tables = _tables(self._model, "SignatureDefs")
        return {_text(table.SignatureKey()): signature(table) for table in tables}

    def _subgraph(self, graph: Any) -> Subgraph:
        tables = _tables(graph, "Tensors")
        plain = tuple(map(self._tensor, tables))
        tensors = tuple(
            self._with_blocks(x, table, plain) for x, table in zip(plain, tables, strict=True)
        )
        codes = _tables(self._model, "OperatorCodes")

        def listed(table: Any, field: str) -> tuple[Tensor, ...]:
            return tuple(_item(tensors, number) for number in _numbers(table, field))

        def operator(table: Any) -> Operator:
            numbers = _numbers(table, "Inputs")
            inputs = tuple(None if n == _ABSENT else _item(tensors, n) for n in numbers)
            kind = self._kind(codes[table.OpcodeIndex()])
            return Operator(kind, inputs, listed(table, "Outputs"), self._options(table))

        operators = tuple(map(operator, _tables(graph, "Operators")))
        return Subgraph(tensors, listed(graph, "Inputs"), listed(graph, "Outputs"), operators)

    def _kind(self, code: Any) -> str:
        # Writers set the old one-byte field, the new field or both, so the larger one counts.
        # The generated accessor ignores the new field below 127.
        number = max(code.DeprecatedBuiltinCode(), _integer(code._tab, _BUILTIN_CODE_FIELD))
        name = _names(self._schema.BuiltinOperator).get(number, f"BUILTIN_{number}")
        return _text(code.CustomCode()) or name if name == "CUSTOM" else name

    def _tensor(self, table: Any) -> Tensor:
        name, shape = _text(table.Name()), _numbers(table, "Shape")
        kinds = _NEWER_TYPES | _names(self._schema.TensorType)
        kind = kinds.get(table.Type(), f"number {table.Type()}")
        if min(shape, default=0) < 0:
            raise ValueError("a size is negative")
        varying = frozenset(n for n, x in enumerate(_numbers(table, "ShapeSignature")) if x < 0)
        quantization = self._quantization(table.Quantization(), shape) if "INT" in kind else None
        # Only a state's type counts, and whether it is one: its buffer is not its first value.
        data = None if table.IsVariable() else self._data(table, kind, shape)
        return Tensor(name, kind, shape, varying, quantization, data, bool(table.IsVariable()))

    def _quantization(self, table: Any, shape: tuple[int, ...]) -> Quantization | None:
        scale = () if table is None or table.DetailsType() else _numbers(table, "Scale")
        if not any(scale):
            return None
        zero_point = _numbers(table, "ZeroPoint") or (0,)
        # Older converters give a bias the axis of its weights.
        axis = table.QuantizedDimension() if len(scale) > 1 and len(shape) > 1 else 0
        if len(scale) > 1 and len(scale) != _item(shape, axis):
            raise ValueError("the scales do not fit the shape")
        if not all(0 <= each < math.inf for each in scale):
            raise ValueError("a scale is not a positive number")
        return Quantization(scale, tuple(np.broadcast_to(zero_point, len(scale)).tolist()), axis)

    def _with_blocks(self, tensor: Tensor, table: Any, tensors: Sequence[Tensor]) -> Tensor:
        if (quantization := table.Quantization()) is None or not quantization.DetailsType():
            return tensor
        details = quantization.Details()
        kind, shape = quantization.DetailsType(), tensor.shape
        if kind not in (_BLOCKWISE, _MULTI_AXIS) or details is None or tensor.data is None:
            raise UnsupportedError(
                f"{self._label} quantizes {tensor.name!r} in a way of its own",
                "Quantize only constants by blocks, and all else by tensor.",
            )
        scales, zero_points, size = (_integer(details, field) for field in range(3))
        listed = _integers(details, _AXES_FIELD)
        if kind == _MULTI_AXIS:
            block = [1 if axis in listed else whole for axis, whole in enumerate(shape)]
            block[-1] = size or block[-1]
        else:
            block = listed or [*[1] * (tensor.rank - 1), size]
        if min(block) < 1:
            raise ValueError("a block is empty")
        grid = [-(-whole // part) for whole, part in zip(shape, block, strict=True)]
        # ONNX has blocks along one axis, so the numbers are repeated along the others.
        longest = max(range(tensor.rank), key=lambda axis: (block[axis], axis))

        def numbers(number: int, dtype: Any) -> Array:
            if (data := _item(tensors, number).data) is None:
                raise ValueError("the blocks have no numbers")
            data = data.astype(np.float32).astype(dtype).reshape(grid)
            for axis in set(range(tensor.rank)) - {longest}:
                data = data.take(np.arange(shape[axis]) // block[axis], axis)
            return data

        zero_point = None if zero_points == _ABSENT else numbers(zero_points, tensor.dtype)
        blocks = Blocks(longest, block[longest], numbers(scales, np.float32), zero_point)
        return replace(tensor, blocks=blocks)

    def _data(self, table: Any, kind: str, shape: tuple[int, ...]) -> Array | None:
        if not (number := table.Buffer()) or kind not in _NUMPY_TYPES:
            return None
        if number >= self._model.BuffersLength():
            raise IndexError(number)
        buffer, sparsity = self._model.Buffers(number), table.Sparsity()
        if buffer.Offset() > 1:
            raw = np.frombuffer(self._content, np.uint8, buffer.Size(), buffer.Offset())
        elif buffer.DataLength():
            raw = buffer.DataAsNumpy()
        elif sparsity is None and 0 not in shape:
            return None
        else:
            raw = np.zeros(0, np.uint8)
        places = None if sparsity is None else self._places(sparsity, shape, _text(table.Name()))
        count = math.prod(shape) if places is None else len(places)
        if bits := _PACKED_BITS.get(kind):
            # The first element has the lowest bits. Shifting up and then down extends the sign.
            raised = raw[:, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
            codes = raised.view(np.uint8 if kind == "UINT4" else np.int8) >> (8 - bits)
            raw = codes.ravel()[:count].astype(_NUMPY_TYPES[kind])
        data: Array = raw.view(_NUMPY_TYPES[kind]).reshape(count)
        if places is not None:
            stored, data = data, np.zeros(math.prod(shape), data.dtype)
            data[places] = stored
        return data.reshape(shape)

    def _places(self, sparsity: Any, shape: tuple[int, ...], name: str) -> Array:
        """Where the stored elements of a sparse tensor belong, in row-major order.

        They are the leaves of a tree with a level for each axis, and then for each axis of a block.
        """
        self._densified += 4 * math.prod(shape)
        limits.MADE_CONSTANTS.check(
            self._densified, f"with {name!r}, the sparse tensors would take"
        )
        order, blocked = _numbers(sparsity, "TraversalOrder"), _numbers(sparsity, "BlockMap")
        paths = np.zeros((len(shape), 1), np.int64)
        for axis, level in zip(order, _tables(sparsity, "DimMetadata"), strict=True):
            if level.Format():
                counts = np.diff(self._indices(level, "ArraySegments"))
                steps = self._indices(level, "ArrayIndices")
                if counts.sum() != len(steps):
                    raise ValueError("the segments do not fit the indices")
            else:
                counts = level.DenseSize()
                if counts * paths.shape[1] > math.prod(shape):
                    raise ValueError("a level is larger than the tensor")
                steps = np.tile(np.arange(counts), paths.shape[1])
            paths = paths.repeat(counts, axis=1)
            along = axis if axis < len(shape) else _item(blocked, axis - len(shape))
            paths[along] = paths[along] * level.DenseSize() + steps
        return np.asarray(np.ravel_multi_index(tuple(paths), shape))

    def _indices(self, level: Any, field: str) -> Array:
        vector = getattr(self._schema, _INDEX_VECTORS[getattr(level, f"{field}Type")()])()
        if (place := getattr(level, field)()) is None:
            raise ValueError("a sparse level has no indices")
        vector.Init(place.Bytes, place.Pos)
        return np.array(_numbers(vector, "Values"), np.int64)

    def _options(self, operator: Any) -> dict[str, Any]:
        if operator.CustomOptionsLength():
            return _custom_options(operator.CustomOptionsAsNumpy().tobytes())
        name = _names(self._schema.BuiltinOptions).get(operator.BuiltinOptionsType(), "NONE")
        if name == "NONE" or (place := operator.BuiltinOptions()) is None:
            return {}
        table = getattr(self._schema, name)()
        table.Init(place.Bytes, place.Pos)
        return {key: _field(table, field) for key, field in _fields(type(table)).items()}


def _custom_options(content: bytes) -> dict[str, Any]:
    """By custom they are a FlexBuffer map, but an operator may keep any bytes there."""
    from flatbuffers import flexbuffers

    with contextlib.suppress(*_DAMAGE, AssertionError, RecursionError):
        root = flexbuffers.GetRoot(content)
        if root.IsMap:
            options: dict[str, Any] = root.Value
            return options
    return {"custom_options": list(content)}


@functools.cache
def _names(enumeration: type) -> dict[int, str]:
    return {value: name for name, value in vars(enumeration).items() if not name.startswith("_")}


def _fields(table: type) -> dict[str, str]:
    """The accessors of a generated class, by the names that the schema gives its fields."""
    helper = re.compile(r"^(_|GetRootAs|Init$)|(Identifier|AsNumpy|Length|IsNone)$")
    accessors = [name for name in vars(table) if not helper.search(name)]
    return {re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower(): name for name in accessors}


def _field(table: Any, field: str) -> Any:
    if hasattr(table, f"{field}AsNumpy"):
        return _numbers(table, field)
    value = getattr(table, field)()
    return _text(value) if isinstance(value, bytes) else value


def _offset(table: Any, field: int) -> int:
    """Where a field lies in a raw table, or 0 if it is absent."""
    return int(table.Offset(4 + 2 * field))


def _integer(table: Any, field: int) -> int:
    offset = _offset(table, field)
    return int(struct.unpack_from("<i", table.Bytes, table.Pos + offset)[0]) if offset else 0


def _integers(table: Any, field: int) -> list[int]:
    if not (offset := _offset(table, field)):
        return []
    return list(
        struct.unpack_from(f"<{table.VectorLen(offset)}i", table.Bytes, table.Vector(offset))
    )


def _tables(table: Any, field: str) -> list[Any]:
    return [getattr(table, field)(n) for n in range(getattr(table, f"{field}Length")())]


def _numbers(table: Any, field: str) -> tuple[Any, ...]:
    if not getattr(table, f"{field}Length")():
        return ()
    return tuple(getattr(table, f"{field}AsNumpy")().tolist())


def _item(items: Sequence[Item], number: int) -> Item:
    if number < 0:
        raise IndexError(number)
    return items[number]


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")
