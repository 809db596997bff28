"""AIMET's encodings files, in the versions 0.6.1, 1.0.0 and 2.0.0.

Before 2.0.0, real = scale * (code + offset + zero_point_shift) with unsigned codes, and the axes of
the scales follow from the layer that reads the weights.
"""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import InputError, UnsupportedError
from tensorkiln.tools.quantize.encoding import INTEGER_TYPES, Encoding
from tensorkiln.tools.quantize.graphs import array_of, is_constant, kind_of, values_by_name
from tensorkiln.tools.quantize.qdq import Plan

VERSIONS = ("0.6.1", "1.0.0", "2.0.0")
_SECTIONS = ("activation_encodings", "param_encodings")

_TYPES = INTEGER_TYPES | {"int2": dtypes.INT2, "uint2": dtypes.UINT2}
_SIGNED = (dtypes.INT4, dtypes.INT8, dtypes.INT16, dtypes.INT32)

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
                f"version {version} cannot hold the blocks of {name!r}", "Use version 2.0.0."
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
    scale, offset = encoding.scale, encoding.dtype.lowest - encoding.zero_point
    if _is_listed_transposed(scale.ndim, encoding.axis):
        scale, offset = scale.T, offset.T
    return {
        "name": name,
        "enc_type": f"PER_{kind}",
        "dtype": "INT",
        "bw": encoding.dtype.bits,
        "is_sym": encoding.is_symmetric,
        "scale": scale.ravel().tolist(),
        "offset": np.ravel(offset).tolist(),
    } | ({"block_size": encoding.block_size} if encoding.block_size else {})


def _is_listed_transposed(rank: int, block_axis: int | None) -> bool:
    """Version 1.0.0 lists a matrix's blocks as [outputs, blocks], whichever way it is stored."""
    return rank == 2 and block_axis == 0


def _channel_entries(encoding: Encoding) -> list[_Entry]:
    shared = {
        "bitwidth": encoding.dtype.bits,
        "dtype": "int",
        "is_symmetric": str(encoding.is_symmetric),
    }
    columns = (*encoding.limits, encoding.scale, encoding.dtype.lowest - encoding.zero_point)
    rows = zip(*(np.ravel(column).tolist() for column in columns), strict=True)
    return [shared | dict(zip(("min", "max", "scale", "offset"), x, strict=True)) for x in rows]


def read(path: Path, graph: ir.Graph, note: Callable[[str], None]) -> Plan:
    """The integer encodings that the file gives the graph's tensors."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}", "Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON, as AIMET's encodings are: {error}") from None
    values, plan, unknown = values_by_name(graph), Plan(), []
    place = "its list of encodings"
    try:
        for name, entry in _entries(content):
            place = f"the encoding of {name!r}"
            if name not in values:
                unknown.append(name)
            elif "float" not in str(entry.get("output_dtype", entry.get("dtype"))).lower():
                _add(plan, name, values[name], _encoding(entry, values[name]))
    except KeyError as error:
        raise InputError(f"in {path}, {place} has no field {error}") from None
    except (TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
        raise InputError(f"in {path}, {place} is not valid: {error}") from None
    example = f", such as {unknown[0]!r}" if unknown else ""
    if not plan.encodings:
        raise InputError(
            f"{path} has no integer encoding for a tensor of this model; {len(unknown)} are for "
            f"others{example}",
            "Give the model that was exported with it.",
        )
    if unknown:
        note(f"{len(unknown)} encodings are for tensors that the model does not have{example}")
    return plan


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


def _encoding(entry: _Entry, value: ir.Value) -> Encoding:
    """The grid as the file states it. Its zero points are floats, and may lie between codes."""
    if "per_block_int_scale" in entry:
        raise ValueError("blocks with integer scales (LPBQ) are not supported")
    block = entry.get("block_size") or 0
    if not isinstance(block, int) or not 0 <= block < 1 << 31:
        raise ValueError(f"the block size is {block!r}")
    states_axis = "output_dtype" in entry
    if states_axis:
        dtype, scale = _type_named(entry["output_dtype"]), np.array(entry["y_scale"], np.float64)
        zero = np.array(entry.get("y_zero_point") or 0, np.float64)
    else:
        dtype = _type_named(f"{'int' if entry['is_sym'] else 'uint'}{entry['bw']}")
        scale = np.array(entry["scale"], np.float64)
        shift = np.array(entry.get("zero_point_shift") or 0, np.float64)
        zero = dtype.lowest - np.array(entry["offset"], np.float64) - shift
    with np.errstate(over="ignore"):
        scale, zero = np.broadcast_arrays(scale.astype(np.float32), zero)
    if not scale.size or not (np.isfinite(scale) & (scale > 0)).all():
        raise ValueError("scales must be positive numbers")
    if not np.array_equal(zero, (np.rint(2 * zero) / 2).clip(dtype.lowest, dtype.highest)):
        raise ValueError(f"zero points must be values of {dtype}, or halfway between two")
    if dtype.bits == 32 and (not is_constant(value) or zero.any()):
        raise ValueError("only symmetric constants can have 32 bits")
    if scale.size == 1:
        return Encoding(dtype, scale.reshape(()), zero.reshape(()))
    if not is_constant(value):
        raise ValueError("an activation must have one scale")
    shape = array_of(value).shape
    if states_axis:
        axis = range(len(shape))[entry.get("axis", 1)]
        scale, zero = (_stated_shape(each, shape, axis, block) for each in (scale, zero))
    else:
        channels, inputs = _weight_axes(value) or _only_fitting_axes(shape, scale.size, block)
        axis = inputs if block else channels
        scale, zero = (_from_list(each, shape, axis, block, channels) for each in (scale, zero))
    return Encoding(dtype, scale, zero, axis, block)


def _add(plan: Plan, name: str, value: ir.Value, stated: Encoding) -> None:
    whole = stated.zero_point.astype(np.int64)
    if stated.dtype.name in INTEGER_TYPES and np.array_equal(whole, stated.zero_point):
        plan.encodings[name] = dataclasses.replace(stated, zero_point=whole)
        return
    if not is_constant(value):
        raise ValueError("only constants can have 2 bits or a shifted zero point")
    # scale * (code - zero) = scale / 2 * (2 * code - 2 * zero), which a wider type holds exactly.
    weights = array_of(value)
    if np.isnan(weights).any():
        raise ValueError("the tensor holds NaN, which no code stands for")
    scale, zero = stated.spread(weights.shape)
    steps = np.rint(weights / scale + zero).clip(stated.dtype.lowest, stated.dtype.highest) - zero
    plan.constants[name] = np.asarray(steps * scale, np.float32)
    dtype = next(each for each in _SIGNED if 2 * np.abs(steps).max(initial=0) <= each.highest)
    half = np.asarray(stated.scale / 2)
    plan.encodings[name] = Encoding(dtype, half, whole * 0, stated.axis, stated.block_size)


def _type_named(name: str) -> DType:
    if name not in _TYPES:
        raise ValueError(f"its type is {name}, and not one of {', '.join(_TYPES)}")
    return _TYPES[name]


def _weight_axes(value: ir.Value) -> tuple[int, int] | None:
    """The axes along the outputs and the inputs of the first layer that has these weights."""
    rank = len(array_of(value).shape)
    pending = [(value, tuple(range(rank)))] if rank > 1 else []
    for source, axes in pending:
        for node, position in source.uses():
            match kind_of(node), position:
                case "Identity", 0:
                    pending.append((node.outputs[0], axes))
                case "Transpose", 0:
                    order = node.attributes.get_ints("perm") or range(rank)[::-1]
                    pending.append((node.outputs[0], tuple(axes[each] for each in order)))
                case ("Conv", 1) | ("Gather", 0):
                    return axes[0], axes[1]
                case "Gemm", 1 if node.attributes.get_int("transB"):
                    return axes[0], axes[1]
                case "ConvTranspose", 1:
                    return axes[1], axes[0]
                case "MatMul" | "Gemm", 1:
                    return axes[-1], axes[-2]
    return None


def _only_fitting_axes(shape: tuple[int, ...], count: int, block: int) -> tuple[int, int]:
    if len(shape) > 1 and (block or shape.count(count) > 1):
        raise ValueError(
            f"no layer shows along which axis of {list(shape)} its scales lie. Export version "
            "2.0.0, which states the axis."
        )
    axis = shape.index(count) if count in shape else 0
    return axis, axis


def _from_list(
    values: Array, shape: tuple[int, ...], axis: int, block: int, channel_axis: int
) -> Array:
    """In QuantizeLinear's shape. A block spans all but the channels, such as a kernel's taps."""
    sizes = _scale_shape(shape, axis, block)
    listed = [size if n in (axis, channel_axis) else 1 for n, size in enumerate(sizes)]
    if block and values.size == math.prod(listed):
        is_transposed = _is_listed_transposed(len(shape), axis)
        values = values.reshape(listed, order="F" if is_transposed else "C")
    return _stated_shape(values, shape, axis, block)


def _stated_shape(values: Array, shape: tuple[int, ...], axis: int, block: int) -> Array:
    """In QuantizeLinear's shape. Blocks may have size 1 on the axes that they span."""
    sizes = _scale_shape(shape, axis, block)
    if block and values.ndim == len(sizes) and values.shape[axis] == sizes[axis]:
        return np.broadcast_to(values, sizes)
    if values.size == math.prod(sizes) and (values.ndim == 1 or not block):
        return values.reshape(sizes)
    raise ValueError(f"its {values.size} scales do not fit axis {axis} of the shape {list(shape)}")


def _scale_shape(shape: tuple[int, ...], axis: int, block: int) -> list[int]:
    if not block:
        return [shape[axis]]
    return [-(-size // block) if n == axis else size for n, size in enumerate(shape)]
