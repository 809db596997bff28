"""Putting calibrated fake quantizers into a module, where `quantize` would put real ones."""

from __future__ import annotations

import fnmatch
import functools
import itertools
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from inspect import BoundArguments
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import Module, ModuleDict

from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError, ModelError
from tensorkiln.nn.batches import arguments_of, copied_arguments, inference_copy
from tensorkiln.nn.correspondence import Call, Correspondence, Operand
from tensorkiln.nn.folding import fold_batch_norms
from tensorkiln.nn.interception import (
    RETURN,
    Invocation,
    Opened,
    Site,
    intercept,
    label_modules,
    opening,
)
from tensorkiln.nn.preparation import copy_of
from tensorkiln.nn.quantizers import FakeQuantizer
from tensorkiln.tools.quantize.encoding import INTEGER_TYPES, Encoding
from tensorkiln.tools.quantize.graphs import array_of, assign, name_of
from tensorkiln.tools.quantize.observers import RangeObserver
from tensorkiln.tools.quantize.placement import Group
from tensorkiln.tools.quantize.planning import Planner
from tensorkiln.tools.quantize.qdq import Plan
from tensorkiln.tools.quantize.settings import Precision, Settings


class _Rounding(NamedTuple):
    position: int
    quantizer: str
    # A change to the operand must reach its other names, so a rounded copy will not do.
    in_place: bool


class Simulation(Module):
    """Runs `module`, and passes some operands of its calls through `quantizers`."""

    def __init__(self, module: Module, opened: Opened) -> None:
        super().__init__()
        self.module, self.quantizers = module, ModuleDict()
        self.training = module.training
        self._opened = opened
        self._roundings: dict[Site, list[_Rounding]] = {}

    def _add(self, name: str, encoding: Encoding, operands: Sequence[Operand]) -> None:
        name = re.sub(r"\W", "_", name)
        while name in self.quantizers or hasattr(self.quantizers, name):
            name += "_"
        self.quantizers[name] = FakeQuantizer(encoding).to(operands[0].example.device)
        for call, position in operands:
            rounding = _Rounding(position, name, position in call.written)
            self._roundings.setdefault(call.site, []).append(rounding)

    @property
    def forward(self) -> Any:
        """With the module's own signature, from which an export takes the inputs' names."""

        @functools.wraps(self.module.forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            return intercept(self.module, args, kwargs, self._opened, self._rounded)

        return forward

    def _rounded(self, site: Site, call: Invocation) -> Any:
        for position, quantizer, in_place in self._roundings.get(site, ()):
            rounded = self.quantizers[quantizer](operand := call.operands[position])
            call.operands[position] = operand.copy_(rounded) if in_place else rounded
        return call()

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
            return getattr(super().__getattr__("module"), name)


def simulate(
    module: Module,
    batches: Iterable[Any],
    *,
    weights: str = "int8",
    activations: str = "int8",
    granularity: str | None = None,
    block_size: int | None = None,
    symmetric_weights: bool = True,
    symmetric_activations: bool = False,
    full_range: bool = False,
    calibration: str = "mse",
    percentile: float = 99.99,
    keep_float: Sequence[str] = (),
) -> Module:
    """A copy of the module that computes as its quantized model will, and can be fine-tuned.

    A batch is a tensor, a tuple of arguments that may end with labels, or a dict of keywords. The
    options are those of `tk.quantize`; activations may also be "int4" or "uint4". `keep_float`
    has paths of modules, with wildcards. The result exports in QDQ form.
    """
    settings = Settings(
        weights=weights,
        activations=activations.replace("int4", "int8"),
        granularity=granularity,
        block_size=block_size,
        symmetric_weights=symmetric_weights,
        symmetric_activations=symmetric_activations,
        full_range=full_range,
        calibration=calibration,
        percentile=percentile,
        equalize=False,
    )
    module = copy_of(module)
    if any(isinstance(each, FakeQuantizer) for each in module.modules()):
        raise ModelError("the module is simulated already. Give the original.")
    single = isinstance(batches, Tensor | Mapping) or hasattr(batches, "__array__")
    stream = (arguments_of(module, batch) for batch in ([batches] if single else batches))
    if (first := next(stream, None)) is None:
        raise InputError("there are no batches to calibrate on")
    precision = Precision(settings.precision.weights, INTEGER_TYPES.get(activations))

    # Each round folds or opens what the export has shown, until every quantizer has an operand.
    opened: dict[Site, Any] = {}
    while True:
        label_modules(module)
        export = Correspondence(module, first, opened, settings)
        if fold_batch_norms(module, export):
            continue
        places = _Places(export, precision, keep_float, settings)
        more = [opening(call.site, call.invocation) for call in places.hiding]
        if not any(more):
            break
        opened.update(entry for each in more for entry in each.items())
    for call in places.hiding:
        warnings.warn(f"`quantize` rounds inside {call.site.path}, and this cannot.", stacklevel=2)

    _calibrate(module, opened, places.observers, itertools.chain([first], stream))
    simulation = Simulation(module, opened)
    plan = places.plan()
    for name, operands in places.operands(plan).items():
        label = f"{operands[0].call.site.path}_{operands[0].position}"
        simulation._add(label, plan.encodings[name], operands)
    return simulation


class _Places:
    """The operands that stand for the tensors which `quantize` would round."""

    def __init__(
        self,
        export: Correspondence,
        precision: Precision,
        keep_float: Sequence[str],
        settings: Settings,
    ) -> None:
        self._export, placement = export, export.placement
        self._planner = Planner(export.model, placement, settings)
        groups = [each for each in placement.computing if each.layer or precision.activations]
        self._precisions = dict.fromkeys(_not_kept(groups, export, keep_float), precision)
        self._reads: dict[str, list[Operand]] = defaultdict(list)
        for call in export.calls.values():
            for position, name in call.reads.items():
                self._reads[name].append(Operand(call, position))
        self._constants: dict[str, Operand] = {}
        self._transposed: set[str] = set()
        self._unobserved: set[ir.Value] = set()
        # The calls that have such a tensor inside them.
        self.hiding: list[Call] = []
        self.observers: dict[Operand, RangeObserver] = {}
        for group in self._precisions:
            self._find_constants(group)
        for root, observer in self._planner.observers(self._precisions).items():
            copies = [root, *(x for x, source in placement.roots.items() if source is root)]
            if operand := next((x for each in copies for x in self._reads[name_of(each)]), None):
                self.observers[operand] = observer
            else:
                self._unobserved.add(root)
                self._hide_in(export.calls_of(root.producer())[:1])

    def _hide_in(self, calls: list[Call]) -> None:
        self.hiding += [call for call in calls if call not in self.hiding]

    def _find_constants(self, group: Group) -> None:
        calls = [call for node in group.nodes for call in self._export.calls_of(node)]
        operands = [Operand(call, position) for call in calls for position in call.constants]
        arrays = {each: each.example.detach().cpu().numpy() for each in operands}
        layer = group.layer
        for value in filter(None, (*group.constants, layer and layer.bias)):
            for operand, array in arrays.items():
                if np.array_equal(array, array_of(value)):
                    self._constants.setdefault(name_of(value), operand)
        if layer is None:
            return
        # The graph's weights may be transposed, or have a scale folded in that the module applies
        # later. The grid is chosen for the operand as it is, in the graph's layout.
        stored = array_of(layer.weights)
        layouts = [
            (operand, array.T if is_transposed else array, is_transposed)
            for operand, array in arrays.items()
            for is_transposed in ([False, True] if array.ndim == 2 else [False])
        ]
        if fitting := [each for each in layouts if each[1].shape == stored.shape]:
            operand, array, is_transposed = max(fitting, key=lambda x: _likeness(x[1], stored))
            assign(layer.weights, array)
            self._constants[name_of(layer.weights)] = operand
            self._transposed.update([name_of(layer.weights)] if is_transposed else [])
        elif not any(call.site.function == "batch_norm" for call in calls):
            # A batch norm becomes a convolution with one weight to a scale, which loses nothing.
            self._hide_in(calls[:1])

    def plan(self) -> Plan:
        """With each encoding in the layout of its operand."""
        plan = self._planner.plan(self._precisions)
        for name in self._transposed:
            plan.encodings[name] = plan.encodings[name].transposed()
        return plan

    def operands(self, plan: Plan) -> dict[str, list[Operand]]:
        """Those to round, by the name of their encoding."""
        found = {name: [x] for name, x in self._constants.items() if name in plan.encodings}
        nodes = {node.name: node for node in self._export.model.graph}
        for value, root in self._export.placement.roots.items():
            name = name_of(value)
            if name not in plan.encodings or root in self._unobserved:
                continue
            operands = [each for each in self._reads[name] if not each.call.passes_on]
            if (readers := plan.readers.get(name)) is not None:
                calls = [x for each in readers for x in self._export.calls_of(nodes.get(each))]
                sites = {call.site for call in calls} | ({RETURN} if "" in readers else set())
                operands = [each for each in operands if each.call.site in sites]
            if operands:
                found[name] = _before_dropout(operands, self._reads[name])
        return found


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
            raise ModelError(f"keep_float={pattern!r} matches nothing. The candidates are {names}.")
        groups = [group for group in groups if group not in kept]
    return groups


def _calibrate(
    module: Module,
    opened: Opened,
    observers: Mapping[Operand, RangeObserver],
    batches: Iterator[BoundArguments],
) -> None:
    """A module's states go from batch to batch, from their first values."""
    by_site = defaultdict(list)
    for (call, position), observer in observers.items():
        by_site[call.site].append((position, observer))

    def observe(site: Site, call: Invocation) -> Any:
        for position, observer in by_site.get(site, ()):
            try:
                observer.update(call.operands[position].detach().cpu().numpy())
            except ValueError as error:
                raise InputError(
                    f"on these batches, an input of {site.path} holds {error}"
                ) from None
        return call()

    running = inference_copy(module)
    with torch.no_grad():
        for batch in batches:
            intercept(running, *copied_arguments(batch), opened, observe)
