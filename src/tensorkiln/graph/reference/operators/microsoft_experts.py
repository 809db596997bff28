"""ONNX Runtime's mixtures of experts, one token and one expert at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.graph.reference.arithmetic import sigmoid, softmax
from tensorkiln.graph.reference.operators.elementwise import gelu, relu
from tensorkiln.graph.reference.operators.microsoft_quantized import fields
from tensorkiln.graph.reference.registry import MICROSOFT, operator

_ACTIVATIONS: dict[str, Callable[[Array], Any]] = {
    "identity": np.asarray,
    "relu": relu,
    "gelu": lambda x: gelu(x, approximate="tanh"),
    "silu": lambda x: x * sigmoid(x),
}


@operator("MoE", domain=MICROSOFT)
def moe(
    x: Array,
    scores: Array,
    w1: Array,
    b1: Array | None,
    w2: Array,
    b2: Array | None = None,
    w3: Array | None = None,
    b3: Array | None = None,
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    use_sparse_mixer: int = 0,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
) -> Any:
    if use_sparse_mixer:
        raise NotImplementedError("it uses the sparse mixer")

    def through(expert: int, token: Array) -> Any:
        def layer(row: Array, w: Array, b: Array | None) -> Any:
            return w[expert] @ row + (0 if b is None else b[expert])

        gate, linear = layer(token, w1, b1), 1 if w3 is None else layer(token, w3, b3)
        if activation_type != "swiglu":
            return layer(_ACTIVATIONS[activation_type](gate) * linear, w2, b2)
        if w3 is None:
            gate, linear = gate.reshape(-1, 2).T if swiglu_fusion == 1 else gate.reshape(2, -1)
        gate, linear = np.minimum(gate, swiglu_limit), np.clip(linear, -swiglu_limit, swiglu_limit)
        return layer(gate * sigmoid(activation_alpha * gate) * (linear + activation_beta), w2, b2)

    tokens = x.reshape(len(scores), x.shape[-1])
    y = np.zeros_like(tokens)
    for token, row, result in zip(tokens, scores, y, strict=True):
        best = np.argsort(-row, kind="stable")[:k]
        shares = softmax(row[best]) if normalize_routing_weights else softmax(row)[best]
        for expert, share in zip(best, shares, strict=True):
            result += share * through(expert, token)
    return y.reshape(x.shape)


@operator("QMoE", domain=MICROSOFT)
def quantized_moe(
    x: Array,
    scores: Array,
    *inputs: Any,
    expert_weight_bits: int = 4,
    block_size: int = 0,
    quant_type: str = "int",
    weights_prepacked: int = 0,
    accuracy_level: int = 0,
    **options: Any,
) -> Any:
    bits = expert_weight_bits
    if quant_type != "int" or bits not in (2, 4, 8) or weights_prepacked:
        raise NotImplementedError("its weights must be integers, in the portable packing")
    if any(each is not None for each in inputs[12:]):
        raise NotImplementedError("it has inputs after the zero points")

    def weights(packed: Array | None, scales: Array, zeros: Array | None) -> Any:
        if packed is None:
            return None
        codes = fields(packed, bits).astype(x.dtype)
        middle = np.full(scales.shape, 1 << (bits - 1))
        offsets = middle if zeros is None else fields(zeros, bits)[..., : scales.shape[-1]]
        blocks = np.arange(codes.shape[2]) // (block_size if scales.ndim == 3 else codes.shape[2])
        offsets, scales = (np.atleast_3d(each)[..., blocks] for each in (offsets, scales))
        return (codes - offsets.astype(x.dtype)) * scales

    given: list[Any] = [*inputs, *[None] * 12]
    layers = []
    for n in range(3):
        layers += [weights(given[3 * n], given[3 * n + 1], given[9 + n]), given[3 * n + 2]]
    return moe(x, scores, *layers, **options)
