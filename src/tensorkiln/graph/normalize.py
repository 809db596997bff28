"""One spelling for what exporters write in several ways."""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes import common

from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError
from tensorkiln.graph.naming import describe
from tensorkiln.graph.signatures import schema_of


def normalize(model: ir.Model) -> None:
    """Inline local functions, take weights out of the inputs, and drop dead nodes."""
    try:
        if model.functions:
            _align_opsets(model)
            common.InlinePass()(model)
        common.RemoveInitializersFromInputsPass()(model)
    except (ir.passes.PassError, ValueError, RecursionError) as error:
        raise ModelError(f"the model's local functions cannot be inlined: {error}") from error
    for graph in model.graphs():
        remove_dead_nodes(graph)


def _align_opsets(model: ir.Model) -> None:
    """Give each function the model's opsets, so that it can be inlined.

    A node whose operator differs between the two keeps its own in `node.version`, for the rewriter
    to bring into line.
    """
    for function in model.functions.values():
        for domain, own in list(function.opset_imports.items()):
            shared = model.opset_imports.setdefault(domain, own)
            function.opset_imports[domain] = shared
            for node in function.all_nodes():
                if node.domain != domain or _since(node, own) == _since(node, shared):
                    continue
                if domain:
                    raise ValueError(
                        f"{describe(node)} is written for version {own} of {domain}, "
                        f"and the model imports version {shared}"
                    )
                node.version = own


def _since(node: ir.Node, opset: int) -> int | None:
    schema = schema_of(node.domain, node.op_type, opset)
    return None if schema is None else schema.since_version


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
