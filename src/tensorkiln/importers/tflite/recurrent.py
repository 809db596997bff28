"""Layers with a state. It becomes an input of the model, and its next value an output."""

from __future__ import annotations

import numpy as np
from onnx_ir import Value

from tensorkiln.importers.tflite.file import Tensor
from tensorkiln.importers.tflite.graph import Graph, ints
from tensorkiln.importers.tflite.registry import translates

_LSTM_INPUTS = 24
_INPUT, _FORGET, _CELL, _OUTPUT = range(4)
_VARIANCE_EPSILON = 1e-8


@translates("SVDF")
def svdf(
    g: Graph,
    x: Tensor,
    feature_weights: Tensor,
    time_weights: Tensor,
    bias: Tensor | None,
    state: Tensor,
    *,
    rank: int,
) -> Value:
    """Each filter remembers its last few responses, and weighs them by their age."""
    filters, memory = time_weights.shape
    response = g.op("MatMul", x, g.real(feature_weights, (1, 0)))
    newest = g.op("Unsqueeze", g.quantized(response, state), ints(2))
    past = g.op("Reshape", g.stored(state), ints(-1, filters, memory))
    history = g.op("Concat", g.op("Slice", past, ints(1), ints(memory), ints(2)), newest, axis=2)
    g.define(state, g.op("Reshape", history, ints(-1, filters * memory)))
    weighed = g.op("Mul", g.dequantized(history, state), time_weights)
    by_unit = g.op("Reshape", weighed, ints(-1, filters // rank, rank * memory))
    total = g.op("ReduceSum", by_unit, ints(2), keepdims=0)
    return total if bias is None else g.op("Add", total, bias)


@translates("UNIDIRECTIONAL_SEQUENCE_LSTM")
def sequence_lstm(
    g: Graph,
    x: Tensor,
    *rest: Tensor | None,
    fused_activation_function: int = 0,
    cell_clip: float = 0.0,
    proj_clip: float = 0.0,
    time_major: bool = False,
) -> Value:
    """A Scan, since ONNX's LSTM can neither clip its cell, nor project, nor round its states."""
    given = [x, *rest, *[None] * (_LSTM_INPUTS - 1 - len(rest))]
    weights, recurrences, biases, norms = given[1:5], given[5:9], given[12:16], given[20:24]
    peepholes = {_INPUT: given[9], _FORGET: given[10], _OUTPUT: given[11]}
    projection, projection_bias, hidden, cell = given[16:20]
    if hidden is None or cell is None:
        raise ValueError("the states are missing")

    step = g.subgraph()
    formals = [g.builder.value(f"{g.result.name}/{role}") for role in ("hidden", "cell", "step")]
    h, c, row = map(step.dequantized, formals, (hidden, cell, x))

    def product(value: Value, matrix: Tensor | None) -> Value:
        if matrix is None:
            raise ValueError("a gate has no weights")
        if matrix.rank == 1:
            # It is the diagonal alone.
            return step.op("Mul", value, g.real(matrix))
        return step.op("MatMul", value, g.real(matrix, (1, 0)))

    def gate(number: int, seen: Value) -> Value:
        total = step.op("Add", product(row, weights[number]), product(h, recurrences[number]))
        if peephole := peepholes.get(number):
            total = step.op("Add", total, step.op("Mul", seen, g.real(peephole)))
        if norm := norms[number]:
            total = step.op("LayerNormalization", total, g.real(norm), epsilon=_VARIANCE_EPSILON)
        bias = biases[number]
        return total if bias is None else step.op("Add", total, g.real(bias))

    def clipped(value: Value, bound: float) -> Value:
        return step.op("Clip", value, -bound, bound) if bound > 0 else value

    forget = step.op("Sigmoid", gate(_FORGET, c))
    coupled = weights[_INPUT] is None
    admit = step.op("Sub", 1.0, forget) if coupled else step.op("Sigmoid", gate(_INPUT, c))
    update = step.op("Mul", admit, step.activated(gate(_CELL, c), fused_activation_function))
    c = clipped(step.op("Add", step.op("Mul", forget, c), update), cell_clip)
    reveal = step.op("Sigmoid", gate(_OUTPUT, c))
    h = step.op("Mul", reveal, step.activated(c, fused_activation_function))
    if projection is not None:
        bias = np.float32(0) if projection_bias is None else g.real(projection_bias)
        h = clipped(step.op("Add", product(h, projection), bias), proj_clip)

    results = [step.quantized(h, hidden), step.quantized(c, cell), step.op("Identity", h)]
    body = step.builder.finish(formals, results)
    axes = [0 if time_major else 1]
    last_hidden, last_cell, sequence = g.ops(
        "Scan",
        3,
        *map(g.stored, (hidden, cell, x)),
        body=body,
        num_scan_inputs=1,
        scan_input_axes=axes,
        scan_output_axes=axes,
    )
    g.define(hidden, last_hidden)
    g.define(cell, last_cell)
    return sequence
