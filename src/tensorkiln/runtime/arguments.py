"""Checking what a caller passes against a compiled model's interface."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from tensorkiln.codegen.emit.manifest import DimInfo, PortInfo
from tensorkiln.dtypes import Array, as_strings
from tensorkiln.errors import Bound, InputError, ModelError


def check_names(given: Collection[str], ports: Sequence[PortInfo]) -> None:
    names = [port.name for port in ports]
    takes = f"The model takes {', '.join(map(repr, names)) or 'no inputs'}."
    if unknown := [name for name in given if name not in names]:
        raise InputError(f"there is no input {unknown[0]!r}", takes)
    if missing := [name for name in names if name not in given]:
        raise InputError(f"the input {missing[0]!r} is missing", takes)


def as_array(value: Any, port: PortInfo) -> Array:
    """An array must have the input's type. Python numbers and lists are converted to it."""
    if port.max_string:
        return _as_strings(value, port)
    wanted = port.model_type.numpy
    try:
        array = np.asarray(value)
    except ValueError:
        raise InputError(f"the input {port.name!r} is ragged; give it as an array") from None
    if array.dtype != wanted:
        untyped = isinstance(value, list | tuple | int | float) and array.dtype.kind in "biuf"
        same = array.dtype.newbyteorder("=") == wanted
        if not same and not (
            untyped and (port.element_type.is_float or _converts_exactly(array, wanted))
        ):
            raise InputError(
                f"the input {port.name!r} must be {port.model_type}, not {array.dtype}",
                f"Convert it with .astype({port.model_type.name!r}).",
            )
    return np.require(array, wanted, ["C_CONTIGUOUS", "ALIGNED"])


def as_tensors(value: Any, port: PortInfo) -> list[Array] | None:
    """What a sequence or an optional holds, or None if it is absent."""
    held = port.container
    assert held is not None
    if value is None and held.optional:
        return None
    if held.sequence and not isinstance(value, list | tuple):
        raise InputError(f"the input {port.name!r} is a sequence; give it as a list of arrays")
    tensors = [as_array(item, port) for item in (value if held.sequence else [value])]
    if len(tensors) > held.max_count:
        raise InputError(
            f"the input {port.name!r} has {len(tensors)} tensors, and there is room for "
            f"{held.max_count}",
            f"Compile with --max-sequence {len(tensors)} (max_sequence=).",
            bounds=[Bound.SEQUENCE],
        )
    ranges = list(zip(held.min_shape, map(int, port.shape), strict=True))
    for shape in (tensor.shape for tensor in tensors):
        pairs = zip(shape, ranges, strict=False)
        if len(shape) != len(ranges) or not all(lo <= size <= hi for size, (lo, hi) in pairs):
            wanted = ", ".join(str(lo) if lo == hi else f"{lo}..{hi}" for lo, hi in ranges)
            raise InputError(
                f"the input {port.name!r} must hold tensors of shape [{wanted}], not {list(shape)}",
                "Compile for that shape with --shape or --dim.",
            )
    return tensors


def _as_strings(value: Any, port: PortInfo) -> Array:
    array = np.asarray(value, object)
    if not all(isinstance(item, str | bytes) for item in array.flat):
        raise InputError(f"the input {port.name!r} must be an array of strings")
    try:
        return as_strings(array, port.element_type)
    except ModelError as error:
        cause = f"in the input {port.name!r}, {error.cause}"
        raise InputError(cause, error.remedy, bounds=error.bounds) from None
    except UnicodeError as error:
        raise InputError(f"in the input {port.name!r}, {error}") from None


def _converts_exactly(array: Array, dtype: np.dtype[Any]) -> bool:
    with np.errstate(invalid="ignore"):
        return bool(np.array_equal(array.astype(dtype), array))


def bind_sizes(
    shape: tuple[int, ...], port: PortInfo, dims: dict[str, DimInfo], sizes: dict[str, int]
) -> None:
    """Check an input's shape, and record its varying sizes in `sizes`."""
    if len(shape) != len(port.shape):
        raise _wrong_shape(shape, port)
    for name, size in zip(port.shape, shape, strict=True):
        if not isinstance(name, str):
            if name != size:
                raise _wrong_shape(shape, port)
        else:
            dim = dims[name]
            if not dim.min <= size <= dim.max:
                raise InputError(
                    f"{name} is {size} in the input {port.name!r}, but this build takes "
                    f"{dim.min}..{dim.max}",
                    "Compile with a wider range.",
                )
            if sizes.setdefault(name, size) != size:
                raise InputError(
                    f"{name} is {size} in the input {port.name!r}, but {sizes[name]} in an "
                    "earlier one",
                    "They must agree.",
                )


def _wrong_shape(shape: tuple[int, ...], port: PortInfo) -> InputError:
    wanted = ", ".join(map(str, port.shape))
    return InputError(
        f"the input {port.name!r} must have shape [{wanted}], not {list(shape)}",
        "Reshape it, or compile for that shape with --shape or --dim.",
    )
