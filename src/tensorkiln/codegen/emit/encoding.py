"""Arrays as the generated code holds them: strings in structs, and types under 8 bits packed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array, DType, from_utf8, utf8


def is_encoded(dtype: DType) -> bool:
    """Whether an input or output differs from NumPy's array of it."""
    return dtype.is_string or dtype.is_packed


def encoded_bytes(count: int, dtype: DType) -> int:
    return -(-count * dtype.bits // 8)


def in_memory(array: Array, dtype: DType) -> Array:
    """The bytes of a buffer in the arena or among the weights, where nothing is packed."""
    if dtype.is_string:
        texts = map(utf8, array.flat)
        array = np.array([(len(text), text) for text in texts], _string_struct(dtype))
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def encode(array: Array, dtype: DType) -> Array:
    """The bytes of an input or output."""
    content = in_memory(array, dtype)
    if not dtype.is_packed:
        return content
    bits = np.unpackbits(content[:, None], axis=1, count=dtype.bits, bitorder="little")
    return np.packbits(bits, bitorder="little")


def decode(content: Array, dtype: DType, shape: Sequence[int]) -> Array:
    """The inverse of `encode`. There may be more bytes than the shape needs."""
    count = math.prod(shape)
    content = content[: encoded_bytes(count, dtype)]
    if dtype.is_string:
        structs = content.view(_string_struct(dtype)).tolist()
        texts = [from_utf8(text[:length]) for length, text in structs]
        return np.array(texts, object).reshape(shape)
    if dtype.is_packed:
        bits = np.unpackbits(content, count=count * dtype.bits, bitorder="little")
        content = np.packbits(bits.reshape(count, dtype.bits), axis=1, bitorder="little")
    return content.view(dtype.numpy).reshape(shape)


def _string_struct(dtype: DType) -> np.dtype[Any]:
    return np.dtype([("length", "<u4"), ("bytes", f"V{dtype.max_string}")])


def corner(buffer: Array, shape: Sequence[int]) -> Array:
    """The part of a state's buffer that holds a value of this shape."""
    place: tuple[Any, ...] = (*map(slice, shape), ...)
    return np.asarray(buffer[place])
