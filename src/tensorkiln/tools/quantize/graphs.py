"""Helpers for reading and changing a graph's values."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from tensorkiln.dtypes import Array
from tensorkiln.graph import constant_array
from tensorkiln.graph.building import GraphBuilder, values_of
from tensorkiln.graph.signatures import imported_opsets
from tensorkiln.importers import states
from tensorkiln.tools.data.conversion import Conversion
from tensorkiln.tools.data.reading import Data
from tensorkiln.tools.data.samples import Samples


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
    value.dtype, value.shape = ir.DataType.FLOAT, ir.Shape(array.shape)


def only_reader(value: ir.Value) -> ir.Node | None:
    """The one node that needs the value, if nothing else does."""
    readers = value.consumers()
    if len(readers) != 1 or value.is_graph_output() or readers[0].graph is not value.graph:
        return None
    return readers[0]


def values_by_name(graph: ir.Graph) -> dict[str, ir.Value]:
    return {value.name: value for value in values_of(graph) if value.name}


def builder_of(model: ir.Model) -> GraphBuilder:
    return GraphBuilder(imported_opsets(model)[""], model.graph)


def callers_ports(model: ir.Model) -> tuple[list[ir.Value], list[ir.Value]]:
    """The inputs and outputs that the caller sees."""
    own = states.recorded(model)
    sources = {state.source for state in own.values()}
    inputs = [value for value in model.graph.inputs if value.name not in own]
    return inputs, [value for value in model.graph.outputs if value.name not in sources]


def samples_for(
    model: ir.Model,
    data: Data,
    note: Callable[[str], None],
    conversion: Conversion | None = None,
    labels: str | None = None,
) -> Samples:
    inputs, _ = callers_ports(model)
    in_order = len(inputs) < len(model.graph.inputs)
    return Samples(data, inputs, note, conversion, in_order=in_order, labels=labels)
