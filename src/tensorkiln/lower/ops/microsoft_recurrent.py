"""ONNX Runtime's operators for decoders whose layers keep a state of a fixed size."""

from __future__ import annotations

from typing import Any

from tensorkiln import te
from tensorkiln.errors import UnsupportedError
from tensorkiln.lower.ops import activations
from tensorkiln.lower.ops.axes import put, require_choice, require_rank, require_shape
from tensorkiln.lower.ops.broadcasting import elementwise, plus
from tensorkiln.lower.ops.convolution import conv
from tensorkiln.lower.ops.heads import merge_axes, split_axis
from tensorkiln.lower.ops.linear_attention import linear_attention
from tensorkiln.lower.ops.movement import concat, sliced
from tensorkiln.lower.ops.normalization import rms_normalization
from tensorkiln.lower.ops.registry import MICROSOFT, known_to, operator
from tensorkiln.te import Dim, Expr, Tensor


def _refuse_window(state_window: int) -> None:
    if state_window:
        raise UnsupportedError("its state_window is not supported", "Export the model without.")


@operator(MICROSOFT, "CausalConvWithState")
def causal_conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    ndim: int = 1,
    dilation: int = 1,
    activation: str = "none",
    state_window: int = 0,
) -> tuple[Tensor, Tensor]:
    _refuse_window(state_window)
    if ndim != 1:
        raise UnsupportedError("it must have one spatial axis")
    require_choice(activation, ("none", "silu", "swish"), "activation")
    require_rank(x, 3, "the input")
    require_rank(w, 3, "the weight")
    te.require(dilation > 0, "dilation must be positive")
    kept = put(x.shape, 2, (w.shape[2] - 1) * dilation)
    past = te.full(kept, 0, x.dtype) if past is None else past
    require_shape(past, kept, "past_state")
    whole = concat(past, x, axis=2)
    y = conv(whole, w, bias, group=te.upper(w.shape[0]), dilations=[dilation])
    y = y if activation == "none" else elementwise(activations.swish, y)
    return y, sliced(whole, 2, x.shape[2], kept[2])


@operator(MICROSOFT, "LinearAttention")
def linear_attention_of_any_heads(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past_state: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    state_window: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    """Unlike the standard operator's, its query and key may have fewer heads than the state."""
    _refuse_window(state_window)
    require_rank(query, 3, "the query")
    require_rank(key, 3, "the key")
    te.require(min(q_num_heads, kv_num_heads) > 0, "the head counts must be positive")
    size, readers = query.shape[2] // q_num_heads, max(q_num_heads, kv_num_heads)
    te.require(size > 0, "the query must have room for its heads")
    return linear_attention(
        _repeated(query, q_num_heads, readers),
        _repeated(key, key.shape[2] // size, kv_num_heads),
        value,
        past_state,
        decay,
        beta,
        q_num_heads=readers,
        kv_num_heads=kv_num_heads,
        **known_to(linear_attention, attributes),
    )


def _repeated(x: Tensor, heads: Dim, wanted: int) -> Tensor:
    by_head = split_axis(x, 2, heads, "the last size of an input")
    te.require_equal(wanted % heads, 0, "the remainder of the head counts and 0")
    shape, times = put(by_head.shape, 2, wanted), wanted // heads
    return merge_axes(te.compute(shape, lambda b, t, h, d: by_head[b, t, h // times, d]), 2)


@operator(MICROSOFT, "LinearAttentionGate")
def linear_attention_gate(
    a: Tensor, dt_bias: Tensor, decay_scale: Tensor, b: Tensor | None = None
) -> list[Tensor]:
    decay = elementwise(lambda x, s: activations.softplus(x) * s, plus(a, dt_bias), decay_scale)
    return [decay] if b is None else [decay, elementwise(te.sigmoid, b)]


@operator(MICROSOFT, "GatedRMSNorm")
def gated_rms_normalization(
    x: Tensor, scale: Tensor, gate: Tensor, *, epsilon: float = 1e-5, activation: str = "silu"
) -> Tensor:
    """Each run of the scale's length is normalized by itself."""
    require_choice(activation, ("silu", "swish", "sigmoid"), "activation")
    require_rank(x, 1, "the input", or_more=True)
    require_shape(scale, [scale.size], "the scale")
    require_shape(gate, x.shape, "the gate")
    te.require(scale.size > 0, "the scale must not be empty")
    heads = split_axis(x, x.rank - 1, x.shape[-1] // scale.size, "the last size of the input")
    y = merge_axes(rms_normalization(heads, scale, epsilon=epsilon)[0], x.rank - 1)
    opening = elementwise(te.sigmoid if activation == "sigmoid" else activations.swish, gate)
    return elementwise(Expr.__mul__, y, opening)
