"""The fused operators that ONNX Runtime's optimizer writes. Fusion joins their parts again."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from tensorkiln import te
from tensorkiln.errors import ModelError
from tensorkiln.graph.traits import Trait
from tensorkiln.lower.ops import activations
from tensorkiln.lower.ops.axes import require_rank, require_shape
from tensorkiln.lower.ops.broadcasting import elementwise, plus
from tensorkiln.lower.ops.casting import converted
from tensorkiln.lower.ops.convolution import conv
from tensorkiln.lower.ops.heads import split_axis
from tensorkiln.lower.ops.indexing import looked_up
from tensorkiln.lower.ops.movement import transpose
from tensorkiln.lower.ops.normalization import layer_normalization, rms_normalization
from tensorkiln.lower.ops.products import gemm, matmul
from tensorkiln.lower.ops.reductions import mean_over
from tensorkiln.lower.ops.registry import MICROSOFT, known_to, operator
from tensorkiln.te import Tensor


def _activated(x: Tensor, name: str, parameters: Sequence[float | None]) -> Tensor:
    if not name:
        return x
    return elementwise(activations.named(name, iter(parameters[:1]), iter(parameters[1:2])), x)


@operator(MICROSOFT, "Gelu", traits=Trait.TABLE)
@operator(MICROSOFT, "BiasGelu")
def bias_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return elementwise(activations.gelu, plus(x, bias))


@operator(MICROSOFT, "FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return elementwise(functools.partial(activations.gelu, approximate="tanh"), plus(x, bias))


@operator(MICROSOFT, "GemmFastGelu")
def gemm_fast_gelu(x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    return fast_gelu(matmul(x, w), bias)


@operator(MICROSOFT, "BiasSplitGelu")
def bias_split_gelu(x: Tensor, bias: Tensor) -> Tensor:
    require_rank(x, 3, "the input")
    halves = split_axis(plus(x, bias), 2, 2, "the last size")
    return te.compute(
        (*x.shape[:2], halves.shape[3]),
        lambda b, t, n: halves[b, t, 0, n] * activations.gelu(halves[b, t, 1, n]),
    )


@operator(MICROSOFT, "BiasAdd")
def bias_add(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return plus(x, bias, skip)


@operator(MICROSOFT, "GatedAdd")
def gated_add(x: Tensor, y: Tensor, gate: Tensor) -> Tensor:
    return plus(x, elementwise(te.Expr.__mul__, y, gate))


@operator(MICROSOFT, "QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return elementwise(functools.partial(activations.swish, alpha=alpha), x)


@operator(MICROSOFT, "SkipLayerNormalization")
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = plus(x, bias, skip)
    return *layer_normalization(total, gamma, beta, epsilon=epsilon), total


@operator(MICROSOFT, "SkipSimplifiedLayerNormalization")
def skip_rms_normalization(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    total = plus(x, bias, skip)
    y, inverse = rms_normalization(total, gamma, epsilon=epsilon)
    return y, converted(mean_over(total, [x.rank - 1]), "float32"), inverse, total


@operator(MICROSOFT, "EmbedLayerNormalization")
def embed_layer_normalization(
    ids: Tensor,
    segment_ids: Tensor | None = None,
    words: Tensor | None = None,
    positions: Tensor | None = None,
    segments: Tensor | None = None,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, ...]:
    if words is None or positions is None or gamma is None:
        raise ModelError("it needs word embeddings, position embeddings and gamma")
    require_rank(ids, 2, "input_ids")
    batch, length = ids.shape
    if position_ids is None:
        position_ids = te.compute([length], lambda position: position)
    total = plus(looked_up(words, ids, "word"), looked_up(positions, position_ids, "position"))
    if segments is not None and segment_ids is not None:
        total = plus(total, looked_up(segments, segment_ids, "segment"))
    lengths = te.full([batch], 0, "int32")
    if mask is not None:
        require_shape(mask, ids.shape, "the mask")
        k = te.reduce_axis(length)
        lengths = te.compute(
            [batch], lambda b: te.sum(te.cast(te.equal(mask[b, k], 1), "int32"), k)
        )
    return layer_normalization(total, gamma, beta, epsilon=epsilon)[0], lengths, total


@operator(MICROSOFT, "FusedConv")
def fused_conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Tensor:
    y = plus(conv(x, w, bias, **known_to(conv, attributes)), residual)
    return _activated(y, activation, activation_params)


@operator(MICROSOFT, "FusedGemm")
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Tensor:
    second = activation_beta if activation_gamma is None else activation_gamma
    y = gemm(a, b, c, **known_to(gemm, attributes))
    return _activated(y, activation, [activation_alpha, second])


@operator(MICROSOFT, "FusedMatMul")
@operator(MICROSOFT, "TransposeMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    transBatchA: bool = False,
    transBatchB: bool = False,
) -> Tensor:
    def arranged(x: Tensor, rows_lead: bool, transposed: bool) -> Tensor:
        order = list(range(x.rank))
        if rows_lead and x.rank > 2:
            order.insert(-1, order.pop(0))
        if transposed:
            order[-2:] = reversed(order[-2:])
        return transpose(x, perm=order)

    y = matmul(arranged(a, transBatchA, transA), arranged(b, transBatchB, transB))
    return elementwise(lambda total: total * alpha, y)
