"""The operands in a module that stand for the tensors which `quantize` would round."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError
from tensorkiln.nn.correspondence import Call, Correspondence, Operand
from tensorkiln.nn.interception import RETURN
from tensorkiln.tools.quantize.encoding import Encoding
from tensorkiln.tools.quantize.graphs import array_of, assign, name_of
from tensorkiln.tools.quantize.layers import Layer
from tensorkiln.tools.quantize.observers import RangeObserver
from tensorkiln.tools.quantize.placement import Group
from tensorkiln.tools.quantize.planning import Planner
from tensorkiln.tools.quantize.settings import Precision, Settings


class Places:
    """Once its `observers` have seen their operands, it can give the `quantizers`."""

    def __init__(
        self,
        export: Correspondence,
        settings: Settings,
        precision: Precision,
        keep_float: Sequence[str],
    ) -> None:
        self._export, placement = export, export.placement
        self._planner = Planner(export.model, placement, settings)
        groups = [each for each in placement.computing if each.layer or precision.activations]
        self._precisions = dict.fromkeys(_not_kept(groups, export, keep_float), precision)
        # The calls that have a tensor to round inside them, where no operand stands for it.
        self.hiding: list[Call] = []
        # Each constant's operand, and whether the graph holds that transposed.
        self._constants: dict[str, tuple[Operand, bool]] = {}
        for group in self._precisions:
            self._find_constants(group)

        self.observers: dict[Operand, RangeObserver] = {}
        self._observed: set[ir.Value] = set()
        wanted = self._planner.observers(self._precisions)
        self.count = len(wanted) + sum(group.layer is not None for group in self._precisions)
        for root, observer in wanted.items():
            moved = [value for value, source in placement.roots.items() if source is root]
            if reads := [x for value in moved for x in export.reads_of(name_of(value))]:
                self.observers[reads[0]] = observer
                self._observed.add(root)
            else:
                self._hide_in(export.calls_of(root.producer()))

    def quantizers(self) -> Iterator[tuple[Encoding, list[Operand]]]:
        export, plan = self._export, self._planner.plan(self._precisions)
        for name, (operand, is_transposed) in self._constants.items():
            if encoding := plan.encodings.get(name):
                yield encoding.transposed() if is_transposed else encoding, [operand]
        nodes = {node.name: node for node in export.model.graph}
        for value, root in export.placement.roots.items():
            if root not in self._observed:
                continue
            reads = export.reads_of(name := name_of(value))
            operands = [each for each in reads if not each.call.passes_on]
            if (readers := plan.readers.get(name)) is not None:
                calls = [x for each in readers for x in export.calls_of(nodes.get(each))]
                sites = {call.site for call in calls} | ({RETURN} if "" in readers else set())
                operands = [each for each in operands if each.call.site in sites]
            if operands:
                yield plan.encodings[name], _before_dropout(operands, reads)

    def _hide_in(self, calls: list[Call]) -> None:
        self.hiding += [call for call in calls[:1] if call not in self.hiding]

    def _find_constants(self, group: Group) -> None:
        calls = [call for node in group.nodes for call in self._export.calls_of(node)]
        arrays = {Operand(call, n): x for call in calls for n, x in call.constants.items()}
        bias = group.layer.bias if group.layer else None
        # A Python number needs no quantizer: the grid of one value holds it exactly.
        for value in filter(None, (*group.constants, bias)):
            stored = array_of(value)
            for operand, array in arrays.items():
                if array.shape == stored.shape and np.allclose(array, stored):
                    self._constants.setdefault(name_of(value), (operand, False))
        # A batch norm becomes a convolution with one weight to each scale, which loses nothing.
        is_norm = any(call.site.function == "batch_norm" for call in calls)
        if group.layer and not self._find_weights(group.layer, arrays) and not is_norm:
            self._hide_in(calls)

    def _find_weights(self, layer: Layer, arrays: Mapping[Operand, Array]) -> bool:
        """The graph's may be transposed, or include a scale that the module applies later."""
        stored = array_of(layer.weights)
        layouts = {(operand, False): array for operand, array in arrays.items()}
        layouts |= {(operand, True): x.T for operand, x in arrays.items() if x.ndim == 2}
        fitting = [place for place, array in layouts.items() if array.shape == stored.shape]
        if fitting:
            best = max(fitting, key=lambda place: _likeness(layouts[place], stored))
            self._constants[name_of(layer.weights)] = best
            # The grid is chosen for the operand as it is.
            assign(layer.weights, layouts[best])
        return bool(fitting)


def _likeness(a: Array, b: Array) -> float:
    """The cosine between the magnitudes, which a negative scale leaves as it is."""
    return float(np.vdot(np.abs(a), np.abs(b)) / (np.linalg.norm(a) * np.linalg.norm(b) or 1))


def _before_dropout(chosen: list[Operand], reads: list[Operand]) -> list[Operand]:
    """Round before the calls that leave no node. In training, dropout scales past the range."""
    for operand in reversed(reads):
        readers = operand.call.readers
        if operand.call.passes_on and readers and all(each in chosen for each in readers):
            chosen = [operand, *(each for each in chosen if each not in readers)]
    return chosen


def _not_kept(groups: list[Group], export: Correspondence, patterns: Sequence[str]) -> list[Group]:
    if not groups:
        raise ModelError("the module has nothing to quantize: no layer of it computes in float32")
    sites = {group: [call.site for call in export.calls_of(group.nodes[0])] for group in groups}
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        kept = [
            group
            for group, own in sites.items()
            if any(fnmatch.fnmatchcase(f"{site.path}.", f"{pattern}.*") for site in own)
        ]
        if not kept:
            paths = (site.module or site.path for own in sites.values() for site in own)
            names = ", ".join(dict.fromkeys(paths))
            raise ModelError(
                f"keep_float={pattern!r} matches nothing", f"The candidates are {names}."
            )
        groups = [group for group in groups if group not in kept]
    return groups
