"""Writing a plan into a graph as QuantizeLinear and DequantizeLinear nodes."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from tensorkiln.dtypes import INT32, Array
from tensorkiln.graph import infer, is_used
from tensorkiln.graph.building import GraphBuilder, remove_unused_constants
from tensorkiln.tools.quantize import nbits
from tensorkiln.tools.quantize.encoding import Encoding
from tensorkiln.tools.quantize.graphs import (
    array_of,
    assign,
    builder_of,
    callers_ports,
    is_constant,
    name_of,
    values_by_name,
)
from tensorkiln.tools.quantize.layers import Layer, layers_of

# Integers of 4 bits need this version of the file format.
_IR_VERSION = 10


@dataclass
class Plan:
    """All that turns a float graph into a quantized one. Tensors and nodes go by their names."""

    encodings: dict[str, Encoding] = field(default_factory=dict)
    # Float constants with other elements: rounded weights and corrected biases.
    constants: dict[str, Array] = field(default_factory=dict)
    # The nodes that read a tensor's codes, where some others read it as it was. "" is the caller.
    readers: dict[str, set[str]] = field(default_factory=dict)
    # Whether matrix products quantize their inputs as the call runs.
    is_dynamic: bool = False

    def packs(self, layer: Layer) -> bool:
        """Whether the layer becomes one of the operators of `nbits.py`, in place of QDQ."""
        return self.is_dynamic and layer.is_matrix and name_of(layer.weights) in self.encodings


def with_constants(model: ir.Model, plan: Plan) -> ir.Model:
    """A copy of the float model with the plan's constants."""
    model = model.clone()
    for name, array in plan.constants.items():
        assign(model.graph.initializers[name], array)
    return model


def quantized(
    model: ir.Model, plan: Plan, integer_inputs: bool = False, integer_outputs: bool = False
) -> ir.Model:
    """A copy of the model in QDQ form, but for layers that the plan packs.

    Its inputs and outputs keep their names.
    """
    model = with_constants(model, plan)
    model.ir_version = max(model.ir_version, _IR_VERSION)
    _declare_outputs(model)
    builder = builder_of(model)
    for layer in filter(plan.packs, layers_of(model.graph)):
        nbits.replace(layer, plan.encodings[name_of(layer.weights)], builder)
    writer = _Writer(model, builder, integer_inputs, integer_outputs)
    for name, value in values_by_name(model.graph).items():
        if name in plan.encodings and (is_used(value) or not is_constant(value)):
            writer.quantize(value, plan.encodings[name], plan.readers.get(name))
    remove_unused_constants(model.graph)
    model.graph.sort()
    return model


def _declare_outputs(model: ir.Model) -> None:
    if any(value.type is None or value.shape is None for value in model.graph.outputs):
        facts = infer(model)
        for value in model.graph.outputs:
            dtype, shape = facts[value].dtype, facts[value].shape
            if value.type is None and dtype is not None:
                value.dtype = dtype
            if value.shape is None and shape is not None:
                value.shape = ir.Shape([x if isinstance(x, int) else None for x in shape])


class _Writer:
    def __init__(
        self, model: ir.Model, builder: GraphBuilder, integer_inputs: bool, integer_outputs: bool
    ) -> None:
        self._graph, self._builder = model.graph, builder
        inputs, outputs = callers_ports(model)
        self._integer_inputs = inputs if integer_inputs else []
        self._integer_outputs = outputs if integer_outputs else []

    def quantize(self, value: ir.Value, encoding: Encoding, readers: set[str] | None) -> None:
        name, uses = name_of(value), list(value.uses())
        is_port = value in self._integer_inputs
        if readers is not None and not is_port:
            uses = [use for use in uses if use.node.name in readers]
        grid = self._grid(name, encoding)
        if is_constant(value):
            codes = self._constant(f"{name}_quantized", encoding.quantize(array_of(value)))
        elif is_port:
            codes = value
            value.dtype = ir.DataType(encoding.dtype.onnx)
        else:
            codes = self._node("QuantizeLinear", f"{name}_quantized", [value, *grid], encoding)
        real = self._node("DequantizeLinear", f"{name}_dequantized", [codes, *grid], encoding)
        for node, position in uses:
            node.replace_input_with(position, real)
        if value.is_graph_output() and value.producer() and (readers is None or "" in readers):
            if value in self._integer_outputs:
                self._export(value, codes, ir.DataType(encoding.dtype.onnx))
            else:
                self._export(value, real, ir.DataType.FLOAT)
        if not is_used(real):
            self._graph.remove(real.producer() or (), safe=True)

    def _export(self, value: ir.Value, result: ir.Value, dtype: ir.DataType) -> None:
        """Make `result` the model's output, under the name of `value`."""
        name = name_of(value)
        value.name = self._builder.names.fresh(f"{name}_float")
        result.name, result.shape, result.dtype = name, value.shape, dtype
        for position, output in enumerate(self._graph.outputs):
            if output is value:
                self._graph.outputs[position] = result

    def _grid(self, name: str, encoding: Encoding) -> list[ir.Value]:
        scale = self._constant(f"{name}_scale", encoding.scale)
        if (encoding.block_size or encoding.dtype is INT32) and not encoding.zero_point.any():
            return [scale]
        zero_point = encoding.zero_point.astype(encoding.dtype.numpy)
        return [scale, self._constant(f"{name}_zero_point", zero_point)]

    def _constant(self, name: str, array: Array) -> ir.Value:
        """Equal constants are stored once, so weights that were tied stay so."""
        return self._builder.constant(np.asarray(array, order="C"), name, shared=True)

    def _node(self, kind: str, name: str, inputs: list[ir.Value], encoding: Encoding) -> ir.Value:
        attributes = {"axis": encoding.axis, "block_size": encoding.block_size or None}
        if kind == "QuantizeLinear" and len(inputs) < 3:
            attributes["output_dtype"] = encoding.dtype.onnx
        return self._builder.node(kind, inputs, attributes, name=name).outputs[0]
