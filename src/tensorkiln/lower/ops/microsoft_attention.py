"""ONNX Runtime's attention operators, on the same core as the standard one."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from tensorkiln import te
from tensorkiln.errors import ModelError
from tensorkiln.loops import Procedure
from tensorkiln.lower.flow import Region
from tensorkiln.lower.ops.attention import Attended, appended, attend, bounded, rotated
from tensorkiln.lower.ops.axes import put, require_rank, require_shape, scalar
from tensorkiln.lower.ops.broadcasting import elementwise, plus, read, require_broadcast
from tensorkiln.lower.ops.casting import converted
from tensorkiln.lower.ops.heads import merge_heads, split_axis, split_heads
from tensorkiln.lower.ops.indexing import looked_up
from tensorkiln.lower.ops.movement import concat, item, sliced, transpose
from tensorkiln.lower.ops.products import matmul
from tensorkiln.lower.ops.registry import MICROSOFT, known_to, operator, refuse_features
from tensorkiln.lower.ops.shapes import reshaped, unsqueezed
from tensorkiln.lower.ops.softmax import masked_softmax
from tensorkiln.te import Dim, Expr, Tensor

# Positions are int32.
_LONGEST_TEXT = 2**31 - 2


def _parts(x: Tensor, sizes: Sequence[Dim]) -> list[Tensor]:
    te.require_equal(sum(sizes), x.shape[-1], "the sizes of query, key and value and their whole")
    starts = itertools.accumulate(sizes, initial=0)
    return [sliced(x, x.rank - 1, start, size) for start, size in zip(starts, sizes, strict=False)]


def _bias_of(mask: Tensor, batch: Dim, keys: Dim, hidden: Expr) -> Tensor:
    """A mask holds flags, or each sample's end, or the ends and then the starts."""
    refuse_features(a_mask_of_rank_4=mask.rank > 3)
    if mask.rank != 1:
        flags = unsqueezed(mask, range(1, 5 - mask.rank))
        return elementwise(lambda flag: te.where(flag > 0, 0, hidden), flags)
    starts = mask.shape[0] == 2 * batch
    require_shape(mask, [2 * batch if starts else batch], "a mask of lengths")

    def element(b: Expr, h: Expr, i: Expr, j: Expr) -> Expr:
        return te.where((j < mask[b]) & (j >= (mask[batch + b] if starts else 0)), 0, hidden)

    return te.compute((batch, 1, 1, keys), element)


def _masked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    fresh: Dim,
    mask: Tensor | None,
    bias: Tensor | None,
    *,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    unidirectional: bool = False,
) -> Attended:
    """The last `fresh` keys came with the queries."""
    biases = [] if bias is None else [bias]
    if mask is not None:
        biases.append(_bias_of(mask, q.shape[0], k.shape[2], te.const(mask_filter_value, q.dtype)))

    def causal(b: Expr, i: Expr, j: Expr) -> Expr:
        return (j <= i + k.shape[2] - fresh) | te.equal(q.shape[2], 1)

    visible = causal if unidirectional else None
    return attend(q, k, v, scale=scale or None, biases=biases, visible=visible)


def self_attend(
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    *,
    num_heads: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: bool = False,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: bool = False,
    **attributes: Any,
) -> list[Tensor]:
    """Attention over query, key and value that lie side by side."""
    refuse_features(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    te.require(len(qkv_hidden_sizes) in (0, 3), "qkv_hidden_sizes must have three items")
    parts = _parts(projected, qkv_hidden_sizes or [projected.shape[-1] // 3] * 3)
    q, k, v = (split_heads(part, num_heads, "the projected input") for part in parts)
    present = []
    if past is not None or k.shape == v.shape:
        present = [concat(unsqueezed(k, [0]), unsqueezed(v, [0]), axis=0)]
    if past is not None:
        require_rank(past, 5, "past")
        te.require_equal(past.shape[0], 2, "the first size of past and 2")
        present = [concat(past, *present, axis=3)]
        k, v = item(present[0], 0), item(present[0], 1)
    done = _masked(q, k, v, q.shape[2], mask, bias, **known_to(_masked, attributes))
    return [merge_heads(done.y), *present]


@operator(MICROSOFT, "Attention")
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask_index: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    **attributes: Any,
) -> list[Tensor]:
    require_rank(x, 3, "the input")
    projected = plus(matmul(x, weights), bias)
    return self_attend(projected, mask_index, past, attention_bias, **attributes)


def _unpacked(packed: Tensor, count: int) -> list[Tensor]:
    """From [batch, length, heads, count, size]."""
    require_rank(packed, 5, "a packed input")
    te.require_equal(packed.shape[3], count, f"the tensors in a packed input and {count}")
    return [item(transpose(packed, perm=(3, 0, 2, 1, 4)), number) for number in range(count)]


@operator(MICROSOFT, "MultiHeadAttention")
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    *,
    num_heads: int,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    refuse_features(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if key is None:
        qkv = _unpacked(query, 3)
    elif value is None:
        qkv = [split_heads(query, num_heads, "the query"), *_unpacked(key, 2)]
    else:
        given = (query, key, value)
        qkv = [x if x.rank == 4 else split_heads(x, num_heads, "an input") for x in given]
    if bias is not None:
        require_rank(bias, 1, "the bias")
        shifts = _parts(bias, [num_heads * x.shape[3] for x in qkv])
        # Keys and values that come as heads have had their bias.
        for number in range(1 if key is not None and key.rank == 4 else 3):
            shift = reshaped(shifts[number], (num_heads, 1, qkv[number].shape[3]))
            qkv[number] = plus(qkv[number], shift)
    k, v = appended(past_key, qkv[1]), appended(past_value, qkv[2])
    fresh, options = qkv[1].shape[2], known_to(_masked, attributes)
    done = _masked(qkv[0], k, v, fresh, key_padding_mask, attention_bias, **options)
    return merge_heads(done.y), k, v, done.biased


def _angles(positions: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    require_rank(positions, 2, "position_ids")
    return looked_up(cos, positions, "position"), looked_up(sin, positions, "position")


@operator(MICROSOFT, "RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    position_ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: bool = False,
) -> Tensor:
    refuse_features(is_packed_batching=is_packed_batching, scale=scale != 1)
    require_rank(x, 3, "the input", or_more=True)
    require_rank(cos, 2, "cos_cache")
    require_shape(sin, cos.shape, "sin_cache")
    pairs = rotary_embedding_dim // 2 or cos.shape[1]
    te.require((pairs > 0) & (pairs <= cos.shape[1]), f"the caches must hold {pairs} angles")
    heads = (
        x if x.rank == 4 else split_heads(x, num_heads or x.shape[2] // (2 * pairs), "the input")
    )
    positions = position_ids
    if positions.rank < 2:
        first = scalar(positions, "the first position")
        positions = te.compute((1, heads.shape[2]), lambda _, t: first + t)
    angles = _angles(positions, sliced(cos, 1, 0, pairs), sliced(sin, 1, 0, pairs))
    y = rotated(heads, *angles, interleaved)
    return y if x.rank == 4 else merge_heads(y)


def _cached(past: Tensor | None, fresh: Tensor, starts: Tensor, total: Dim) -> Tensor:
    """Each sample's fresh entries follow its old ones. The cache keeps any room that it has."""
    if past is None:
        return fresh
    require_rank(past, 4, "a cache")
    require_shape(past, put(fresh.shape, 2, past.shape[2]), "a cache")

    code, length = Procedure(), te.as_dim(te.maximum(total, past.shape[2]))
    present = code.grown(past, put(past.shape, 2, length))

    def start(b: Expr) -> Expr:
        return bounded(starts[b], te.upper(total))

    code.update(fresh.shape, lambda i: present[put(i, 2, start(i[0]) + i[2])], fresh.__getitem__)
    with code.grid(past.shape[:2]) as (b, h):
        end = code.let("end", start(b) + fresh.shape[2])
        with code.grid([length - end, past.shape[3]]) as (j, d):
            code.store(present[b, h, end + j, d], 0)
    return present


def _starts(last: Tensor, batch: Dim, fresh: Dim, old: Dim, total: Dim) -> Tensor:
    """A first prompt starts at 0 and may be padded. Anything later ends at its last position."""
    first = te.equal(fresh, total)
    starts = te.compute(
        [batch], lambda b: te.where(first, 0, te.cast(last[b], "int64") + 1 - fresh)
    )
    te.require_all(
        [batch],
        lambda b: (last[b] >= 0) & (last[b] < total) & (starts[b] >= 0) & (starts[b] <= old),
        "seqlens_k must be below total_sequence_length, and fit the cache and the query",
    )
    return starts


def _in_window(starts: Tensor, last: Tensor, capacity: Dim, window: int) -> list[Tensor]:
    """For a cache of only the latest positions: the rows of both, and how many the call evicts."""
    te.require(window > 0, "sliding_window_cache needs a local_window_size")
    if te.lower(capacity) < window:
        raise ModelError(
            f"its cache must have room for its window of {window} positions",
            f"Fix that size of the cache, {capacity}, at {window} with --dim.",
        )
    slack = capacity - window + 1

    def evicted(count: Expr) -> Expr:
        """A full cache drops all of its slack at once."""
        excess = te.maximum(bounded(count, _LONGEST_TEXT) - capacity, 0)
        return te.cast(te.ceildiv(excess, slack) * slack, "int64")

    ends = converted(last, "int64")
    return [
        elementwise(lambda start: start - evicted(start), starts),
        elementwise(lambda start, end: end - evicted(start), starts, ends),
        elementwise(lambda start, end: evicted(end + 1) - evicted(start), starts, ends),
    ]


def _window_of(seen: Tensor, capacity: Dim, shift: Tensor, last: Tensor) -> Tensor:
    """The rows from `shift` to `last`, and then zeros."""
    most = te.upper(seen.shape[2]) - 1

    def element(b: Expr, h: Expr, j: Expr, d: Expr) -> Expr:
        row = bounded(shift[b], most) + j
        return te.where(row <= bounded(last[b], most), seen[b, h, row, d], 0)

    return te.compute(put(seen.shape, 2, capacity), element)


def _places(ids: Tensor | None, starts: Tensor, fresh: Dim, total: Dim) -> Tensor:
    """Each token's position. In a first prompt, all samples count on from the very first id."""
    shape = (starts.shape[0], fresh)
    if ids is None:
        return te.compute(shape, lambda b, t: starts[b] + t)
    require_rank(ids, 2, "position_ids")
    require_broadcast(ids, shape, "position_ids")
    first = te.equal(fresh, total)
    return te.compute(shape, lambda b, t: te.where(first, ids[0, 0] + t, read(ids, (b, t))))


@operator(MICROSOFT, "GroupQueryAttention")
def group_query_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    total_sequence_length: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    *others: Tensor | None,
    region: Region,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: bool = True,
    local_window_size: int = -1,
    do_rotary: bool = False,
    rotary_interleaved: bool = False,
    sliding_window_cache: bool = False,
    smooth_softmax: int = -1,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
) -> tuple[Tensor, ...]:
    refuse_features(
        a_quantized_cache={k_quant_type, v_quant_type} != {"NONE"}, further_inputs=others
    )
    if seqlens_k is None or total_sequence_length is None:
        raise ModelError("it needs seqlens_k and total_sequence_length")
    require_rank(query, 3, "the query")
    counts = (num_heads, kv_num_heads, kv_num_heads)
    te.require(min(counts) > 0, "the head counts must be positive")
    if key is None or value is None:
        query, key, value = _parts(query, [query.shape[2] // sum(counts) * n for n in counts])
    q, k, v = (
        split_heads(x, n, "an input") for x, n in zip((query, key, value), counts, strict=True)
    )
    batch, _, fresh, _ = q.shape
    require_shape(k, put(q.shape, 1, kv_num_heads), "the key, by head,")
    require_shape(v, k.shape, "the value, by head,")
    te.require((past_key is None) == (past_value is None), "past_key and past_value go together")
    scalar(total_sequence_length, "total_sequence_length")
    (given,) = te.values(total_sequence_length, "total_sequence_length")
    old, total = 0 if past_key is None else past_key.shape[2], fresh
    if past_key is None or past_value is None:
        te.require_equal(given, fresh, "without a cache, the total and the query's length")
    else:
        require_shape(past_value, past_key.shape, "past_value")
        total = te.size(given, _LONGEST_TEXT if sliding_window_cache else te.upper(old + fresh))
    te.require_equal(seqlens_k.size, batch, "the sizes of seqlens_k and of the batch")
    last = reshaped(seqlens_k, [batch])
    # All the layers of a model have the same positions, which are checked and looked up once.
    sizes = (batch, fresh, total if sliding_window_cache else old, total)
    starts = region.once((_starts, seqlens_k, sizes), lambda: _starts(last, *sizes))

    if do_rotary:
        if cos is None or sin is None:
            raise ModelError("do_rotary needs cos_cache and sin_cache")
        angles = region.once(
            (_angles, starts, position_ids, cos, sin),
            lambda: _angles(_places(position_ids, starts, fresh, total), cos, sin),
        )
        q, k = (rotated(x, *angles, rotary_interleaved) for x in (q, k))
    if sliding_window_cache:
        refuse_features(
            a_bias_with_a_windowed_cache=attention_bias, scores_of_a_windowed_cache=qk_output
        )
        starts, last, shift = _in_window(starts, last, old, local_window_size)
        total = old + fresh
    k, v = _cached(past_key, k, starts, total), _cached(past_value, v, starts, total)

    def visible(b: Expr, i: Expr, j: Expr) -> Expr:
        age = bounded(starts[b], te.upper(total)) + i - j
        recent = local_window_size < 0 or age < min(local_window_size, te.upper(total))
        return (j <= bounded(last[b], te.upper(total))) & (not causal or age >= 0) & recent

    sink = te.full((), 0, q.dtype) if smooth_softmax == 1 else None
    if head_sink is not None:
        require_shape(head_sink, [num_heads], "head_sink")
        sink = unsqueezed(split_axis(head_sink, 0, kv_num_heads, "the heads"), [2, 3])
    biases = []
    if attention_bias is not None:
        require_rank(attention_bias, 4, "attention_bias")
        te.require(attention_bias.shape[3] >= total, "attention_bias must cover all keys")
        biases.append(sliced(attention_bias, 3, 0, total))
    done = attend(
        q,
        sliced(k, 2, 0, total),
        sliced(v, 2, 0, total),
        scale=scale or None,
        softcap=softcap,
        biases=biases,
        visible=visible,
        # Only a batch can hold a padded prompt. Elsewhere the cache has zeros after the last key.
        used=None if batch == 1 else lambda b: bounded(last[b], te.upper(total)) + 1,
        normalize=functools.partial(masked_softmax, sink=sink),
    )
    if sliding_window_cache:
        k, v = (_window_of(x, old, shift, last) for x in (k, v))
    return merge_heads(done.y), k, v, done.weights if qk_output == 2 else plus(done.capped, *biases)
