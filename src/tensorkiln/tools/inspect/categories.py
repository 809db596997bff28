"""The kinds of layer, in the words of a model's author. They give the report its colours."""

from __future__ import annotations

import re
from enum import StrEnum

import onnx_ir as ir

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
    Category.ARITHMETIC: "Gate$|Gelu|Softmax|Rotary|Add$|QLinear(Mul|Sigmoid|LeakyRelu)",
    Category.ATTENTION: "Attention",
    Category.RECURRENT: "LSTM|GRU|RNN",
    Category.CONVOLUTION: "Conv(?![a-z])",
    Category.LINEAR: "MatMul|Gemm|Einsum|MoE|^Linear",
    Category.NORMALIZATION: "Norm|LRN",
    Category.POOLING: "Pool|Reduce|ArgM",
}
_CONVERSIONS = {"Cast", "CastLike", "QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"}
_CONVERSIONS |= {"Center", "Quantize", "Requantize"}


def category_of(node: ir.Node) -> Category:
    # Inference scales and shifts by constants, as part of the layer before.
    if node.op_type == "BatchNormalization":
        return Category.ARITHMETIC
    elementwise = has_trait(node, Trait.BROADCASTS | Trait.TABLE | Trait.CLAMP)
    default = Category.ARITHMETIC if elementwise and not is_minor(node) else Category.OTHER
    return next((each for each, name in _NAMES.items() if re.search(name, node.op_type)), default)


def is_minor(node: ir.Node) -> bool:
    return node.op_type in _CONVERSIONS or has_trait(node, Trait.VIEW)
