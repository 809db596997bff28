"""Writing a layer as ONNX Runtime's MatMulNBits or GatherBlockQuantized.

The standard's operators cannot say that a product may quantize its input as the call runs.
"""

from __future__ import annotations

import dataclasses

import numpy as np
import onnx_ir as ir

from tensorkiln.dtypes import Array
from tensorkiln.graph.building import GraphBuilder
from tensorkiln.lower.ops.block_quantized import INT8_LEVEL
from tensorkiln.lower.ops.registry import MICROSOFT
from tensorkiln.tools.quantize.encoding import Encoding, pieces
from tensorkiln.tools.quantize.graphs import array_of, name_of, operand
from tensorkiln.tools.quantize.layers import Layer


def replace(layer: Layer, encoding: Encoding, builder: GraphBuilder) -> None:
    """The new nodes come last in the graph, which is then to be sorted."""
    by_rows = encoding.transposed() if layer.channel_axis else encoding
    operands = _operands(layer, by_rows, builder)
    write = _product if layer.source else _lookup
    node, result = write(layer, by_rows, operands, builder)
    ir.convenience.replace_nodes_and_values(
        builder.graph, layer.node, [layer.node], [], layer.node.outputs, [result]
    )
    node.name = layer.node.name


def _operands(layer: Layer, encoding: Encoding, builder: GraphBuilder) -> list[ir.Value]:
    """Codes, scales and any zero points. Equal ones are stored once, so tied layers stay tied."""

    def stored(array: Array, role: str) -> ir.Value:
        name = f"{name_of(layer.weights)}_{role}"
        return builder.constant(np.ascontiguousarray(array), name, shared=True)

    bits, (rows, blocks) = encoding.dtype.bits, encoding.scale.shape
    matrix = layer.matrices(array_of(layer.weights))[0]
    codes = np.zeros((rows, blocks * encoding.block_size), np.int8)
    for part in pieces(rows, layer.depth):
        grid = dataclasses.replace(
            encoding, scale=encoding.scale[part], zero_point=encoding.zero_point[part]
        )
        codes[part, : layer.depth] = grid.codes(matrix[part])
    operands = [stored(_packed(codes, bits).reshape(rows, blocks, -1), "quantized")]
    # Not a Cast of float16: ONNX Runtime 1.32 computes wrongly unless it folds that.
    operands.append(stored(encoding.scale, "scale"))
    if not encoding.is_symmetric:
        operands.append(stored(_packed(encoding.zero_point.astype(np.int8), bits), "zero_point"))
    return operands


def _packed(codes: Array, bits: int) -> Array:
    """Rows of signed codes as unsigned ones, with the first of a pair in a byte's low half."""
    unsigned = codes.view(np.uint8) + np.uint8(1 << bits - 1)
    if bits == 8:
        return unsigned
    packed = unsigned[:, ::2].copy()
    packed[:, : codes.shape[1] // 2] |= unsigned[:, 1::2] << 4
    return packed


def _product(
    layer: Layer, encoding: Encoding, operands: list[ir.Value], builder: GraphBuilder
) -> tuple[ir.Node, ir.Value]:
    source, addend, given = layer.source, operand(layer.node, 2), layer.node.attributes
    if given.get_int("transA"):
        source = builder.node("Transpose", [source]).outputs[0]
    attributes = {
        "K": layer.depth,
        "N": layer.channels,
        "bits": encoding.dtype.bits,
        "block_size": encoding.block_size,
        "accuracy_level": INT8_LEVEL,
    }
    node = builder.node("MatMulNBits", [source, *operands], attributes, domain=MICROSOFT)
    if addend is None:
        return node, node.outputs[0]
    if (beta := given.get_float("beta", 1.0)) != 1:
        addend = builder.node("Mul", [addend, builder.constant(np.float32(beta))]).outputs[0]
    return node, builder.node("Add", [node.outputs[0], addend]).outputs[0]


def _lookup(
    layer: Layer, encoding: Encoding, operands: list[ir.Value], builder: GraphBuilder
) -> tuple[ir.Node, ir.Value]:
    def integers(*values: int) -> ir.Value:
        return builder.constant(np.array(values, np.int64), shared=True)

    codes, *grid = operands
    rows = builder.node("Reshape", [codes, integers(layer.channels, -1)]).outputs[0]
    attributes = {
        "bits": encoding.dtype.bits,
        "block_size": encoding.block_size,
        "gather_axis": 0,
        "quantize_axis": 1,
    }
    inputs = [rows, layer.node.inputs[1], *grid]
    last = node = builder.node("GatherBlockQuantized", inputs, attributes, domain=MICROSOFT)
    if layer.depth % encoding.block_size:
        last = builder.node("Slice", [node.outputs[0], *map(integers, (0, layer.depth, -1))])
    return node, last.outputs[0]
