"""ONNX Runtime's further ways to tell attention where a token is."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorkiln import te
from tensorkiln.lower.ops.attention import rotated
from tensorkiln.lower.ops.axes import number, require_below, require_rank, require_shape
from tensorkiln.lower.ops.heads import merge_heads, split_heads
from tensorkiln.lower.ops.registry import MICROSOFT, operator, refuse_features
from tensorkiln.lower.ops.shapes import reshaped
from tensorkiln.te import Expr, Tensor


@operator(MICROSOFT, "MRotaryEmbedding")
def multimodal_rotary_embedding(
    x: Tensor,
    position_ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    mrope_section: Sequence[int],
    mrope_layout: int = 0,
    interleaved: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: bool = False,
) -> Tensor:
    """A token has a position in time, in height and in width. Each pair turns by one of them."""
    refuse_features(is_packed_batching=is_packed_batching)
    require_rank(x, 3, "the input", or_more=True)
    require_rank(cos, 2, "cos_cache")
    require_shape(sin, cos.shape, "sin_cache")
    pairs = sum(mrope_section)
    te.require(len(mrope_section) == 3 and min(mrope_section) >= 0, "it needs three sections")
    te.require(0 < pairs <= te.lower(cos.shape[1]), f"the caches must hold {pairs} angles")
    te.require(rotary_embedding_dim in (0, 2 * pairs), "the sections must cover the rotary size")
    te.require(mrope_layout in (0, 1), "mrope_layout must be 0 or 1")
    count = num_heads or x.shape[2] // (2 * pairs)
    heads = x if x.rank == 4 else split_heads(x, count, "the input")
    batch, _, length, _ = heads.shape
    require_shape(position_ids, (3, batch, length), "position_ids")
    require_below(position_ids, cos.shape[0], "position")
    streams = np.repeat(np.arange(3), mrope_section)
    if mrope_layout:
        turn, stream = np.divmod(np.arange(pairs), 3)
        streams = np.where(turn < np.take(mrope_section, stream), stream, 0)
    which = te.constant(streams, "int64")

    def angles(cache: Tensor) -> Tensor:
        return te.compute(
            (batch, length, pairs), lambda b, t, p: cache[position_ids[which[p], b, t], p] * scale
        )

    y = rotated(heads, angles(cos), angles(sin), interleaved)
    return y if x.rank == 4 else merge_heads(y)


@operator(MICROSOFT, "RelativePositionBias")
def relative_position_bias(
    table: Tensor,
    query_length: Tensor,
    key_length: Tensor,
    *,
    max_distance: int,
    is_bidirectional: bool = False,
) -> Tensor:
    """Half of the buckets hold one distance each, and the others grow geometrically."""
    require_rank(table, 2, "bias_table")
    buckets, heads = te.upper(table.shape[0]), table.shape[1]
    # The table is stored by columns.
    by_head = reshaped(table, (heads, buckets))
    one_way = buckets // 2 if is_bidirectional else buckets
    exact = one_way // 2
    te.require(0 < exact < max_distance, "max_distance must be beyond the exact buckets")
    growing = np.geomspace(exact, max_distance, one_way - exact, endpoint=False)
    # A start that is a whole number must not be rounded past itself.
    starts = te.constant([*range(1, exact), *np.ceil(growing * (1 - 1e-12))], "int64")
    queries, keys = (te.size(number(x, "a length")) for x in (query_length, key_length))
    j = te.reduce_axis(starts.size)

    def bucket(diagonal: Expr) -> Expr:
        ahead = te.cast(diagonal - queries, "int64")
        distance = abs(ahead) if is_bidirectional else -ahead
        passed = te.sum(te.cast(starts[j] <= distance, "int64"), j)
        return passed + te.cast(ahead > 0, "int64") * (buckets - one_way)

    chosen = te.compute([queries + keys], bucket)
    return te.compute(
        (1, heads, queries, keys), lambda _, h, q, k: by_head[h, chosen[queries + k - q]]
    )
