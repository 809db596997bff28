"""Products of vectors and matrices, and attention."""

from __future__ import annotations

import math

import numpy as np

from tensorkiln.importers.pytorch.aten.indexing import repeat_interleave
from tensorkiln.importers.pytorch.aten.reductions import any_true
from tensorkiln.importers.pytorch.registry import aten
from tensorkiln.importers.pytorch.values import (
    BOOL,
    FLOAT,
    INT64,
    Axis,
    Number,
    Operand,
    Size,
    Value,
    move_axis,
    op,
    permute,
    positions,
    refuse,
    reshape,
    scaled,
    squeeze,
    tensor,
    unsqueeze,
)


@aten("matmul", "linalg_matmul")
def matmul(x: Operand, other: Operand) -> Value:
    return x @ other


@aten("mm", "bmm")
def mm(x: Operand, mat2: Operand) -> Value:
    return x @ mat2


@aten("_grouped_mm")
def grouped_mm(x: Operand, mat2: Operand, offs: Value | None, bias: Value | None) -> Value:
    """The rows up to each offset take one matrix. PyTorch leaves any further rows undefined."""
    if bias is not None or (x.rank, mat2.rank) != (2 if offs is not None else 3, 3):
        refuse("only groups of rows, without a bias, have a translation")
    if offs is None:
        return x @ mat2
    ends = unsqueeze(offs.to(INT64), 1)
    groups = op.ReduceSum((ends <= positions(x.size(0))).to(INT64), [0], keepdims=0)
    groups = op.Where(groups < mat2.size(0), groups, 0)
    return squeeze(unsqueeze(x, 1) @ op.Gather(mat2, groups), 1)


@aten("transformers::grouped_mm_fallback")
def grouped_mm_fallback(x: Operand, weight: Operand, offs: Value) -> Value:
    """Here the rows after the last offset are zeros."""
    is_grouped = positions(x.size(0)) < op.Gather(offs.to(INT64), offs.size(0) - 1)
    return op.Where(unsqueeze(is_grouped, 1), grouped_mm(x, weight, offs, None), 0)


@aten("mv")
def mv(x: Operand, vec: Operand) -> Value:
    return x @ vec


@aten("dot")
def dot(x: Operand, tensor: Operand) -> Value:
    return x @ tensor


@aten("outer", "ger")
def outer(x: Operand, vec2: Operand) -> Value:
    return unsqueeze(x, 1) * vec2


@aten("linear")
def linear(x: Operand, weight: Operand, bias: Operand | None) -> Value:
    if x.rank == weight.rank == 2 and x.is_float and 0 not in x.dims:
        return op.Gemm(x, weight, bias, transB=1)
    products = x @ permute(weight, range(weight.rank)[::-1])
    return products if bias is None else products + bias


@aten("addmm")
def addmm(x: Operand, mat1: Operand, mat2: Operand, beta: Number, alpha: Number) -> Value:
    if beta == alpha == 1 and x.is_float and 0 not in mat1.dims:
        return op.Gemm(mat1, mat2, x)
    return baddbmm(x, mat1, mat2, beta, alpha)


@aten("baddbmm")
def baddbmm(x: Operand, batch1: Operand, batch2: Operand, beta: Number, alpha: Number) -> Value:
    """With a `beta` of 0, not even a NaN in `x` counts."""
    products = scaled(batch1 @ batch2, alpha)
    return products if beta == 0 else products + scaled(x, beta)


@aten("addbmm")
def addbmm(x: Operand, batch1: Operand, batch2: Operand, beta: Number, alpha: Number) -> Value:
    count, rows, depth = batch1.shape
    left = reshape(permute(batch1, [1, 0, 2]), [rows, count * depth])
    return baddbmm(x, left, reshape(batch2, [count * depth, batch2.size(2)]), beta, alpha)


@aten("bilinear")
def bilinear(input1: Operand, input2: Operand, weight: Operand, bias: Operand | None) -> Value:
    outputs, left, right = weight.shape
    halves = input1 @ reshape(permute(weight, [1, 0, 2]), [left, outputs * right])
    halves = reshape(halves, [*input1.shape[:-1], outputs, right])
    products = squeeze(halves @ unsqueeze(input2, -1), -1)
    return products if bias is None else products + bias


@aten("linalg_cross")
def cross(x: Operand, other: Operand, dim: Axis) -> Value:
    def turned(vectors: Value, steps: int) -> Value:
        return op.Gather(vectors, np.roll(np.arange(3), -steps), axis=dim)

    return turned(x, 1) * turned(other, 2) - turned(x, 2) * turned(other, 1)


@aten("linalg_det")
def determinant(x: Operand) -> Value:
    return op.Det(x)


@aten("scaled_dot_product_attention")
def attention(
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None,
    dropout_p: float,
    is_causal: bool,
    scale: Number | None,
    enable_gqa: bool,
) -> Value:
    if dropout_p:
        refuse("attention with dropout is for training. Pass dropout_p=0")
    mask = attn_mask
    if (
        mask is not None
        and mask.constant is not None
        and mask.dtype == BOOL
        and mask.constant.all()
    ):
        mask = None
    is_standard = query.rank == key.rank == value.rank == 4 and query.dims[0] == key.dims[0]
    if op.opset >= 23 and is_standard and not isinstance(scale, Value):
        # ONNX Runtime does not broadcast a mask over the queries or the keys.
        whole = None if mask is None else op.Expand(mask, [query.size(2), key.size(2)])
        mixed = op.Attention(query, key, value, whole, is_causal=is_causal, scale=scale)
    else:
        if enable_gqa:
            key, value = (_for_each_head(x, query.size(-3)) for x in (key, value))
        mixed = _weights(query, key, mask, is_causal, scale) @ value
    return mixed if mask is None else _zero_fully_masked_rows(mixed, mask)


def _for_each_head(x: Value, heads: Size) -> Value:
    group = heads // x.size(-3)
    return x if group == 1 else repeat_interleave(x, group, x.rank - 3, None)


def _weights(
    query: Value, key: Value, mask: Value | None, is_causal: bool, scale: Number | None
) -> Value:
    if scale is None:
        depth = query.size(-1)
        scale = depth**-0.5 if isinstance(depth, int) else 1 / op.Sqrt(depth.to(FLOAT))
    scores = scaled(query @ move_axis(key, -1, -2), scale)
    causal = positions(key.size(-2)) <= unsqueeze(positions(query.size(-2)), 1)
    for each in (mask, causal if is_causal else None):
        if each is not None:
            blocked = tensor(-math.inf, query.dtype)
            scores += op.Where(each, 0, blocked) if each.dtype == BOOL else each
    return op.Softmax(scores, axis=-1)


def _zero_fully_masked_rows(mixed: Value, mask: Value) -> Value:
    """A query that may see no key gives zeros, where a softmax would give NaN."""
    if mask.constant is not None:
        seen = mask.constant if mask.dtype == BOOL else mask.constant != -math.inf
        if seen.any(-1).all():
            return mixed
    visible = mask if mask.dtype == BOOL else ~op.Equal(mask, -math.inf)
    return op.Where(any_true(visible, -1, True), mixed, 0)
