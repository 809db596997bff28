"""Calling a model in this process."""

from __future__ import annotations

import ctypes
import os
import weakref
from pathlib import Path
from typing import TypeAlias

import numpy as np

from tensorkiln.codegen.emit import Manifest, convention
from tensorkiln.dtypes import Array
from tensorkiln.errors import ToolchainError
from tensorkiln.runtime import cache
from tensorkiln.runtime.toolchain import find_toolchain

Dims: TypeAlias = "ctypes.Array[ctypes.c_int64]"
_NUMBERS: dict[str, type] = {"seed": ctypes.c_uint64, "counter": ctypes.c_uint64}


def aligned_bytes(size: int, alignment: int) -> Array:
    room = np.zeros(size + alignment, np.uint8)
    return room[-room.ctypes.data % alignment :][:size]


def _address(array: Array) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        # Slower, but takes read-only and empty arrays, and every element type.
        return int(array.ctypes.data)


class Library:
    """A compiled folder, built as a shared library and opened."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._folder, self._manifest = folder, manifest
        toolchain = find_toolchain()
        built = cache.made_from(
            folder,
            manifest.files,
            repr(toolchain),
            lambda place: toolchain.build(folder, manifest, place / "model.so"),
        )
        try:
            self.symbols = ctypes.CDLL(str(built / "model.so"))
        except OSError as error:
            raise ToolchainError(f"the built model does not load: {error}") from None

    def workspace(self) -> Workspace:
        return Workspace(self.symbols, self._folder, self._manifest)


class Workspace:
    """What one call needs to itself: an arena, a context and, if it has any, threads."""

    def __init__(self, library: ctypes.CDLL, folder: Path, manifest: Manifest) -> None:
        self._run = library[f"{manifest.name}_run"]
        self._run.argtypes = [ctypes.c_void_p] * len(convention.parameters(manifest))
        self._arena = aligned_bytes(manifest.arena_bytes, manifest.arena_align)
        self._first = [self._arena.ctypes.data]
        if not manifest.context:
            return
        fields = [(field, _NUMBERS.get(field, ctypes.c_void_p)) for field in manifest.context]
        self.context = type("Context", (ctypes.Structure,), {"_fields_": fields})()
        self._first.append(ctypes.addressof(self.context))
        if "weights" in manifest.context and manifest.weight_bytes:
            self._weights = np.memmap(folder / f"{manifest.name}.weights", mode="r")
            self.context.weights = self._weights.ctypes.data
        if "pool" in manifest.context:
            self._start_threads(library, f"{manifest.name}_pool")

    def run(self, dims: Dims | None, arrays: list[Array]) -> int:
        """The status of one call, with an array for each parameter after `dims`."""
        first = self._first if dims is None else [*self._first, dims]
        status: int = self._run(*first, *map(_address, arrays))
        return status

    def _start_threads(self, library: ctypes.CDLL, prefix: str) -> None:
        pool = ctypes.create_string_buffer(library[f"{prefix}_size"]())
        library[f"{prefix}_start"](pool)
        self.context.pool = ctypes.addressof(pool)
        self.context.parallel_for = ctypes.cast(library[f"{prefix}_run"], ctypes.c_void_p)
        owner = os.getpid()
        # A forked child has the pool's memory, but none of its threads to wait for.
        weakref.finalize(self, lambda: owner == os.getpid() and library[f"{prefix}_stop"](pool))
