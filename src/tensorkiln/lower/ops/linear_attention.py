"""Attention that keeps one matrix for each head in the place of all keys and values."""

from __future__ import annotations

from tensorkiln import te
from tensorkiln.lower.ops.axes import require_choice, require_rank, require_shape
from tensorkiln.lower.ops.broadcasting import elementwise, read, require_broadcast
from tensorkiln.lower.ops.casting import converted
from tensorkiln.lower.ops.heads import merge_axes, split_axis
from tensorkiln.lower.ops.movement import transpose
from tensorkiln.lower.ops.recurrence import State, recur
from tensorkiln.lower.ops.registry import operator
from tensorkiln.te import Dim, Expr, Tensor

_RULES = ("linear", "gated", "delta", "gated_delta")


@operator("LinearAttention")
def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past_state: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int = 0,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,
    outputs: int = 2,
) -> list[Tensor]:
    require_choice(update_rule, _RULES, "update_rule")
    te.require(("gated" in update_rule) == (decay is not None), "decay goes with the gated rules")
    te.require(("delta" in update_rule) == (beta is not None), "beta goes with the delta rules")
    heads = v_num_heads or kv_num_heads
    te.require(min(heads, q_num_heads, kv_num_heads) > 0, "the head counts must be positive")
    fits = q_num_heads == kv_num_heads if v_num_heads else q_num_heads % kv_num_heads == 0
    te.require(fits and heads % kv_num_heads == 0, "the head counts must divide one another")
    require_rank(query, 3, "the query")
    batch, steps = query.shape[:2]

    def by_head(x: Tensor, count: int, what: str) -> Tensor:
        require_rank(x, 3, what)
        require_shape(x, (batch, steps, x.shape[2]), what)
        return split_axis(x, 2, count, f"the last size of {what}")

    q, k = by_head(query, q_num_heads, "the query"), by_head(key, kv_num_heads, "the key")
    v = by_head(value, heads, "the value")
    te.require_equal(q.shape[3], k.shape[3], "the head sizes of the query and the key")
    shape = (batch, heads, k.shape[3], v.shape[3])
    start = te.full(shape, 0, q.dtype) if past_state is None else converted(past_state, q.dtype)
    require_shape(start, shape, "past_state")
    kept = None if decay is None else elementwise(te.exp, by_head(decay, heads, "decay"))
    if kept is not None:
        require_broadcast(kept, (batch, steps, *shape[1:3]), "decay, by head,")
    if beta is not None:
        require_broadcast(beta, (batch, steps, heads), "beta")
    sharing, readers = heads // kv_num_heads, q_num_heads // kv_num_heads
    factor = scale or 1 / te.sqrt(te.cast(shape[2], q.dtype))
    shown = (batch, heads, readers, shape[3])

    def step(t: Dim, state: State) -> State:
        time, old, r = te.as_index(t), state[1], te.reduce_axis(shape[2])

        def decayed(b: Expr, h: Expr, i: Expr, j: Expr) -> Expr:
            return old[b, h, i, j] * (1 if kept is None else read(kept, (b, time, h, i)))

        def news(b: Expr, h: Expr, j: Expr) -> Expr:
            if beta is None:
                return v[b, t, h, j]
            known = te.sum(decayed(b, h, r, j) * k[b, t, h // sharing, r], r)
            return (v[b, t, h, j] - known) * read(beta, (b, time, h))

        def answer(b: Expr, h: Expr, reader: Expr, j: Expr) -> Expr:
            return te.sum(q[b, t, h // sharing * readers + reader, r] * new[b, h, r, j], r) * factor

        u = te.compute((batch, heads, shape[3]), news)
        new = te.compute(
            shape, lambda b, h, i, j: decayed(b, h, i, j) + k[b, t, h // sharing, i] * u[b, h, j]
        )
        return [te.compute(shown, answer), new]

    histories, last = recur(steps, [te.full(shown, 0, q.dtype), start], step, 1 + (outputs > 2))
    y, *states = (transpose(each, perm=(1, 0, 2, 3, 4)) for each in histories)
    return [merge_axes(merge_axes(y, 2), 2), last[1], *states]
