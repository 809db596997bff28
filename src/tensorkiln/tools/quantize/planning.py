"""Turning calibration statistics, and a precision for each layer, into encodings."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from tensorkiln.dtypes import Array, DType
from tensorkiln.tools.data.samples import Samples
from tensorkiln.tools.quantize import rounding
from tensorkiln.tools.quantize.calibration import Calibrator, Moments, in_passes
from tensorkiln.tools.quantize.encoding import Encoding
from tensorkiln.tools.quantize.graphs import array_of, is_constant, kind_of, name_of
from tensorkiln.tools.quantize.layers import Layer, layers_of
from tensorkiln.tools.quantize.observers import RangeObserver
from tensorkiln.tools.quantize.placement import Group, Placement, moves_codes, results_of
from tensorkiln.tools.quantize.qdq import Plan
from tensorkiln.tools.quantize.running import Runner, evaluated
from tensorkiln.tools.quantize.settings import FLOAT, Precision, Settings

# A Concat's inputs and result share one range, unless that makes one this many times as wide.
_MOST_WIDENING = 4.0

# A group that is not listed stays in float.
Precisions: TypeAlias = Mapping[Group, Precision]


@dataclass(frozen=True)
class _Rounded:
    encoding: Encoding
    # None means weights rounded to the nearest, or an unchanged bias.
    weights: Array | None
    bias: Array | None


class Planner:
    """Calibrates once. After that, a plan for any mixture of precisions is cheap."""

    def __init__(self, model: ir.Model, placement: Placement, settings: Settings) -> None:
        self.model, self.placement, self._settings = model, placement, settings
        self.method = "mse" if settings.calibration == "auto" else settings.calibration
        self._observers: dict[ir.Value, RangeObserver] = {}
        self._ranges: dict[tuple[ir.Value, DType], tuple[float, float]] = {}
        self._means: dict[Layer, Array] = {}
        self._energies: dict[Layer, Array] = {}
        self._rounded: dict[tuple[Layer, DType], _Rounded] = {}

    def observers(self, precisions: Precisions) -> dict[ir.Value, RangeObserver]:
        """An observer for each tensor that needs a range. Update them before calling `plan`."""
        settings = self._settings
        for root in self._types(precisions):
            # The largest scores decide a model's answer, so they are never clipped.
            method = "minmax" if self._is_result(root) else self.method
            self._observers[root] = RangeObserver(method, settings.percentile)
            if kind_of(root.producer()) == "Softmax":
                # Cover probabilities up to 1, even if no sample came close.
                self._observers[root].update(np.ones(1, np.float32))
        return self._observers

    def calibrate(self, precisions: Precisions, samples: Samples, runner: Runner) -> None:
        settings = self._settings
        self.observers(precisions)
        sources = {
            group.layer: group.layer.source
            for group, precision in precisions.items()
            if group.layer and group.layer.source and precision.weights
            if settings.rounds_by_data
            or (settings.correct_bias and group.layer.bias)
            or precision.weights.bits < 8
        }
        calibrator = Calibrator(self.model, [*self._observers, *sources.values()], samples, runner)
        types = {group.layer: x.weights for group, x in precisions.items() if x.weights}
        for number, moments in enumerate(in_passes(list(sources), settings.rounds_by_data)):
            calibrator.observe({} if number else self._observers, moments)
            while moments:
                layer, learnt = moments.popitem()
                self._learn(layer, types[layer], learnt)

    def probe(self, precisions: Precisions, inputs: Mapping[str, Array]) -> None:
        """Learn from inputs that are not typical: only how large each channel is."""
        sources = {
            group.layer: name_of(group.layer.source)
            for group, precision in precisions.items()
            if group.layer and group.layer.source and precision.weights
        }
        (tensors,) = evaluated(self.model, list(sources.values()))([inputs])
        for layer, name in sources.items():
            (moments := Moments(layer, second=False)).update(tensors[name])
            if moments.count and np.isfinite(tensors[name]).all():
                self._energies[layer] = moments.energy(centred=False)

    @property
    def values_seen(self) -> int:
        return sum(observer.seen for observer in self._observers.values())

    def choose_ranges_by(self, method: str) -> None:
        """Switch the method without calibrating again: all methods share the histograms."""
        self.method = method
        self._ranges.clear()
        for root, observer in self._observers.items():
            if not self._is_result(root):
                observer.method = method

    def plan(self, precisions: Precisions) -> Plan:
        plan, placement = Plan(is_dynamic=self._settings.is_dynamic), self.placement
        encodings = self._activation_encodings(precisions)
        readers: dict[ir.Value, set[str]] = defaultdict(set)
        for value in placement.outputs:
            readers[value].add("")
        for group in placement.groups:
            precision = precisions.get(group, FLOAT)
            if group.only_moves or precision.activations:
                for value in (*group.inputs, *group.constants):
                    readers[value].update(node.name or "" for node in group.nodes)
            if precision.activations:
                for value in group.constants:
                    encoding = Encoding.of_values(array_of(value), precision.activations, False)
                    plan.encodings[name_of(value)] = encoding
            if group.layer and precision.weights:
                source = group.layer.source if precision.activations else None
                read = encodings[placement.roots[source]] if source else None
                _add_layer(plan, group.layer, self._weights_of(group, precisions), read)
        for value, root in placement.roots.items():
            if root in encodings:
                plan.encodings[name_of(value)] = encodings[root]
        for value, names in readers.items():
            # An integer kernel's result exists only as codes.
            producer = placement.producers.get(value)
            if not producer or not (
                producer.only_moves or precisions.get(producer, FLOAT).activations
            ):
                plan.readers[name_of(value)] = names
        return plan

    def _is_result(self, root: ir.Value) -> bool:
        is_output = any(self.placement.roots.get(x) is root for x in self.model.graph.outputs)
        readers = self.placement.readers[root]
        return is_output or any(reader.kind.endswith("Softmax") for reader in readers)

    def _types(self, precisions: Precisions) -> dict[ir.Value, DType]:
        """Each root that is read as integers, with the widest type that a reader asks for."""
        placement, usual = self.placement, self._settings.precision.activations
        ports = {placement.roots[value] for value in (*placement.inputs, *placement.outputs)}
        types = {}
        for root in dict.fromkeys(placement.roots.values()):
            asked = [precisions.get(group, FLOAT).activations for group in placement.readers[root]]
            # Inputs and outputs keep their type, even if their readers are raised.
            if wanted := [each for each in ([usual] if root in ports else asked) if each]:
                types[root] = max(wanted, key=lambda dtype: dtype.bits)
        return types

    def _range(self, root: ir.Value, dtype: DType) -> tuple[float, float]:
        if (root, dtype) not in self._ranges:
            symmetric = self._settings.symmetric_activations
            self._ranges[root, dtype] = self._observers[root].range(dtype, symmetric)
        return self._ranges[root, dtype]

    def _activation_encodings(self, precisions: Precisions) -> dict[ir.Value, Encoding]:
        types, roots = self._types(precisions), self.placement.roots
        ranges = {root: self._range(root, dtype) for root, dtype in types.items()}
        families = {root: [root] for root in types}
        for group in self.placement.groups:
            whole = roots.get(group.outputs[0]) if group.kind == "Concat" else None
            for part in (roots[value] for value in group.inputs):
                if whole in types and types.get(part) is types[whole]:
                    joined = list(dict.fromkeys(families[whole] + families[part]))
                    low, high = _union([ranges[each] for each in joined])
                    narrowest = min(ranges[each][1] - ranges[each][0] for each in joined)
                    if high - low <= _MOST_WIDENING * narrowest:
                        families.update(dict.fromkeys(joined, joined))
        symmetric = self._settings.symmetric_activations
        return {
            root: Encoding.of_range(*_union([ranges[x] for x in family]), types[root], symmetric)
            for root, family in families.items()
        }

    def _learn(self, layer: Layer, dtype: DType, moments: Moments) -> None:
        """Round the weights now, so that the large second moment need not be kept."""
        if not moments.count:
            return
        corrects = self._settings.correct_bias and layer.bias is not None
        if corrects:
            self._means[layer] = moments.mean
        self._energies[layer] = moments.energy(centred=corrects)
        self._round(layer, dtype, moments.second_moment(centred=corrects), moments.count)

    def _round(
        self, layer: Layer, dtype: DType, moment: Array | None = None, count: int = 0
    ) -> _Rounded:
        if (layer, dtype) in self._rounded:
            return self._rounded[layer, dtype]
        settings, root = self._settings, layer.source and self.placement.roots[layer.source]
        encoding = rounding.weight_encoding(layer, dtype, settings, self._energies.get(layer))
        if root in self._observers and (activations := settings.precision.activations):
            read = Encoding.of_range(*self._range(root, activations), activations)
            encoding = rounding.with_room_for_bias(encoding, layer, read.scale)
        weights = bias = None
        if moment is not None:
            weights = rounding.round_by_data(layer, encoding, settings, moment, count)
        if layer in self._means:
            chosen = encoding.simulate(array_of(layer.weights)) if weights is None else weights
            bias = rounding.corrected_bias(layer, chosen, self._means[layer])
        self._rounded[layer, dtype] = _Rounded(encoding, weights, bias)
        return self._rounded[layer, dtype]

    def _weights_of(self, group: Group, precisions: Precisions) -> _Rounded:
        """A table takes the codes of the product that is tied to it, so that one copy serves."""
        layer, dtype = group.layer, precisions[group].weights
        assert layer is not None and dtype is not None
        tied = self.placement.ties.get(group)
        if not (tied and tied.layer) or precisions.get(tied) != Precision(dtype, None):
            return self._round(layer, dtype)
        shared = self._round(tied.layer, dtype)
        if tied.layer.channel_axis == layer.channel_axis:
            return _Rounded(shared.encoding, shared.weights, None)
        weights = None if shared.weights is None else shared.weights.T
        return _Rounded(shared.encoding.transposed(), weights, None)


def _add_layer(plan: Plan, layer: Layer, rounded: _Rounded, read: Encoding | None) -> None:
    plan.encodings[name_of(layer.weights)] = rounded.encoding
    for value, array in ((layer.weights, rounded.weights), (layer.bias, rounded.bias)):
        if value is not None and array is not None:
            plan.constants[name_of(value)] = array
    _add_bias(plan, layer, read)


def complete(graph: ir.Graph, plan: Plan) -> Plan:
    """Add what another tool's encodings leave out: moved tensors, and often biases."""
    for node in graph:
        source = node.inputs[0] if moves_codes(node) else None
        if source and not is_constant(source) and name_of(source) in plan.encodings:
            for value in results_of(node):
                plan.encodings.setdefault(name_of(value), plan.encodings[name_of(source)])
    for layer in layers_of(graph):
        bias = layer.bias
        if layer.source and bias and len(bias.uses()) == 1 and name_of(bias) not in plan.encodings:
            _add_bias(plan, layer, plan.encodings.get(name_of(layer.source)))
    return plan


def _add_bias(plan: Plan, layer: Layer, read: Encoding | None) -> None:
    """Put the bias on the grid of the accumulator, if there is one such grid and the bias fits."""
    weights = plan.encodings.get(name_of(layer.weights))
    if layer.bias is None or weights is None or read is None or read.axis is not None:
        return
    if weights.block_size or weights.axis not in (None, layer.channel_axis):
        return
    name = name_of(layer.bias)
    encoding = Encoding.of_bias(read.scale, layer.per_channel(weights.scale))
    if (np.abs(plan.constants.get(name, array_of(layer.bias))) < encoding.limits[1] / 2).all():
        plan.encodings[name] = encoding


def _union(ranges: list[tuple[float, float]]) -> tuple[float, float]:
    return min(low for low, _ in ranges), max(high for _, high in ranges)
