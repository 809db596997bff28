"""Where a model's time goes, kernel by kernel, and how near each comes to the machine's limits."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln import targets
from tensorkiln.analysis.calls import repeatable
from tensorkiln.analysis.peak import Ceilings
from tensorkiln.runtime import Model

_FEWEST_CALLS = 5


@dataclass(frozen=True)
class KernelTime:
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


@dataclass(frozen=True)
class Profile:
    peak_gflops: float
    kernels: list[KernelTime]


def kernel_seconds(model: Model, inputs: Mapping[str, Any], seconds: float) -> list[float]:
    """The median time of each kernel of a build with `Options.profile`."""
    manifest = model.manifest
    counters = (ctypes.c_double * len(manifest.kernels)).in_dll(
        model.library, f"{manifest.name}_seconds"
    )
    run = repeatable(model, inputs)
    calls: list[list[float]] = []
    end = time.perf_counter() + seconds
    while len(calls) < _FEWEST_CALLS or time.perf_counter() < end:
        ctypes.memset(counters, 0, ctypes.sizeof(counters))
        run()
        calls.append(list(counters))
    medians: list[float] = np.median(calls, axis=0).tolist()
    return medians


def profile(model: Model, inputs: Mapping[str, Any], seconds: float) -> Profile:
    """Rates hold for inputs of the largest sizes."""
    manifest, medians = model.manifest, kernel_seconds(model, inputs, seconds)
    ceilings = Ceilings(targets.resolve(manifest.target))
    peak, total = manifest.threads * ceilings.operations_per_second, sum(medians)
    kernels = []
    for kernel, taken in zip(manifest.kernels, medians, strict=True):
        if taken == 0:
            continue  # In a branch that was not taken.
        bandwidth = manifest.threads * ceilings.bytes_per_second(kernel.bytes // manifest.threads)
        operations, moved = kernel.operations / taken, kernel.bytes / taken
        fraction, bound = max((operations / peak, "compute"), (moved / bandwidth, "memory"))
        rates = taken, taken / total, operations / 1e9, moved / 1e9
        kernels.append(
            KernelTime(kernel.function, kernel.schedule, kernel.nodes, *rates, bound, fraction)
        )
    return Profile(peak / 1e9, kernels)
