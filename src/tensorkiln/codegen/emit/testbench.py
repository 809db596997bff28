"""A C program that runs the model on stored inputs and checks the outputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.codegen.emit import containers, convention
from tensorkiln.codegen.emit.c_types import c_type
from tensorkiln.codegen.emit.convention import Parameter, Role
from tensorkiln.codegen.emit.descriptions import descriptions, write_texts
from tensorkiln.codegen.emit.encoding import corner, encode, encoded_bytes
from tensorkiln.codegen.emit.manifest import Manifest, PortInfo
from tensorkiln.codegen.emit.rendering import render
from tensorkiln.codegen.targets import resolve
from tensorkiln.dtypes import FLOAT8E8M0
from tensorkiln.te.narrow import FloatFormat


def add_testbench(
    folder: Path,
    manifest: Manifest,
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    limits: Mapping[str, float],
    ratios: Mapping[str, float] | None = None,
) -> Manifest:
    """`limits` holds the error allowed in each output, and `ratios` that allowed beside a value.

    A state starts from its value in `inputs`, or else from its first value, and must end as its
    output in `outputs`. `manifest` may be an entry's, and the result is that of the whole build.
    """
    name, prefix = manifest.name, manifest.prefix
    contents: dict[str, bytes] = {}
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
        path = f"testbench/{prefix}_{port.c_name}{suffix}.bin"
        contents[path] = content
        rounded = dtype.is_narrow and not dtype.is_packed and dtype is not FLOAT8E8M0
        limit = limits.get(port.source or port.name, 0.0)
        return {
            "port": port,
            "path": path,
            "label": port.c_name,
            "kind": c_type(dtype),
            "count": count,
            "offset": offset,
            "bytes": len(content),
            "room": room,
            "format": FloatFormat.of(dtype) if rounded else None,
            "limit": limit,
            "ratio": (ratios or {}).get(port.source or port.name, 0.0),
            "inexact": not dtype.is_narrow and (dtype.is_float or (dtype.is_integer and limit > 0)),
        }

    given = [store(port, inputs[port.name]) for port in manifest.inputs]
    wanted = [store(port, outputs[port.name]) for port in manifest.outputs]
    for port in manifest.states:
        sizes.update(zip(port.shape, np.shape(inputs.get(port.name, 0)), strict=False))
    sizes = {dim.name: dim.min for dim in manifest.dims} | sizes
    # The files of the states that the program loads. The generated code starts the others.
    starts = {}
    changed = [x for x in manifest.states if not _is_first(x, inputs, manifest)]
    loads_struct = any(port.in_struct for port in changed)
    for port in manifest.states:
        buffer, after = manifest.first_value(port), np.asarray(outputs[port.source])
        if port.name in inputs:
            corner(buffer, np.shape(inputs[port.name]))[...] = inputs[port.name]
        if loads_struct if port.in_struct else port in changed:
            starts[port.name] = store(port, buffer)["path"]
        corner(buffer, after.shape)[...] = after
        wanted.append(store(port, buffer, ".next"))
        next_sizes.update(zip(port.shape, after.shape, strict=True))

    def argument(parameter: Parameter) -> str:
        if parameter.port is None:
            return "&" * (parameter.role in (Role.CONTEXT, Role.DIMS)) + parameter.role
        array, files = ("input", given) if parameter.role is Role.INPUT else ("output", wanted)
        return f"{array}[{[file['port'] for file in files].index(parameter.port)}]"

    ends = sizes | next_sizes
    target, source = resolve(manifest.target), f"testbench/{prefix}_testbench.c"
    # Firmware may have no file system, so it gets the same data as arrays.
    has_bare_form = target.is_bare or target.is_iso_c
    text = render(
        "testbench.c",
        name,
        has_bare_form=has_bare_form,
        paths=list(contents),
        manifest=manifest,
        inputs=given,
        outputs=wanted,
        arguments=map(argument, convention.parameters(manifest)),
        sizes=sizes,
        starts=starts,
        inexact_types=sorted({file["kind"] for file in wanted if file["inexact"]}),
        given_dims=[sizes[dim.name] if dim.given else 0 for dim in manifest.dims],
        wanted_dims=[(x.c_name, ends[x.name]) for x in manifest.dims if x.updated or not x.given],
    )
    texts = {source: text}
    if has_bare_form:
        arrays = [np.frombuffer(content, np.uint8).tolist() for content in contents.values()]
        texts[f"testbench/{prefix}_testbench_data.h"] = render(
            "testbench_data.h", name, arrays=arrays
        )
    for path, content in contents.items():
        (folder / path).write_bytes(content)
    build = dataclasses.replace(manifest.whole, files=sorted({*manifest.files, *texts, *contents}))
    write_texts(folder, texts | descriptions(build))
    return build


def _is_first(state: PortInfo, inputs: Mapping[str, Any], manifest: Manifest) -> bool:
    """Whether a state is to start just as the generated code would start it."""
    if state.name not in inputs:
        return True
    value = np.asarray(inputs[state.name], state.element_type.numpy)
    least = {dim.name: dim.min for dim in manifest.dims if dim.in_struct}
    sizes = zip(map(str, state.shape), value.shape, strict=True)
    has_grown = any(least.get(name, size) != size for name, size in sizes)
    first = corner(manifest.first_value(state), value.shape)
    return not has_grown and first.tobytes() == value.tobytes()
