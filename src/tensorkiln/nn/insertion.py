"""Writing a plan of the quantizer's into a module."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import Any

import torch
from torch import fx
from torch.nn import Module
from torch.nn.utils import parametrize

from tensorkiln.nn.quantizers import FakeQuantizer
from tensorkiln.nn.sketching import Argument, Attribute, Sketch
from tensorkiln.nn.tracing import attach
from tensorkiln.tools.quantize.qdq import Plan


def insert_quantizers(module: Module, sketch: Sketch, plan: Plan) -> None:
    device = next((each.device for each in module.parameters()), None)
    calls = Counter(sketch.places.values())
    chosen = {sketch.places[name]: name for name in plan.encodings}
    for place, name in chosen.items():
        quantizer = FakeQuantizer(plan.encodings[name]).to(device)
        if isinstance(place, Attribute):
            # A bias is on the grid of one input, so it stays in float if its layer has several.
            if place.name != "bias" or calls[place] == 1:
                _quantize_attribute(place, quantizer)
            continue
        assert isinstance(module, fx.GraphModule)
        if isinstance(place, Argument):
            _quantize_argument(module, place, quantizer)
        elif plan.encodings.get(sketch.sources.get(name, "")) is not plan.encodings[name]:
            _quantize_result(module, place, quantizer, plan.readers.get(name))
    if isinstance(module, fx.GraphModule):
        module.recompile()


def _quantize_attribute(place: Attribute, quantizer: FakeQuantizer) -> None:
    if place.name == "input":
        attach(place.layer, "input_quantizer", quantizer)
        place.layer.register_forward_pre_hook(_quantize_input)
    else:
        parametrize.register_parametrization(place.layer, place.name, quantizer)


def _quantize_input(layer: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (layer.input_quantizer(args[0]), *args[1:]) if args else args


def _quantize_argument(traced: fx.GraphModule, place: Argument, quantizer: FakeQuantizer) -> None:
    node, graph = place.node, traced.graph
    constant: Any = node.args[place.position]
    path = attach(traced, f"{node.name}_quantizer_{place.position}", quantizer)
    with graph.inserting_before(node):
        if not isinstance(constant, fx.Node):
            quantizer.register_buffer("number", torch.tensor(float(constant)).to(quantizer.scale))
            constant = graph.get_attr(f"{path}.number")
        node.update_arg(place.position, graph.call_module(path, (constant,)))


def _quantize_result(
    traced: fx.GraphModule, node: fx.Node, quantizer: FakeQuantizer, readers: Collection[str] | None
) -> None:
    """With `readers`, all others keep reading the result as it was."""
    users = [user for user in node.users if readers is None or user.name in readers]
    if users:
        path = attach(traced, f"{node.name}_quantizer", quantizer)
        with traced.graph.inserting_before(min(users)):
            rounded = traced.graph.call_module(path, (node,))
        for user in users:
            user.replace_input_with(node, rounded)
