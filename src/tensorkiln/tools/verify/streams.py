"""Comparing a stream with an oracle that takes the whole signal at once."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tensorkiln.codegen.plan import Goal
from tensorkiln.codegen.schedules import Machine
from tensorkiln.compiler import compile_model
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.options import Observer
from tensorkiln.runtime import streams
from tensorkiln.tools.peers import Values
from tensorkiln.tools.samples import sample_inputs
from tensorkiln.tools.subject import Subject
from tensorkiln.tools.verify.oracles import Oracle
from tensorkiln.tools.verify.runs import Call, Run


def whole_runs(subject: Subject, oracle: Oracle, inputs: Values | None, seed: int) -> Iterator[Run]:
    """A run for `inputs`, or for each of some seeded signals. Its one call is the whole signal."""

    def run(values: Values) -> Run:
        signals, sizes = subject.completed(values)
        return Run(Call(sizes, signals, oracle.start()(subject.feeds(signals))), {}, lambda _: None)

    if inputs is not None:
        yield run(inputs)
        return
    manifest, random = subject.compiled.manifest, np.random.default_rng(seed)
    stream, block = streams.stream_of(manifest), streams.block_sizes(manifest)[-1]
    longest = (stream.horizon // block + 3) * block
    others = random.integers(longest // 2, longest, 2)
    lengths = [n + (stream.remainder - n) % stream.multiple for n in (longest, *others.tolist())]
    for length in dict.fromkeys(lengths):
        try:
            yield run(_seeded(subject, length, seed))
        except InputError as error:
            if length == lengths[0]:
                raise InputError(
                    f"seeded inputs do not suit this model ({error})",
                    "Give real ones with --inputs.",
                ) from error
            subject.observer.note(f"{oracle.name} does not take {length} steps; skipped")


def _seeded(subject: Subject, length: int, seed: int) -> Values:
    manifest = subject.compiled.manifest
    axes = streams.stream_of(manifest).inputs
    ports = [
        replace(x, shape=[length if n == axes.get(x.name) else d for n, d in enumerate(x.shape)])
        for x in manifest.inputs
    ]
    whole = replace(manifest, inputs=ports, states=[])
    return sample_inputs(whole, subject.graph, seed=[seed, length])


def single_call(subject: Subject, call: Call) -> Call:
    """The call itself, or for a stream the last block of its signal, for a testbench to make.

    The oracle gives the outputs. It has no such states, so a build for this processor gives those.
    """
    if subject.compiled.manifest.stream is None:
        return call
    machine = Machine.of("native", 1, subject.options.machine.exact, "full")
    options = replace(subject.options, machine=machine, goal=Goal())
    model = compile_model(subject.path, options, Observer())
    signal, size = (
        streams.Signal(model.manifest, call.inputs),
        streams.block_sizes(model.manifest)[-1],
    )
    stream = streams.stream_of(model.manifest)
    start = max(signal.steps - 1, 0) // size * size
    model.reset({stream.end: np.int64(signal.steps + 1)})
    for earlier in range(0, start, size):
        model.run(signal.block(earlier, size))
    block, before = signal.block(start, size), model.state
    wanted = {**model.run(block), **call.wanted}
    for name, output in stream.outputs.items():
        steps = np.arange(output.given(start), output.given(start + size)) - output.delay
        wanted[name] = _steps_or_zeros(call.wanted[name], steps, output.axis)
    ports = zip(
        subject.compiled.manifest.states, before.values(), model.state.values(), strict=True
    )
    for port, old, new in ports:
        block[port.name], wanted[port.source] = old, new
    return Call(call.sizes, block, wanted)


def _steps_or_zeros(signal: Array, steps: Array, axis: int) -> Array:
    bordered = np.pad(signal, [(1, 1) if n == axis else (0, 0) for n in range(signal.ndim)])
    return bordered.take(steps + 1, axis, mode="clip")
