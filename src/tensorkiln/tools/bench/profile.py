"""Where a model's time goes, kernel by kernel, and how near each comes to the machine's limits."""

from __future__ import annotations

import ctypes
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tensorkiln import builds
from tensorkiln.codegen import targets
from tensorkiln.compiler import Observer
from tensorkiln.errors import ModelError
from tensorkiln.runtime import Model
from tensorkiln.runtime.workspace import Library
from tensorkiln.tools.bench.peak import Ceilings
from tensorkiln.tools.bench.timing import medians_of
from tensorkiln.tools.calls import repeatable
from tensorkiln.tools.subject import Subject, built

_FEWEST_CALLS = 5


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
    model = built(builds.generate(subject.path, options, Observer(observer.progress)), observer)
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
