"""What ONNX Runtime's quantizers make of a transformer's fused layers, and of 4-bit floats."""

from __future__ import annotations

from typing import Any

from tensorkiln import te
from tensorkiln.dtypes import FLOAT32, INT32, UINT8
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.graph.traits import Trait
from tensorkiln.lower.ops.axes import require_rank
from tensorkiln.lower.ops.microsoft_attention import self_attend
from tensorkiln.lower.ops.microsoft_fused import embed_layer_normalization
from tensorkiln.lower.ops.packing import fields_of
from tensorkiln.lower.ops.products import matmul
from tensorkiln.lower.ops.quantization import dequantize
from tensorkiln.lower.ops.quantized_products import matmul_integer_to_float
from tensorkiln.lower.ops.registry import MICROSOFT, operator
from tensorkiln.lower.ops.shapes import reshaped
from tensorkiln.te import Expr, Tensor

# What the codes of bitsandbytes' two formats stand for.
_FP4 = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)
_LEVELS = ((*_FP4, *(-level for level in _FP4)), _NF4)


@operator(MICROSOFT, "QAttention", traits=Trait.QUANTIZED)
def quantized_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask_index: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    **attributes: Any,
) -> list[Tensor]:
    require_rank(x, 3, "the input")
    projected = matmul_integer_to_float(
        x, weights, x_scale, weight_scale, x_zero, weight_zero, bias
    )
    return self_attend(projected, mask_index, past, None, **attributes)


@operator(MICROSOFT, "QEmbedLayerNormalization", traits=Trait.QUANTIZED)
def quantized_embedding(
    ids: Tensor, *operands: Tensor | None, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    """The operands are segment ids, five tables, a mask, and the tables' scales and zero points."""
    if len(operands) != 17:
        raise ModelError("it needs 18 inputs")
    segment_ids, mask = operands[0], operands[6]
    words, positions, segments, gamma, beta = (
        codes and scale and dequantize(codes, scale, zero)
        for codes, scale, zero in zip(operands[1:6], operands[7:12], operands[12:], strict=True)
    )
    return embed_layer_normalization(
        ids, segment_ids, words, positions, segments, gamma, beta, mask, epsilon=epsilon
    )


@operator(MICROSOFT, "MatMulBnb4", traits=Trait.QUANTIZED)
def matmul_bnb4(
    a: Tensor,
    b: Tensor,
    absmax: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: bool = True,
    training_mode: bool = False,
) -> Tensor:
    """Blocks run on from one row of weights to the next. A byte's high half comes first."""
    if not transB:
        raise UnsupportedError("without transB it is for training", "Export for inference.")
    te.require(min(K, N, block_size) > 0, "K, N and block_size must be positive")
    te.require(quant_type in (0, 1), "quant_type must be 0 or 1")
    te.require(b.dtype is UINT8, f"B must be uint8, not {b.dtype}")
    te.require_equal(b.size, -(-N * K // 2), "the bytes that B has and needs")
    te.require_equal(absmax.size, -(-N * K // block_size), "the scales that there are and must be")
    codes, scales = fields_of(reshaped(b, [b.size]), 4), reshaped(absmax, [absmax.size])
    levels = te.constant(_LEVELS[quant_type], FLOAT32)

    def weight(k: Expr, n: Expr) -> Expr:
        place = n * K + k
        code = te.cast(codes[place + 1 - place % 2 * 2], INT32)
        return levels[code & 15] * scales[place // block_size]

    return matmul(a, te.compute((K, N), weight))
