"""What only running a model can add to its inspection."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorkiln.errors import ModelError
from tensorkiln.runtime import Model
from tensorkiln.runtime.guest import Image
from tensorkiln.tools.bench import emulation
from tensorkiln.tools.bench.profile import profile, profiled
from tensorkiln.tools.inspect.inspection import Inspection
from tensorkiln.tools.inspect.kernels import Rates
from tensorkiln.tools.quantize.layer_noise import layer_noise
from tensorkiln.tools.samples import sample_inputs
from tensorkiln.tools.subject import Subject

_SECONDS = 1.0


def add_profile(found: Inspection, subject: Subject, inputs: Mapping[str, Any] | None) -> None:
    """Measure each kernel on these inputs, or else on seeded ones of the largest sizes."""
    model = profiled(subject)
    given = sample_inputs(model.manifest, subject.graph) if inputs is None else inputs
    if isinstance(model.code, Image):
        _emulate(found, model, model.code, given)
        if caveat := model.code.platform.caveat:
            found.note(caveat)
            subject.observer.note(caveat)
        return
    measured = profile(model, given, _SECONDS)
    found.measure, found.peak_gflops = "seconds", measured.peak_gflops
    for time in measured.kernels:
        rates = Rates(**{x.name: getattr(time, x.name) for x in dataclasses.fields(Rates)})
        kernel = found.kernels[time.position]
        found.kernels[time.position] = dataclasses.replace(
            kernel, seconds=time.seconds, rates=rates
        )


def add_quantization_error(found: Inspection, subject: Subject, original: Path, data: Path) -> None:
    """Compare each quantized tensor with its twin in the float model, on the samples in `data`."""
    found.quantization = layer_noise(original, subject.path, data, subject.observer)
    if not found.quantization:
        raise ModelError(
            f"{subject.path} and {original} share no tensor's name",
            "Give the float model that this one was quantized from.",
        )


def _emulate(found: Inspection, model: Model, image: Image, inputs: Mapping[str, Any]) -> None:
    counts = image.platform.counts_instructions
    found.measure = "instructions" if counts else "seconds"
    amounts = emulation.measure(model, inputs, _SECONDS).kernels
    found.kernels = [
        dataclasses.replace(kernel, instructions=amount or None)
        if counts
        else dataclasses.replace(kernel, seconds=amount / 1e9 or None)
        for kernel, amount in zip(found.kernels, amounts, strict=True)
    ]
