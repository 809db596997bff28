"""How messages and reports name a node."""

import onnx_ir as ir


def operator_name(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def node_name(node: ir.Node) -> str:
    """Its own, or else that of its first output."""
    return node.name or next((output.name for output in node.outputs if output.name), "")


def describe(node: ir.Node) -> str:
    operator = node.op_type if node.op_type.isprintable() else repr(node.op_type)
    return f"{operator} node {node_name(node)!r}"
