"""Where a model's time goes, kernel by kernel, and how near each comes to the machine's limits."""

from __future__ import annotations

import ctypes
import dataclasses
import timeit
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.codegen import targets
from tensorkiln.compiler import compile_model
from tensorkiln.errors import ModelError
from tensorkiln.options import Observer
from tensorkiln.runtime import Model, cache
from tensorkiln.runtime.toolchain import find_toolchain
from tensorkiln.runtime.workspace import Library
from tensorkiln.tools.bench.timing import medians_of
from tensorkiln.tools.calls import repeatable
from tensorkiln.tools.subject import Subject, built

_FEWEST_CALLS = 5
_STEPS = 200_000
_BYTES_READ = 1 << 25
_PAGE = 4096
_REPEATS = 9


@dataclass(frozen=True)
class KernelTime:
    # Its place among the manifest's kernels.
    position: int
    function: str
    schedule: str
    nodes: list[str]
    seconds: float
    share: float
    gflops: float
    gigabytes_per_second: float
    # The ceiling that it is nearer to, "compute" or "memory", and the fraction that it reaches.
    bound: str
    fraction: float
    # The rate of reading as many bytes as it touches.
    peak_gigabytes_per_second: float
    # How often it ran in one call of the model. `seconds` is for all of those runs.
    runs: int

    @property
    def ceiling(self) -> str:
        return "peak" if self.bound == "compute" else "bandwidth"


@dataclass(frozen=True)
class Profile:
    peak_gflops: float
    kernels: list[KernelTime]


def _counters(model: Model, kind: str) -> ctypes.Array[ctypes.c_double]:
    array = ctypes.c_double * len(model.manifest.kernels)
    if not isinstance(model.code, Library):
        raise ModelError(f"timing kernels takes a processor that runs {model.manifest.target}")
    return array.in_dll(model.code.symbols, f"{model.manifest.name}_{kind}")


def kernel_seconds(model: Model, inputs: Mapping[str, Any], seconds: float) -> list[float]:
    """The median time of each kernel of a build with `Options.profile`."""
    counters, runs = _counters(model, "seconds"), _counters(model, "runs")
    run = repeatable(model, inputs)

    def read() -> list[float]:
        for each in (counters, runs):
            ctypes.memset(each, 0, ctypes.sizeof(each))
        run()
        return list(counters)

    return medians_of(read, seconds, _FEWEST_CALLS)


def profiled(subject: Subject) -> Model:
    """The model, built to measure each of its kernels."""
    observer = subject.observer
    options = dataclasses.replace(subject.final_options, profile=True)
    model = built(compile_model(subject.path, options, Observer(observer.progress)), observer)
    if model.manifest.dims:
        observer.note("each kernel's rates count its work at the largest sizes")
    observer.progress("Timing each kernel")
    return model


def profile(model: Model, inputs: Mapping[str, Any], seconds: float) -> Profile:
    """Rates hold for inputs of the largest sizes."""
    manifest, medians = model.manifest, kernel_seconds(model, inputs, seconds)
    ceilings = Ceilings(targets.resolve(manifest.target))
    peak, total = manifest.threads * ceilings.operations_per_second, sum(medians)
    kernels = []
    for position, kernel in enumerate(manifest.kernels):
        taken, runs = medians[position], int(_counters(model, "runs")[position])
        if taken == 0:
            continue  # In a branch that was not taken.
        bandwidth = manifest.threads * ceilings.bytes_per_second(kernel.bytes // manifest.threads)
        rate = runs / kernel.strips / taken
        operations, moved = rate * kernel.operations, rate * kernel.bytes
        fraction, bound = max((operations / peak, "compute"), (moved / bandwidth, "memory"))
        rates = taken, taken / total, operations / 1e9, moved / 1e9
        names = kernel.function, kernel.schedule, kernel.nodes
        kernels.append(KernelTime(position, *names, *rates, bound, fraction, bandwidth / 1e9, runs))
    return Profile(peak / 1e9, kernels)


class Ceilings:
    """A core's peak rate of arithmetic and its memory bandwidth, as measured."""

    def __init__(self, target: targets.Target) -> None:
        # Compilers vectorise portable code by themselves, 128 bits at a time.
        lanes, chains = max(target.lanes, 4), target.registers - 4
        # Kernels spell out their fused multiply-adds, and this program leaves them to the compiler.
        fused = [] if target.is_iso_c else ["-ffp-contract=fast"]
        self._library = _build([*target.cflags, *fused, f"-DLANES={lanes}", f"-DCHAINS={chains}"])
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
    toolchain, source = find_toolchain(), Path(__file__).with_name("peak.c")
    arguments = ["-O2", "-fPIC", "-shared", *flags, str(source), "-o", "peak.so"]
    key = cache.fingerprint([repr(toolchain), *flags, source])
    folder = cache.entry(key, lambda place: toolchain.run(arguments, place))
    return ctypes.CDLL(str(folder / "peak.so"))
