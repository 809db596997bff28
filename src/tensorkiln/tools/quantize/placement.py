"""Which nodes run in integers, and so which tensors get a quantizer."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tensorkiln.graph import infer
from tensorkiln.graph.traits import Trait, has_trait
from tensorkiln.tools.quantize.graphs import (
    array_of,
    callers_ports,
    is_constant,
    kind_of,
    only_reader,
    operand,
)
from tensorkiln.tools.quantize.layers import Layer


@dataclass(frozen=True, eq=False)
class Group:
    """Nodes that become one integer kernel, with no quantizer between them."""

    nodes: tuple[ir.Node, ...]
    # The activations that it reads, and the constants that are neither weights nor a bias.
    inputs: tuple[ir.Value, ...]
    constants: tuple[ir.Value, ...]
    outputs: tuple[ir.Value, ...]
    layer: Layer | None = None

    @property
    def name(self) -> str:
        return self.nodes[0].name or ""

    @property
    def kind(self) -> str:
        return self.nodes[0].op_type

    @property
    def is_table(self) -> bool:
        return self.layer is not None and self.layer.source is None

    @property
    def only_moves(self) -> bool:
        return self.layer is None and moves_codes(self.nodes[0])


class Placement:
    """Layers with weights always run in integers. Other nodes do only between two such layers.

    So the first and last steps of a model, attention, and a residual stream that only norms read
    all stay in float, where they cost little time and keep their accuracy. Integer inputs or
    outputs carry the integers as far as they can go.
    """

    def __init__(
        self, model: ir.Model, integer_inputs: bool = False, integer_outputs: bool = False
    ) -> None:
        self._facts = infer(model)
        candidates = list(self._candidates(model.graph))
        has_products = any(group.layer and group.inputs for group in candidates)
        inputs, outputs = (
            [value for value in ports if self.is_float(value)] for ports in callers_ports(model)
        )
        self.inputs = inputs if integer_inputs else []
        self.outputs = outputs if integer_outputs else []
        self.groups = _connected(
            candidates,
            sources=self.inputs if has_products else inputs,
            sinks=self.outputs if has_products else outputs,
        )
        self.producers = {value: group for group in self.groups for value in group.outputs}
        if not has_products:
            # Only a product can write floats directly, so quantize other kernels' outputs.
            self.outputs = [x for x in outputs if integer_outputs or x in self.producers]

        # A root is a tensor with a range of its own. Others have that of the root they come from.
        self.roots = {value: value for value in self.inputs}
        self.readers: dict[ir.Value, list[Group]] = defaultdict(list)
        for group in self.groups:
            for value in group.inputs:
                root = self.roots.setdefault(value, value)
                self.readers[root] += [] if group.only_moves else [group]
            if group.only_moves:
                self.roots.update(dict.fromkeys(group.outputs, self.roots[group.inputs[0]]))
        for value in self.outputs:
            self.roots.setdefault(value, value)

    @property
    def computing(self) -> list[Group]:
        """The groups that have a precision of their own."""
        return [group for group in self.groups if not group.only_moves]

    @functools.cached_property
    def ties(self) -> dict[Group, Group]:
        """For a table, the product whose outputs have the table's rows as their weights."""
        layers = {group: group.layer for group in self.groups if group.layer}
        products = [group for group in layers if group.kind in ("MatMul", "Gemm")]
        return {
            table: product
            for table in layers
            if table.is_table
            for product in products
            if layers[table].has_weights_of(layers[product])
        }

    def is_float(self, value: ir.Value) -> bool:
        return (self._facts[value].dtype or value.dtype) == ir.DataType.FLOAT

    def _candidates(self, graph: ir.Graph) -> Iterator[Group]:
        taken: set[ir.Node] = set()
        for node in graph:
            if node not in taken and (group := self._group(node)):
                taken.update(group.nodes)
                yield group

    def _group(self, node: ir.Node) -> Group | None:
        layer = Layer.of(node)
        if layer is not None and layer.source is None:
            return Group((node,), (), (), (), layer)
        if layer is None and not _has_integer_form(node):
            return None
        operands = [x for x in node.inputs[: None if _joins(node) and not layer else 1] if x]
        inputs = tuple(dict.fromkeys(x for x in operands if not is_constant(x)))
        constants = tuple(x for x in operands if is_constant(x))
        if not inputs or not (layer or all(map(self.is_float, operands))):
            return None
        if not all(x.size and np.isfinite(x).all() for x in map(array_of, constants)):
            return None
        nodes = layer.nodes if layer else [node]
        after = only_reader(nodes[-1].outputs[0])
        if after is not None and _fuses(node, after):
            nodes.append(after)
        return Group(tuple(nodes), inputs, constants, results_of(nodes[-1]), layer)


def results_of(node: ir.Node) -> tuple[ir.Value, ...]:
    """Without MaxPool's indices."""
    return tuple(node.outputs if node.op_type == "Split" else node.outputs[:1])


def moves_codes(node: ir.Node) -> bool:
    """Whether the node passes its input's encoding on."""
    return (has_trait(node, Trait.MOVES) or kind_of(node) == "Resize") and _has_integer_form(node)


def _joins(node: ir.Node) -> bool:
    """Whether all of its inputs are data, and none a setting."""
    return _is_elementwise(node) or kind_of(node) in ("Concat", "MatMul")


def _is_elementwise(node: ir.Node) -> bool:
    return has_trait(node, Trait.BROADCASTS) and has_trait(node, Trait.ARITHMETIC)


def _has_integer_form(node: ir.Node) -> bool:
    """For a node without weights."""
    kind, mode = kind_of(node), node.attributes.get("mode")
    settings = [x for x in node.inputs[1:] if x is not None]
    if kind == "Clip":
        return all(map(is_constant, settings))
    if kind == "Pad":
        filling = operand(node, 2)
        return filling is None or (is_constant(filling) and not array_of(filling).any())
    if kind == "Resize":
        return (mode is None or mode.value == "nearest") and not any(
            each.value == "tf_crop_and_resize" for each in node.attributes.values()
        )
    return _joins(node) or has_trait(
        node, Trait.MOVES | Trait.ARITHMETIC | Trait.CLAMP | Trait.TABLE
    )


def _fuses(first: ir.Node, after: ir.Node) -> bool:
    """Whether the two run as one integer kernel, with no quantizer between them."""
    others = [x for x in after.inputs if x is not None and x is not first.outputs[0]]
    if has_trait(first, Trait.TABLE | Trait.CLAMP) and not kind_of(first).endswith("Softmax"):
        # x * sigmoid(x) and x - clip(x) are each one function of x.
        return _is_elementwise(after) and others == [first.inputs[0]]
    if has_trait(first, Trait.ARITHMETIC) and kind_of(after) == "Mul":
        # A constant factor becomes a part of the requantization.
        return len(others) == 1 and is_constant(others[0]) and array_of(others[0]).size == 1
    takes_clamp = has_trait(first, Trait.PRODUCT | Trait.ARITHMETIC)
    return takes_clamp and has_trait(after, Trait.CLAMP) and _has_integer_form(after)


def _connected(groups: list[Group], sources: list[ir.Value], sinks: list[ir.Value]) -> list[Group]:
    """Drop groups without weights until each one left has integer inputs and an integer reader."""
    read_by_layers = [value for group in groups if group.layer for value in group.inputs]
    while True:
        available, fed = {*sources, *read_by_layers}, []
        for group in groups:
            if available.issuperset(group.inputs):
                available.update(group.outputs)
                fed.append(group)
        wanted, ending, kept = set(sinks), set(sinks), []
        for group in reversed(fed):
            # Within a model, a softmax's many small results would all round to 0.
            if group.layer or (ending if group.kind == "Softmax" else wanted) & {*group.outputs}:
                wanted.update(group.inputs)
                if group.only_moves and ending & {*group.outputs}:
                    ending.update(group.inputs)
                kept.append(group)
        if len(kept) == len(groups):
            return groups
        groups = kept[::-1]
