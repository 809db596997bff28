"""Small questions about a graph's values, and small changes to them."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from tensorkiln.dtypes import Array
from tensorkiln.graph import constant_array, is_used


def name_of(value: ir.Value) -> str:
    return value.name or ""


def kind_of(node: ir.Node | None) -> str:
    """The operator's name if it is a standard one."""
    return node.op_type if node is not None and node.domain in ("", "ai.onnx") else ""


def operand(node: ir.Node, position: int) -> ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def is_constant(value: ir.Value) -> bool:
    return value.const_value is not None


def array_of(value: ir.Value) -> Array:
    assert value.const_value is not None
    return constant_array(value.const_value)


def assign(value: ir.Value, array: Array) -> None:
    """Give a float32 constant other elements."""
    value.const_value = ir.Tensor(np.array(array, np.float32, order="C"), name=value.name)
    value.shape = ir.Shape(array.shape)


def only_reader(value: ir.Value) -> ir.Node | None:
    """The one node that needs the value, if nothing else does."""
    readers = value.consumers()
    if len(readers) != 1 or value.is_graph_output() or readers[0].graph is not value.graph:
        return None
    return readers[0]


def drop_unused(graph: ir.Graph) -> None:
    for name, value in list(graph.initializers.items()):
        if not is_used(value):
            del graph.initializers[name]


class Names:
    """Makes values and constants under names that the model does not use yet."""

    def __init__(self, model: ir.Model) -> None:
        self._graph = model.graph
        self._taken = {value.name for graph in model.graphs() for value in _values(graph)}
        self._taken |= {node.name for node in model.graph.all_nodes()}

    def fresh(self, wanted: str) -> str:
        name, count = wanted, 1
        while name in self._taken:
            count += 1
            name = f"{wanted}_{count}"
        self._taken.add(name)
        return name

    def constant(self, wanted: str, array: Array) -> ir.Value:
        tensor = ir.Tensor(np.asarray(array, order="C"), name=self.fresh(wanted))
        value = ir.val(tensor.name, tensor.dtype, tensor.shape, const_value=tensor)
        self._graph.register_initializer(value)
        return value


def values_by_name(graph: ir.Graph) -> dict[str, ir.Value]:
    return {value.name: value for value in _values(graph) if value.name}


def _values(graph: ir.Graph) -> Iterable[ir.Value]:
    computed = (value for node in graph for value in node.outputs)
    return (*graph.inputs, *graph.initializers.values(), *computed)
