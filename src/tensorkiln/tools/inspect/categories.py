"""The kinds of layer, in the words of a model's author. They give the report its colours."""

from __future__ import annotations

import re
from enum import StrEnum

import onnx_ir as ir

from tensorkiln.graph.naming import Origin, node_name
from tensorkiln.graph.traits import Trait, has_trait


class Category(StrEnum):
    """A layer of several nodes takes the first of their categories."""

    ATTENTION = "attention"
    RECURRENT = "recurrent"
    CONVOLUTION = "convolution"
    LINEAR = "linear"
    NORMALIZATION = "normalization"
    POOLING = "pooling, reduction"
    ARITHMETIC = "activation, arithmetic"
    OTHER = "lookup, copy, other"

    @property
    def rank(self) -> int:
        return list(Category).index(self)

    @property
    def starts_a_layer(self) -> bool:
        return self.rank <= Category.POOLING.rank


# Every domain, and most users, name an operator after its kind.
_NAMES = {
    Category.ARITHMETIC: "Gate$|Gelu|Softmax|Rotary|Add$|Logistic|^QLinear(Mul|Sigmoid|Leaky)",
    Category.ATTENTION: "Attention",
    Category.RECURRENT: "(?i)LSTM|GRU|RNN|SVDF",
    Category.CONVOLUTION: "Conv(?![a-z])",
    Category.LINEAR: "Mat[Mm]ul|Gemm|Einsum|MoE|^Linear|FullyConnected",
    Category.NORMALIZATION: "Norm|LRN",
    Category.POOLING: "Pool|Reduce|ArgM|^Mean$",
}
_CONVERSIONS = frozenset(
    {"Cast", "CastLike", "QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"}
    | {"Center", "Quantize", "Requantize"}
)


def origin_of(node: ir.Node) -> Origin:
    return Origin.of(node) or Origin(node.op_type, node_name(node))


def category_of(node: ir.Node) -> Category:
    # Inference scales and shifts by constants, as part of the layer before.
    if node.op_type == "BatchNormalization":
        return Category.ARITHMETIC
    elementwise = has_trait(node, Trait.BROADCASTS | Trait.TABLE | Trait.CLAMP)
    default = Category.ARITHMETIC if elementwise and not is_minor(node) else Category.OTHER
    title = origin_of(node).operator
    return next((each for each, name in _NAMES.items() if re.search(name, title)), default)


def is_minor(node: ir.Node) -> bool:
    return node.op_type in _CONVERSIONS or has_trait(node, Trait.VIEW)
