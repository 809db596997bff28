"""Putting calibrated fake quantizers into a module, where `quantize` would put real ones."""

from __future__ import annotations

import fnmatch
import inspect
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import Module
from torch.utils import _pytree as pytree

from tensorkiln.errors import InputError, ModelError
from tensorkiln.nn.batches import arguments_of
from tensorkiln.nn.folding import fold_batch_norms
from tensorkiln.nn.insertion import insert_quantizers
from tensorkiln.nn.preparation import copy_of, prepared
from tensorkiln.nn.quantizers import FakeQuantizer
from tensorkiln.nn.sketching import Attribute, Sketch, is_layer
from tensorkiln.nn.tracing import UntraceableError
from tensorkiln.tools.quantize.encoding import INTEGER_TYPES
from tensorkiln.tools.quantize.graphs import name_of
from tensorkiln.tools.quantize.placement import Group, Placement
from tensorkiln.tools.quantize.planning import Planner
from tensorkiln.tools.quantize.settings import Precision, Settings

_FOLDING_ERROR = 1e-2

Batch = inspect.BoundArguments
# Hears of each value: with its node, or with the layer that reads it outside any graph.
Listener = Callable[[fx.Node | Attribute, Any], None]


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
    )
    module = copy_of(module)
    if _quantizers(module):
        raise ModelError("the module is simulated already. Give the original.")
    single = isinstance(batches, Tensor | Mapping) or hasattr(batches, "__array__")
    stream = (arguments_of(module, batch) for batch in ([batches] if single else batches))
    if (first := next(stream, None)) is None:
        raise InputError("there are no batches to calibrate on")
    with _inferring(module):
        expected = _call(module, first)
    simulated = _traced(module, first)

    with _inferring(simulated):
        sketch = _sketch(simulated, first)
        placement = Placement(sketch.model)
        precision = Precision(settings.precision.weights, INTEGER_TYPES.get(activations))
        groups = [each for each in placement.computing if each.layer or precision.activations]
        precisions = dict.fromkeys(_not_kept(groups, sketch, keep_float), precision)
        planner = Planner(sketch.model, placement, settings)
        observers = {sketch.places[name_of(x)]: o for x, o in planner.observers(precisions).items()}

        def observe(place: fx.Node | Attribute, tensor: Tensor) -> None:
            try:
                if place in observers:
                    observers[place].update(tensor.cpu().numpy())
            except ValueError as error:
                what = place.name if isinstance(place, fx.Node) else "a layer's input"
                raise InputError(f"on these batches, {what} holds {error}") from None

        for batch in itertools.chain([first], stream):
            _run(simulated, batch, observe)
    insert_quantizers(simulated, sketch, planner.plan(precisions))
    _require_same_function(simulated, first, expected)
    return simulated


def _quantizers(module: Module) -> list[FakeQuantizer]:
    return [each for each in module.modules() if isinstance(each, FakeQuantizer)]


def _traced(module: Module, example: Batch) -> Module:
    try:
        return prepared(module, example.arguments)
    except UntraceableError as error:
        warnings.warn(f"{error}. Only its layers with weights are quantized.", stacklevel=3)
        return module


@contextmanager
def _inferring(module: Module) -> Iterator[None]:
    modes = {each: each.training for each in module.modules()}
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for each, mode in modes.items():
            each.training = mode


def _call(module: Callable[..., Any], batch: Batch) -> Any:
    """Every call gets the same random numbers, and none changes the user's tensors."""
    args, kwargs = pytree.tree_map_only(Tensor, torch.clone, (batch.args, batch.kwargs))
    with torch.random.fork_rng(devices=[]):
        return module(*args, **kwargs)


class _Watcher(fx.Interpreter):
    def __init__(self, traced: fx.GraphModule, listen: Listener) -> None:
        super().__init__(traced)
        self.extra_traceback, self._listen = False, listen

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(self.module.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        return self.run(*bound.args, *bound.kwargs.values())

    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        self._listen(n, result)
        return result


def _run(module: Module, batch: Batch, listen: Listener) -> None:
    def hook(layer: Module, args: tuple[Any, ...]) -> None:
        if args:
            listen(Attribute(layer, "input"), args[0])

    with ExitStack() as hooks:
        for layer in _untraced_layers(module).values():
            hooks.enter_context(layer.register_forward_pre_hook(hook))
        _call(_Watcher(module, listen) if isinstance(module, fx.GraphModule) else module, batch)


def _untraced_layers(module: Module) -> dict[str, Module]:
    nodes = module.graph.nodes if isinstance(module, fx.GraphModule) else ()
    called = {module.get_submodule(node.target) for node in nodes if node.op == "call_module"}
    return {path: x for path, x in module.named_modules() if is_layer(x) and x not in called}


def _sketch(module: Module, example: Batch) -> Sketch:
    """Fold the batch norms, and sketch what is left."""
    types: dict[Any, torch.dtype | None] = {}
    ranks: dict[Any, int] = {}

    def note(place: fx.Node | Attribute, value: Any) -> None:
        if isinstance(value, Tensor):
            types[place], ranks[place] = value.dtype, value.dim()
        elif pytree.tree_any(torch.is_tensor, value):
            types[place] = None

    _run(module, example, note)
    sketch = Sketch()
    if isinstance(module, fx.GraphModule):
        fold_batch_norms(module, ranks)
        sketch.add_graph(module, types)
    for path, layer in _untraced_layers(module).items():
        if Attribute(layer, "input") in ranks:
            sketch.add_layer(path, layer)
    return sketch


def _not_kept(groups: list[Group], sketch: Sketch, patterns: Sequence[str]) -> list[Group]:
    if not groups:
        raise ModelError("the module has nothing to quantize: no layer of it computes in float32")
    paths = {group: sketch.paths[group.name] for group in groups}
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        kept = [x for x, path in paths.items() if fnmatch.fnmatchcase(f"{path}.", f"{pattern}.*")]
        if not kept:
            names = ", ".join(dict.fromkeys(paths.values()))
            raise ModelError(f"keep_float={pattern!r} matches nothing. The candidates are {names}.")
        groups = [group for group in groups if group not in kept]
    return groups


def _require_same_function(simulated: Module, example: Batch, expected: Any) -> None:
    """Tracing goes wrong in silence where code tests an argument's type or relies on aliases."""
    quantizers = _quantizers(simulated)
    for each in quantizers:
        each.enabled = False
    with _inferring(simulated):
        got = _call(simulated, example)
    for each in quantizers:
        each.enabled = True
    ours, theirs = (
        [x for x in pytree.tree_leaves(each) if isinstance(x, Tensor) and x.is_floating_point()]
        for each in (got, expected)
    )
    same = [x.shape for x in ours] == [x.shape for x in theirs] and all(
        (a - b).nan_to_num(0).norm() <= _FOLDING_ERROR * b.nan_to_num(0, 0, 0).norm()
        for a, b in zip(ours, theirs, strict=True)
    )
    if not same:
        raise ModelError(
            "traced, the module no longer computes what it did. Look in its code for a test of "
            "a tensor's type (isinstance), or a change in place to a tensor that has a second name."
        )
