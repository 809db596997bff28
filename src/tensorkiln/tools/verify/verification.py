"""Comparing compiled code with one or more oracles."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.dtypes import is_float
from tensorkiln.errors import Error, InputError
from tensorkiln.importers.entries import within
from tensorkiln.runtime import Model
from tensorkiln.tools.peers import Values
from tensorkiln.tools.subject import Job, Subject, built
from tensorkiln.tools.testbenches import Sanitizer, with_testbench
from tensorkiln.tools.verify.comparison import Difference, Precision
from tensorkiln.tools.verify.divergence import NodeReport, compare_nodes
from tensorkiln.tools.verify.layerwise import Layers
from tensorkiln.tools.verify.oracles import GRAPH_ORACLES, Oracle, choose_oracles, graph_oracle
from tensorkiln.tools.verify.precision import precisions
from tensorkiln.tools.verify.runs import Call, Run, given_run, performed, seeded_runs, spelled
from tensorkiln.tools.verify.streams import single_call, whole_runs


@dataclass(frozen=True)
class Trial:
    """Calls in a row, shown by the first that fails, or else by the one nearest to its limits."""

    against: str
    sizes: dict[str, int]
    passed: bool
    outputs: list[Difference] = field(default_factory=list)
    # Why there are no outputs: the call was refused, or a sanitizer stopped it.
    problem: str = ""
    # It counts from 1.
    call: int = 1
    calls: int = 1
    layer_by_layer: bool = False
    # If the layers decided, how far the outputs of the whole model were apart at worst.
    end_to_end: list[Difference] = field(default_factory=list)
    entry: str = ""
    # Which of several given samples it is, from 0.
    sample: int | None = None

    @property
    def place(self) -> str:
        call = f"call {self.call} of {self.calls}" * (self.calls > 1)
        sample = "" if self.sample is None else f"sample {self.sample}"
        return ", ".join(
            filter(None, [self.entry, self.against, sample, spelled(self.sizes), call])
        )


@dataclass(frozen=True)
class Verdict:
    """It is true if it passed. `against` names the oracles, or if it failed, those that differ."""

    passed: bool
    against: str
    sanitized: bool
    layer_by_layer: bool
    trials: list[Trial]
    per_node: NodeReport | None

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        """With the first failure, since this is what a failed `assert` shows."""
        for trial in self.trials:
            wrong = (f"{x.name}: {x.explanation}" for x in trial.outputs if not x.passed)
            if not trial.passed:
                return f"<{self.summary} ({trial.place}): {trial.problem or next(wrong)}>"
        return f"<{self.summary}>"

    @property
    def summary(self) -> str:
        layers = ", layer by layer" * self.layer_by_layer
        clean = ", and clean under ASan and UBSan" * (self.passed and self.sanitized)
        return f"{'PASS' if self.passed else 'FAIL'} against {self.against}{layers}{clean}"


def verify_each(
    subjects: Sequence[Subject],
    inputs: Mapping[str, Values],
    against: str | None = None,
    later: Sequence[Values] = (),
    **settings: Any,
) -> Verdict:
    """One verdict on the entries of a build. It has the nodes of the first that fails, if any."""
    verdicts, trials = [], []
    for subject in subjects:
        with within(subject.entry):
            given = inputs.get(subject.entry)
            verdicts.append(verify(subject, given, against, later=later, **settings))
        trials += [replace(trial, entry=subject.entry) for trial in verdicts[-1].trials]
    deciding = [each for each in verdicts if not each.passed] or verdicts
    names = dict.fromkeys(x.against for x in trials if x.passed == deciding[0].passed)
    by_layer = any(each.layer_by_layer for each in deciding)
    return replace(deciding[0], against=" and ".join(names), layer_by_layer=by_layer, trials=trials)


def verify(
    subject: Subject,
    inputs: Values | None = None,
    against: str | None = None,
    *,
    later: Sequence[Values] = (),
    seed: int = 0,
    sanitize: bool = False,
    per_node: bool = False,
) -> Verdict:
    """Compare on `inputs` and any `later` samples, or else on seeded ones at several sizes."""
    observer = subject.observer
    model = built(subject.compiled, observer)
    oracles = choose_oracles(subject, against)
    tried: list[tuple[Trial, Call]] = []
    with tempfile.TemporaryDirectory() as scratch:
        if sanitize:
            observer.progress("Building the C with sanitizers")
        sanitizer = Sanitizer(model, Path(scratch)) if sanitize else None
        for oracle in oracles:
            layers = Layers(subject, oracle)
            for number, sample in enumerate([inputs, *later]):
                for run in _runs(subject, oracle, sample, seed):
                    trial, call = _try(subject, oracle, layers, run, sanitizer)
                    tried.append((replace(trial, sample=number if later else None), call))
    for remark in dict.fromkeys(x for each in tried for x in _remarks(subject, *each)):
        observer.note(remark)

    passed = all(trial.passed for trial, _ in tried)
    deciding = [(trial, call) for trial, call in tried if trial.passed == passed]
    names = list(dict.fromkeys(trial.against for trial, _ in deciding))
    if oracles[0].name not in names:
        observer.note(f"the C agrees with {oracles[0].name} on the graph, so the export differs")
    nodes = None
    if per_node and not any(trial.problem for trial, _ in tried):
        judge = oracles[0] if oracles[0].name in GRAPH_ORACLES else graph_oracle(subject)
        nodes = compare_nodes(subject, judge.name, deciding[0][1].inputs, known_wrong=not passed)
    by_layer = any(trial.layer_by_layer for trial, _ in deciding)
    return Verdict(passed, " and ".join(names), sanitize, by_layer, [x for x, _ in tried], nodes)


def add_testbenches(job: Job, folder: Path, inputs: Mapping[str, Values]) -> Model:
    """A copy of the build with a testbench for each function, to expect the oracle's results."""
    model = job.compiled
    with job.subjects() as subjects:
        for number, subject in enumerate(subjects):
            given = inputs.get(subject.entry)
            call = single_call(subject, next(_runs(subject, graph_oracle(subject), given, 0)).first)
            known = precisions(subject.graph, subject.options.machine.half)
            function = model[subject.entry] if subject.entry else model
            model = with_testbench(function, folder / str(number), call.inputs, call.wanted, known)
    return model


def _runs(subject: Subject, oracle: Oracle, inputs: Values | None, seed: int) -> Iterator[Run]:
    subject.observer.progress(f"Comparing with {oracle.name}")
    if subject.compiled.manifest.stream:
        yield from whole_runs(subject, oracle, inputs, seed)
    elif inputs is None:
        yield from seeded_runs(subject, oracle, seed)
    else:
        yield given_run(subject, oracle, inputs)


def _try(
    subject: Subject, oracle: Oracle, layers: Layers, run: Run, sanitizer: Sanitizer | None
) -> tuple[Trial, Call]:
    first, states = run.first, subject.compiled.manifest.states
    stopped = Trial(oracle.name, dict(first.sizes), passed=False)
    # The sanitized program goes first, since a fault that it finds could end this process.
    if sanitizer:
        one = single_call(subject, first)
        unseen = {x.source: one.inputs[x.name] for x in states if x.source not in one.wanted}
        if findings := sanitizer.findings(one.inputs, {**unseen, **one.wanted}):
            return replace(stopped, problem=findings), first
    try:
        calls = performed(subject, oracle, run)
    except InputError as error:
        return replace(stopped, problem=f"the compiled model refuses the inputs: {error}"), first

    judged = _by_layer(subject, layers, calls)
    deciding = judged or [call.differences for call in calls]

    def severity(number: int) -> tuple[bool, float]:
        failed, ratio = max((x.severity for x in deciding[number]), default=(False, 0))
        return failed, -number if failed else ratio

    number = max(range(len(calls)), key=severity)
    call, outputs = calls[number], deciding[number]
    trial = Trial(oracle.name, dict(call.sizes), all(x.passed for x in outputs), outputs)
    trial = replace(trial, call=number + 1, calls=len(calls), layer_by_layer=bool(judged))
    return replace(trial, end_to_end=_worst_of(calls) if judged else []), call


def _by_layer(subject: Subject, layers: Layers, calls: Sequence[Call]) -> list[list[Difference]]:
    """Each call's differences layer by layer, or nothing if those from end to end decide.

    The layers are compared even if the outputs agree, since a saturated output hides a fault.
    """
    if not layers.names:
        return []
    try:
        found = layers.compare(calls)
    except Error as error:
        subject.observer.note(f"the layers are not compared, since {error}")
        return []
    disputed = any(x.is_disputed for call in calls for x in call.differences)
    return found if disputed or not all(x.passed for each in found for x in each) else []


def _worst_of(calls: Sequence[Call]) -> list[Difference]:
    found = sorted((x for call in calls for x in call.differences), key=lambda x: x.severity)
    return list({each.name: each for each in found}.values())


def _remarks(subject: Subject, trial: Trial, call: Call) -> Iterator[str]:
    known = precisions(subject.graph, subject.options.machine.half)
    for name, value in call.wanted.items():
        if _is_floats(value) and value.size and not np.isfinite(value).any():
            yield f"{name!r} has no finite element for these inputs; --inputs gives better ones"
    if trial.passed and (names := [repr(x.name) for x in trial.end_to_end if x.is_disputed]):
        yield (
            f"from end to end, {trial.against} differs in {', '.join(names)}, as ties round either "
            "way. So it computed each layer from the C's quantized tensors, and agreed"
        )
    for output in trial.outputs:
        precision = known.get(output.name, Precision())
        if not output.passed and precision.random:
            yield f"{output.name!r} depends on random numbers, which differ between runtimes"
        if not output.passed and precision.quantized and not trial.layer_by_layer:
            yield (
                f"{output.name!r} follows a quantization, and was not compared with "
                f"{trial.against} layer by layer. A tie that rounds otherwise may be the cause"
            )


def _is_floats(value: Any) -> bool:
    return isinstance(value, np.ndarray) and is_float(value.dtype)
