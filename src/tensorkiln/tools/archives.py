"""Inputs and outputs as NumPy's files. Element `n` of a sequence is stored as `name[n]`."""

from __future__ import annotations

import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln import seals
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.files import replacing


def read_inputs(path: Path, types: Mapping[str, np.dtype[Any] | None]) -> dict[str, Any]:
    """The arrays by input name. For a model with one input, an unnamed array serves."""
    stored = _read(path)
    if len(types) == 1 and list(stored) == ["arr_0"]:
        stored = dict.fromkeys(types, stored["arr_0"])
    inputs: dict[str, Any] = {}
    elements: dict[str, dict[int, Array]] = {}
    for key, array in stored.items():
        match = re.fullmatch(r"(.*)\[(\d+)\]", key)
        if match and key not in types:
            elements.setdefault(match[1], {})[int(match[2])] = _typed(array, types.get(match[1]))
        else:
            inputs[key] = _typed(array, types.get(key))
    return inputs | {name: [x[n] for n in sorted(x)] for name, x in elements.items()}


def read_array(path: Path) -> Array:
    stored = _read(path)
    if len(stored) != 1:
        raise InputError(f"{path} must hold one array, not {len(stored)}", "Use numpy.save.")
    (array,) = stored.values()
    return _typed(array, None)


def _read(path: Path) -> dict[str, Array]:
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}", "Check the path.") from None
    try:
        with file, warnings.catch_warnings(action="ignore"):
            content = np.load(file, allow_pickle=False)
            stored = {"arr_0": content} if isinstance(content, np.ndarray) else dict(content)
        if not all(isinstance(array, np.ndarray) for array in stored.values()):
            raise ValueError
    except Exception:
        # NumPy passes on whatever its tokenizer, `zipfile` or a decompressor raises.
        raise InputError(
            f"{path} is not a NumPy file of plain arrays",
            "Write it with numpy.savez(path, name=array), with strings as dtype str.",
        ) from None
    return stored


def _typed(array: Array, wanted: np.dtype[Any] | None) -> Array:
    """NumPy's files hold strings at a fixed width, and types that it lacks as raw bytes."""
    if array.dtype.kind == "S":
        array = np.char.decode(array, errors="replace")
    if array.dtype.kind == "U":
        return array.astype(object)
    raw = array.dtype.kind == "V" and wanted is not None and wanted.isbuiltin != 1
    return array.view(wanted) if raw and wanted and wanted.itemsize == array.itemsize else array


def flattened(values: Mapping[str, Any]) -> dict[str, Array]:
    """Arrays alone: sequences are spread out, and absent optionals left out."""
    arrays = {}
    for name, value in values.items():
        if isinstance(value, list):
            arrays.update(flattened({f"{name}[{n}]": item for n, item in enumerate(value)}))
        elif value is not None:
            arrays[name] = np.asarray(value)
    return arrays


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    # `numpy.savez` takes names as keywords, where one such as "file" collides with its own.
    with replacing(path, seals.ZIP) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, _storable(array), allow_pickle=False)


def _storable(array: Array) -> Array:
    if array.dtype.hasobject:
        return array.astype(str)
    return array.view(f"V{array.itemsize}") if array.dtype.isbuiltin == 2 else array
