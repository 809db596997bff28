"""Scaled dot-product attention, and rotary position embeddings."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorkiln import te
from tensorkiln.dtypes import BOOL, FLOAT64, DType
from tensorkiln.lower.ops.axes import put, require_rank, require_shape
from tensorkiln.lower.ops.broadcasting import elementwise, read, require_broadcast
from tensorkiln.lower.ops.casting import converted
from tensorkiln.lower.ops.heads import merge_axes, merge_heads, split_axis, split_heads
from tensorkiln.lower.ops.indexing import gather
from tensorkiln.lower.ops.movement import concat, sliced
from tensorkiln.lower.ops.registry import operator
from tensorkiln.lower.ops.softmax import masked_softmax, softmax
from tensorkiln.te import Dim, Expr, Tensor
from tensorkiln.te.functions import masked

# Whether, in sample `b`, query `i` may attend to key `j`.
Visibility = Callable[[Expr, Expr, Expr], Expr]
# More than any sequence has, and little enough for index arithmetic in 32 bits.
_LONGEST = 1 << 30


@dataclass(frozen=True)
class Attended:
    """`y`, and the scores after each step; all are [batch, heads, queries, ...]."""

    y: Tensor
    scaled: Tensor
    capped: Tensor
    biased: Tensor
    weights: Tensor


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    softcap: float = 0.0,
    biases: Sequence[Tensor] = (),
    visible: Visibility | None = None,
    used: Callable[[Expr], Expr] | None = None,
    normalize: Callable[[Tensor], Tensor] = softmax,
) -> Attended:
    """Attention over [batch, heads, length, size].

    The heads that share keys get an axis of their own, so they are further rows of one product.
    `used(b)` counts the keys of sample `b`. The rows after them may hold anything, even NaN.
    """
    scaled = scores_of(q, k, scale)
    capped = scaled
    if softcap > 0:
        capped = elementwise(lambda score: te.tanh(score / softcap) * softcap, scaled)
    for bias in biases:
        require_broadcast(bias, (*q.shape[:3], k.shape[2]), "the mask")

    def with_biases(b: Expr, shared: Expr, member: Expr, i: Expr, j: Expr) -> Expr:
        score = capped[b, shared, member, i, j]
        head = shared * scaled.shape[2] + member
        for bias in biases:
            score += te.cast(read(bias, (b, head, i, j)), q.dtype)
        return score if visible is None else masked(visible(b, i, j), score)

    biased = te.compute(scaled.shape, with_biases, "scores")
    weights = converted(normalize(biased), q.dtype)
    stages = (weighted_values(weights, v, used), scaled, capped, biased, weights)
    return Attended(*(merge_axes(stage, 1) for stage in stages))


def scores_of(q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    """The scaled products, as [batch, heads of keys, heads that share them, queries, keys]."""
    require_rank(q, 4, "the query")
    require_rank(k, 4, "the key")
    size = q.shape[3]
    require_shape(k, (q.shape[0], *k.shape[1:3], size), "the key")
    grouped = split_axis(q, 1, k.shape[1], "the heads of the query")
    factor = 1 / te.sqrt(te.cast(size, q.dtype)) if scale is None else scale
    d = te.reduce_axis(size)
    return te.compute(
        (*grouped.shape[:4], k.shape[2]),
        lambda b, h, g, i, j: te.sum(grouped[b, h, g, i, d] * k[b, h, j, d], d) * factor,
        "scores",
    )


def weighted_values(
    weights: Tensor, v: Tensor, used: Callable[[Expr], Expr] | None = None
) -> Tensor:
    require_rank(v, 4, "the value")
    require_shape(v, (*weights.shape[:2], weights.shape[4], v.shape[3]), "the value")
    values = converted(v, weights.dtype)
    j = te.reduce_axis(weights.shape[4])

    def value(b: Expr, h: Expr, d: Expr) -> Expr:
        return values[b, h, j, d] if used is None else te.where(j < used(b), values[b, h, j, d], 0)

    # The values come first, so that what computes them does not interrupt the softmax's stages.
    return te.compute(
        (*weights.shape[:4], v.shape[3]),
        lambda b, h, g, i, d: te.sum(value(b, h, d) * weights[b, h, g, i, j], j),
        "attended",
    )


def additive(allowed: Expr, dtype: DType) -> Expr:
    return te.where(allowed, te.const(0, dtype), -math.inf)


def appended(past: Tensor | None, new: Tensor) -> Tensor:
    return new if past is None else concat(past, new, axis=2)


def _bias_of(mask: Tensor, keys: Dim, dtype: DType) -> Tensor:
    """What the mask adds to the scores. It hides the keys past its end."""
    if mask.dtype is BOOL:
        mask = elementwise(lambda allowed: additive(allowed, dtype), mask)
    if mask.rank == 0 or mask.shape[-1] == keys:
        return mask
    given = mask.shape[-1]
    te.require(given <= keys, f"the mask must not be longer than the {keys} keys")
    return te.compute(
        (*mask.shape[:-1], keys),
        lambda *i: te.where(i[-1] < given, te.cast(mask[i], dtype), -math.inf),
    )


@operator("Attention")
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    nonpad_kv_seqlen: Tensor | None = None,
    *,
    is_causal: bool = False,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> tuple[Tensor, ...]:
    lengths, left = nonpad_kv_seqlen, left_window_size
    right = 0 if is_causal else right_window_size
    te.require(min(left, right_window_size) >= -1, "a window size must be -1 or more")
    te.require(qk_matmul_output_mode in range(4), "qk_matmul_output_mode must be 0 to 3")
    te.require((past_key is None) == (past_value is None), "past_key and past_value go together")
    te.require(past_key is None or lengths is None, "nonpad_kv_seqlen excludes past_key")
    merged = q.rank == 3
    if merged:
        te.require(min(q_num_heads, kv_num_heads) > 0, "rank 3 needs q_num_heads and kv_num_heads")
        q = split_heads(q, q_num_heads, "the query")
        k, v = split_heads(k, kv_num_heads, "the key"), split_heads(v, kv_num_heads, "the value")
    require_rank(q, 4, "the query")
    require_rank(k, 4, "the key")
    k, v = appended(past_key, k), appended(past_value, v)
    if lengths is not None:
        require_shape(lengths, q.shape[:1], "nonpad_kv_seqlen")

    used = None if lengths is None else lambda b: bounded(lengths[b], _LONGEST)

    def visible(b: Expr, i: Expr, j: Expr) -> Expr:
        conditions = []
        position = i + (0 if past_key is None else past_key.shape[2])
        if used is not None:
            position = i + used(b) - q.shape[2]
            conditions.append(j < used(b))
        if left >= 0:
            conditions.append(j >= position - min(left, _LONGEST))
        if right >= 0:
            conditions.append(j <= position + min(right, _LONGEST))
        return te.all_of(conditions)

    def normalize(scores: Tensor) -> Tensor:
        wide = converted(scores, FLOAT64) if softmax_precision == FLOAT64.onnx else scores
        all_see_a_key = attn_mask is None and lengths is None and left < 0
        return softmax(wide) if all_see_a_key else masked_softmax(wide)

    biases = [] if attn_mask is None else [_bias_of(attn_mask, k.shape[2], q.dtype)]
    done = attend(
        q,
        k,
        v,
        scale=scale,
        softcap=softcap,
        biases=biases,
        visible=visible,
        used=used,
        normalize=normalize,
    )
    shown = (done.scaled, done.capped, done.biased, done.weights)[qk_matmul_output_mode]
    return merge_heads(done.y) if merged else done.y, k, v, shown


def bounded(count: Expr, limit: int) -> Expr:
    """A count from the data as an index, clamped while it still has its own width."""
    return te.clamp(te.as_index(te.clamp(count, 0, limit)), 0, limit)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turn the first pairs of [batch, heads, length, size] by angles of [batch, length, pairs]."""
    pairs, size = cos.shape[2], x.shape[3]
    te.require(2 * pairs <= size, f"a head of size {size} must have room for {pairs} pairs")
    for each in (cos, sin):
        require_broadcast(each, (x.shape[0], x.shape[2], pairs), "a cache")

    def turned(b: Expr, h: Expr, t: Expr, pair: Expr, side: Expr) -> Expr:
        def part(which: Expr) -> Expr:
            return x[b, h, t, 2 * pair + which if interleaved else which * pairs + pair]

        sign = te.cast(2 * side - 1, x.dtype)
        angle = (b, t, pair)
        return part(side) * read(cos, angle) + part(1 - side) * (read(sin, angle) * sign)

    if interleaved:
        y = te.compute(put(x.shape, 3, pairs, 2), turned)
    else:
        y = te.compute(put(x.shape, 3, 2, pairs), lambda b, h, t, s, p: turned(b, h, t, p, s))
    if 2 * pairs == size:
        return merge_axes(y, 3)
    return concat(merge_axes(y, 3), sliced(x, 3, 2 * pairs, size - 2 * pairs), axis=3)


def rows_at(cache: Tensor, positions: Tensor) -> Tensor:
    require_rank(cache, 2, "a cache that positions index")
    return gather(cache, positions)


@operator("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    te.require(x.rank == 4 or num_heads > 0, "an input of rank 3 needs num_heads")
    heads = x if x.rank == 4 else split_heads(x, num_heads, "the input")
    cos, sin = cos_cache, sin_cache
    if position_ids is not None:
        require_rank(position_ids, 2, "position_ids")
        cos, sin = rows_at(cos, position_ids), rows_at(sin, position_ids)
    turning = rotary_embedding_dim or heads.shape[3]
    for each in (cos, sin):
        require_rank(each, 3, "without position_ids, a cache")
        te.require_equal(
            2 * each.shape[2], turning, "twice a cache's last size and the turned size"
        )
    y = rotated(heads, cos, sin, interleaved)
    return y if x.rank == 4 else merge_heads(y)
