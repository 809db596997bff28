"""Lists and None, as the structs that the generated code holds sequences and optionals in."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.codegen.emit.encoding import encoded_bytes
from tensorkiln.codegen.emit.manifest import PortInfo
from tensorkiln.dtypes import Array


def struct_of(port: PortInfo) -> np.dtype[Any]:
    assert port.container is not None
    rows = port.container.max_count
    shapes = {"count": (), "ranks": (rows,), "shapes": (rows, len(port.shape))}
    fields: list[Any] = [(member, np.int64, shapes[member]) for member in port.container.members]
    fields.append(("data", port.element_type.numpy, (rows, port.capacity // rows)))
    return np.dtype(fields, align=True)


def port_bytes(port: PortInfo) -> int:
    """The size of the buffer that the caller passes."""
    if port.container:
        return struct_of(port).itemsize
    return encoded_bytes(port.capacity, port.element_type)


def pack(tensors: Sequence[Array] | None, port: PortInfo) -> Array:
    """The struct for tensors that fit the port. An optional tensor is a list of one, or None."""
    assert port.container is not None
    struct, members = np.zeros((), struct_of(port)), port.container.members
    struct["count"] = -1 if tensors is None and port.container.sequence else len(tensors or ())
    for number, tensor in enumerate(tensors or ()):
        struct["data"][number, : tensor.size] = tensor.reshape(-1)
        if "ranks" in members:
            struct["ranks"][number] = tensor.ndim
        if "shapes" in members:
            struct["shapes"][number] = (*tensor.shape, *[1] * (len(port.shape) - tensor.ndim))
    return struct


def unpack(struct: Array, port: PortInfo) -> Array | list[Array] | None:
    assert port.container is not None
    count, members = int(struct["count"]), port.container.members
    tensors = []
    for number in range(count):
        shape = list(map(int, struct["shapes"][number] if "shapes" in members else port.shape))
        shape = shape[: struct["ranks"][number]] if "ranks" in members else shape
        tensors.append(struct["data"][number, : math.prod(shape)].reshape(shape).copy())
    if port.container.sequence:
        return None if count < 0 else tensors
    return tensors[0] if tensors else None
