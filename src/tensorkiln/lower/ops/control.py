"""Branches and loops of the model."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, Protocol

from tensorkiln import te
from tensorkiln.dtypes import BOOL, INT32, INT64
from tensorkiln.graph.traits import Trait
from tensorkiln.lower import flow
from tensorkiln.lower.flow import Region, Step, Value
from tensorkiln.lower.flow.forms import RankError
from tensorkiln.lower.ops.axes import put, require_rank, require_shape, resolve, scalar
from tensorkiln.lower.ops.movement import item, transpose
from tensorkiln.lower.ops.registry import operator
from tensorkiln.te import Dim, Expr, Status, Tensor
from tensorkiln.te.expr import Const
from tensorkiln.te.known import NotConstantError


class Body(Protocol):
    """A graph attribute as its operator sees it: call it with the graph's inputs."""

    def __call__(self, *inputs: Value) -> list[Any]: ...

    def discard(self) -> None:
        """Say that it never runs, so that what it holds need not be supported."""


@operator("If")
def if_(condition: Tensor, *, then_branch: Body, else_branch: Body, region: Region) -> list[Value]:
    taken = scalar(condition, "the condition")
    if isinstance(taken, Const):
        (else_branch if taken.value else then_branch).discard()
    try:
        return flow.branch(region, taken, then_branch, else_branch)
    except RankError:
        if isinstance(taken, Const):
            raise
    if (holds := flow.decide(region, taken)) is None:
        raise NotConstantError(condition, "with branches of two ranks, the condition")
    return then_branch() if holds else else_branch()


@operator("Loop", traits=Trait.LOOP)
def loop(
    trips: Tensor | None = None,
    condition: Tensor | None = None,
    *initial: Value,
    body: Body,
    outputs: int,
    region: Region,
) -> list[Value]:
    count: Dim = int(INT32.highest)
    if trips is not None:
        count = te.as_index(te.clamp(scalar(trips, "the trip count"), 0, count))
    if condition is not None:
        count = te.where(scalar(condition, "the condition"), count, 0)
    if te.as_dim(count) == 0 and outputs <= len(initial):
        body.discard()
        return list(initial)

    def step(iteration: Expr, carried: list[Value]) -> Step:
        # The body runs only while the condition holds.
        going, *results = body(te.full([], iteration, INT64), te.constant(True), *carried)
        rows = _tensors(results[len(carried) :])
        is_flag = isinstance(going, Tensor) and going.dtype is BOOL
        te.require(is_flag, "its body's first output must be a condition")
        return Step(results[: len(carried)], rows, scalar(going, "the body's condition"))

    finals, stacks = flow.repeat(region, count, initial, step)
    return [*finals, *stacks]


@operator("Scan", since=9, traits=Trait.LOOP)
def scan(
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    region: Region,
) -> list[Tensor]:
    initial, given = _states_and_scanned(inputs, num_scan_inputs)
    scanned = [
        _moved(_reversed(x, axis) if backward else x, axis, 0)
        for x, axis, backward in _with_axes(given, scan_input_axes, scan_input_directions)
    ]
    for x in scanned:
        te.require_equal(x.shape[0], scanned[0].shape[0], "the lengths of the scanned inputs")

    def step(iteration: Expr, carried: list[Value]) -> Step:
        results = _tensors(body(*carried, *(item(x, iteration) for x in scanned)))
        return Step(results[: len(carried)], results[len(carried) :])

    finals, stacks = flow.repeat(region, scanned[0].shape[0], initial, step)
    return finals + [
        _moved(_reversed(y, 0) if backward else y, 0, axis)
        for y, axis, backward in _with_axes(stacks, scan_output_axes, scan_output_directions)
    ]


@operator("Scan", since=8, traits=Trait.LOOP)
def batched_scan(
    lengths: Tensor | None = None,
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    region: Region,
) -> list[Tensor]:
    states, scanned = _states_and_scanned(inputs, num_scan_inputs)
    for x in scanned:
        require_rank(x, 2, "a scanned input", or_more=True)
        te.require_equal(x.shape[1], scanned[0].shape[1], "the lengths of the scanned inputs")
    batch, longest = scanned[0].shape[:2]
    for x in inputs:
        require_shape(x, (batch, *x.shape[1:]), "each input")
    if lengths is not None:
        require_shape(lengths, [batch], "the lengths")

    def one_of_batch(sample: Expr, _: list[Value]) -> Step:
        length = longest
        if lengths is not None:
            fits = (lengths[sample] >= 0) & (lengths[sample] <= longest)
            te.require(fits, "each length must lie within the inputs", Status.INDEX)
            length = te.size(lengths[sample], te.upper(longest))
        results = scan(
            *(item(x, sample) for x in states),
            *(_with_length(item(x, sample), length) for x in scanned),
            body=body,
            num_scan_inputs=num_scan_inputs,
            scan_input_directions=directions,
            region=region,
        )
        padded = [_with_length(y, longest) for y in results[len(states) :]]
        return Step([], results[: len(states)] + padded)

    return flow.repeat(region, batch, [], one_of_batch)[1]


def _states_and_scanned(
    inputs: Sequence[Tensor], count: int
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    te.require(0 < count <= len(inputs), f"num_scan_inputs must lie in 1..{len(inputs)}")
    return inputs[:-count], inputs[-count:]


def _with_axes(
    tensors: Sequence[Tensor], axes: Sequence[int], directions: Sequence[int]
) -> list[tuple[Tensor, int, int]]:
    for listed in (axes, directions):
        te.require(
            len(listed) in (0, len(tensors)), f"{list(listed)} must have {len(tensors)} items"
        )
    chosen = zip(
        tensors, axes or itertools.repeat(0), directions or itertools.repeat(0), strict=False
    )
    return [(x, resolve(axis, x.rank), backward) for x, axis, backward in chosen]


def _tensors(values: Sequence[Value]) -> list[Tensor]:
    tensors = [value for value in values if isinstance(value, Tensor)]
    te.require(len(tensors) == len(values), "only tensors can be scanned and stacked")
    return tensors


def _reversed(x: Tensor, axis: int) -> Tensor:
    return te.compute(x.shape, lambda *i: x[put(i, axis, x.shape[axis] - 1 - i[axis])])


def _moved(x: Tensor, source: int, destination: int) -> Tensor:
    order = [axis for axis in range(x.rank) if axis != source]
    order.insert(destination, source)
    return x if source == destination else transpose(x, perm=order)


def _with_length(x: Tensor, length: Dim) -> Tensor:
    """Cut short, or filled up with zeros, along the first axis."""
    shape = (length, *x.shape[1:])
    return te.compute(shape, lambda *i: te.where(i[0] < x.shape[0], x[i], 0))
