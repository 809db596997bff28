"""Holding compiled code against an oracle."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.dtypes import is_float
from tensorkiln.errors import InputError
from tensorkiln.runtime import Model
from tensorkiln.tools import calls
from tensorkiln.tools.samples import sample_inputs, trial_sizes
from tensorkiln.tools.subject import Subject, built
from tensorkiln.tools.testbenches import Sanitizer, with_testbench
from tensorkiln.tools.verify.comparison import Difference, compare_all
from tensorkiln.tools.verify.divergence import NodeReport, compare_nodes
from tensorkiln.tools.verify.layerwise import by_layer
from tensorkiln.tools.verify.oracles import Oracle, choose_oracle
from tensorkiln.tools.verify.precision import precisions


@dataclass(frozen=True)
class Case:
    sizes: dict[str, int]
    inputs: Mapping[str, Any]
    wanted: Mapping[str, Any]


@dataclass(frozen=True)
class Trial:
    sizes: dict[str, int]
    passed: bool
    outputs: list[Difference]
    # Why there are no outputs: the run was refused, or a sanitizer stopped it.
    problem: str = ""


@dataclass(frozen=True)
class Verdict:
    passed: bool
    against: str
    sanitized: bool
    trials: list[Trial]
    per_node: NodeReport | None


def verify(
    subject: Subject,
    inputs: Mapping[str, Any] | None = None,
    against: str | None = None,
    *,
    seed: int = 0,
    sanitize: bool = False,
    per_node: bool = False,
) -> Verdict:
    """Compare on `inputs`, or else on seeded ones at several sizes of each varying dimension."""
    observer = subject.observer
    model = built(subject.compiled, observer)
    oracle = choose_oracle(subject.path, subject.graph, against, observer.note)
    trials: list[Trial] = []
    examined: Case | None = None
    with tempfile.TemporaryDirectory() as scratch:
        if sanitize:
            observer.progress("Building the C with sanitizers")
        sanitizer = Sanitizer(model, Path(scratch)) if sanitize else None
        for case in _cases(subject, oracle, inputs, seed):
            if all(trial.passed for trial in trials):
                examined = case
            trials.append(_try(subject, oracle, case, sanitizer))
            _remark_on(subject, case, trials[-1])
    assert examined is not None
    passed = all(trial.passed for trial in trials)
    nodes = None
    if per_node and not any(trial.problem for trial in trials):
        nodes = compare_nodes(subject, oracle.name, examined.inputs, known_wrong=not passed)
    return Verdict(passed, oracle.name, sanitize, trials, nodes)


def add_testbench(subject: Subject, folder: Path, inputs: Mapping[str, Any] | None) -> Model:
    """A copy of the compiled model with a testbench that expects the oracle's results."""
    model = subject.compiled
    oracle = choose_oracle(subject.path, subject.graph, None, subject.observer.note)
    case = next(_cases(subject, oracle, inputs, seed=0))
    return with_testbench(model, folder, case.inputs, case.wanted, precisions(subject.graph))


def _cases(
    subject: Subject, oracle: Oracle, inputs: Mapping[str, Any] | None, seed: int
) -> Iterator[Case]:
    """Sizes that the model itself does not accept are left out, but at least one case is given."""
    manifest, observer = subject.compiled.manifest, subject.observer
    observer.progress(f"Comparing with {oracle.name}")
    if inputs is not None:
        values, sizes = calls.completed(manifest, inputs)
        yield Case(sizes, values, oracle.run(subject.feeds(values)))
        return
    choices, refusals = trial_sizes(manifest, seed), 0
    for sizes in choices:
        values = sample_inputs(manifest, subject.graph, sizes, seed)
        try:
            wanted = oracle.run(subject.feeds(values))
            if not calls.states_fit(manifest, wanted):
                raise InputError("a state outgrows its range")
        except InputError as error:
            refusals += 1
            if refusals == len(choices):
                raise InputError(
                    f"seeded inputs do not suit this model ({error}). Give real ones with --inputs."
                ) from error
            observer.note(f"the model does not take seeded inputs at {spelled(sizes)}; skipped")
        else:
            yield Case(sizes, values, wanted)


def _try(subject: Subject, oracle: Oracle, case: Case, sanitizer: Sanitizer | None) -> Trial:
    # The sanitized program goes first, since a fault that it finds could end this process.
    if sanitizer and (findings := sanitizer.findings(case.inputs, case.wanted)):
        return Trial(case.sizes, False, [], findings)
    try:
        got = calls.call(subject.compiled, case.inputs)
    except InputError as error:
        return Trial(case.sizes, False, [], f"the compiled model refuses the inputs: {error}")
    outputs = compare_all(got, case.wanted, precisions(subject.graph))
    if any(not output.passed and output.rule == "quantized" for output in outputs):
        outputs = by_layer(subject, oracle.name, case.inputs, got) or outputs
    return Trial(case.sizes, all(output.passed for output in outputs), outputs)


def _remark_on(subject: Subject, case: Case, trial: Trial) -> None:
    note, known = subject.observer.note, precisions(subject.graph)
    for name, value in case.wanted.items():
        if _is_floats(value) and value.size and not np.isfinite(value).any():
            note(f"{name!r} has no finite element for these inputs; --inputs gives better ones")
    for output in trial.outputs:
        if not output.passed and output.name in known and known[output.name].random:
            note(f"{output.name!r} depends on random numbers, which differ between runtimes")
    finite = all(np.isfinite(x).all() for x in case.inputs.values() if _is_floats(x))
    if not trial.passed and not finite and not subject.options.machine.exact:
        note("without --exact, Winograd may spread a non-finite input over its tile")


def _is_floats(value: Any) -> bool:
    return isinstance(value, np.ndarray) and is_float(value.dtype)


def spelled(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())
