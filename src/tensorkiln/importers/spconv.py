"""Sparse convolutions as their exporters write them, which leave the sites or the batch unsaid."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from tensorkiln.errors import ModelError
from tensorkiln.graph import Names, describe
from tensorkiln.graph.building import make_constant

DOMAIN = "spconv"
_OPERATORS = ("SparseConvolution", "ScatterDense")
_WINDOW = ("kernel_size", "stride", "padding", "dilation")
_ATTRIBUTES = {
    ir.AttributeType.INTS: (*_WINDOW, "input_spatial_shape", "output_shape"),
    ir.AttributeType.INT: ("batch_size", "groups", "output_bound", "subm"),
    ir.AttributeType.STRING: ("activation", "format"),
}
# NVIDIA's engine takes these as hints to run a node in fewer bits.
_HINTS = ("precision", "output_precision", "input0_dynamic_range", "input1_dynamic_range")


def spell_out_sites(model: ir.Model) -> None:
    """Leave every sparse node in the domain `spconv`, with its indices and its batch size."""
    for node in model.graph.all_nodes():
        if _is_nvidias(node) or _is_sparse(node):
            _check_attributes(node)
    if any(_is_nvidias(node) for node in model.graph):
        _Sites(model.graph).thread()
        model.opset_imports.setdefault(DOMAIN, 1)
    if DOMAIN in model.opset_imports:
        for node in model.graph.all_nodes():
            if _is_sparse(node) and (size := _batch_size(node)) is not None:
                node.attributes.add(ir.AttrInt64("batch_size", size))


def _is_nvidias(node: ir.Node) -> bool:
    return not node.domain and node.op_type in _OPERATORS


def _is_sparse(node: ir.Node) -> bool:
    return node.domain == DOMAIN and node.op_type in _OPERATORS


def _check_attributes(node: ir.Node) -> None:
    for kind, names in _ATTRIBUTES.items():
        for name in names:
            if name in node.attributes and node.attributes[name].type is not kind:
                raise ModelError(f"{describe(node)}: its attribute {name!r} must be of type {kind}")


def _batch_size(start: ir.Node) -> int | None:
    """What the node says, or else the first dense result that is declared after it."""
    nodes, rank = [start], 2 + len(start.attributes.get_ints("input_spatial_shape", ()))
    for node in nodes:
        if _is_sparse(node) and "batch_size" in node.attributes:
            return node.attributes.get_int("batch_size")
        stated = node.attributes.get_ints("output_shape", ()) if _is_sparse(node) else ()
        for shape in (stated, *(value.shape or () for value in node.outputs)):
            if len(shape) == rank > 2 and isinstance(shape[0], int) and shape[0] > 0:
                return shape[0]
        nodes += [each for each in node.successors() if each not in nodes]
    return None


class _Sites:
    """In NVIDIA's form a sparse value is its features alone. This gives each one its indices."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._fresh = Names(graph).fresh
        self._indices: dict[ir.Value | None, ir.Value] = {}
        self._reached: dict[Hashable, ir.Value] = {}

    def thread(self) -> None:
        self._add_input()
        for node in list(self._graph):
            if _is_nvidias(node):
                self._replace(node)
                continue
            self._standardize(node)
            sites = {self._indices[x] for x in node.inputs if x in self._indices}
            if len(sites) > 1:
                raise ModelError(f"{describe(node)} joins sparse values whose sites differ")
            self._indices.update((output, each) for output in node.outputs for each in sites)
        for value in list(self._graph.outputs):
            indices = self._indices.get(value)
            if indices and not indices.is_graph_input() and not indices.is_graph_output():
                self._graph.outputs.append(indices)

    def _add_input(self) -> None:
        first = next(filter(_is_nvidias, self._graph))
        features = next((x for x in self._graph.inputs if not x.is_initializer()), None)
        if features is None or features.shape is None or len(features.shape) != 2:
            raise ModelError(f"{describe(first)} needs a first input of shape [sites, channels]")
        count, channels = features.shape
        # The exporter traces with a single site, whatever the engine is given later.
        if count == 1 or count == -1 or count == ir.SymbolicDim(None):
            features.shape = ir.Shape(["sites", channels])
        columns = 1 + len(first.attributes.get_ints("input_spatial_shape", (0, 0, 0)))
        indices = ir.val(
            self._fresh("indices"), ir.DataType.INT32, ir.Shape([features.shape[0], columns])
        )
        self._graph.inputs.append(indices)
        self._indices[features] = indices

    def _replace(self, node: ir.Node) -> None:
        indices = self._indices.get(node.inputs[0]) if node.inputs else None
        if indices is None or len(node.outputs) != 1:
            raise ModelError(f"{describe(node)} must take a sparse value and give one result")
        old, convolves = node.outputs[0], node.op_type == "SparseConvolution"
        new = ir.node(
            node.op_type,
            [indices, *node.inputs],
            dict(node.attributes),
            domain=DOMAIN,
            num_outputs=1 + convolves,
            name=node.name,
        )
        ir.convenience.replace_nodes_and_values(
            self._graph, node, [node], [new], [old], new.outputs[-1:]
        )
        if convolves:
            reached, features = new.outputs
            reached.name, reached.type = self._fresh(f"{features.name}_indices"), indices.type
            window = (indices, *(tuple(node.attributes.get_ints(x, ())) for x in _WINDOW))
            same = indices if node.attributes.get_int("subm") else None
            self._indices[features] = same or self._reached.setdefault(window, reached)
        else:
            self._order_axes(new)

    def _order_axes(self, scatter: ir.Node) -> None:
        """`format` is that of the coordinates too, unless `output_shape` shows them reversed."""
        grid = tuple(scatter.attributes.get_ints("input_spatial_shape", ()))
        stated = tuple(scatter.attributes.get_ints("output_shape", (0, 0, *grid)))[2:]
        if stated == grid:
            return
        if stated != grid[::-1]:
            raise ModelError(f"{describe(scatter)} has an output_shape that is not its grid's")
        dense = scatter.outputs[0]
        turn = ir.node("Transpose", [None], {"perm": [0, 1, *range(len(grid) + 1, 1, -1)]})
        ir.convenience.replace_nodes_and_values(
            self._graph, scatter, [], [turn], [dense], turn.outputs
        )
        dense.name, dense.shape = self._fresh(f"{dense.name}_scattered"), None
        turn.replace_input_with(0, dense)

    def _standardize(self, node: ir.Node) -> None:
        for name in _HINTS:
            node.attributes.pop(name, None)
        if node.op_type == "Transpose" and "dims" in node.attributes:
            node.attributes.add(ir.AttrInt64s("perm", node.attributes.pop("dims").as_ints()))
        if node.op_type == "Reshape" and "dims" in node.attributes:
            sizes = np.array(node.attributes.pop("dims").as_ints(), np.int64)
            shape = make_constant(sizes, self._fresh("shape"))
            self._graph.register_initializer(shape)
            node.resize_inputs(2)
            node.replace_input_with(1, shape)
