"""Families of ONNX operators, by their names."""

from __future__ import annotations

import re

import onnx_ir as ir

# The same elements in the same order.
RESHAPES = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
# Each element of the first input at most once.
VIEWS = RESHAPES | {"Slice", "Split", "Transpose"}
# Their results hold the elements of their first input.
MOVEMENTS = VIEWS | {"DepthToSpace", "Expand", "Gather", "MaxPool", "Pad", "SpaceToDepth", "Tile"}

BROADCASTING = frozenset(
    {"Add", "Sub", "Mul", "Div", "Pow", "Mod", "Max", "Min", "Sum", "Mean", "Where", "BitShift"}
    | {"And", "Or", "Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor"}
    | {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
)

# Dropout is random only in training.
RANDOM = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
    | {"Bernoulli", "Multinomial", "Dropout"}
)

LOOPS = frozenset({"Loop", "Scan", "SequenceMap"})

_QUANTIZED = re.compile("Q[A-Z]|.*([Qq]uantize|Integer|NBits)")


def is_quantized(graph: ir.Graph) -> bool:
    return any(_QUANTIZED.match(node.op_type) for node in graph.all_nodes())


def is_quantizer(node: ir.Node) -> bool:
    """Whether it rounds to quantized codes."""
    prefixes = ("QLinear", "QGemm", "QuantizeLinear", "DynamicQuantize", "QAttention")
    return node.op_type.startswith(prefixes)
