"""The arrays that a call writes its outputs to."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorkiln.codegen.emit import Manifest, containers, encoding
from tensorkiln.codegen.emit.manifest import PortInfo
from tensorkiln.dtypes import Array

MOST_REMEMBERED = 4096

Sizes = Mapping[str, int]
Layout = tuple[int | tuple[int, ...], np.dtype[Any]]


class Outputs:
    """An output has its own size where that is known ahead, and else room for the largest.

    Only the C computes a derived size, so it is remembered from an earlier call like this one.
    """

    def __init__(self, manifest: Manifest) -> None:
        self._ports = manifest.outputs
        self._largest = [_room_for(port, manifest) for port in manifest.outputs]
        self._given = [dim.name for dim in manifest.dims if dim.given]
        self._known = {x.name for x in manifest.dims if x.derived or (x.given and not x.updated)}
        self.are_known = all(map(self._is_known, manifest.outputs))
        self._remembered: dict[tuple[int | None, ...], list[Layout]] = {}

    def key(self, sizes: Sizes) -> tuple[int | None, ...]:
        return tuple(map(sizes.get, self._given))

    def allocate(self, key: tuple[int | None, ...] | None) -> list[Array]:
        layouts = self._largest if key is None else self._remembered.get(key, self._largest)
        return [np.empty(shape, dtype) for shape, dtype in layouts]

    def remember(self, key: tuple[int | None, ...], sizes: Sizes) -> None:
        if key not in self._remembered:
            if len(self._remembered) >= MOST_REMEMBERED:
                self._remembered.clear()
            self._remembered[key] = [
                (_shape_of(port, sizes), room[1]) if self._is_known(port) else room
                for port, room in zip(self._ports, self._largest, strict=True)
            ]

    def _is_known(self, port: PortInfo) -> bool:
        is_plain = not port.container and not encoding.is_encoded(port.element_type)
        return is_plain and all(isinstance(x, int) or x in self._known for x in port.shape)

    def trimmed(self, outputs: list[Array], sizes: Sizes, encodes: bool) -> list[Any]:
        results = []
        for output, port in zip(outputs, self._ports, strict=True):
            if port.container:
                results.append(containers.unpack(output, port))
                continue
            shape = _shape_of(port, sizes)
            if encodes and encoding.is_encoded(port.element_type):
                output = encoding.decode(output, port.element_type, list(shape))
            elif output.shape != shape:
                output.resize(math.prod(shape), refcheck=False)
            results.append(output if output.shape == shape else output.reshape(shape))
        return results


def _shape_of(port: PortInfo, sizes: Sizes) -> tuple[int, ...]:
    return tuple([size if isinstance(size, int) else sizes[size] for size in port.shape])


def _room_for(port: PortInfo, manifest: Manifest) -> Layout:
    dtype = port.element_type
    if port.container:
        return (), containers.struct_of(port)
    if encoding.is_encoded(dtype):
        return encoding.encoded_bytes(port.capacity, dtype), np.dtype(np.uint8)
    return port.capacity if port.varies else tuple(manifest.largest_shape(port)), dtype.numpy
