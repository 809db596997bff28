"""Each trial builds the whole model, so that every kernel meets the caches as it will in use."""

from __future__ import annotations

import dataclasses
import os
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorkiln.codegen.schedules import Choices
from tensorkiln.compiler import compile_graphs
from tensorkiln.errors import ModelError
from tensorkiln.importers.entries import Sources, load_entries
from tensorkiln.options import Observer, Options, Plan
from tensorkiln.runtime import Model
from tensorkiln.runtime.guest import Image
from tensorkiln.tools.bench.emulation import measure
from tensorkiln.tools.bench.profile import kernel_seconds
from tensorkiln.tools.samples import sample_inputs

_TRIALS = 6
_SECONDS_A_TRIAL = 0.5
# A gain smaller than this may be noise, and then the cost model's choice stands.
_WORTH_A_CHANGE = 0.97


def tuned(
    source: Sources,
    options: Options,
    observer: Observer,
    *,
    tune: bool = True,
    record: str | os.PathLike[str] | None = None,
    inputs: Mapping[str, Mapping[str, Any]] | None = None,
) -> Options:
    """The options with the plans in `record`, and with `tune` measured ones for all the rest.

    `inputs` has arrays for each entry, in place of seeded ones.
    """
    known = Choices() if record is None else Choices.read(record, options.machine.target.name)
    best: dict[str, tuple[float, str]] = {}
    for rank in range(_TRIALS if tune else 0):
        observer.progress(f"Tuning, trial {rank + 1} of {_TRIALS}")
        trial = _measure(source, _choosing(options, Choices(known.recorded, rank)), inputs or {})
        if not trial:
            observer.note("the model has no convolution or matrix product to tune")
            break
        for problem, (seconds, plan) in trial.items():
            if problem not in best or seconds < best[problem][0] * _WORTH_A_CHANGE:
                best[problem] = seconds, plan
    measured = {problem: plan for problem, (_, plan) in best.items()}
    return _choosing(options, Choices({**measured, **known.recorded}))


def _choosing(options: Options, choices: Choices) -> Options:
    machine = dataclasses.replace(options.machine, choices=choices)
    return dataclasses.replace(options, machine=machine)


def _measure(
    source: Sources, options: Options, inputs: Mapping[str, Mapping[str, Any]]
) -> dict[str, tuple[float, str]]:
    """For each problem, the time of the kernels that have a part in it, and its plan."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        folder, seconds = Path(temporary), list[float]()
        profiled = dataclasses.replace(options.alone, profile=True)
        planned: list[Plan] = []
        observer = Observer(planned=planned.append)
        manifest = compile_graphs(load_entries(source), profiled, folder, observer)
        for function, model in zip(manifest.functions, load_entries(source).values(), strict=True):
            given = inputs.get(function.entry) or sample_inputs(function, model.graph)
            seconds += _kernel_costs(Model(folder, function), given)
    plans, totals = {}, defaultdict[str, float](float)
    for call, time in zip((x for each in planned for x in each.calls), seconds, strict=True):
        for problem, plan in dict(call.statement.kernel.schedule.choices).items():
            plans[problem] = plan
            totals[problem] += time
    return {problem: (totals[problem], plan) for problem, plan in plans.items()}


def _kernel_costs(model: Model, inputs: Mapping[str, Any]) -> Sequence[float]:
    """Times, or on Cortex-M instructions."""
    if not isinstance(model.code, Image):
        return kernel_seconds(model, inputs, _SECONDS_A_TRIAL)
    if not model.code.platform.can_tune:
        raise ModelError(f"tune for {model.manifest.target} on such a processor, not an emulator")
    return measure(model, inputs, _SECONDS_A_TRIAL).kernels
