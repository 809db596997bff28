"""Calling a model like its graph: states are passed as inputs and returned as outputs.

A stream is given whole signals, as its graph is, and its states stay inside.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tensorkiln.codegen.emit import Manifest
from tensorkiln.codegen.emit.encoding import corner
from tensorkiln.runtime import Model, arguments, streams


def completed(
    manifest: Manifest, values: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, int]]:
    """A caller's values, checked, and their varying sizes.

    An optional that is left out is absent, and a state has its first value.
    """
    optionals = [x.name for x in manifest.inputs if x.container and x.container.optional]
    full = dict.fromkeys(optionals) | dict(values)
    states = [port.name for port in manifest.states]
    arguments.check_names([name for name in full if name not in states], manifest.inputs)
    if manifest.stream:
        signal = streams.Signal(manifest, full)
        return signal.arrays, {manifest.stream.dimension: signal.steps}
    dims, sizes = {dim.name: dim for dim in manifest.dims}, dict[str, int]()
    for port in manifest.inputs + manifest.states:
        if port.container:
            arguments.as_tensors(full[port.name], port)
        elif port.name in full:
            shape = arguments.as_array(full[port.name], port).shape
            arguments.bind_sizes(shape, port, dims, sizes)
            full[port.name] = np.asarray(full[port.name], port.model_type.numpy)
    for port in manifest.states:
        least = [n if isinstance(n, int) else sizes.setdefault(n, dims[n].min) for n in port.shape]
        first = corner(manifest.first_value(port), least)
        full.setdefault(port.name, first.astype(port.model_type.numpy, "C"))
    return full, sizes


def call(model: Model, values: Mapping[str, Any]) -> dict[str, Any]:
    """The outputs, and each state's next value under the name of its output."""
    if model.manifest.stream:
        signals, _ = completed(model.manifest, values)
        return streams.run_whole(model, signals, _varied(random.Random(0)))
    outputs = repeatable(model, values)()
    state = model.state
    return outputs | {port.source: state[port.name] for port in model.manifest.states}


def _varied(chance: random.Random) -> Callable[[range], int]:
    """Sizes for blocks, with both ends of their range often among them."""
    return lambda sizes: chance.choice([sizes[0], sizes[-1], chance.choice(sizes)])


def repeatable(model: Model, values: Mapping[str, Any]) -> Callable[[], dict[str, Any]]:
    """A call to time. A state that grows is reset before each call, since it would overflow."""
    inputs, _ = completed(model.manifest, values)
    if model.manifest.stream:
        signal, sizes = streams.Signal(model.manifest, inputs), streams.block_sizes(model.manifest)
        block = signal.block(0, min(max(signal.steps, sizes[0]), sizes[-1]))
        model.reset()
        return lambda: model.run(block)
    state = {port.name: inputs.pop(port.name) for port in model.manifest.states}
    state = {name: value for name, value in state.items() if name in values}
    model.reset(state)

    def from_the_start() -> dict[str, Any]:
        model.reset(state)
        return model.run(inputs)

    return from_the_start if grows(model.manifest) else lambda: model.run(inputs)


def grows(manifest: Manifest) -> bool:
    return any(dim.updated for dim in manifest.dims)
