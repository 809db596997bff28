"""Ending the signal of a streamed model, and running a whole signal through one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln.codegen.emit import Manifest
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError

if TYPE_CHECKING:
    from tensorkiln.runtime.calling import Caller


def block_sizes(manifest: Manifest) -> range:
    assert manifest.stream
    port = next(port for port in manifest.inputs if port.name in manifest.stream.inputs)
    size = port.shape[manifest.stream.inputs[port.name]]
    if isinstance(size, int):
        return range(size, size + 1)
    return next(range(dim.min, dim.max + 1) for dim in manifest.dims if dim.name == size)


def flush(
    model: Caller, inputs: Mapping[str, Any], choose: Callable[[range], int] = max
) -> dict[str, Array]:
    """All that is still to come, if the signal ends with `inputs`. `choose` sizes each block."""
    manifest, state = model.manifest, model.state
    if (stream := manifest.stream) is None:
        raise InputError("only a stream can be flushed", "Compile the model with stream=.")
    rest, steps = _rest_of_signal(manifest, inputs)
    taken = int(state[stream.position])
    total = taken + steps
    if total % stream.multiple != stream.remainder:
        raise InputError(
            f"the signal has {total} steps, and the model takes only lengths that leave "
            f"{stream.remainder} when divided by {stream.multiple}",
            f"Add {(stream.remainder - total) % stream.multiple} steps of silence.",
        )
    owed = {
        name: max(output.delay + stream.length(name, total) - output.given(taken), 0)
        for name, output in stream.outputs.items()
    }
    model.reset(state | {stream.end: np.int64(total + 1)})
    try:
        return _drained(model, rest, owed, choose)
    except InputError:
        model.reset(state)
        raise


def _rest_of_signal(manifest: Manifest, inputs: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
    """The inputs and their steps. With no signal among them, they have none."""
    assert manifest.stream
    axes, rest, lengths = manifest.stream.inputs, dict(inputs), set[int]()
    for port in (port for port in manifest.inputs if port.name in axes):
        shape = manifest.largest_shape(port)
        shape[axes[port.name]] = 0
        empty = np.empty(shape, port.element_type.numpy)
        rest[port.name] = signal = np.asarray(inputs.get(port.name, empty))
        if signal.ndim != len(shape):
            raise InputError(f"the input {port.name!r} must have rank {len(shape)}")
        lengths.add(signal.shape[axes[port.name]])
    if len(lengths) > 1:
        raise InputError(f"the inputs must be equally long, and have {sorted(lengths)} steps")
    return rest, lengths.pop()


def _drained(
    model: Caller, rest: Mapping[str, Any], owed: Mapping[str, int], choose: Callable[[range], int]
) -> dict[str, Array]:
    stream, sizes = model.manifest.stream, block_sizes(model.manifest)
    assert stream
    blocks: list[dict[str, Array]] = []
    start, missing = 0, dict(owed)
    while not blocks or max(missing.values()) > 0:
        size = choose(sizes)
        signals = {x: _block(rest[x], axis, start, size) for x, axis in stream.inputs.items()}
        blocks.append(model.run({**rest, **signals}))
        start += size
        for name, output in stream.outputs.items():
            missing[name] -= blocks[-1][name].shape[output.axis]
    results = blocks[-1]
    for name, output in stream.outputs.items():
        joined = np.concatenate([block[name] for block in blocks], output.axis)
        results[name] = joined.take(np.arange(owed[name]), output.axis)
    return results


def _block(signal: Array, axis: int, start: int, size: int) -> Array:
    """Filled with zeros where the signal has ended."""
    part = signal[(slice(None),) * axis + (slice(start, start + size),)]
    widths = [(0, (size - part.shape[axis]) * (each == axis)) for each in range(part.ndim)]
    return np.pad(part, widths)
