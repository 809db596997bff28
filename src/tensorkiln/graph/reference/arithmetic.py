"""Array routines that several operators share."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from tensorkiln.dtypes import Array

_HALVES = (np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))


class OutOfRangeError(Exception):
    """The data, not the model, is at fault. The message completes "the node was given ..."."""


def is_half(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype in _HALVES


def is_integer(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "iu" or (dtype.kind == "V" and "int" in dtype.name)


def numpy_type(code: int) -> np.dtype[Any]:
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))


def limits(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """The least and the greatest value of a type."""
    if is_integer(dtype):
        info = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
        return int(info.min), int(info.max)
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


def convert(x: Array, dtype: np.dtype[Any]) -> Array:
    """Change the type. From float to integer that truncates and saturates, and NaN gives 0."""
    x = np.asarray(x)
    if not is_integer(dtype) or is_integer(x.dtype) or x.dtype.kind == "b":
        return x.astype(dtype, copy=False)
    low, high = limits(dtype)
    wide = x.astype(np.float64)
    carrier = dtype if dtype.kind in "iu" else np.dtype(np.int8)
    result = np.where((wide > low) & (wide < high), wide, 0).astype(carrier)
    result[wide <= low] = low
    result[wide >= high] = high
    return result.astype(dtype, copy=False)


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"the axis {axis} is out of range for rank {rank}")
    return axis % rank


def integers(values: Any) -> list[int]:
    """An attribute or a small tensor as Python integers."""
    return [int(value) for value in np.ravel(values)]


def along(vector: Array, axis: int, rank: int) -> Array:
    """Shape a vector so that it broadcasts along one axis."""
    return vector.reshape(vector.size, *[1] * (rank - 1 - axis_of(axis, rank)))


def as_matrix(x: Array, axis: int) -> Array:
    if not -x.ndim <= axis <= x.ndim:
        raise ValueError(f"the axis {axis} is out of range for rank {x.ndim}")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def subscript(*parts: Any) -> Any:
    """An index of mixed parts, which NumPy's type stubs cannot follow through a `*`."""
    return parts


def check_range(values: Array, low: int, high: int, noun: str = "index") -> None:
    outside = values[(values < low) | (values > high)]
    if outside.size:
        raise OutOfRangeError(f"the {noun} {outside.flat[0]}, out of the range {low} to {high}")


def sigmoid(x: Array) -> Array:
    decayed = np.exp(-np.abs(x))
    result: Array = np.where(x >= 0, 1, decayed) / (1 + decayed)
    return result


def softmax(x: Array, axis: int = -1) -> Array:
    weights = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    total = weights.sum(axis, keepdims=True, dtype=np.float64)
    result: Array = weights / total.astype(weights.dtype)
    return result


def erf(x: Array) -> Array:
    """The C library's error function, in float64; NumPy has none."""
    values = map(math.erf, x.astype(np.float64).ravel().data)
    return np.fromiter(values, np.float64, x.size).reshape(x.shape)
