"""What must hold of any graph, whichever operators it uses."""

from __future__ import annotations

import onnx_ir as ir

from tensorkiln.errors import ModelError


def describe(node: ir.Node) -> str:
    """Name a node for a message: by its own name, or else by its first output's."""
    name = node.name or next((output.name for output in node.outputs if output.name), "")
    return f"{node.op_type} node {name!r}"


def check_structure(model: ir.Model) -> None:
    """Refuse undefined values and cycles, and leave the nodes in an order that can run."""
    for graph in model.graphs():
        for node in graph:
            for value in node.inputs:
                if value is not None and not _is_defined(value):
                    raise ModelError(f"{describe(node)} reads {value.name!r}, which is undefined")
        for value in graph.outputs:
            if not _is_defined(value):
                raise ModelError(f"nothing computes the output {value.name!r}")
    try:
        model.graph.sort()
    except ValueError:
        raise ModelError("the graph has a cycle, so no order of its nodes can run") from None


def _is_defined(value: ir.Value) -> bool:
    return value.producer() is not None or value.is_graph_input() or value.is_initializer()
