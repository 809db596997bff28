"""How messages and reports name a node, and which dimensions have a name."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

_ANONYMOUS = frozenset({"none", "null", "unk", "unknown", "dynamic"})
_ORIGIN = ("tensorkiln.operator", "tensorkiln.layer")


def dimension_name(dimension: int | ir.SymbolicDim) -> str | None:
    """Exporters write "?", "-1" or "unk" for sizes that have nothing to do with each other."""
    name = (dimension.value if isinstance(dimension, ir.SymbolicDim) else None) or ""
    return name if any(map(str.isalpha, name)) and name.lower() not in _ANONYMOUS else None


def operator_name(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def node_name(node: ir.Node) -> str:
    """Its own, or else that of its first output."""
    return node.name or next((output.name for output in node.outputs if output.name), "")


class Label(str):
    """How messages and comments name a node."""

    operator: str


def describe(node: ir.Node) -> Label:
    operator = node.op_type if node.op_type.isprintable() else repr(node.op_type)
    label = Label(f"{operator} node {node_name(node)!r}")
    label.operator = operator
    return label


class Origin(NamedTuple):
    """The layer of another format that a node is a part of, as its author knows it."""

    operator: str
    name: str

    @classmethod
    def of(cls, node: ir.Node) -> Origin | None:
        stored = node.metadata_props
        return cls(*(stored.get(key, "") for key in _ORIGIN)) if _ORIGIN[0] in stored else None

    def mark(self, node: ir.Node) -> None:
        node.metadata_props.update(zip(_ORIGIN, self, strict=True))
