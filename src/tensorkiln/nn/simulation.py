"""Putting calibrated fake quantizers into a module, where `quantize` would put real ones."""

from __future__ import annotations

import functools
import inspect
import itertools
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, ModuleDict

from tensorkiln.errors import InputError, ModelError
from tensorkiln.nn.batches import arguments_of, copied_arguments, inference_copy
from tensorkiln.nn.correspondence import Correspondence, Operand
from tensorkiln.nn.folding import fold_batch_norms
from tensorkiln.nn.interception import (
    Invocation,
    Opened,
    Site,
    intercept,
    label_modules,
    opening,
)
from tensorkiln.nn.places import Places
from tensorkiln.nn.preparation import copy_of
from tensorkiln.nn.quantizers import FakeQuantizer
from tensorkiln.tools.quantize.encoding import INTEGER_TYPES, Encoding
from tensorkiln.tools.quantize.observers import RangeObserver
from tensorkiln.tools.quantize.settings import Precision, Settings

_UNREACHED = (
    "`quantize` rounds a tensor inside or just before {}, which the simulation leaves in float. "
    "Write that step with simpler functions, and with no change in place."
)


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
    def forward(self) -> Any:  # type: ignore[override]
        """With the module's own signature, from which an export takes the inputs' names."""

        @functools.wraps(self.module.forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            # Under `torch.compile` no call would be intercepted.
            eagerly = torch.compiler.disable(intercept)  # type: ignore[no-untyped-call]
            return eagerly(self.module, args, kwargs, self._opened, self._rounded)

        return forward

    def _rounded(self, site: Site, call: Invocation) -> Any:
        for position, quantizer, in_place in self._roundings.get(site, ()):
            rounded = self.quantizers[quantizer](operand := call.operands[position])
            call.operands[position] = operand.copy_(rounded) if in_place else rounded
        return call()

    def __getattr__(self, name: str) -> Any:
        """The module's children and settings can be read here too."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
            attribute = getattr(super().__getattr__("module"), name)
        if inspect.ismethod(attribute):
            raise AttributeError(f"{name}() would run in float: only forward() is simulated")
        return attribute


@torch.inference_mode(False)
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
    if activations == "dynamic":
        raise ModelError("dynamic activations cannot be simulated", 'Use activations="float".')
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
        raise ModelError("the module is simulated already", "Give the original.")
    single = isinstance(batches, Tensor | Mapping) or hasattr(batches, "__array__")
    stream = (arguments_of(module, batch) for batch in ([batches] if single else batches))
    if (first := next(stream, None)) is None:
        raise InputError("there are no batches to calibrate on")
    precision = Precision(settings.precision.weights, INTEGER_TYPES.get(activations))

    def exported(opened: Opened) -> Correspondence:
        label_modules(module)
        return Correspondence(module, first, opened, settings)

    def placed(export: Correspondence) -> Places:
        return Places(export, settings, precision, keep_float)

    while fold_batch_norms(module, export := exported({})):
        pass
    opened, places = _opened(placed(export), lambda opened: placed(exported(opened)))
    for call in places.hiding:
        warnings.warn(_UNREACHED.format(call.site.path), stacklevel=2)

    _calibrate(module, opened, places.observers, itertools.chain([first], stream))
    simulation = Simulation(module, opened)
    for encoding, operands in places.quantizers():
        label = f"{operands[0].call.site.path}_{operands[0].position}"
        simulation._add(label, encoding, operands)
    return simulation


def _opened(places: Places, place_with: Callable[[Opened], Places]) -> tuple[Opened, Places]:
    """Open the calls that hide a quantizer, where their parts get just those that the whole got."""
    opened: Opened = {}
    refused: set[str] = set()
    while hiding := [call for call in places.hiding if call.site.function not in refused]:
        function, more = hiding[0].site.function, dict(opened)
        for call in hiding:
            if call.site.function == function:
                more |= opening(call.site, call.invocation)
        if len(more) > len(opened) and (trial := place_with(more)).count == places.count:
            opened, places = more, trial
        else:
            refused.add(function)
    return opened, places


def _calibrate(
    module: Module,
    opened: Opened,
    observers: Mapping[Operand, RangeObserver],
    batches: Iterator[inspect.BoundArguments],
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
