"""ONNX Runtime's attention operators. Heads are `[batch, head, position, feature]`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.graph.reference.arithmetic import (
    check_range,
    softmax,
)
from tensorkiln.graph.reference.operators.microsoft_quantized import matmul_integer_to_float
from tensorkiln.graph.reference.registry import MICROSOFT, operator


def _heads(x: Array, count: int) -> Array:
    return x.reshape(*x.shape[:2], count, x.shape[2] // count).swapaxes(1, 2)


def _merged(x: Array) -> Array:
    return x.swapaxes(1, 2).reshape(len(x), x.shape[2], x.shape[1] * x.shape[3])


def _refuse(**features: Any) -> None:
    if used := [name for name, value in features.items() if value]:
        raise NotImplementedError(f"it uses {', '.join(used)}")


def _visible(mask: Array, batch: int, total: int) -> Any:
    """Which keys a mask of lengths, of ends and starts, or of flags lets each query see."""
    if mask.ndim == 1:
        if len(mask) not in (batch, 2 * batch):
            raise NotImplementedError("its mask is in the layout of a GPU kernel")
        ends, *starts = mask.reshape(-1, batch, 1, 1, 1)
        keys = np.arange(total)
        return (keys < ends) & (keys >= (starts[0] if starts else 0))
    if mask.ndim == 4:
        raise NotImplementedError("its mask has four axes")
    return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0


def _attend(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    bias: Array | None,
    past_length: int,
    *,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    unidirectional: int = 0,
) -> tuple[Array, Array]:
    """The output, and the scores before the softmax."""
    scores = q @ k.mT * (scale or q.shape[3] ** -0.5)
    if bias is not None:
        scores = scores + bias
    if mask is not None:
        scores = np.where(_visible(mask, len(q), k.shape[2]), scores, scores + mask_filter_value)
    if unidirectional and q.shape[2] > 1:
        scores = np.where(np.tri(q.shape[2], k.shape[2], past_length, bool), scores, -np.inf)
    return _merged(softmax(scores) @ v), scores


def _self_attend(
    projected: Array,
    mask: Array | None,
    past: Array | None,
    bias: Array | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    **options: Any,
) -> Any:
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    cuts = np.cumsum(qkv_hidden_sizes[:2]) if qkv_hidden_sizes else 3
    q, k, v = (_heads(part, num_heads) for part in np.split(projected, cuts, axis=2))
    if past is not None:
        k, v = np.concatenate([past[0], k], 2), np.concatenate([past[1], v], 2)
    y, _ = _attend(q, k, v, mask, bias, k.shape[2] - q.shape[2], **options)
    return (y, np.stack([k, v])) if k.shape == v.shape else y


@operator("Attention", domain=MICROSOFT)
def attention(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    past: Array | None = None,
    attention_bias: Array | None = None,
    past_length: Array | None = None,
    **options: Any,
) -> Any:
    projected = x @ weights if bias is None else x @ weights + bias
    return _self_attend(projected, mask, past, attention_bias, **options)


@operator("QAttention", domain=MICROSOFT)
def quantized_attention(
    x: Array,
    weights: Array,
    bias: Array,
    x_scale: Array,
    weight_scale: Array,
    mask: Array | None = None,
    x_zero: Array | None = None,
    weight_zero: Array | None = None,
    past: Array | None = None,
    **options: Any,
) -> Any:
    projected = matmul_integer_to_float(
        x, weights, x_scale, weight_scale, x_zero, weight_zero, bias
    )
    return _self_attend(projected, mask, past, None, **options)


@operator("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    query: Array,
    key: Array | None = None,
    value: Array | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    attention_bias: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    past_length: Array | None = None,
    cache_indirection: Array | None = None,
    *,
    num_heads: int,
    **options: Any,
) -> Any:
    _refuse(past_sequence_length=past_length is not None, beams=cache_indirection is not None)
    if key is None:  # packed as [batch, position, head, 3, feature]
        q, k, v = query.transpose(3, 0, 2, 1, 4)
    elif value is None:
        q, k, v = _heads(query, num_heads), *key.transpose(3, 0, 2, 1, 4)
    else:
        q, k, v = (x if x.ndim == 4 else _heads(x, num_heads) for x in (query, key, value))
    if bias is not None:
        width = num_heads * q.shape[3]
        shifts = [part.reshape(num_heads, 1, -1) for part in np.split(bias, [width, 2 * width])]
        q = q + shifts[0]
        if key is None or key.ndim != 4:  # keys that come as heads have had their bias
            k, v = k + shifts[1], v + shifts[2]
    fresh = k.shape[2]
    if past_key is not None and past_value is not None:
        k, v = np.concatenate([past_key, k], 2), np.concatenate([past_value, v], 2)
    y, scores = _attend(q, k, v, mask, attention_bias, k.shape[2] - fresh, **options)
    return y, k, v, scores


@operator("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    query: Array,
    key: Array | None,
    value: Array | None,
    past_key: Array | None,
    past_value: Array | None,
    last_positions: Array,
    total_length: Array,
    cos: Array | None = None,
    sin: Array | None = None,
    position_ids: Array | None = None,
    attention_bias: Array | None = None,
    head_sink: Array | None = None,
    *others: Array | None,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    **unknown: Any,
) -> Any:
    _refuse(
        a_quantized_cache={k_quant_type, v_quant_type} != {"NONE"},
        inputs_after_head_sink=any(other is not None for other in others),
        **unknown,
    )
    packed = query if key is None or value is None else np.concatenate([query, key, value], 2)
    heads = _heads(packed, num_heads + 2 * kv_num_heads)
    q, k, v = np.split(heads, [num_heads, num_heads + kv_num_heads], axis=1)

    # A first prompt starts at 0 and may be padded; anything later ends at its last position.
    fresh, total = q.shape[2], total_length.item()
    last = last_positions.reshape(-1, 1)
    check_range(last, 0 if fresh == total else fresh - 1, total - 1, "position")
    places = np.arange(fresh) + (0 * last if fresh == total else last + 1 - fresh)
    if do_rotary and cos is not None and sin is not None:
        angles = places if position_ids is None else position_ids
        if fresh == total:
            angles = angles[0, 0] + places
        q, k = (_rotated(x, angles, cos, sin, rotary_interleaved) for x in (q, k))
    pasts = [past_key, past_value]
    if sliding_window_cache and past_key is not None and past_value is not None:
        room = past_key.shape[2]
        before = _oldest(places[:, 0], room, local_window_size)
        pasts = [_shifted(x, -before, total) for x in (past_key, past_value)]
    k, v = _appended(pasts[0], k, places, total), _appended(pasts[1], v, places, total)

    shared_k, shared_v = (x[:, :, :total].repeat(num_heads // kv_num_heads, 1) for x in (k, v))
    raw = q @ shared_k.mT * (scale or q.shape[3] ** -0.5)
    scores = softcap * np.tanh(raw / softcap) if softcap else raw
    if attention_bias is not None:
        scores = scores + attention_bias[..., :total]
    age = places[:, None, :, None] - np.arange(total)
    visible = (np.arange(total) <= last[:, None, None]) & ((age >= 0) | (not causal))
    if local_window_size >= 0:
        visible &= age < local_window_size
    # A sink takes its share of the softmax and adds nothing to the output.
    sink = 0 if smooth_softmax == 1 else -np.inf
    sinks = np.full(
        (*q.shape[:3], 1), sink if head_sink is None else head_sink[:, None, None], q.dtype
    )
    weights = softmax(np.concatenate([np.where(visible, scores, -np.inf), sinks], 3))[..., :-1]
    weights = np.where(visible, weights, 0)
    shared_v = np.where(np.arange(total)[:, None] <= last[:, None, None], shared_v, 0)
    if sliding_window_cache:
        after = _oldest(last[:, 0] + 1, room, local_window_size)
        is_filled = np.arange(k.shape[2])[:, None] <= last[:, None, None]
        k, v = (_shifted(np.where(is_filled, x, 0), after, room) for x in (k, v))
    return _merged(weights @ shared_v), k, v, weights if qk_output == 2 else scores


def _oldest(counts: Array, room: int, window: int) -> Any:
    """The first position that a windowed cache holds, after so many."""
    if not 0 < window <= room:
        raise ValueError("the cache must have room for the window")
    return np.where(counts > room, counts - window - (counts - room - 1) % (room - window + 1), 0)


def _shifted(cache: Array, firsts: Array, length: int) -> Array:
    """So many rows of each sample from its first on, with zeros for those that do not exist."""
    rows = (firsts[:, None] + np.arange(length))[:, None, :, None]
    exists = (rows >= 0) & (rows < cache.shape[2])
    return np.where(exists, np.take_along_axis(cache, rows * exists, 2), 0)


def _appended(past: Array | None, fresh: Array, places: Array, total: int) -> Array:
    """The cache with the fresh entries at their places. It keeps any spare room that it has."""
    room = total if past is None else max(total, past.shape[2])
    present = np.zeros((*fresh.shape[:2], room, fresh.shape[3]), fresh.dtype)
    for item, place in enumerate(places):
        if past is not None:
            present[item, :, : place[0]] = past[item, :, : place[0]]
        present[item, :, place[0] : place[-1] + 1] = fresh[item]
    return present


def _rotated(x: Array, positions: Array, cos: Array, sin: Array, interleaved: int) -> Array:
    check_range(positions, 0, len(cos) - 1, "position")
    half = cos.shape[1]
    first = slice(0, 2 * half, 2) if interleaved else slice(half)
    second = slice(1, 2 * half, 2) if interleaved else slice(half, 2 * half)
    cos, sin = cos[positions][:, None], sin[positions][:, None]
    y = x.copy()
    y[..., first] = x[..., first] * cos - x[..., second] * sin
    y[..., second] = x[..., first] * sin + x[..., second] * cos
    return y


@operator("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(
    x: Array,
    positions: Array,
    cos: Array,
    sin: Array,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Any:
    _refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    heads = x if x.ndim == 4 else _heads(x, num_heads or x.shape[2] // (2 * cos.shape[1]))
    if positions.ndim < 2:  # only the first position is given
        positions = positions.item() + np.arange(heads.shape[2])[None]
    used = slice(rotary_embedding_dim // 2 or None)
    y = _rotated(heads, positions, cos[:, used], sin[:, used], interleaved)
    return y if x.ndim == 4 else _merged(y)


@operator("MRotaryEmbedding", domain=MICROSOFT)
def multimodal_rotary_embedding(
    x: Array,
    positions: Array,
    cos: Array,
    sin: Array,
    *,
    mrope_section: Sequence[int],
    mrope_layout: int = 0,
    scale: float = 1.0,
    **options: Any,
) -> Any:
    check_range(positions, 0, len(cos) - 1, "position")
    ends, tokens = np.cumsum(mrope_section), positions[0].size

    def mixed(cache: Array) -> Any:
        """A cache with a row for each token."""
        rows = cache[positions.reshape(3, tokens), : ends[2]]
        for n in (1, 2):
            own = slice(n, 3 * mrope_section[n], 3) if mrope_layout else slice(ends[n - 1], ends[n])
            rows[0, :, own] = rows[n, :, own]
        return rows[0] * scale

    numbers = np.arange(tokens).reshape(positions.shape[1:])
    return rotary_embedding(x, numbers, mixed(cos), mixed(sin), **options)


@operator("RelativePositionBias", domain=MICROSOFT)
def relative_position_bias(
    table: Array, queries: Array, keys: Array, *, max_distance: int, is_bidirectional: int = 0
) -> Any:
    ahead = np.arange(keys.item()) - np.arange(queries.item())[:, None]
    count = len(table) // 2 if is_bidirectional else len(table)
    distance, exact = np.abs(ahead) if is_bidirectional else np.maximum(-ahead, 0), count // 2
    growth = np.log(np.maximum(distance, exact) / exact) / np.log(max_distance / exact)
    far = np.minimum(exact + (growth * (count - exact) + 1e-9).astype(int), count - 1)
    buckets = np.where(distance < exact, distance, far) + (ahead > 0) * is_bidirectional * count
    return table.reshape(table.shape[::-1]).take(buckets, axis=1)[None]
