"""ONNX Runtime's mixtures of experts. Each token goes through the `k` that score best."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tensorkiln import te
from tensorkiln.dtypes import UINT8
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.graph.traits import Trait
from tensorkiln.lower.ops import activations
from tensorkiln.lower.ops.axes import require_choice, require_rank, require_shape
from tensorkiln.lower.ops.broadcasting import elementwise
from tensorkiln.lower.ops.movement import sliced
from tensorkiln.lower.ops.packing import fields_of
from tensorkiln.lower.ops.products import grouped_matmul
from tensorkiln.lower.ops.quantization import decoded
from tensorkiln.lower.ops.registry import MICROSOFT, known_to, operator
from tensorkiln.lower.ops.shapes import reshaped
from tensorkiln.lower.ops.softmax import softmax
from tensorkiln.lower.ops.sorting import top_k
from tensorkiln.te import Expr, Tensor

_ACTIVATIONS = {
    "identity": lambda x: x,
    "relu": lambda x: te.maximum(x, 0),
    "gelu": lambda x: activations.gelu(x, approximate="tanh"),
    "silu": activations.swish,
}


def _routing(scores: Tensor, k: int, normalized: bool) -> tuple[Tensor, Tensor]:
    """Each token's experts, and their shares of its result."""
    te.require(k > 0, "k must be positive")
    best, chosen = top_k(scores, te.constant([k], "int64"))
    if normalized:
        return chosen, softmax(best)
    shares = softmax(scores)
    return chosen, te.compute(chosen.shape, lambda t, j: shares[t, chosen[t, j]])


def _mixture(
    x: Tensor,
    scores: Tensor,
    weights: Sequence[Tensor | None],
    biases: Sequence[Tensor | None],
    *,
    k: int = 1,
    normalize_routing_weights: bool = False,
    use_sparse_mixer: bool = False,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
) -> Tensor:
    """`weights` and `biases` are those of FC1, FC2 and FC3. FC3 multiplies what FC1 activates."""
    if use_sparse_mixer:
        raise UnsupportedError("its sparse mixer is not supported")
    require_choice(activation_type, [*_ACTIVATIONS, "swiglu"], "activation_type")
    require_rank(x, 2, "the input", or_more=True)
    first, second, third = weights
    if first is None or second is None:
        raise ModelError("it needs the weights of FC1 and FC2")
    tokens = reshaped(x, (te.product(x.shape[:-1]), x.shape[-1]))
    require_shape(scores, (tokens.shape[0], first.shape[0]), "router_probs")
    chosen, shares = _routing(scores, k, normalize_routing_weights)

    def swiglu(gate: Expr, linear: Expr) -> Expr:
        opening = activations.swish(te.minimum(gate, swiglu_limit), alpha=activation_alpha)
        return opening * (te.clamp(linear, -swiglu_limit, swiglu_limit) + activation_beta)

    inner = grouped_matmul(tokens, first, chosen, biases[0], transB=True)
    linear = None
    if third is not None:
        linear = grouped_matmul(tokens, third, chosen, biases[2], transB=True)
        require_shape(linear, inner.shape, "the result of FC3")
    if activation_type != "swiglu":
        inner = elementwise(_ACTIVATIONS[activation_type], inner)
        inner = inner if linear is None else elementwise(Expr.__mul__, inner, linear)
    elif linear is None:
        te.require(swiglu_fusion in (1, 2), "without FC3, swiglu_fusion must be 1 or 2")
        inner = elementwise(swiglu, *_halves(inner, interleaved=swiglu_fusion == 1))
    else:
        inner = elementwise(swiglu, inner, linear)

    pairs = tokens.shape[0] * k
    rows, experts = reshaped(inner, (pairs, inner.shape[2])), reshaped(chosen, (pairs, 1))
    results = grouped_matmul(rows, second, experts, biases[1], transB=True)
    te.require_equal(results.shape[2], x.shape[-1], "the widths of FC2 and of the input")
    j = te.reduce_axis(k)
    mixed = te.compute(
        tokens.shape, lambda t, n: te.sum(results[t * k + j, 0, n] * shares[t, j], j)
    )
    return reshaped(mixed, x.shape)


def _halves(x: Tensor, interleaved: bool) -> list[Tensor]:
    half = x.shape[2] // 2
    te.require_equal(2 * half, x.shape[2], "the rows of FC1 and twice their half")
    return [
        sliced(x, 2, side, half, 2) if interleaved else sliced(x, 2, side * half, half)
        for side in (0, 1)
    ]


@operator(MICROSOFT, "MoE")
def moe(
    x: Tensor,
    router_probs: Tensor,
    w1: Tensor,
    b1: Tensor | None = None,
    w2: Tensor | None = None,
    b2: Tensor | None = None,
    w3: Tensor | None = None,
    b3: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    require_rank(w1, 3, "the weights")
    return _mixture(x, router_probs, [w1, w2, w3], [b1, b2, b3], **known_to(_mixture, attributes))


@operator(MICROSOFT, "QMoE", traits=Trait.QUANTIZED)
def quantized_moe(
    x: Tensor,
    router_probs: Tensor,
    *operands: Tensor | None,
    expert_weight_bits: int = 4,
    block_size: int = 0,
    quant_type: str = "int",
    weights_prepacked: int = 0,
    accuracy_level: int = 0,
    **attributes: Any,
) -> Tensor:
    """The operands are each layer's codes, scales and bias, and then the layers' zero points."""
    if quant_type != "int" or expert_weight_bits not in (2, 4, 8) or weights_prepacked:
        raise UnsupportedError(
            "its weights must be integers of 2, 4 or 8 bits, in the portable packing",
            "Export the model for the CPU.",
        )
    if len(operands) > 12:
        raise UnsupportedError("its inputs after the zero points are not supported")
    given = [*operands, *[None] * (12 - len(operands))]
    weights = [
        codes and _dequantized(codes, scales, zeros, expert_weight_bits, block_size)
        for codes, scales, zeros in zip(given[0:9:3], given[1:9:3], given[9:], strict=True)
    ]
    return _mixture(x, router_probs, weights, given[2:9:3], **known_to(_mixture, attributes))


def _dequantized(
    packed: Tensor, scales: Tensor | None, zeros: Tensor | None, bits: int, block_size: int
) -> Tensor:
    """[expert, column, term], with a scale for each column, or for each block of its terms."""
    require_rank(packed, 3, "the weights")
    if scales is None or {packed.dtype, (zeros or packed).dtype} != {UINT8}:
        raise ModelError("the weights need scales, and they and any zero points must be uint8")
    experts, columns, depth = *packed.shape[:2], packed.shape[2] * 8 // bits
    length = block_size if scales.rank == 3 else depth
    te.require(length > 0, "scales of rank 3 need a block_size")
    blocks = (experts, columns, te.ceildiv(depth, length))
    require_shape(scales, blocks[: 2 + (scales.rank == 3)], "the scales")
    codes, steps = fields_of(packed, bits), reshaped(scales, blocks)
    offsets = te.full(blocks, 1 << (bits - 1), UINT8)
    if zeros is not None:
        *outer, count = scales.shape
        require_shape(zeros, (*outer, te.ceildiv(count * bits, 8)), "the zero points")
        offsets = reshaped(sliced(fields_of(zeros, bits), zeros.rank - 1, 0, count), blocks)

    def weight(e: Expr, n: Expr, k: Expr) -> Expr:
        block = (e, n, k // length)
        return decoded(codes[e, n, k], offsets[block]) * steps[block]

    return te.compute(codes.shape, weight)
