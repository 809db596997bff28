"""ONNX Runtime's operators for decoders whose layers keep a state of a fixed size."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.graph.reference.arithmetic import sigmoid
from tensorkiln.graph.reference.operators.normalization import standardize
from tensorkiln.graph.reference.registry import MICROSOFT, operator


@operator("CausalConvWithState", domain=MICROSOFT)
def causal_conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    past: Array | None = None,
    *,
    ndim: int = 1,
    dilation: int = 1,
    activation: str = "none",
    state_window: int = 0,
) -> Any:
    if ndim != 1 or state_window:
        raise NotImplementedError("it must have one spatial axis, and no state_window")
    length, taps = x.shape[2], w.shape[2]
    past = np.zeros((*x.shape[:2], (taps - 1) * dilation), x.dtype) if past is None else past
    whole = np.concatenate([past, x], 2)
    y = sum(whole[..., tap * dilation :][..., :length] * w[..., tap] for tap in range(taps))
    y = y if bias is None else y + bias[:, None]
    return y if activation == "none" else y * sigmoid(np.asarray(y)), whole[..., length:]


@operator("LinearAttention", domain=MICROSOFT)
def linear_attention(
    query: Array,
    key: Array,
    value: Array,
    past: Array | None = None,
    decay: Array | None = None,
    beta: Array | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,
    state_window: int = 0,
) -> Any:
    if state_window:
        raise NotImplementedError("it has a state_window")
    batch, steps, size = *query.shape[:2], query.shape[2] // q_num_heads
    readers = max(q_num_heads, kv_num_heads)

    def by_head(x: Array, heads: int, wanted: int) -> Array:
        return x.reshape(batch, steps, heads, x.shape[2] // heads).repeat(wanted // heads, 2)

    q, k = by_head(query, q_num_heads, readers), by_head(key, key.shape[2] // size, kv_num_heads)
    v = by_head(value, kv_num_heads, kv_num_heads)
    state = np.zeros((batch, kv_num_heads, size, v.shape[3]), v.dtype) if past is None else past
    y = np.zeros((batch, steps, readers, v.shape[3]), v.dtype)
    for t in range(steps):
        news = v[:, t]
        if decay is not None and "gated" in update_rule:
            state = state * np.exp(decay[:, t]).reshape(batch, kv_num_heads, -1, 1)
        if beta is not None and "delta" in update_rule:
            news = (news - np.einsum("bhk,bhkv->bhv", k[:, t], state)) * beta[:, t, :, None]
        state = state + k[:, t, :, :, None] * news[:, :, None]
        y[:, t] = np.einsum("bhk,bhkv->bhv", q[:, t], state.repeat(readers // kv_num_heads, 1))
    return y.reshape(batch, steps, readers * v.shape[3]) * (scale or size**-0.5), state


@operator("LinearAttentionGate", domain=MICROSOFT)
def linear_attention_gate(a: Array, bias: Array, scale: Array, b: Array | None = None) -> Any:
    decay = scale * np.logaddexp(a + bias, 0)
    return decay if b is None else (decay, sigmoid(b))


@operator("GatedRMSNorm", domain=MICROSOFT)
def gated_rms_normalization(
    x: Array, scale: Array, gate: Array, *, epsilon: float = 1e-5, activation: str = "silu"
) -> Any:
    normal = standardize(x.reshape(-1, scale.size), -1, epsilon, centered=False)[0] * scale
    return normal.reshape(x.shape) * sigmoid(gate) * (1 if activation == "sigmoid" else gate)
