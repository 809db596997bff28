"""RNN, GRU and LSTM. The inputs of all steps go through one product, ahead of the loop."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tensorkiln import te
from tensorkiln.errors import ModelError
from tensorkiln.graph.traits import Trait
from tensorkiln.lower.ops.activations import named
from tensorkiln.lower.ops.axes import require_choice, require_rank, require_shape
from tensorkiln.lower.ops.movement import concat, item, sliced, transpose
from tensorkiln.lower.ops.quantization import decoded, dequantize, dynamic_quantize
from tensorkiln.lower.ops.recurrence import State, recur
from tensorkiln.lower.ops.registry import MICROSOFT, known_to, operator
from tensorkiln.lower.ops.shapes import unsqueezed
from tensorkiln.te import Dim, Expr, Tensor


def _times(x: Tensor, weights: Tensor, added: Callable[..., Expr]) -> Tensor:
    """x @ weights.T + added"""
    k = te.reduce_axis(weights.shape[1])
    return te.compute(
        (*x.shape[:-1], weights.shape[0]),
        lambda *i: te.sum(x[*i[:-1], k] * weights[i[-1], k], k) + added(*i),
        "gates",
    )


@dataclass(frozen=True)
class _Direction:
    """What a cell is given of one direction. `bias` is the input's, then the state's."""

    number: int
    r: Tensor
    bias: Tensor
    activations: Sequence[Callable[[Expr], Expr]]
    clip: float
    rounded: Callable[[Tensor], Tensor] | None

    def activate(self, which: int, total: Expr) -> Expr:
        return self.activations[which](te.clamp(total, -self.clip, self.clip))


# From the input's product and the state before a step, to the state after it.
Cell: TypeAlias = Callable[[_Direction, Tensor, State], State]


@dataclass(frozen=True)
class _Kind:
    cell: Cell
    gates: int
    activations: Sequence[str]
    # The state's bias joins the input's in this many gates; the cell adds the rest.
    merged_biases: int


def _layer(
    kind: _Kind,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    *,
    rounded: Callable[[Tensor], Tensor] | None = None,
    direction: str = "forward",
    layout: bool = False,
    hidden_size: int | None = None,
    clip: float = math.inf,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
) -> list[Tensor]:
    """`rounded` stands between the input or the hidden state and their weights."""

    def time_first(tensor: Tensor, what: str) -> Tensor:
        require_rank(tensor, 3, what)
        return transpose(tensor, perm=(1, 0, 2)) if layout else tensor

    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    require_choice(direction, backwards, "direction")
    require_rank(r, 3, "R")
    x = time_first(x, "X")
    (steps, batch, features), count = x.shape, len(backwards[direction])
    hidden = hidden_size or r.shape[2]
    width = kind.gates * hidden
    b = te.full((count, 2 * width), 0, x.dtype) if b is None else b
    zeros = te.full((count, batch, hidden), 0, x.dtype)
    starts = [zeros if each is None else time_first(each, "an initial state") for each in initial]
    require_shape(w, (count, width, features), "W")
    require_shape(r, (count, width, hidden), "R")
    require_shape(b, (count, 2 * width), "B")
    for start in starts:
        require_shape(start, zeros.shape, "an initial state, with its directions first,")
    length = _length_of_sample(lengths, steps, batch)

    each = len(kind.activations)
    names = activations or [*kind.activations] * count
    te.require(len(names) >= each * count, f"it must name {each * count} activations")
    alphas, betas = iter(activation_alpha), iter(activation_beta)
    functions = [named(name, alphas, betas) for name in names]
    results, x = [], rounded(x) if rounded else x
    for d, backward in enumerate(backwards[direction]):
        way = _Direction(d, item(r, d), item(b, d), functions[d * each :], clip, rounded)
        fed = _fed(kind, way, x, item(w, d))
        results.append(_run(kind, way, fed, [item(start, d) for start in starts], length, backward))
    axes = [1] + [0] * len(starts)
    y, *last = (
        concat(*(unsqueezed(part, [axis]) for part in parts), axis=axis)
        for axis, *parts in zip(axes, *results, strict=True)
    )
    y = transpose(y, perm=(2, 0, 1, 3)) if layout else y
    return [y, *(time_first(state, "a state") for state in last)]


def _length_of_sample(lengths: Tensor | None, steps: Dim, batch: Dim) -> Callable[[Expr], Expr]:
    if lengths is None:
        return lambda _: te.as_index(steps)
    require_shape(lengths, [batch], "sequence_lens")
    message = f"every sequence length must be from 0 to {steps}"
    te.require_all(
        [batch], lambda n: (lengths[n] >= 0) & (lengths[n] <= steps), message, te.Status.VALUE
    )
    return lambda n: te.as_index(lengths[n])


def _fed(kind: _Kind, way: _Direction, x: Tensor, w: Tensor) -> Tensor:
    width, hidden = way.r.shape

    def bias(t: Expr, n: Expr, j: Expr) -> Expr:
        return way.bias[j] + te.where(j < kind.merged_biases * hidden, way.bias[width + j], 0)

    return _times(x, w, bias)


def _run(
    kind: _Kind,
    way: _Direction,
    fed: Tensor,
    initial: State,
    length: Callable[[Expr], Expr],
    backward: bool,
) -> list[Tensor]:
    """The outputs of one direction. Past its length, a sample keeps its state and gives zeros."""
    steps = fed.shape[0]

    def time_of(number: Dim) -> Dim:
        return steps - 1 - number if backward else number

    def step(number: Dim, state: State) -> State:
        time = time_of(number)

        def unless_over(new: Tensor, old: Tensor) -> Tensor:
            return te.compute(
                new.shape, lambda n, j: te.where(time < length(n), new[n, j], old[n, j])
            )

        seen = state
        if way.rounded:
            # A sample that is over has no say in the range.
            live = unless_over(state[0], te.full(state[0].shape, 0, state[0].dtype))
            seen = [way.rounded(live), *state[1:]]
        return list(map(unless_over, kind.cell(way, item(fed, time), seen), state))

    def unless_empty(state: Tensor) -> Tensor:
        return te.compute(state.shape, lambda n, j: te.where(length(n) > 0, state[n, j], 0))

    (history,), last = recur(steps, initial, step)
    y = te.compute(
        history.shape, lambda t, n, j: te.where(t < length(n), history[time_of(t), n, j], 0)
    )
    return [y, *map(unless_empty, last)]


@operator("RNN", traits=Trait.RECURRENT)
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    **attributes: Any,
) -> list[Tensor]:
    def cell(way: _Direction, fed: Tensor, state: State) -> State:
        total = _times(state[0], way.r, lambda *i: fed[i])
        return [te.compute(total.shape, lambda *i: way.activate(0, total[i]))]

    return _layer(_Kind(cell, 1, ["Tanh"], 1), x, w, r, b, sequence_lens, [initial_h], **attributes)


@operator("GRU", traits=Trait.RECURRENT)
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    linear_before_reset: bool = False,
    **attributes: Any,
) -> list[Tensor]:
    def cell(way: _Direction, fed: Tensor, state: State) -> State:
        (h,), size = state, way.r.shape[1]
        gates = _times(h, sliced(way.r, 0, 0, 2 * size), lambda *i: fed[i])
        update = te.compute(h.shape, lambda n, j: way.activate(0, gates[n, j]))
        reset = te.compute(h.shape, lambda n, j: way.activate(0, gates[n, size + j]))
        seen = h if linear_before_reset else te.compute(h.shape, lambda *i: reset[i] * h[i])
        recalled = _times(
            seen, sliced(way.r, 0, 2 * size, size), lambda n, j: way.bias[5 * size + j]
        )

        def element(n: Expr, j: Expr) -> Expr:
            past = recalled[n, j] * reset[n, j] if linear_before_reset else recalled[n, j]
            candidate = way.activate(1, fed[n, 2 * size + j] + past)
            return (1 - update[n, j]) * candidate + update[n, j] * h[n, j]

        return [te.compute(h.shape, element)]

    kind = _Kind(cell, 3, ["Sigmoid", "Tanh"], 2)
    return _layer(kind, x, w, r, b, sequence_lens, [initial_h], **attributes)


@operator("LSTM", traits=Trait.RECURRENT)
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    p: Tensor | None = None,
    *,
    input_forget: bool = False,
    **attributes: Any,
) -> list[Tensor]:
    def cell(way: _Direction, fed: Tensor, state: State) -> State:
        (h, c), size = state, way.r.shape[1]
        gates = _times(h, way.r, lambda *i: fed[i])
        if p is not None:
            require_shape(p, (r.shape[0], 3 * size), "P")

        def gate(number: int, memory: Tensor, n: Expr, j: Expr) -> Expr:
            """They lie in the order input, output, forget."""
            total = gates[n, number * size + j]
            if p is not None:
                total += p[way.number, number * size + j] * memory[n, j]
            return way.activate(0, total)

        def remembered(n: Expr, j: Expr) -> Expr:
            admit = gate(0, c, n, j)
            retain = 1 - admit if input_forget else gate(2, c, n, j)
            return retain * c[n, j] + admit * way.activate(1, gates[n, 3 * size + j])

        memory = te.compute(c.shape, remembered)
        shown = te.compute(h.shape, lambda *i: gate(1, memory, *i) * way.activations[2](memory[i]))
        return [shown, memory]

    kind = _Kind(cell, 4, ["Sigmoid", "Tanh", "Tanh"], 4)
    return _layer(kind, x, w, r, b, sequence_lens, [initial_h, initial_c], **attributes)


@operator(MICROSOFT, "DynamicQuantizeLSTM", traits=Trait.QUANTIZES)
def dynamic_quantize_lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    *operands: Tensor | None,
    input_forget: bool = False,
    **attributes: Any,
) -> list[Tensor]:
    """The input is quantized as a whole, and the hidden state anew at each step.

    The operands are the other five of LSTM, and then a scale and a zero point for W and for R.
    """

    def weights(codes: Tensor, scale: Tensor | None, zero: Tensor | None) -> Tensor:
        if scale is None or zero is None:
            raise ModelError("a scale or a zero point of its weights is missing")
        require_rank(codes, 3, "W or R")
        directions, depth, width = codes.shape
        for each in (scale, zero):
            require_shape(each, (directions, width)[: scale.rank or 1], "a scale or a zero point")

        def element(d: Expr, n: Expr, k: Expr) -> Expr:
            channel = (d, n)[: scale.rank]
            return decoded(codes[d, k, n], zero[channel]) * scale[channel]

        return te.compute((directions, width, depth), element)

    te.require(len(operands) == 9, "it needs 12 inputs")
    return lstm(
        x,
        weights(w, *operands[5:7]),
        weights(r, *operands[7:9]),
        *operands[:5],
        input_forget=input_forget,
        rounded=lambda each: dequantize(*dynamic_quantize(each)),
        **known_to(_layer, attributes),
    )
