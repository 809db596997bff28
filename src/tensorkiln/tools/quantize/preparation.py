"""Rewriting the float model into the form that quantizes best, without changing its results."""

from __future__ import annotations

import dataclasses
import fnmatch
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from tensorkiln import graph, rewrite
from tensorkiln.errors import ModelError
from tensorkiln.graph.building import GraphBuilder, make_node, remove_unused_constants
from tensorkiln.graph.naming import dimension_name
from tensorkiln.graph.signatures import imported_opsets
from tensorkiln.graph.traits import Trait, has_trait
from tensorkiln.lower.bindings import Bindings, require_known
from tensorkiln.tools.data.ports import bound_shape
from tensorkiln.tools.quantize.equalization import equalize
from tensorkiln.tools.quantize.graphs import (
    array_of,
    assign,
    builder_of,
    callers_ports,
    is_constant,
    kind_of,
    name_of,
    only_reader,
    operand,
    values_by_name,
)
from tensorkiln.tools.quantize.layers import Layer, layers_of
from tensorkiln.tools.quantize.placement import Placement
from tensorkiln.tools.quantize.settings import Settings
from tensorkiln.tools.subject import typed_constant

# The first with 4-bit and 16-bit integers and with blocks.
_OPSET = 21
_LONGEST_TRAIL = 16


def require_float(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        if has_trait(node, Trait.QUANTIZED):
            raise ModelError(
                f"the model is already quantized: it has the {graph.describe(node)}",
                "Give the float model.",
            )


def bind(model: ir.Model, bindings: Bindings) -> None:
    """Write the user's constants and fixed sizes into the graph. Ranges come from the data."""
    graph.normalize(model)
    inputs, outputs = callers_ports(model)
    labels = [dimension_name(size) for value in inputs for size in value.shape or ()]
    require_known(bindings.dims, [label for label in labels if label], "dimension")
    require_known([*bindings.shapes, *bindings.consts], list(map(name_of, inputs)), "input")
    for value in inputs:
        name = name_of(value)
        if name in bindings.consts:
            model.graph.inputs.remove(value)
            value.const_value = ir.Tensor(typed_constant(bindings.consts[name], value), name=name)
            model.graph.register_initializer(value)
        else:
            value.shape = bound_shape(value, bindings)
    if bindings.shapes:
        for value in outputs:
            value.shape = value.shape and ir.Shape([None] * len(value.shape))


def prepare(
    model: ir.Model,
    settings: Settings,
    patterns: Iterable[rewrite.Pattern] | None = None,
    add_biases: bool = False,
) -> Placement:
    """Rewrite the model in place, and say where its quantizers go."""
    _simplify(model, patterns)
    if settings.precision.activations:
        _convolve_batch_norms(model)
    _regularize(model, add_biases)
    if settings.equalizes:
        equalize(model.graph)
    return Placement(model, settings.integer_inputs, settings.integer_outputs)


def _simplify(model: ir.Model, patterns: Iterable[rewrite.Pattern] | None) -> None:
    """Fold batch norms, scales and biases into layers, and join what exporters take apart."""
    given = rewrite.BUILT_IN if patterns is None else patterns
    # Quantizing changes far more than a last bit, so a scale folds whatever follows it.
    eager = [dataclasses.replace(x, rescales=False) if x in rewrite.BUILT_IN else x for x in given]
    rewrite.rewrite(model, eager, _opset_for(model))
    NameFixPass()(model)


def raise_opset(model: ir.Model) -> None:
    """Change no more than QDQ needs, so that each tensor keeps its name."""
    rewrite.rewrite(model, (), _opset_for(model), skip=rewrite.CLEANUPS)
    NameFixPass()(model)


def _opset_for(model: ir.Model) -> int:
    return max(_OPSET, imported_opsets(model).get("", _OPSET))


def _regularize(model: ir.Model, add_biases: bool) -> None:
    """Give each layer plain weights and a plain bias that nothing else uses."""
    builder = builder_of(model)
    for node in [node for node in model.graph if kind_of(node) == "Transpose"]:
        _untie(node, builder)
    for layer in layers_of(model.graph):
        node = layer.node
        if len(layer.weights.uses()) > 1 or layer.weights.is_graph_output():
            own = builder.constant(array_of(layer.weights), name_of(layer.weights))
            node.replace_input_with(node.inputs.index(layer.weights), own)
    for layer in layers_of(model.graph):
        if not np.isfinite(array_of(layer.weights)).all():
            raise ModelError(f"the weights of {graph.describe(layer.node)} are not all finite")
        if layer.kind == "Gemm":
            _plain_gemm(layer, builder)
        if add_biases and layer.kind not in ("MatMul", "Gather") and not operand(layer.node, 2):
            zeros = np.zeros(layer.channels, np.float32)
            layer.node.resize_inputs(3)
            layer.node.replace_input_with(2, builder.constant(zeros, f"{layer.weights.name}_bias"))
        if (use := layer.bias_use) and layer.bias and len(layer.bias.uses()) > 1:
            own = builder.constant(array_of(layer.bias), name_of(layer.bias))
            use[0].replace_input_with(use[1], own)
    remove_unused_constants(model.graph)


def _untie(transpose: ir.Node, builder: GraphBuilder) -> None:
    """Give an embedding table and the classifier that is tied to it a matrix each."""
    table, result = transpose.inputs[0], transpose.outputs[0]
    reader = only_reader(result)
    is_a_layer = has_trait(reader, Trait.PRODUCT) or (reader and kind_of(reader) == "Gather")
    if table and is_constant(table) and is_a_layer:
        transposed = array_of(table).transpose(transpose.attributes.get_ints("perm"))
        result.replace_all_uses_with(builder.constant(transposed, name_of(result)))
        assert transpose.graph is not None
        transpose.graph.remove(transpose, safe=True)


def _plain_gemm(layer: Layer, builder: GraphBuilder) -> None:
    """Without `alpha` and `beta`, and with a vector for a bias."""
    attributes, bias = layer.node.attributes, operand(layer.node, 2)
    if (alpha := attributes.get_float("alpha", 1.0)) != 1:
        assign(layer.weights, array_of(layer.weights) * alpha)
        del attributes["alpha"]
    if bias is None or not is_constant(bias):
        return
    beta, values = attributes.get_float("beta", 1.0), array_of(bias)
    if values.shape[:-1] in ((), (1,)) and (beta != 1 or values.shape != (layer.channels,)):
        vector = np.resize(values * np.float32(beta), layer.channels)
        layer.node.replace_input_with(2, builder.constant(vector, name_of(bias)))
        attributes.pop("beta", None)


def _convolve_batch_norms(model: ir.Model) -> None:
    """A batch norm with no layer to fold into runs in integers as a depthwise convolution."""
    facts, builder = graph.infer(model), builder_of(model)
    for node in [node for node in model.graph if kind_of(node) == "BatchNormalization"]:
        x, *statistics = node.inputs
        constants = [array_of(each) for each in statistics if each and is_constant(each)]
        rank = len(facts[x].shape or ()) if x and facts[x].dtype == ir.DataType.FLOAT else 0
        if rank < 3 or len(constants) != 4 or len(node.outputs) > 1:
            continue
        scale, shift, mean, variance = (each.astype(np.float64) for each in constants)
        factor = scale / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
        parts = {"weights": factor.reshape(-1, *[1] * (rank - 1)), "bias": shift - mean * factor}
        made = [
            builder.constant(v.astype(np.float32), f"{node.name}_{k}") for k, v in parts.items()
        ]
        convolution = make_node("Conv", [x, *made], {"group": len(factor)})
        convolution.name = node.name
        ir.convenience.replace_nodes_and_values(
            model.graph, node, [node], [convolution], node.outputs, convolution.outputs
        )


def unreached_weights(body: ir.Graph) -> Counter[str]:
    """The operators with matrices of weights that are no layer's, or are inside a subgraph."""
    return Counter(
        node.op_type
        for node in body.all_nodes()
        if has_trait(node, Trait.PRODUCT | Trait.RECURRENT)
        if not (node.graph is body and Layer.of(node))
        if any(x and is_constant(x) and array_of(x).ndim > 1 for x in node.inputs)
    )


class Selection:
    """Nodes that a user names in the original graph, by name, result or operator, with globs."""

    def __init__(self, original: ir.Graph, patterns: Sequence[str]) -> None:
        self._patterns = [patterns] if isinstance(patterns, str) else list(patterns)
        self._used: set[str] = set()
        # If a node is folded into its successors, the first of these values left identifies it.
        self._trails = [_trail(node) for node in original if self._matches(node)]

    def nodes_in(self, prepared: ir.Graph) -> set[ir.Node]:
        nodes = {node for node in prepared if self._matches(node)}
        if unused := [each for each in self._patterns if each not in self._used]:
            raise ModelError(
                f"--keep-float {unused[0]} matches no node, result or operator of the model",
                "--analyze lists the layers.",
            )
        values = values_by_name(prepared)
        for trail in self._trails:
            left = next((values[name].producer() for name in trail if name in values), None)
            nodes.update([left] if left else [])
        return nodes

    def _matches(self, node: ir.Node) -> bool:
        labels = [node.name or "", node.op_type, *map(name_of, node.outputs)]
        found = {each for each in self._patterns if each in labels or fnmatch.filter(labels, each)}
        self._used |= found
        return bool(found)


def _trail(node: ir.Node | None) -> list[str]:
    names: list[str] = []
    while node is not None and node.outputs and len(names) < _LONGEST_TRAIL:
        names.append(name_of(node.outputs[0]))
        node = only_reader(node.outputs[0])
    return names
