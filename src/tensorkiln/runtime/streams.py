"""Ending the signal of a streamed model, and running a whole signal through one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln.codegen.emit import Manifest
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.runtime import arguments
from tensorkiln.stream import Stream

if TYPE_CHECKING:
    from tensorkiln.runtime.calling import Caller


def stream_of(manifest: Manifest) -> Stream:
    if manifest.stream is None:
        raise InputError("only a stream can be flushed", "Compile the model with stream=.")
    return manifest.stream


def block_sizes(manifest: Manifest) -> range:
    axes = stream_of(manifest).inputs
    size = next(port.shape[axes[port.name]] for port in manifest.inputs if port.name in axes)
    if isinstance(size, int):
        return range(size, size + 1)
    return next(range(dim.min, dim.max + 1) for dim in manifest.dims if dim.name == size)


class Signal:
    """Inputs of any length, checked. With none of those that have time, it has no steps."""

    def __init__(self, manifest: Manifest, inputs: Mapping[str, Any]) -> None:
        self._axes, self.arrays = stream_of(manifest).inputs, dict[str, Array]()
        lengths = set()
        for port in manifest.inputs:
            shape, axis = manifest.largest_shape(port), self._axes.get(port.name)
            if port.name in inputs:
                array = arguments.as_array(inputs[port.name], port)
            elif axis is None:
                raise InputError(f"the input {port.name!r} is needed until the stream has ended")
            else:
                array = np.empty([*shape[:axis], 0, *shape[axis + 1 :]], port.element_type.numpy)
            if axis is not None and axis < array.ndim:
                shape[axis] = array.shape[axis]
                lengths.add(shape[axis])
            arguments.bind_sizes(array.shape, replace(port, shape=[*shape]), {}, {})
            self.arrays[port.name] = array
        if len(lengths) > 1:
            raise InputError(f"the inputs must be equally long, and have {sorted(lengths)} steps")
        self.steps: int = lengths.pop()

    def block(self, start: int, size: int) -> dict[str, Array]:
        """Filled with zeros where the signal has ended."""
        block = dict(self.arrays)
        for name, axis in self._axes.items():
            part = block[name][(slice(None),) * axis + (slice(start, start + size),)]
            widths = [(0, (size - length) * (n == axis)) for n, length in enumerate(part.shape)]
            block[name] = np.pad(part, widths)
        return block


def flush(
    model: Caller, inputs: Mapping[str, Any], choose: Callable[[range], int] = max
) -> dict[str, Array]:
    """All that is still to come, if the signal ends with `inputs`. `choose` sizes each block."""
    stream, signal, state = stream_of(model.manifest), Signal(model.manifest, inputs), model.state
    taken = int(state[stream.position])
    total = taken + signal.steps
    if missing := (stream.remainder - total) % stream.multiple:
        raise InputError(
            f"the signal has {total} steps, and the model takes only lengths that leave "
            f"{stream.remainder} when divided by {stream.multiple}",
            f"Add {missing} steps of silence.",
        )
    ends = {name: x.delay + stream.length(name, total) for name, x in stream.outputs.items()}
    blocks: list[dict[str, Array]] = []
    now, sizes = taken, block_sizes(model.manifest)
    model.reset(state | {stream.end: np.int64(total + 1)})
    try:
        while not blocks or any(x.given(now) < ends[name] for name, x in stream.outputs.items()):
            size = choose(sizes)
            blocks.append(model.run(signal.block(now - taken, size)))
            now += size
    except InputError:
        model.reset(state)
        raise
    results = blocks[-1]
    for name, output in stream.outputs.items():
        joined = np.concatenate([block[name] for block in blocks], output.axis)
        results[name] = joined.take(np.arange(ends[name] - output.given(taken)), output.axis)
    return results


def run_whole(
    model: Caller, inputs: Mapping[str, Any], choose: Callable[[range], int] = max
) -> dict[str, Array]:
    """What the model gives for a whole signal, without the delay."""
    model.reset()
    results = flush(model, inputs, choose)
    model.reset()
    for name, output in stream_of(model.manifest).outputs.items():
        results[name] = np.delete(results[name], slice(output.delay), output.axis)
    return results
