"""One spelling for what exporters write in several ways."""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes import common

from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError


def normalize(model: ir.Model) -> None:
    """Inline local functions, take weights out of the inputs, and drop dead nodes."""
    try:
        if model.functions:
            common.InlinePass()(model)
        common.RemoveInitializersFromInputsPass()(model)
    except (ir.passes.PassError, ValueError, RecursionError) as error:
        raise ModelError(f"the model's local functions cannot be inlined: {error}") from error
    for graph in model.graphs():
        remove_dead_nodes(graph)


def remove_dead_nodes(graph: ir.Graph) -> None:
    for node in reversed(graph):
        if not any(map(is_used, node.outputs)):
            graph.remove(node, safe=True)


def constant_array(tensor: ir.TensorProtocol) -> Array:
    """The elements of a stored tensor; external data stays memory-mapped."""
    try:
        return tensor.numpy()
    except (ValueError, TypeError, OSError) as error:
        raise ModelError(f"the data of the tensor {tensor.name!r} is damaged: {error}") from error


def is_used(value: ir.Value) -> bool:
    return value.is_graph_output() or bool(value.uses())
