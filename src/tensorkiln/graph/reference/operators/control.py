"""Branches, loops, sequences and optionals."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.graph.reference.arithmetic import (
    OutOfRangeError,
    check_range,
)
from tensorkiln.graph.reference.interpreter import Body
from tensorkiln.graph.reference.registry import operator


@operator("If", widens=False)
def if_(condition: Array, *, then_branch: Body, else_branch: Body) -> Any:
    return tuple(then_branch() if condition.item() else else_branch())


@operator("Loop", widens=False)
def loop(
    trips: Array | None = None, condition: Array | None = None, *carried: Any, body: Body
) -> Any:
    state = list(carried)
    rows: list[list[Array]] = []
    going = np.array(True) if condition is None else condition
    while (trips is None or len(rows) < trips.item()) and going.item():
        going, *results = body(np.array(len(rows), np.int64), going, *state)
        state = results[: len(state)]
        rows.append(results[len(state) :])
    return (*state, *_stacked(rows, body.graph.outputs[1 + len(state) :]))


@operator("Scan", since=9, widens=False)
def scan(
    *inputs: Array,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> Any:
    state = list(inputs[:-num_scan_inputs])
    scanned = [
        np.moveaxis(x, axis or 0, 0)[:: -1 if backward else 1]
        for x, axis, backward in itertools.zip_longest(
            inputs[-num_scan_inputs:], scan_input_axes, scan_input_directions
        )
    ]
    if len({len(x) for x in scanned}) > 1:
        raise ValueError("the scanned inputs differ in length")
    rows = []
    for step in range(len(scanned[0])):
        results = body(*state, *(x[step, ...] for x in scanned))
        state = results[: len(state)]
        rows.append(results[len(state) :])
    outputs = (
        np.moveaxis(y[:: -1 if backward else 1], 0, axis or 0)
        for y, axis, backward in itertools.zip_longest(
            _stacked(rows, body.graph.outputs[len(state) :]),
            scan_output_axes,
            scan_output_directions,
        )
    )
    return (*state, *outputs)


@operator("Scan", since=8, widens=False)
def batched_scan(
    lengths: Array | None,
    *inputs: Array,
    body: Body,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> Any:
    states, (batch, longest) = len(inputs) - num_scan_inputs, inputs[-1].shape[:2]
    lengths = np.full(batch, longest) if lengths is None else lengths
    check_range(lengths, 0, longest, "length")
    rows = []
    for item, length in enumerate(lengths):
        results = scan(
            *(x[item, ...] for x in inputs[:states]),
            *(x[item, :length] for x in inputs[states:]),
            body=body,
            num_scan_inputs=num_scan_inputs,
            scan_input_directions=directions,
        )
        padded = (
            np.pad(y, [(0, longest - length)] + [(0, 0)] * (y.ndim - 1)) for y in results[states:]
        )
        rows.append([*results[:states], *padded])
    return tuple(np.stack(column) for column in zip(*rows, strict=True))


def _stacked(rows: list[list[Array]], declared: Sequence[Any]) -> list[Array]:
    """Join the iterations' results. With no iteration, only their declarations tell the shape."""
    if rows:
        return [np.stack(column) for column in zip(*rows, strict=True)]
    return [
        np.empty(
            (0, *(max(size, 0) if isinstance(size, int) else 0 for size in value.shape or ())),
            np.float32 if value.dtype is None else value.dtype.numpy(),
        )
        for value in declared
    ]


@operator("SequenceMap", widens=False)
def sequence_map(sequence: list[Array], *others: Any, body: Body) -> Any:
    columns = [each if isinstance(each, list) else [each] * len(sequence) for each in others]
    rows = [body(*items) for items in zip(sequence, *columns, strict=True)]
    return tuple([row[position] for row in rows] for position in range(len(body.graph.outputs)))


@operator("SequenceAt", widens=False)
def sequence_at(sequence: list[Array], position: Array) -> Any:
    check_range(position, -len(sequence), len(sequence) - 1)
    return sequence[position.item()]


@operator("SequenceInsert", widens=False)
def sequence_insert(sequence: list[Array], x: Array, position: Array | None = None) -> Any:
    position = np.array(len(sequence)) if position is None else position
    check_range(position, -len(sequence), len(sequence))
    return [*sequence[: position.item()], x, *sequence[position.item() :]]


@operator("SequenceErase", widens=False)
def sequence_erase(sequence: list[Array], position: Array | None = None) -> Any:
    position = np.array(-1) if position is None else position
    check_range(position, -len(sequence), len(sequence) - 1)
    return [x for i, x in enumerate(sequence) if i != position.item() % len(sequence)]


@operator("Optional", widens=False)
def optional(x: Any = None, *, type: Any = None) -> Any:
    return x


@operator("OptionalGetElement", widens=False)
def optional_get_element(x: Any) -> Any:
    if x is None:
        raise OutOfRangeError("an empty optional")
    return x
