"""Timing a compiled model beside other runtimes, whose results must agree with it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensorkiln.runtime.guest import Image
from tensorkiln.tools import calls, peers
from tensorkiln.tools.bench.emulation import Emulation, emulate
from tensorkiln.tools.bench.profile import Profile, profile, profiled
from tensorkiln.tools.bench.timing import time_interleaved
from tensorkiln.tools.samples import sample_inputs
from tensorkiln.tools.subject import Subject, built
from tensorkiln.tools.verify.comparison import compare_all, nudged
from tensorkiln.tools.verify.precision import precisions

OURS = "tensorkiln"


@dataclass(frozen=True)
class Timing:
    runtime: str
    seconds: float | None = None
    # Its time over ours.
    ratio: float | None = None
    agrees: bool | None = None
    problem: str = ""


@dataclass(frozen=True)
class Benchmark:
    target: str
    threads: int
    shapes: dict[str, list[int]]
    timings: list[Timing]
    profile: Profile | None
    # In place of our time and the profile, for a target that this processor does not run.
    emulation: Emulation | None = None

    @property
    def passed(self) -> bool:
        """A peer can be wrong too, so one that agrees is enough."""
        votes = [timing.agrees for timing in self.timings if timing.agrees is not None]
        return any(votes) or not votes


def benchmark(
    subject: Subject,
    inputs: Mapping[str, Any] | None = None,
    against: Sequence[str] | None = None,
    *,
    seconds: float = 2.0,
    per_kernel: bool = False,
) -> Benchmark:
    """Time one call on `inputs`, or else on seeded ones of the largest sizes."""
    if against is None:
        against = [name for name in ["onnxruntime"] if peers.is_installed(name)]
    for name in against:
        peers.require(name)
    observer, threads = subject.observer, subject.options.machine.threads
    model = built(subject.compiled, observer)
    if inputs is None:
        drawn = sample_inputs(model.manifest, subject.graph)
        inputs = {name: x for name, x in drawn.items() if name not in subject.own_states}
    given, _ = subject.completed(inputs)
    if model.manifest.stream and against:
        observer.note("other runtimes keep no history, so a stream's block is timed alone")
        against = []
    got = calls.call(model, given) if against else {}
    if calls.grows(model.manifest):
        observer.note("our time includes putting the state back before each call")

    callables: dict[str, peers.Peer] = {OURS: calls.repeatable(model, given)}
    timings = {OURS: Timing(OURS)}
    for name in against:
        observer.progress(f"Preparing {name}")
        try:
            callables[name], timings[name] = _checked(name, subject, given, got)
        except peers.PeerError as error:
            timings[name] = Timing(name, problem=str(error))
    shapes = {name: list(x.shape) for name, x in given.items() if hasattr(x, "shape")}
    observer.progress("Timing")
    if isinstance(model.code, Image):
        # The peers run on another machine than ours does, so only their results compare.
        found = emulate(model, profiled(subject) if per_kernel else None, given, seconds)
        timings[OURS] = Timing(OURS, found.seconds)
        return Benchmark(model.manifest.target, threads, shapes, [*timings.values()], None, found)
    medians = time_interleaved(callables, seconds)
    for name, median in medians.items():
        ratio = median / medians[OURS]
        timings[name] = dataclasses.replace(timings[name], seconds=median, ratio=ratio)

    kernels = profile(profiled(subject), given, seconds / 2) if per_kernel else None
    return Benchmark(model.manifest.target, threads, shapes, list(timings.values()), kernels)


def _checked(
    name: str, subject: Subject, inputs: Mapping[str, Any], got: Mapping[str, Any]
) -> tuple[peers.Peer, Timing]:
    """The peer, and whether its first call agrees with ours."""

    def prepared(values: Mapping[str, Any]) -> peers.Peer:
        threads = subject.options.machine.threads
        return peers.make_peer(name, subject.path, subject.feeds(values), threads, subject.origin)

    peer, known = (
        prepared(inputs),
        precisions(subject.graph, subject.options.machine.half, foreign=True),
    )
    nearby = functools.cache(lambda: [prepared(each)() for each in nudged(inputs)])
    with peers.blaming(name):
        wrong = [each for each in compare_all(got, peer(), known, nearby) if not each.passed]
    if not wrong:
        return peer, Timing(name, agrees=True)
    if all(each.name in known and known[each.name].random for each in wrong):
        return peer, Timing(name, problem="not compared: the outputs depend on random numbers")
    return peer, Timing(name, agrees=False, problem=f"{wrong[0].name}: {wrong[0].explanation}")
