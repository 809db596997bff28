"""What a call costs on a target that runs in an emulator or in Node.js."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tensorkiln.runtime import Model
from tensorkiln.runtime.guest import Image, Reading
from tensorkiln.tools.bench.timing import medians_of
from tensorkiln.tools.calls import repeatable

_FEWEST_CALLS = 3


@dataclass(frozen=True)
class KernelCost:
    function: str
    schedule: str
    nodes: list[str]
    operations: int
    instructions: int | None
    seconds: float | None
    share: float


@dataclass(frozen=True)
class Emulation:
    """A bare board has instructions and stack, and the other targets have seconds."""

    runner: str
    instructions: int | None
    seconds: float | None
    stack_bytes: int | None
    kernels: list[KernelCost]
    caveat: str


def emulate(
    model: Model, profiled: Model | None, inputs: Mapping[str, Any], seconds: float = 1.0
) -> Emulation:
    """`profiled` is the same model built with `Options.profile`, if its kernels are of interest."""
    assert isinstance(model.code, Image)
    platform = model.code.platform

    def in_units(amount: int) -> tuple[int | None, float | None]:
        return (amount, None) if platform.counts_instructions else (None, amount / 1e9)

    reading, kernels = measure(model, inputs, seconds), []
    if profiled is not None:
        amounts = measure(profiled, inputs, seconds / 2).kernels
        kernels = [
            KernelCost(
                x.function, x.schedule, x.nodes, x.operations, *in_units(n), n / sum(amounts)
            )
            for x, n in zip(profiled.manifest.kernels, amounts, strict=True)
            if n
        ]
    stack = reading.stack_bytes if platform.counts_instructions else None
    return Emulation(platform.runner, *in_units(reading.total), stack, kernels, platform.caveat)


def measure(model: Model, inputs: Mapping[str, Any], seconds: float = 1.0) -> Reading:
    """One call where instructions are counted, and else the medians of many."""
    image, run = model.code, repeatable(model, inputs)
    assert isinstance(image, Image)
    run()
    if image.platform.counts_instructions:
        return image.reading

    def read() -> list[int]:
        run()
        return [image.reading.total, *image.reading.kernels]

    total, *kernels = map(int, medians_of(read, seconds, _FEWEST_CALLS))
    return Reading(total, kernels, 0)
