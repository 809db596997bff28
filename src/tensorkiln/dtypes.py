"""Element types."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorkiln.errors import Bound, ModelError, UnsupportedError

Array: TypeAlias = NDArray[Any]

DEFAULT_MAX_STRING = 64
_LARGEST_MAX_STRING = 4096
_LENGTH_BYTES = 4


@dataclass(frozen=True, eq=False)
class DType:
    name: str
    kind: Literal["bool", "int", "uint", "float", "index", "string"]
    bits: int
    onnx: int

    def __repr__(self) -> str:
        return self.name

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        """A model's wheel needs ml_dtypes only for a type that NumPy lacks."""
        if self.needs_ml_dtypes:
            import ml_dtypes

            scalar: type[np.generic] = getattr(ml_dtypes, self.name)
            return np.dtype(scalar)
        return np.dtype({"index": "int64", "string": "object"}.get(self.name, self.name))

    @property
    def needs_ml_dtypes(self) -> bool:
        return self.is_narrow and self.name != "float16"

    @property
    def size(self) -> int:
        """The bytes that an element takes in the arena."""
        return -(-self.bits // 8)

    @property
    def is_narrow(self) -> bool:
        """Whether C has no arithmetic for it, so that it is only stored, moved and converted."""
        return self.bits < (32 if self.is_float else 8)

    @property
    def wide(self) -> DType:
        """The type in which it is computed."""
        if not self.is_narrow:
            return self
        return FLOAT32 if self.is_float else ALL[f"{self.kind}8"]

    @property
    def carrier(self) -> DType:
        """The unsigned type that holds its bit pattern."""
        return ALL[f"uint{8 * self.size}"]

    @property
    def is_packed(self) -> bool:
        """Whether elements share bytes in inputs and outputs. In the arena they never do."""
        return self.bits < 8

    @property
    def is_string(self) -> bool:
        return self.kind == "string"

    @property
    def max_string(self) -> int:
        """The most bytes that a string of this type has; 0 for a number."""
        return self.size - _LENGTH_BYTES if self.is_string else 0

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def lowest(self) -> int | float:
        if self.is_float:
            return -np.inf
        return 0 if self.kind in ("uint", "bool") else -(1 << (self.bits - 1))

    @property
    def highest(self) -> int | float:
        if self.is_float:
            return np.inf
        if self.kind == "bool":
            return 1
        return (1 << (self.bits if self.kind == "uint" else self.bits - 1)) - 1


ALL: dict[str, DType] = {}


def _define(name: str, kind: Any, bits: int, onnx: int) -> DType:
    ALL[name] = DType(name, kind, bits, onnx)
    return ALL[name]


BOOL = _define("bool", "bool", 8, 9)
INT8 = _define("int8", "int", 8, 3)
INT16 = _define("int16", "int", 16, 5)
INT32 = _define("int32", "int", 32, 6)
INT64 = _define("int64", "int", 64, 7)
UINT8 = _define("uint8", "uint", 8, 2)
UINT16 = _define("uint16", "uint", 16, 4)
UINT32 = _define("uint32", "uint", 32, 12)
UINT64 = _define("uint64", "uint", 64, 13)
FLOAT32 = _define("float32", "float", 32, 1)
FLOAT64 = _define("float64", "float", 64, 11)
FLOAT16 = _define("float16", "float", 16, 10)
BFLOAT16 = _define("bfloat16", "float", 16, 16)
FLOAT8E4M3FN = _define("float8_e4m3fn", "float", 8, 17)
FLOAT8E4M3FNUZ = _define("float8_e4m3fnuz", "float", 8, 18)
FLOAT8E5M2 = _define("float8_e5m2", "float", 8, 19)
FLOAT8E5M2FNUZ = _define("float8_e5m2fnuz", "float", 8, 20)
FLOAT8E8M0 = _define("float8_e8m0fnu", "float", 8, 24)
FLOAT6E2M3 = _define("float6_e2m3fn", "float", 6, 27)
FLOAT6E3M2 = _define("float6_e3m2fn", "float", 6, 28)
FLOAT4E2M1 = _define("float4_e2m1fn", "float", 4, 23)
INT4 = _define("int4", "int", 4, 22)
UINT4 = _define("uint4", "uint", 4, 21)
INT2 = _define("int2", "int", 2, 26)
UINT2 = _define("uint2", "uint", 2, 25)

# Sizes and positions: mathematical integers that never wrap, so algebra holds for them.
INDEX = DType("index", "index", 64, 7)

_max_string: ContextVar[int] = ContextVar("max_string", default=DEFAULT_MAX_STRING)


@contextmanager
def strings_of(max_string: int | None) -> Iterator[None]:
    """Set the capacity that `string()` has while a model is lowered."""
    capacity = DEFAULT_MAX_STRING if max_string is None else max_string
    if not isinstance(capacity, int) or not 1 <= capacity <= _LARGEST_MAX_STRING:
        raise ModelError(f"max_string must be from 1 to {_LARGEST_MAX_STRING}, not {capacity!r}")
    token = _max_string.set(capacity)
    try:
        yield
    finally:
        _max_string.reset(token)


def string(max_string: int = 0) -> DType:
    """A length and room for UTF-8 bytes, rounded up so that the struct has no padding."""
    return _string(1 + -(-(max_string or _max_string.get()) // _LENGTH_BYTES))


@functools.cache
def _string(words: int) -> DType:
    return DType("string", "string", 8 * _LENGTH_BYTES * words, 8)


def is_float(dtype: np.dtype[Any]) -> bool:
    """NumPy's `kind` does not say so for the narrow types."""
    return "float" in dtype.name


def type_info(dtype: np.dtype[Any]) -> Any:
    """`np.finfo` or `np.iinfo`, for the narrow types too."""
    import ml_dtypes

    describe: Any = ml_dtypes.finfo if is_float(dtype) else ml_dtypes.iinfo
    return describe(dtype)


def utf8(text: str | bytes) -> bytes:
    return text if isinstance(text, bytes) else text.encode(errors="surrogateescape")


def from_utf8(text: str | bytes) -> str:
    """Bytes that are no UTF-8 survive the way there and back."""
    return text.decode(errors="surrogateescape") if isinstance(text, bytes) else str(text)


def as_strings(array: Array, dtype: DType) -> Array:
    """An array of `str` objects, each of which fits the type."""
    texts = [from_utf8(item) for item in array.flat]
    longest = max((len(utf8(text)) for text in texts), default=0)
    if longest > dtype.max_string:
        raise ModelError(
            f"a string has {longest} bytes, and there is room for {dtype.max_string}",
            f"Compile with --max-string {longest} (max_string={longest}).",
            bounds=[Bound.STRING],
        )
    return np.array(texts, object).reshape(array.shape)


def dtype_of(description: DType | str | np.dtype[Any] | type) -> DType:
    if isinstance(description, DType):
        return description
    name = description if isinstance(description, str) else np.dtype(description).name
    if name in ("string", "object") or name.startswith(("str", "bytes")):
        return string()
    if name not in ALL:
        raise UnsupportedError(f"the element type {name} is not supported")
    return ALL[name]


def from_onnx(code: int) -> DType:
    for dtype in (*ALL.values(), string()):
        if dtype.onnx == code:
            return dtype
    from onnx import TensorProto

    known = code in TensorProto.DataType.values()
    name = TensorProto.DataType.Name(code).lower() if known else f"number {code}"
    raise UnsupportedError(f"the element type {name} is not supported")
