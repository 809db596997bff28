"""The fused operators that ONNX Runtime's optimizer writes, other than attention."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.graph.reference.arithmetic import (
    check_range,
    is_half,
    sigmoid,
)
from tensorkiln.graph.reference.operators.elementwise import activation, gelu
from tensorkiln.graph.reference.operators.normalization import standardize
from tensorkiln.graph.reference.operators.reductions import gemm
from tensorkiln.graph.reference.operators.windows import conv
from tensorkiln.graph.reference.registry import MICROSOFT, operator


def _total(*terms: Array | None) -> Any:
    return functools.reduce(np.add, (term for term in terms if term is not None))


@operator("BiasGelu", domain=MICROSOFT)
def bias_gelu(x: Array, bias: Array) -> Any:
    return gelu(x + bias)


@operator("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Array, bias: Array | None = None) -> Any:
    return gelu(_total(x, bias), approximate="tanh")


@operator("GemmFastGelu", domain=MICROSOFT)
def gemm_fast_gelu(x: Array, w: Array, bias: Array | None = None) -> Any:
    return fast_gelu(x @ w, bias)


@operator("BiasSplitGelu", domain=MICROSOFT)
def bias_split_gelu(x: Array, bias: Array) -> Any:
    left, right = np.split(x + bias, 2, axis=-1)
    return left * gelu(right)


@operator("BiasAdd", domain=MICROSOFT)
def bias_add(x: Array, bias: Array, skip: Array) -> Any:
    return x + bias + skip


@operator("GatedAdd", domain=MICROSOFT)
def gated_add(x: Array, y: Array, gate: Array) -> Any:
    return x + y * gate


@operator("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Array, *, alpha: float = 1.702) -> Any:
    return x * sigmoid(alpha * x)


@operator("SkipLayerNormalization", domain=MICROSOFT, widens=False)
def skip_layer_normalization(
    x: Array,
    skip: Array,
    gamma: Array,
    beta: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float = 1e-12,
    centered: bool = True,
) -> Any:
    total = _total(x.astype(np.float32) if is_half(x) else x, skip, bias)
    normal, mean, inverse = standardize(total, -1, epsilon, centered)
    y = _total(normal * gamma, beta).astype(x.dtype)
    return y, mean.astype(np.float32), inverse.astype(np.float32), total.astype(x.dtype)


@operator("SkipSimplifiedLayerNormalization", domain=MICROSOFT, widens=False)
def skip_rms_normalization(
    x: Array, skip: Array, gamma: Array, bias: Array | None = None, *, epsilon: float = 1e-12
) -> Any:
    return skip_layer_normalization(x, skip, gamma, None, bias, epsilon=epsilon, centered=False)


@operator("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    ids: Array,
    segment_ids: Array | None,
    words: Array,
    positions: Array,
    segments: Array | None,
    gamma: Array,
    beta: Array,
    mask: Array | None = None,
    position_ids: Array | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Any:
    def look_up(table: Array | None, rows: Array | None) -> Any:
        if table is None or rows is None:
            return None
        check_range(rows, 0, len(table) - 1)
        return table[rows]

    position_ids = np.arange(ids.shape[1]) if position_ids is None else position_ids
    total = _total(
        look_up(words, ids), look_up(positions, position_ids), look_up(segments, segment_ids)
    )
    lengths = np.zeros(len(ids)) if mask is None else (mask == 1).sum(1)
    return standardize(total, -1, epsilon)[0] * gamma + beta, lengths.astype(np.int32), total


@operator("FusedConv", domain=MICROSOFT)
def fused_conv(
    x: Array, w: Array, bias: Array | None = None, residual: Array | None = None, **options: Any
) -> Any:
    function = activation(options.pop("activation", ""), *options.pop("activation_params", ()))
    return function(_total(conv(x, w, bias, **options), residual))


@operator("FusedGemm", domain=MICROSOFT)
def fused_gemm(
    *operands: Array,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **options: Any,
) -> Any:
    second = activation_beta if activation_gamma is None else activation_gamma
    function = activation(options.pop("activation", ""), activation_alpha, second)
    return function(gemm(*operands, **options))


@operator("FusedMatMul", domain=MICROSOFT)
def fused_matmul(
    a: Array,
    b: Array,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Any:
    def arranged(x: Array, rows_lead: int, transposed: int) -> Array:
        x = np.moveaxis(x, 0, -2) if rows_lead else x
        return x.mT if transposed and x.ndim > 1 else x

    return alpha * (arranged(a, transBatchA, transA) @ arranged(b, transBatchB, transB))
