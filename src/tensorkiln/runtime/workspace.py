"""Calling a model in this process."""

from __future__ import annotations

import _ctypes
import ctypes
import functools
import mmap
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from tensorkiln.codegen.emit import Manifest
from tensorkiln.dtypes import Array
from tensorkiln.errors import ToolchainError
from tensorkiln.runtime import forks

Dims: TypeAlias = "ctypes.Array[ctypes.c_int64]"
# Viewing an array as this is the quickest way to its address.
_as_pointer: Callable[[Any], object] = (ctypes.c_char * 0).from_buffer
_NUMBERS: dict[str, type] = {"seed": ctypes.c_uint64, "counter": ctypes.c_uint64}


def aligned_bytes(size: int, alignment: int) -> Array:
    room = np.zeros(size + alignment, np.uint8)
    return room[-room.ctypes.data % alignment :][:size]


def _address(array: Array) -> object:
    """Slow to make, but quick to pass. It does not keep the array alive."""
    return ctypes.c_void_p.from_param(array.ctypes.data)


def _unload(handle: int) -> None:
    if sys.platform == "win32":
        _ctypes.FreeLibrary(handle)
    else:
        _ctypes.dlclose(handle)


class Library:
    """A model as a shared library. `symbols` are valid while this object lives."""

    def __init__(self, manifest: Manifest, path: Path, weights: bytes | mmap.mmap) -> None:
        self.manifest = manifest
        try:
            self.symbols = ctypes.CDLL(str(path))
        except OSError as error:
            raise ToolchainError(f"the built model does not load: {error}") from None
        # ctypes never unloads a library. At exit, a daemon thread may still be running this one.
        weakref.finalize(self, _unload, self.symbols._handle).atexit = False
        content = weights if "weights" in manifest.context else b""
        self.weights = np.frombuffer(content, np.uint8)
        if self.weights.ctypes.data % manifest.arena_align:
            self.weights = aligned_bytes(len(content), manifest.arena_align)
            self.weights[:] = np.frombuffer(content, np.uint8)

    def workspace(self) -> Workspace:
        return Workspace(self)


class Workspace:
    """What concurrent calls cannot share: an arena, a context, and the threads of a pool."""

    def __init__(self, library: Library) -> None:
        self._library, manifest = library, library.manifest
        self._runs = {x.entry: library.symbols[f"{x.prefix}_run"] for x in manifest.functions}
        self._arena = aligned_bytes(manifest.arena_bytes, manifest.arena_align)
        self._first = [_address(self._arena)]
        if not manifest.context:
            return
        fields = [(field, _NUMBERS.get(field, ctypes.c_void_p)) for field in manifest.context]
        self.context = type("Context", (ctypes.Structure,), {"_fields_": fields})()
        self._first.append(ctypes.byref(self.context))
        if "weights" in manifest.context:
            self.context.weights = library.weights.ctypes.data
        if "pool" in manifest.context:
            self._start_threads(library, f"{manifest.name}_pool")

    def run(self, dims: Dims | None, arrays: list[Array], entry: str = "") -> int:
        """The status of one call, with an array for each parameter after `dims`."""
        first = self._first if dims is None else [*self._first, dims]
        run = self._runs[entry]
        try:
            status: int = run(*first, *map(_as_pointer, arrays))
        except (TypeError, ValueError):
            # Slower, but takes read-only arrays, and every element type.
            status = run(*first, *map(_address, arrays))
        return status

    def bind(self, arrays: list[Array], entry: str) -> Callable[[], int]:
        """A call with these arrays, which must live as long as it does."""
        return functools.partial(self._runs[entry], *self._first, *map(_address, arrays))

    def _start_threads(self, library: Library, prefix: str) -> None:
        symbols = library.symbols
        pool = ctypes.create_string_buffer(symbols[f"{prefix}_size"]())
        symbols[f"{prefix}_start"](pool)
        self.context.pool = ctypes.addressof(pool)
        self.context.parallel_for = ctypes.cast(symbols[f"{prefix}_run"], ctypes.c_void_p)
        # The closure keeps the library loaded until its threads have ended.
        forks.finalize(self, lambda: library.symbols[f"{prefix}_stop"](pool))
