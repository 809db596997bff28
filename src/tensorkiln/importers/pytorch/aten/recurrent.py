"""Recurrent layers, each direction pair as one ONNX node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.importers.pytorch.aten.products import linear
from tensorkiln.importers.pytorch.registry import aten
from tensorkiln.importers.pytorch.values import (
    Value,
    building,
    concat,
    cut,
    op,
    permute,
    refuse,
    reshape,
    unsqueeze,
)

# Where each of ONNX's gates is among PyTorch's.
_GATES = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2], "RNN": [0]}


def _in_onnx_order(kind: str, directions: Sequence[Value]) -> Value:
    gates = _GATES[kind]
    rows = np.arange(int(directions[0].size(0))).reshape(len(gates), -1)[gates].ravel()
    return concat([unsqueeze(op.Gather(x, rows), 0) for x in directions], 0)


def _layer(
    kind: str, x: Value, states: list[Value], weights: list[list[Value]], options: dict[str, Any]
) -> list[Value]:
    """`weights` has a list for each direction: two matrices, and two biases or none."""
    w, r, *biases = (_in_onnx_order(kind, each) for each in zip(*weights, strict=True))
    hidden = int(r.size(2))
    direction = "bidirectional" if len(weights) == 2 else "forward"
    inputs = [x, w, r, concat(biases, 1) if biases else None, None, *states]
    y, *last = op.several(
        kind, 1 + len(states), *inputs, hidden_size=hidden, direction=direction, **options
    )
    joined = reshape(permute(y, [0, 2, 1, 3]), [*x.shape[:2], len(weights) * hidden])
    return [joined, *last]


def _define(name: str, kind: str, activation: str | None = None) -> None:
    @aten(f"{name}.input", folds=False)
    def layers(
        x: Value,
        hx: Value | list[Value],
        params: list[Value],
        has_biases: bool,
        num_layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> list[Value]:
        directions, each = 1 + bidirectional, 4 if has_biases else 2
        if train and dropout:
            refuse("dropout between layers is for training. Export in eval mode")
        options: dict[str, Any] = {"linear_before_reset": 1} if kind == "GRU" else {}
        if activation:
            options["activations"] = [activation] * directions
        is_projected = len(params) > num_layers * directions * each
        each += is_projected
        groups = [params[start : start + each] for start in range(0, len(params), each)]
        x = permute(x, [1, 0, 2]) if batch_first else x
        finals = []
        for start in range(0, len(groups), directions):
            end = start + directions
            states = [cut(state, 0, start, end) for state in (hx if isinstance(hx, list) else [hx])]
            if is_projected:
                x, *last = _projected_layer(x, states, groups[start:end])
            else:
                x, *last = _layer(kind, x, states, groups[start:end], options)
            finals.append(last)
        y = permute(x, [1, 0, 2]) if batch_first else x
        return [y, *(concat(each, 0) for each in zip(*finals, strict=True))]


_define("lstm", "LSTM")
_define("gru", "GRU")
_define("rnn_tanh", "RNN", "Tanh")
_define("rnn_relu", "RNN", "Relu")


@aten("lstm_cell")
def lstm_cell(
    x: Value,
    hx: list[Value],
    w_ih: Value,
    w_hh: Value,
    b_ih: Value | None = None,
    b_hh: Value | None = None,
) -> list[Value]:
    gates = linear(x, w_ih, b_ih) + linear(hx[0], w_hh, b_hh)
    entry, forget, update, shown = op.several("Split", 4, gates, [hx[1].size(1)] * 4, axis=1)
    cell = op.Sigmoid(forget) * hx[1] + op.Sigmoid(entry) * op.Tanh(update)
    return [op.Sigmoid(shown) * op.Tanh(cell), cell]


def _projected_layer(x: Value, states: list[Value], weights: list[list[Value]]) -> list[Value]:
    """ONNX's LSTM has no projection, so each direction is a Scan over cells."""

    def direction(index: int) -> list[Value]:
        *cell_weights, projection = weights[index]

        def step(hidden: Value, cell: Value, row: Value) -> list[Value]:
            hidden, cell = lstm_cell(row, [hidden, cell], *cell_weights)
            hidden = linear(hidden, projection, None)
            return [hidden, cell, hidden]

        initial = [op.Gather(state, index) for state in states]
        formals = [(each.dtype, each.dims[1:]) for each in (*states, x)]
        order = {"scan_input_directions": [index], "scan_output_directions": [index]}
        body = building.get().subgraph(formals, step)
        hidden, cell, y = op.several("Scan", 3, *initial, x, body=body, num_scan_inputs=1, **order)
        last = [
            each.known_as(first.dims) for each, first in zip((hidden, cell), initial, strict=True)
        ]
        return [y.known_as((x.dims[0], *last[0].dims)), *(unsqueeze(each, 0) for each in last)]

    ys, *finals = zip(*map(direction, range(len(weights))), strict=True)
    return [concat(ys, 2), *(concat(each, 0) for each in finals)]
