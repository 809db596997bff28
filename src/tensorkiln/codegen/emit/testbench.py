"""A C program that runs the model on stored inputs and checks the outputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.codegen.emit import containers
from tensorkiln.codegen.emit.c_types import c_type
from tensorkiln.codegen.emit.encoding import corner, encode, encoded_bytes
from tensorkiln.codegen.emit.folder import descriptions, write_texts
from tensorkiln.codegen.emit.manifest import Manifest, PortInfo
from tensorkiln.codegen.emit.rendering import render
from tensorkiln.dtypes import FLOAT8E8M0
from tensorkiln.te.narrow import FloatFormat


def add_testbench(
    folder: Path,
    manifest: Manifest,
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    limits: Mapping[str, float],
) -> Manifest:
    """`limits` holds the largest error allowed in each output.

    A state starts from its value in `inputs`, and must end as its output in `outputs`.
    """
    name = manifest.name
    (folder / "testbench").mkdir(exist_ok=True)
    sizes: dict[int | str, int] = {}

    next_sizes: dict[int | str, int] = {}

    def store(port: PortInfo, value: Any, suffix: str = "") -> dict[str, Any]:
        dtype, offset = port.element_type, 0
        if port.container:
            tensors = value if port.container.sequence or value is None else [value]
            struct = containers.pack(tensors and [np.asarray(x) for x in tensors], port)
            content, count, room = struct.tobytes(), port.capacity, struct.nbytes
            offset = struct["data"].ctypes.data - struct.ctypes.data
        else:
            array = np.asarray(value, dtype.numpy)
            content, count = encode(array, dtype).tobytes(), array.size
            room = encoded_bytes(port.capacity, dtype)
            sizes.update(() if port.source else zip(port.shape, array.shape, strict=True))
        path = f"testbench/{name}_{port.c_name}{suffix}.bin"
        (folder / path).write_bytes(content)
        rounded = dtype.is_narrow and not dtype.is_packed and dtype is not FLOAT8E8M0
        limit = limits.get(port.source or port.name, 0.0)
        return {
            "path": path,
            "label": port.c_name,
            "kind": c_type(dtype),
            "count": count,
            "offset": offset,
            "bytes": len(content),
            "room": room,
            "format": FloatFormat.of(dtype) if rounded else None,
            "limit": limit,
            "inexact": not dtype.is_narrow and (dtype.is_float or (dtype.is_integer and limit > 0)),
        }

    given = [store(port, inputs[port.name]) for port in manifest.inputs]
    wanted = [store(port, outputs[port.name]) for port in manifest.outputs]
    for port in manifest.states:
        buffer = np.zeros(manifest.largest_shape(port), port.element_type.numpy)
        before, after = np.asarray(inputs[port.name]), np.asarray(outputs[port.source])
        corner(buffer, before.shape)[...] = before
        start = store(port, buffer)
        corner(buffer, after.shape)[...] = after
        wanted.append(store(port, buffer, ".next") | {"start": start["path"]})
        sizes.update(zip(port.shape, before.shape, strict=True))
        next_sizes.update(zip(port.shape, after.shape, strict=True))
    results = [f"output[{number}]" for number in range(len(wanted))]
    arguments = ["arena", *["&context"] * bool(manifest.context), *["&dims"] * bool(manifest.dims)]
    arguments += results[len(manifest.outputs) :]
    arguments += [f"input[{number}]" for number in range(len(given))]
    arguments += results[: len(manifest.outputs)]
    ends = sizes | next_sizes
    source = f"testbench/{name}_testbench.c"
    text = render(
        "testbench.c",
        name,
        manifest=manifest,
        inputs=given,
        outputs=wanted,
        arguments=arguments,
        inexact_types=sorted({file["kind"] for file in wanted if file["inexact"]}),
        given_dims=[sizes[dim.name] if dim.given else 0 for dim in manifest.dims],
        wanted_dims=[(x.c_name, ends[x.name]) for x in manifest.dims if x.updated or not x.given],
    )
    files = {*manifest.files, source, *(file["path"] for file in given + wanted)}
    files.update(file["start"] for file in wanted if "start" in file)
    manifest = dataclasses.replace(manifest, files=sorted(files))
    write_texts(folder, {source: text} | descriptions(manifest))
    return manifest
