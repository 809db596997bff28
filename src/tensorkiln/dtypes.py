"""Element types."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tensorkiln.errors import UnsupportedError

Array: TypeAlias = NDArray[Any]


@dataclass(frozen=True, eq=False)
class DType:
    name: str
    kind: Literal["bool", "int", "uint", "float", "index", "string"]
    bits: int
    numpy: np.dtype[Any]
    onnx: int

    def __repr__(self) -> str:
        return self.name

    @property
    def size(self) -> int:
        """The bytes that an element takes in the arena."""
        return self.numpy.itemsize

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
    ALL[name] = DType(name, kind, bits, np.dtype(getattr(ml_dtypes, name, name)), onnx)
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

# Sizes and positions: mathematical integers that never wrap, so algebra holds for them.
INDEX = DType("index", "index", 64, np.dtype(np.int64), 7)


def dtype_of(description: DType | str | np.dtype[Any] | type) -> DType:
    if isinstance(description, DType):
        return description
    name = description if isinstance(description, str) else np.dtype(description).name
    if name not in ALL:
        raise UnsupportedError(f"the element type {name} is not supported")
    return ALL[name]


def from_onnx(code: int) -> DType:
    for dtype in ALL.values():
        if dtype.onnx == code:
            return dtype
    from onnx import TensorProto

    known = code in TensorProto.DataType.values()
    name = TensorProto.DataType.Name(code).lower() if known else f"number {code}"
    raise UnsupportedError(f"the element type {name} is not supported")
