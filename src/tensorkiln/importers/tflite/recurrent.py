"""Layers with a state. It becomes an input of the model, and its next value an output."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from tensorkiln.importers.tflite import functions
from tensorkiln.importers.tflite.file import Tensor
from tensorkiln.importers.tflite.graph import TANH, Graph, ints
from tensorkiln.importers.tflite.integers import (
    Factor,
    Integers,
    codes_of,
    scale_of,
    steps_of,
    zero_of,
)
from tensorkiln.importers.tflite.products import sum_of_products
from tensorkiln.importers.tflite.registry import kernel, translates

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
    history = _remember(g, g.quantized(response, state), state, filters, memory)
    weighed = g.op("Mul", g.dequantized(history, state), time_weights)
    by_unit = g.op("Reshape", weighed, ints(-1, filters // rank, rank * memory))
    total = g.op("ReduceSum", by_unit, ints(2), keepdims=0)
    return total if bias is None else g.op("Add", total, bias)


def _remember(g: Graph, response: Value, state: Tensor, filters: int, memory: int) -> Value:
    newest = g.op("Unsqueeze", response, ints(2))
    past = g.op("Reshape", g.stored(state), ints(-1, filters, memory))
    history = g.op("Concat", g.op("Slice", past, ints(1), ints(memory), ints(2)), newest, axis=2)
    g.define(state, g.op("Reshape", history, ints(-1, filters * memory)))
    return history


@kernel("SVDF", types=("INT8",), others=("INT16",), operands=3)
def integer_svdf(
    g: Graph,
    x: Tensor,
    feature_weights: Tensor,
    time_weights: Tensor,
    bias: Tensor | None,
    state: Tensor,
    *,
    rank: int,
) -> Integers | None:
    """Neither runtime applies its activation in integers."""
    if state.kind != time_weights.kind or not state.is_per_tensor:
        return None
    filters, memory = time_weights.shape
    features = codes_of(g, feature_weights, (1, 0)).centered()
    response = steps_of(g, x).own_op("IntegerMatMul", features)
    factor = Factor.of(scale_of(x) * scale_of(feature_weights) / scale_of(state))
    # It saturates before it adds the zero point, and wraps after.
    newest = response.requantized(factor, state.code(0))
    newest = (newest.centered() + zero_of(state)).cast(state.dtype) if zero_of(state) else newest
    history = Integers(g, _remember(g, newest.in_graph, state, filters, memory), state.dtype)
    by_unit = -1, filters // rank, rank * memory
    steps = history.reshaped(*by_unit).centered(zero_of(state))
    weighed = steps * codes_of(g, time_weights).reshaped(*by_unit).centered()
    total = weighed.op("ReduceSum", ints(2), keepdims=0)
    total = total if bias is None else total + codes_of(g, bias)
    factor = Factor.of(scale_of(state) * scale_of(time_weights) / scale_of(g.result))
    return total.requantized(factor, g.result.code(zero_of(g.result)))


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

    step, formals = _step(g)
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
    return _scan(g, step.builder.finish(formals, results), hidden, cell, x, time_major)


@kernel("UNIDIRECTIONAL_SEQUENCE_LSTM", others=("INT8",), operands=9)
def integer_lstm(
    g: Graph,
    x: Tensor,
    *rest: Any,
    fused_activation_function: int = 0,
    cell_clip: float = 0.0,
    time_major: bool = False,
) -> Value | None:
    """The plain one. The gates take int16 in steps of 2^-12, and give steps of 2^-15."""
    weights, recurrences, biases, (hidden, cell) = rest[:4], rest[4:8], rest[11:15], rest[17:19]
    extras = *rest[8:11], *rest[15:17], *rest[19:]
    is_plain = fused_activation_function == TANH and not any(extras)
    are_known = all(each and each.data is not None for each in (*weights, *recurrences, *biases))
    if not (is_plain and are_known and cell.kind == "INT16" and cell.is_per_tensor):
        return None
    if hidden.kind != x.kind or not hidden.is_per_tensor or any(map(zero_of, rest[:8])):
        return None

    step, formals = _step(g)
    h, c, row = map(functools.partial(Integers, step), formals, (x.dtype, cell.dtype, x.dtype))
    short, units = np.zeros((), np.int16), cell.shape[-1]
    sums = _gates(row, x, weights, _joined(biases)) + _gates(h, hidden, recurrences, None)
    sums = sums.requantized(None, short)

    def gate(number: int) -> Integers:
        part = sums.part(number * units, (number + 1) * units)
        return functions.sigmoid_16(part.centered(), 2**-12, is_tanh=number == _CELL)

    unit = scale_of(cell)
    kept = (gate(_FORGET) * c.centered()).requantized(Factor.of(2**-15), short)
    update = (gate(_INPUT) * gate(_CELL)).requantized(Factor.of(2**-30 / unit), short)
    bound = int(min(cell_clip / unit, 32767))
    limits = (-bound, bound) if cell_clip > 0 else ()
    c = (kept.centered() + update.centered()).requantized(None, short, *limits)
    shown = functions.sigmoid_16(c.centered(), 2.0 ** round(math.log2(unit)), is_tanh=True)
    factor = Factor.of(2**-30 / scale_of(hidden))
    h = (shown * gate(_OUTPUT)).requantized(factor, hidden.code(zero_of(hidden)))
    results = [each.in_graph for each in (h, c, h.op("Identity"))]
    return _scan(g, step.builder.finish(formals, results), hidden, cell, x, time_major)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    data = np.concatenate([part.data for part in parts if part.data is not None])
    return dataclasses.replace(parts[0], shape=data.shape, data=data)


def _gates(
    codes: Integers, like: Tensor, weights: Sequence[Tensor], bias: Tensor | None
) -> Integers:
    """What some codes add to all four gates, from one product."""
    steps, is_wide = codes.centered(zero_of(like)), like.kind == "INT16"
    total = sum_of_products(codes.g, "MatMul", steps, _joined(weights), (1, 0), bias, is_wide)
    scales = np.repeat([scale_of(like) * scale_of(w) for w in weights], weights[0].shape[0])
    factor = Factor.of(scales * 2**12, 1 if is_wide else 2)
    return total.requantized(factor, np.zeros((), np.int16)).centered()


def _step(g: Graph) -> tuple[Graph, list[Value]]:
    roles = ("hidden", "cell", "step")
    return g.subgraph(), [g.builder.value(f"{g.result.name}/{role}") for role in roles]


def _scan(
    g: Graph, body: ir.Graph, hidden: Tensor, cell: Tensor, x: Tensor, time_major: bool
) -> Value:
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
