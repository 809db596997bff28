"""The graph that the compiler lowers, as plain data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from tensorkiln import graph
from tensorkiln.graph.naming import node_name, operator_name
from tensorkiln.graph.signatures import subgraphs
from tensorkiln.tools.inspect.source import Argument, type_name

_LONGEST_ATTRIBUTE = 120


@dataclass(frozen=True)
class Operand:
    name: str
    type: str
    constant: bool


@dataclass(frozen=True)
class Node:
    operator: str
    name: str
    # How kernels and messages name it.
    label: str
    attributes: dict[str, str]
    inputs: list[Operand]
    outputs: list[Operand]
    # The positions of the nodes that it reads from, which all come before it.
    after: list[int]
    refused: bool


def name_apart(model: ir.Model) -> None:
    """Kernels refer to nodes by name, and ONNX lets nodes share one."""
    seen = Counter[str]()
    for node in model.graph.all_nodes():
        seen[label := graph.describe(node)] += 1
        if seen[label] > 1:
            node.name = f"{node_name(node)} ({seen[label]})"


def nodes_of(model: ir.Model, refused: Collection[ir.Node]) -> list[Node]:
    facts = graph.infer(model)
    positions = {node: position for position, node in enumerate(_in_order(model.graph))}

    def operands(values: Collection[ir.Value | None]) -> list[Operand]:
        return [_operand(value, facts[value]) for value in values if value and value.name]

    def producers(node: ir.Node) -> list[int]:
        values = [*node.inputs, *(value for body in subgraphs(node) for value in body.outputs)]
        made_by = (value.producer() for value in values if value is not None)
        return sorted({positions[each] for each in made_by if each in positions})

    return [
        Node(
            operator=operator_name(node),
            name=node_name(node),
            label=graph.describe(node),
            attributes={name: _spelled(each) for name, each in node.attributes.items()},
            inputs=operands(node.inputs),
            outputs=operands(node.outputs),
            after=producers(node),
            refused=node in refused,
        )
        for node in positions
    ]


def _in_order(body: ir.Graph) -> Iterator[ir.Node]:
    """A branch or a loop comes after the nodes inside it."""
    for node in body:
        for inner in subgraphs(node):
            yield from _in_order(inner)
        yield node


def _operand(value: ir.Value, facts: graph.Facts) -> Operand:
    sizes = [size if isinstance(size, int) else str(size) for size in facts.shape or ()]
    shape = None if facts.shape is None else sizes
    known = Argument(value.name or "", type_name(facts.dtype), shape)
    return Operand(known.name, known.type, value.const_value is not None)


def _spelled(attribute: ir.Attr) -> str:
    if attribute.type.name.removesuffix("S") not in ("INT", "FLOAT", "STRING"):
        return f"a {attribute.type.name.lower().replace('_', ' ')}"
    many = isinstance(attribute.value, list | tuple)
    values = attribute.value[:_LONGEST_ATTRIBUTE] if many else [attribute.value]
    text = ", ".join(f"{x:.7g}" if isinstance(x, float) else str(x) for x in values)
    return text if len(text) <= _LONGEST_ATTRIBUTE else f"{text[:_LONGEST_ATTRIBUTE]}..."
