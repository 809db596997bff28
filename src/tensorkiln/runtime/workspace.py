"""What one call of a model needs to itself: an arena, a context and, if it has any, threads."""

from __future__ import annotations

import ctypes
import os
import weakref
from pathlib import Path

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.emit import Manifest

_NUMBERS: dict[str, type] = {"seed": ctypes.c_uint64, "counter": ctypes.c_uint64}


def aligned_bytes(size: int, alignment: int) -> Array:
    room = np.empty(size + alignment, np.uint8)
    return room[-room.ctypes.data % alignment :][:size]


class Workspace:
    """`arguments` are the first ones of the run function."""

    def __init__(self, library: ctypes.CDLL, folder: Path, manifest: Manifest) -> None:
        self._arena = aligned_bytes(manifest.arena_bytes, manifest.arena_align)
        self.arguments = [self._arena.ctypes.data]
        if not manifest.context:
            return
        fields = [(field, _NUMBERS.get(field, ctypes.c_void_p)) for field in manifest.context]
        self.context = type("Context", (ctypes.Structure,), {"_fields_": fields})()
        self.arguments.append(ctypes.addressof(self.context))
        if "weights" in manifest.context and manifest.weight_bytes:
            self._weights = np.memmap(folder / f"{manifest.name}.weights", mode="r")
            self.context.weights = self._weights.ctypes.data
        if "pool" in manifest.context:
            self._start_threads(library, f"{manifest.name}_pool")

    def _start_threads(self, library: ctypes.CDLL, prefix: str) -> None:
        pool = ctypes.create_string_buffer(library[f"{prefix}_size"]())
        library[f"{prefix}_start"](pool)
        self.context.pool = ctypes.addressof(pool)
        self.context.parallel_for = ctypes.cast(library[f"{prefix}_run"], ctypes.c_void_p)
        owner = os.getpid()
        # A forked child has the pool's memory, but none of its threads to wait for.
        weakref.finalize(self, lambda: owner == os.getpid() and library[f"{prefix}_stop"](pool))
