"""A C program that runs the model on stored inputs and checks the outputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.dtypes import FLOAT8E8M0, Array
from tensorkiln.emit.c_types import c_type
from tensorkiln.emit.encoding import encode, encoded_bytes
from tensorkiln.emit.folder import descriptions, write_texts
from tensorkiln.emit.manifest import Manifest, PortInfo
from tensorkiln.emit.narrow import FloatFormat
from tensorkiln.emit.rendering import render


def add_testbench(
    folder: Path,
    manifest: Manifest,
    inputs: Mapping[str, Array],
    outputs: Mapping[str, Array],
    limits: Mapping[str, float],
) -> Manifest:
    """`limits` holds the largest error allowed in each output."""
    name = manifest.name
    (folder / "testbench").mkdir(exist_ok=True)
    sizes: dict[int | str, int] = {}

    def store(port: PortInfo, array: Array) -> dict[str, Any]:
        dtype = port.element_type
        path = f"testbench/{name}_{port.c_name}.bin"
        content = encode(np.asarray(array, dtype.numpy), dtype).tobytes()
        (folder / path).write_bytes(content)
        sizes.update(zip(port.shape, array.shape, strict=True))
        rounded = dtype.is_narrow and not dtype.is_packed and dtype is not FLOAT8E8M0
        return {
            "path": path,
            "label": port.c_name,
            "kind": c_type(dtype),
            "count": array.size,
            "bytes": len(content),
            "room": encoded_bytes(port.capacity, dtype),
            "format": FloatFormat.of(dtype) if rounded else None,
            "limit": limits.get(port.name, 0.0),
        }

    given = [store(port, inputs[port.name]) for port in manifest.inputs]
    wanted = [store(port, outputs[port.name]) for port in manifest.outputs]
    arguments = ["arena", *["&context"] * bool(manifest.context), *["&dims"] * bool(manifest.dims)]
    arguments += [f"input[{number}]" for number in range(len(given))]
    arguments += [f"output[{number}]" for number in range(len(wanted))]
    source = f"testbench/{name}_testbench.c"
    text = render(
        "testbench.c",
        name,
        manifest=manifest,
        inputs=given,
        outputs=wanted,
        arguments=arguments,
        float_types=sorted({file["kind"] for file in wanted} & {"float", "double"}),
        given_dims=[sizes[dim.name] if dim.given else 0 for dim in manifest.dims],
        wanted_dims=[(dim.c_name, sizes[dim.name]) for dim in manifest.dims if not dim.given],
    )
    files = {*manifest.files, source, *(file["path"] for file in given + wanted)}
    manifest = dataclasses.replace(manifest, files=sorted(files))
    write_texts(folder, {source: text} | descriptions(manifest))
    return manifest
