"""A branch that leaves a state alone may say so with an empty tensor, as merged decoders do."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import onnx_ir as ir

from tensorkiln.graph.naming import dimension_name
from tensorkiln.graph.signatures import subgraphs
from tensorkiln.lower.bindings import Bindings
from tensorkiln.lower.states import pairings

Sizes = Sequence[int | str | None]


def is_placeholder(shape: Sequence[int], state: Sizes, inputs: Collection[Sizes]) -> bool:
    """Whether it is empty along an axis that a state cannot resize: a fixed one, or an input's."""
    given = {size for each in inputs for size in each if isinstance(size, str)}
    settled = (isinstance(size, int) or size in given for size in state)
    return any(size == 0 and is_settled for size, is_settled in zip(shape, settled, strict=False))


def fill_placeholders(model: ir.Model, bindings: Bindings) -> None:
    """Make such branches give the state itself."""
    graph, states = model.graph, pairings(model, bindings)
    outputs = {value.name: value for value in graph.outputs}
    inputs = [_sizes(value) for value in graph.inputs if value.name not in states]
    for state in (value for value in graph.inputs if value.name in states):
        result = outputs[states[state.name or ""].source]
        node, position = result.producer(), result.index() or 0
        for body in subgraphs(node) if node and node.op_type == "If" else ():
            given = body.outputs[position : position + 1]
            tensor = ir.convenience.get_const_tensor(given[0]) if given else None
            if tensor is not None and is_placeholder(tensor.shape.numpy(), _sizes(state), inputs):
                body.append(kept := ir.node("Identity", [state]))
                body.outputs[position] = kept.outputs[0]


def _sizes(value: ir.Value) -> Sizes:
    return [x if isinstance(x, int) else dimension_name(x) for x in value.shape or ()]
