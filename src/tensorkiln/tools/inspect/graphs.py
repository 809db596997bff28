"""A model's graph as plain data. It is available whether or not the model compiles."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from tensorkiln import graph
from tensorkiln.graph.inference import constant_of
from tensorkiln.graph.naming import Origin, node_name, operator_name
from tensorkiln.graph.signatures import subgraphs
from tensorkiln.lower.containers import unwrapped
from tensorkiln.lower.nodes import noted_type
from tensorkiln.tools.inspect.categories import Category, category_of, is_minor, origin_of

_LONGEST_ATTRIBUTE = 120


@dataclass(frozen=True)
class Source:
    """A summary of the file, before rewriting."""

    file: str
    producer: str
    opsets: dict[str, int]
    nodes: int
    # The count of each operator, the most frequent first.
    operators: dict[str, int]
    # The count of stored elements of each type.
    parameters: dict[str, int]
    parameter_bytes: int

    @classmethod
    def of(cls, path: Path, model: ir.Model) -> Source:
        operators = Counter(map(operator_name, model.graph.all_nodes()))
        parameters, size = Counter[str](), 0
        for tensor in _stored_tensors(model):
            parameters[_type_name(tensor.dtype)] += tensor.size
            size += 0 if tensor.dtype == ir.DataType.STRING else tensor.nbytes
        return cls(
            file=path.name,
            producer=f"{model.producer_name or ''} {model.producer_version or ''}".strip(),
            opsets={
                domain or "ai.onnx": version for domain, version in model.opset_imports.items()
            },
            nodes=operators.total(),
            operators=dict(operators.most_common()),
            parameters=dict(parameters.most_common()),
            parameter_bytes=size,
        )


@dataclass(frozen=True)
class Argument:
    """An input, output or state. A size is a number or a name, and a shape may be unknown."""

    name: str
    dtype: str
    shape: list[int | str] | None
    # Such as "sequence of", for what is not a plain tensor.
    container: str = ""

    @classmethod
    def declared(cls, value: ir.Value) -> Argument:
        optional, sequence, held = unwrapped(value.type)
        container = " ".join(["optional"] * optional + ["sequence of"] * sequence)
        sizes = [x if isinstance(x, int) else str(x.value or "?") for x in value.shape or ()]
        shape = None if value.shape is None else sizes
        return cls(value.name or "", _type_name(held.dtype if held else None), shape, container)

    @property
    def type(self) -> str:
        shape = "" if self.shape is None else f"[{', '.join(map(str, self.shape))}]"
        return f"{self.container} {self.dtype}{shape}".lstrip()


def _type_name(dtype: ir.DataType | None) -> str:
    if not dtype:
        return "unknown"
    return {"FLOAT": "float32", "DOUBLE": "float64"}.get(dtype.name, dtype.name.lower())


def _stored_tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    for body in model.graphs():
        stored = [value.const_value for value in body.initializers.values()]
        stored += [constant_of(node) for node in body if operator_name(node) == "Constant"]
        yield from (tensor for tensor in stored if tensor is not None)


@dataclass(frozen=True)
class Operand(Argument):
    constant: bool = False


@dataclass(frozen=True)
class Node:
    """A node of the rewritten graph."""

    operator: str
    name: str
    # The text that identifies it in kernels and messages.
    label: str
    # The layer that it is, or is a part of.
    origin: Origin
    category: Category
    # Whether it only views, casts or quantizes, and so is left out of a layer's title.
    is_minor: bool
    attributes: dict[str, str]
    inputs: list[Operand]
    outputs: list[Operand]
    # The positions of the nodes that it reads from, which all come before it.
    after: list[int]
    refused: bool


def make_names_unique(model: ir.Model) -> None:
    """Kernels refer to nodes by name, and ONNX allows duplicate names."""
    seen = Counter[str]()
    for node in model.graph.all_nodes():
        seen[label := graph.describe(node)] += 1
        if seen[label] > 1:
            node.name = f"{node_name(node)} ({seen[label]})"


def nodes_of(model: ir.Model, refused: Collection[ir.Node]) -> list[Node]:
    facts = graph.infer(model)
    positions = {node: position for position, node in enumerate(_post_order(model.graph))}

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
            origin=origin_of(node),
            category=category_of(node),
            is_minor=is_minor(node),
            attributes={name: _attribute_text(each) for name, each in node.attributes.items()},
            inputs=operands(node.inputs),
            outputs=operands(node.outputs),
            after=producers(node),
            refused=node in refused,
        )
        for node in positions
    ]


def _post_order(body: ir.Graph) -> Iterator[ir.Node]:
    """All nodes, with each branch or loop after the nodes of its body."""
    for node in body:
        for inner in subgraphs(node):
            yield from _post_order(inner)
        yield node


def _operand(value: ir.Value, facts: graph.Facts) -> Operand:
    dtype, shape = noted_type(value) or (_type_name(facts.dtype), facts.shape)
    sizes = None if shape is None else [x if isinstance(x, int) else str(x) for x in shape]
    return Operand(value.name or "", str(dtype), sizes, constant=value.const_value is not None)


def _attribute_text(attribute: ir.Attr) -> str:
    if attribute.type.name.removesuffix("S") not in ("INT", "FLOAT", "STRING"):
        return f"a {attribute.type.name.lower().replace('_', ' ')}"
    many = isinstance(attribute.value, list | tuple)
    values = attribute.value[:_LONGEST_ATTRIBUTE] if many else [attribute.value]
    text = ", ".join(f"{x:.7g}" if isinstance(x, float) else str(x) for x in values)
    return text if len(text) <= _LONGEST_ATTRIBUTE else f"{text[:_LONGEST_ATTRIBUTE]}..."
