"""Streaming samples through the float model, for ranges and for the moments of layers' inputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.graph.reference.arithmetic import subscript
from tensorkiln.tools.data.samples import Samples
from tensorkiln.tools.quantize.graphs import name_of
from tensorkiln.tools.quantize.layers import Layer
from tensorkiln.tools.quantize.observers import RangeObserver
from tensorkiln.tools.quantize.running import Runner

# The second moments of this many bytes are gathered in one pass over the samples.
_MOST_BYTES = 1 << 29
# Neighbouring positions are correlated, so a large call is subsampled to this many.
_MOST_POSITIONS = 1024
# Positions are held back until there are enough for a fast matrix product.
_POSITIONS_AT_ONCE = 256


class Moments:
    """The mean and energy of a layer's input patches, and optionally their covariance."""

    def __init__(self, layer: Layer, second: bool) -> None:
        self._layer, self._second = layer, second
        self._random = np.random.default_rng(0)
        self._sum = self._energy = self._squares = np.zeros(())
        self._origin: Array | None = None
        self._waiting: list[Array] = []
        self.count = 0

    def update(self, x: Array) -> None:
        patches, summed = self._layer.patches(x), len(self._layer.shape) - 1
        count = self._layer.position_count(patches)
        if not count:
            return
        if count > _MOST_POSITIONS:
            chosen = np.sort(self._random.choice(count, _MOST_POSITIONS, replace=False))
            patches = patches[subscript(..., *np.unravel_index(chosen, patches.shape[summed:]))]
        columns = patches.reshape(self._layer.groups, -1, min(count, _MOST_POSITIONS))
        self.count += columns.shape[2]
        self._sum = self._sum + columns.sum(2, np.float64)
        self._energy = self._energy + np.square(columns, dtype=np.float64).sum(2)
        if self._second:
            # Squares are taken around a point near the mean, which keeps float32 accurate.
            if self._origin is None:
                self._origin = columns.mean(2, keepdims=True)
            self._waiting.append(columns - self._origin)
            if sum(each.shape[2] for each in self._waiting) >= _POSITIONS_AT_ONCE:
                self._flush()

    @property
    def mean(self) -> Array:
        """[groups, depth]"""
        return self._sum / self.count

    def energy(self, centred: bool) -> Array:
        """[groups, depth]: the diagonal of the second moment. Few positions tell little of it."""
        energy = (self._energy / self.count - centred * self.mean**2).clip(0)
        return np.asarray(energy + energy.mean(1, keepdims=True) / self.count)

    def second_moment(self, centred: bool) -> Array | None:
        """[groups, depth, depth], around the mean or around 0."""
        if self._origin is None:
            return None
        self._flush()
        mean = self.mean[..., None]
        shift = mean - self._origin
        covariance: Array = self._squares / self.count - shift * shift.mT
        return covariance if centred else covariance + mean * mean.mT

    def _flush(self) -> None:
        if self._waiting:
            columns = np.concatenate(self._waiting, 2)
            products = columns @ columns.mT
            products += self._squares
            self._squares, self._waiting = products, []


def _moment_bytes(layer: Layer) -> int:
    return 4 * layer.groups * layer.depth**2


class Calibrator:
    """Compiles the float model once, with the tensors of interest as its outputs."""

    def __init__(
        self, model: ir.Model, tensors: Sequence[ir.Value], samples: Samples, runner: Runner
    ) -> None:
        self._run = runner.compiled(model, samples, [name_of(x) for x in dict.fromkeys(tensors)])
        self._samples = samples

    def observe(
        self, observers: Mapping[ir.Value, RangeObserver], moments: Mapping[Layer, Moments]
    ) -> None:
        for position, tensors in enumerate(self._run(self._samples)):
            for value, observer in observers.items():
                try:
                    observer.update(tensors[name_of(value)])
                except ValueError as reason:
                    raise _not_finite(value, position, str(reason)) from None
            for layer, each in moments.items():
                assert layer.source is not None
                if not np.isfinite(x := tensors[name_of(layer.source)]).all():
                    raise _not_finite(layer.source, position, "NaN or an infinity")
                each.update(x)


def _not_finite(value: ir.Value, position: int, what: str) -> InputError:
    return InputError(
        f"with sample {position}, {value.name!r} holds {what}, which no range covers",
        "Check that sample, or leave the layers that read it out with --keep-float.",
    )


def in_passes(layers: Sequence[Layer], second: bool) -> Iterator[dict[Layer, Moments]]:
    """Empty moments for the layers, as many at a time as fit in memory. Always one pass."""
    batch: dict[Layer, Moments] = {}
    room = _MOST_BYTES
    for layer in layers:
        wanted = second and _moment_bytes(layer) <= _MOST_BYTES
        size = _moment_bytes(layer) if wanted else 0
        if size > room:
            yield batch
            batch, room = {}, _MOST_BYTES
        batch[layer] = Moments(layer, wanted)
        room -= size
    yield batch
