"""Recurrent layers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.graph.reference.arithmetic import (
    check_range,
)
from tensorkiln.graph.reference.operators.elementwise import activation
from tensorkiln.graph.reference.registry import operator

State: TypeAlias = tuple[Array, ...]
Activations: TypeAlias = Sequence[Callable[[Array], Any]]
# One step in one direction: its index, its activations, x @ W.T, and the state before the step.
Cell: TypeAlias = Callable[[int, Activations, Array, State], State]

_TAKE_BETA = {"affine", "hardsigmoid", "scaledtanh"}
_TAKE_ALPHA = _TAKE_BETA | {"elu", "leakyrelu", "thresholdedrelu"}


@operator("RNN", since=7)
def rnn(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    h: Array | None = None,
    *,
    clip: float = math.inf,
    **options: Any,
) -> Any:
    bias = _biases(r, b).sum(1)

    def cell(d: int, functions: Activations, fed: Array, state: State) -> State:
        return (functions[0]((fed + state[0] @ r[d].T + bias[d]).clip(-clip, clip)),)

    return _unroll(cell, ["Tanh"], x, w, r, lengths, [h], **options)


@operator("GRU", since=7)
def gru(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    h: Array | None = None,
    *,
    clip: float = math.inf,
    linear_before_reset: int = 0,
    **options: Any,
) -> Any:
    bias = _biases(r, b)
    gates, new = slice(2 * r.shape[2]), slice(2 * r.shape[2], None)

    def cell(d: int, functions: Activations, fed: Array, state: State) -> State:
        (f, g), (h,) = functions, state
        fed, carried = fed + bias[d, 0], h @ r[d].T + bias[d, 1]
        update, reset = np.split(f((fed + carried)[:, gates].clip(-clip, clip)), 2, axis=1)
        if linear_before_reset:
            recalled = reset * carried[:, new]
        else:
            recalled = (reset * h) @ r[d, new].T + bias[d, 1, new]
        return ((1 - update) * g((fed[:, new] + recalled).clip(-clip, clip)) + update * h,)

    return _unroll(cell, ["Sigmoid", "Tanh"], x, w, r, lengths, [h], **options)


@operator("LSTM", since=7)
def lstm(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    h: Array | None = None,
    c: Array | None = None,
    p: Array | None = None,
    *,
    clip: float = math.inf,
    input_forget: int = 0,
    recalled: Callable[[Array], Array] = np.asarray,
    **options: Any,
) -> Any:
    """`recalled` gives the hidden state as its weights see it."""
    bias = _biases(r, b).sum(1)

    def cell(d: int, functions: Activations, fed: Array, state: State) -> State:
        def gate(total: Array, peephole: int, memory: Array) -> Any:
            peeped = total if p is None else total + np.split(p[d], 3)[peephole] * memory
            return functions[0](peeped.clip(-clip, clip))

        h, c = state
        i, o, f, g = np.split(fed + recalled(h) @ r[d].T + bias[d], 4, axis=1)
        admit = gate(i, 0, c)
        retain = 1 - admit if input_forget else gate(f, 2, c)
        c = retain * c + admit * functions[1](g.clip(-clip, clip))
        return gate(o, 1, c) * functions[2](c), c

    return _unroll(cell, ["Sigmoid", "Tanh", "Tanh"], x, w, r, lengths, [h, c], **options)


def _biases(r: Array, b: Array | None) -> Array:
    """`[direction, (of the input, of the state), gate]`."""
    shape = (len(r), 2, r.shape[1])
    return np.zeros(shape, r.dtype) if b is None else b.reshape(shape)


def _unroll(
    cell: Cell,
    default_activations: list[str],
    x: Array,
    w: Array,
    r: Array,
    lengths: Array | None,
    initial: Sequence[Array | None],
    *,
    direction: str = "forward",
    layout: int = 0,
    hidden_size: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
) -> tuple[Array, ...]:
    def time_major(array: Array) -> Array:
        return array.swapaxes(0, 1) if layout else array

    alphas, betas = iter(activation_alpha), iter(activation_beta)
    functions = [
        activation(
            name,
            next(alphas, None) if name.lower() in _TAKE_ALPHA else None,
            next(betas, None) if name.lower() in _TAKE_BETA else None,
        )
        for name in activations or default_activations * len(w)
    ]
    x = time_major(x)
    steps, batch = x.shape[:2]
    lengths = np.full(batch, steps) if lengths is None else lengths
    check_range(lengths, 0, steps, "length")
    y = np.zeros((steps, len(w), batch, r.shape[2]), x.dtype)
    states = [
        np.zeros(y.shape[1:], x.dtype) if s is None else time_major(s).copy() for s in initial
    ]
    each = len(default_activations)
    for d in range(len(w)):
        fed = x @ w[d].T
        for t in reversed(range(steps)) if d or direction == "reverse" else range(steps):
            live = t < lengths
            before = tuple(state[d, live] for state in states)
            after = cell(d, functions[d * each : (d + 1) * each], fed[t, live], before)
            for state, value in zip(states, after, strict=True):
                state[d, live] = value
            y[t, d, live] = after[0]
    for state in states:  # the last output of a sequence that has none
        state[:, lengths == 0] = 0
    return (y.transpose(2, 0, 1, 3) if layout else y), *map(time_major, states)
