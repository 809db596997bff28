"""Calls in a row, made on the compiled model and on an oracle alike."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from tensorkiln.errors import InputError
from tensorkiln.lower.placeholders import is_placeholder
from tensorkiln.tools import calls
from tensorkiln.tools.peers import Values
from tensorkiln.tools.samples import sample_inputs, trial_sizes
from tensorkiln.tools.subject import Subject
from tensorkiln.tools.verify.comparison import Difference, compare_all, nudged
from tensorkiln.tools.verify.oracles import Oracle
from tensorkiln.tools.verify.precision import precisions

Sizes: TypeAlias = Mapping[str, int]

_CALLS = 3
# Enough for the history of a streaming model to fill, and to lose its oldest entries.
_CALLS_FROM_THE_START = 32


@dataclass(frozen=True)
class Call:
    sizes: Sizes
    # With every state as it is before the call.
    inputs: Values
    wanted: Values
    got: Values = field(default_factory=dict)
    differences: list[Difference] = field(default_factory=list)


@dataclass(frozen=True)
class Run:
    """The oracle has made the first call, and the compiled model none yet."""

    first: Call
    # The states that the first call is given. The others start where the model starts them.
    states: Values
    # The oracle's next call, from the states as they are now; None if the run is over.
    follow: Callable[[Values], Call | None]


class _OutgrownError(InputError):
    def __init__(self, excess: Sizes) -> None:
        super().__init__("a state outgrows its range")
        self.excess = excess


def given_run(subject: Subject, oracle: Oracle, inputs: Values) -> Run:
    """A model with states gets the same inputs several times."""
    states = {port.name for port in subject.compiled.manifest.states}
    if oracle.carries_states and (own := [x for x in inputs if x in subject.own_states]):
        raise InputError(
            f"{oracle.name} starts the state {own[0]!r} itself",
            "Leave it out of the inputs, or compare with onnxruntime.",
        )
    later = {name: value for name, value in inputs.items() if name not in states}
    return _started(subject, oracle, inputs, lambda _: later, _CALLS if states else 1)


def seeded_runs(subject: Subject, oracle: Oracle, seed: int) -> Iterator[Run]:
    """A run at each of several sizes, and a long one from the states' first values.

    Sizes that the model itself does not accept are left out, but at least one run is given.
    """
    manifest, counter = subject.compiled.manifest, itertools.count()
    states = {port.name for port in manifest.states}

    def draw(sizes: Sizes, without: set[str]) -> Values:
        values = sample_inputs(manifest, subject.graph, sizes, [seed, next(counter)])
        return {name: value for name, value in values.items() if name not in without}

    def start(sizes: Sizes, count: int) -> Run:
        # Only the model knows which values its own states can have.
        first = draw(sizes, states & set(subject.own_states))
        try:
            return _started(
                subject, oracle, first, lambda now: draw({**sizes, **now}, states), count
            )
        except _OutgrownError as error:
            # The top of a growing state's range is reached by the call that fills it.
            fewer = {name: size - error.excess.get(name, 0) for name, size in sizes.items()}
            if fewer == sizes or any(fewer[x.name] < x.min for x in manifest.dims if x.given):
                raise
            return start(fewer, count)

    choices, accepted = trial_sizes(manifest, seed), list[Sizes]()
    for sizes in choices:
        try:
            run = start(sizes, _CALLS if states or len(choices) < _CALLS else 1)
        except InputError as error:
            if not accepted and sizes is choices[-1]:
                raise InputError(
                    f"seeded inputs do not suit this model ({error})",
                    "Give real ones with --inputs.",
                ) from error
            at = spelled(sizes)
            subject.observer.note(f"{oracle.name} does not take seeded inputs at {at}; skipped")
        else:
            if run.first.sizes not in accepted:
                accepted.append(run.first.sizes)
                yield run
    if states:
        accepted.sort(key=lambda sizes: sum(sizes.values()))
        turns = itertools.cycle(accepted)
        empty = {dim.name: dim.min for dim in manifest.dims if dim.updated}

        def later(now: Sizes) -> Values:
            return draw({**next(turns), **now}, states)

        try:
            yield _started(subject, oracle, later(empty), later, _CALLS_FROM_THE_START)
        except InputError as error:
            subject.observer.note(f"no run starts from the states' first values, since {error}")


def _started(
    subject: Subject, oracle: Oracle, first: Values, later: Callable[[Sizes], Values], count: int
) -> Run:
    """`later` gives the inputs of a further call, for the sizes that the states have by then."""
    manifest, runner, numbers = subject.compiled.manifest, oracle.start(), iter(range(1, count))
    limits = {dim.name: dim.max for dim in manifest.dims}

    def state_sizes(states: Mapping[str, Any]) -> dict[str, int]:
        ports = (port for port in manifest.states if port.name in states)
        pairs = (pair for x in ports for pair in zip(x.shape, states[x.name].shape, strict=False))
        return {name: size for name, size in pairs if isinstance(name, str)}

    def call(values: Values) -> Call:
        inputs, sizes = subject.completed(values)
        wanted, shapes = runner(subject.feeds(inputs)), [port.shape for port in manifest.inputs]
        for port in (port for port in manifest.states if port.source in wanted):
            if is_placeholder(wanted[port.source].shape, port.shape, shapes):
                wanted[port.source] = inputs[port.name]
        after = state_sizes(
            {x.name: wanted[x.source] for x in manifest.states if x.source in wanted}
        )
        if excess := {name: n - limits[name] for name, n in after.items() if n > limits[name]}:
            raise _OutgrownError(excess)
        return Call(sizes, inputs, wanted)

    def follow(states: Values) -> Call | None:
        if (number := next(numbers, None)) is None:
            return None
        try:
            return call({**later(state_sizes(states)), **states})
        except _OutgrownError:
            return None
        except InputError as error:
            subject.observer.note(f"a run ends before call {number + 1}, since {error}")
            return None

    given = {port.name: first[port.name] for port in manifest.states if port.name in first}
    return Run(call(first), given, follow)


def performed(subject: Subject, oracle: Oracle, run: Run) -> list[Call]:
    """The calls with the compiled model's results. It carries its states as it does for a user.

    The oracle is fed those states, so that rounding does not build up from call to call.
    """
    model, done = subject.compiled, []
    model.reset(run.states)
    call: Call | None = run.first
    while call is not None:
        if model.manifest.stream:
            got, state = calls.call(model, call.inputs), {}
        else:
            got = model.run({port.name: call.inputs[port.name] for port in model.manifest.inputs})
            state = model.state
            got |= {port.source: state[port.name] for port in model.manifest.states}
        done.append(replace(call, got=got))
        call = run.follow(state)
    nearby = nearby_results(oracle, [subject.feeds(each.inputs) for each in done])
    known = precisions(subject.graph, subject.options.machine.half, oracle.rounds_otherwise)
    return [
        replace(x, differences=compare_all(x.got, x.wanted, known, functools.partial(nearby, n)))
        for n, x in enumerate(done)
    ]


def nearby_results(oracle: Oracle, feeds: Sequence[Values]) -> Callable[[int], list[Values]]:
    """For a call's number, the oracle's results when all inputs are nudged. It runs on demand."""

    @functools.cache
    def runs() -> list[list[Values]]:
        try:
            return [list(map(oracle.start(), x)) for x in zip(*map(nudged, feeds), strict=True)]
        except InputError:
            return []

    return lambda number: [results[number] for results in runs()]


def spelled(sizes: Sizes) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())
