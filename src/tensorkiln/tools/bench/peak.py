"""Measuring the two ceilings of a core: arithmetic, and the reading of memory."""

from __future__ import annotations

import ctypes
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tensorkiln.codegen.targets import Target
from tensorkiln.runtime import cache
from tensorkiln.runtime.toolchain import find_toolchain

_STEPS = 200_000
_BYTES_READ = 1 << 25
_PAGE = 4096
_REPEATS = 9


class Ceilings:
    def __init__(self, target: Target) -> None:
        # Compilers vectorise portable code by themselves, 128 bits at a time.
        lanes, chains = max(target.lanes, 4), target.registers - 4
        self._library = _build([*target.cflags, f"-DLANES={lanes}", f"-DCHAINS={chains}"])
        self._bandwidths: dict[int, float] = {}
        arguments = ctypes.c_ssize_t(_STEPS), ctypes.c_float(0.5)
        seconds = _fastest(lambda: self._library.multiply_and_add(*arguments))
        self.operations_per_second = 2 * lanes * chains * _STEPS / seconds

    def bytes_per_second(self, footprint: int) -> float:
        """The rate of reading about this much memory again and again, from whatever holds it."""
        size = 1 << (max(footprint, _PAGE).bit_length() - 1)
        if size not in self._bandwidths:
            # Pages that were never written would all be one page of zeros.
            memory = np.ones(size + _PAGE, np.uint8)
            memory.fill(0)
            start = ctypes.c_void_p(memory.ctypes.data + -memory.ctypes.data % _PAGE)
            passes = max(_BYTES_READ // size, 1)
            arguments = start, ctypes.c_ssize_t(size), ctypes.c_ssize_t(passes)
            seconds = _fastest(lambda: self._library.read_through(*arguments))
            self._bandwidths[size] = size * passes / seconds
        return self._bandwidths[size]


def _fastest(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, number=1, repeat=_REPEATS))


def _build(flags: list[str]) -> ctypes.CDLL:
    toolchain, source = find_toolchain(), Path(__file__).with_suffix(".c")
    arguments = ["-O2", "-fPIC", "-shared", *flags, str(source), "-o", "peak.so"]
    key = cache.fingerprint([repr(toolchain), *flags, source])
    folder = cache.entry(key, lambda place: toolchain.run(arguments, place))
    return ctypes.CDLL(str(folder / "peak.so"))
