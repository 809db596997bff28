"""AIMET's encodings files, in the versions 0.6.1, 1.0.0 and 2.0.0.

Before 2.0.0, real = scale * (code + offset) with unsigned codes, and no axis is stated.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import InputError, UnsupportedError
from tensorkiln.tools.quantize.encoding import INTEGER_TYPES, Encoding
from tensorkiln.tools.quantize.graphs import array_of, is_constant, values_by_name
from tensorkiln.tools.quantize.layers import Layer

VERSIONS = ("0.6.1", "1.0.0", "2.0.0")
_SECTIONS = ("activation_encodings", "param_encodings")

_Entry: TypeAlias = dict[str, Any]


def check_version(version: str) -> None:
    if version not in VERSIONS:
        raise InputError(f"encodings have the versions {', '.join(VERSIONS)}, not {version!r}")


def document(encodings: Mapping[str, Encoding], graph: ir.Graph, version: str) -> dict[str, Any]:
    """The content of a file that describes the float `graph`."""
    check_version(version)
    if version == "2.0.0":
        return {"version": version, "encodings": [_entry(*each) for each in encodings.items()]}
    sections: dict[str, Any] = {key: [] if version == "1.0.0" else {} for key in _SECTIONS}
    for name, encoding in encodings.items():
        section = sections[_SECTIONS[name in graph.initializers]]
        if encoding.block_size and (version == "0.6.1" or max(encoding.scale.shape[2:] or [1]) > 1):
            raise UnsupportedError(
                f"version {version} cannot hold the blocks of {name!r}. Use version 2.0.0."
            )
        if version == "1.0.0":
            section.append(_offset_entry(name, encoding))
        else:
            section[name] = _channel_entries(encoding)
    return {"version": version, **sections}


def _entry(name: str, encoding: Encoding) -> _Entry:
    entry = {"name": name, "output_dtype": encoding.dtype.name, "y_scale": encoding.scale.tolist()}
    if encoding.zero_point.any():
        entry["y_zero_point"] = encoding.zero_point.tolist()
    if encoding.axis is not None:
        entry["axis"] = encoding.axis
    return entry | ({"block_size": encoding.block_size} if encoding.block_size else {})


def _offset_entry(name: str, encoding: Encoding) -> _Entry:
    kind = "BLOCK" if encoding.block_size else "TENSOR" if encoding.axis is None else "CHANNEL"
    return {
        "name": name,
        "enc_type": f"PER_{kind}",
        "dtype": "INT",
        "bw": encoding.dtype.bits,
        "is_sym": encoding.is_symmetric,
        "scale": encoding.scale.ravel().tolist(),
        "offset": np.ravel(encoding.dtype.lowest - encoding.zero_point).tolist(),
    } | ({"block_size": encoding.block_size} if encoding.block_size else {})


def _channel_entries(encoding: Encoding) -> list[_Entry]:
    shared = {
        "bitwidth": encoding.dtype.bits,
        "dtype": "int",
        "is_symmetric": str(encoding.is_symmetric),
    }
    columns = (*encoding.limits, encoding.scale, encoding.dtype.lowest - encoding.zero_point)
    rows = zip(*(np.ravel(column).tolist() for column in columns), strict=True)
    return [shared | dict(zip(("min", "max", "scale", "offset"), x, strict=True)) for x in rows]


def read(path: Path, graph: ir.Graph, note: Callable[[str], None]) -> dict[str, Encoding]:
    """The integer encodings that the file gives the graph's tensors."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON, as AIMET's encodings are: {error}") from None
    values, encodings, unknown = values_by_name(graph), {}, []
    place = "its list of encodings"
    try:
        for name, entry in _entries(content):
            place = f"the encoding of {name!r}"
            if name not in values:
                unknown.append(name)
            elif (encoding := _encoding(entry, values[name])) is not None:
                encodings[name] = encoding
    except KeyError as error:
        raise InputError(f"in {path}, {place} has no field {error}") from None
    except (TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
        raise InputError(f"in {path}, {place} is not valid: {error}") from None
    example = f", such as {unknown[0]!r}" if unknown else ""
    if not encodings:
        raise InputError(
            f"{path} has no integer encoding for a tensor of this model; {len(unknown)} are for "
            f"others{example}. Give the model that was exported with it."
        )
    if unknown:
        note(f"{len(unknown)} encodings are for tensors that the model does not have{example}")
    return encodings


def _entries(content: Any) -> Iterator[tuple[str, _Entry]]:
    """Entries in the form of 1.0.0 or 2.0.0. Later releases mix the lists and the forms."""
    version = str(content.get("version", "0.6.1"))
    if version.partition(".")[0] not in ("0", "1", "2"):
        raise ValueError(f"the version is {version}, and only {', '.join(VERSIONS)} are known")
    for key in ("encodings",) if "encodings" in content else _SECTIONS:
        section = content[key]
        if isinstance(section, dict):
            yield from ((name, _joined(channels)) for name, channels in section.items())
        else:
            yield from ((entry["name"], entry) for entry in section)


def _joined(channels: list[_Entry]) -> _Entry:
    first = channels[0]
    if (dtype := first.get("dtype", "int")) != "int":
        return {"dtype": dtype}
    steps = 2.0 ** first["bitwidth"] - 1
    scales = [x["scale"] if "scale" in x else (x["max"] - x["min"]) / steps for x in channels]
    offsets = [
        x["offset"] if "offset" in x else round(x["min"] / (scale or 1))
        for x, scale in zip(channels, scales, strict=True)
    ]
    is_symmetric = str(first.get("is_symmetric")) == "True"
    return {"bw": first["bitwidth"], "is_sym": is_symmetric, "scale": scales, "offset": offsets}


def _encoding(entry: _Entry, value: ir.Value) -> Encoding | None:
    """None for a tensor that stays in float."""
    if "float" in str(entry.get("output_dtype", entry.get("dtype"))).lower():
        return None
    if "per_block_int_scale" in entry:
        raise ValueError("blocks with integer scales (LPBQ) are not supported")
    shape = array_of(value).shape if is_constant(value) else None
    block = entry.get("block_size") or 0
    if not isinstance(block, int) or not 0 <= block < 1 << 31:
        raise ValueError(f"the block size is {block!r}")
    if "output_dtype" in entry:
        dtype, scale = _type_named(entry["output_dtype"]), np.array(entry["y_scale"], np.float64)
        zero = np.array(entry.get("y_zero_point") or 0, np.float64)
        axis = entry.get("axis", 1)
    else:
        dtype = _type_named(f"{'int' if entry['is_sym'] else 'uint'}{entry['bw']}")
        scale = np.array(entry["scale"], np.float64)
        zero = dtype.lowest - np.array(entry["offset"], np.float64)
        axis = _implied_axis(value, scale.size, block)
    with np.errstate(over="ignore"):
        scale, zero = np.broadcast_arrays(scale.astype(np.float32), zero)
    if not scale.size or not (np.isfinite(scale) & (scale > 0)).all():
        raise ValueError("scales must be positive numbers")
    if not np.array_equal(zero, np.rint(zero).clip(dtype.lowest, dtype.highest)):
        raise ValueError(f"zero points must be values of {dtype}")
    if dtype.bits == 32 and (shape is None or zero.any()):
        raise ValueError("only symmetric constants can have 32 bits")
    zero = zero.astype(np.int64)
    if scale.size == 1:
        return Encoding(dtype, scale.reshape(()), zero.reshape(()))
    if shape is None:
        raise ValueError("an activation must have one scale")
    axis = range(len(shape))[axis]
    scale, zero = (_shaped(each, shape, axis, block) for each in (scale, zero))
    return Encoding(dtype, scale, zero, axis, block)


def _type_named(name: str) -> DType:
    if name not in INTEGER_TYPES:
        raise ValueError(f"its type is {name}, and not one of {', '.join(INTEGER_TYPES)}")
    return INTEGER_TYPES[name]


def _implied_axis(value: ir.Value, count: int, block: int) -> int:
    for layer in map(Layer.of, value.consumers()):
        if layer is not None and layer.weights is value:
            return layer.input_axis if block else layer.channel_axis
    shape = array_of(value).shape if is_constant(value) else ()
    return shape.index(count) if count in shape and not block else int(block > 0)


def _shaped(values: Array, shape: tuple[int, ...], axis: int, block: int) -> Array:
    """In QuantizeLinear's shape. AIMET's blocks span all the taps of a convolution."""
    blocks = [-(-size // block) if block and n == axis else size for n, size in enumerate(shape)]
    across_taps = blocks[:2] + [1] * (len(shape) - 2)
    for candidate in (blocks, across_taps) if block else ([shape[axis]],):
        if values.size == np.prod(candidate):
            return np.broadcast_to(values.reshape(candidate), blocks if block else candidate)
    raise ValueError(f"its {values.size} scales do not fit axis {axis} of the shape {list(shape)}")
