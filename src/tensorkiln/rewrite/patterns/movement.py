"""Chains of nodes that only move data"""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorkiln.graph import symbolic
from tensorkiln.graph.shape_rules import ENDLESS
from tensorkiln.graph.symbolic import Shape
from tensorkiln.rewrite.builder import Builder, Operand
from tensorkiln.rewrite.patterns.common import (
    TIDY,
    constant_of,
    reshaped,
    shape_of,
    slice_bounds,
    sliced,
)
from tensorkiln.rewrite.rule import Example, Mismatch, pattern, require

_LARGEST = 2**63 - 1
_EXPANDING = ("Add", "Sub", "Mul", "Div", "And", "Or", "Equal", "Less", "Greater", "Where")


@pattern(
    lambda op, x, inner, outer: op.Transpose(op.Transpose(x, perm=inner), perm=outer),
    priority=TIDY,
    shares=True,
    example=Example(
        lambda op, inner=(1, 0, 2), between=lambda op, x: x: op.Transpose(
            between(op, op.Transpose(op.input(2, 3, 4), perm=inner)), perm=(0, 2, 1)
        ),
        variants=[{"inner": None}, {"inner": (0, 2, 1)}],
        near_misses=[{"between": lambda op, x: op.Softmax(x)}],
    ),
)
def transpose_chain(op: Builder, x: Operand, inner: Any, outer: Any) -> Any:
    """Joins two Transposes."""
    reverse = range(len(inner or outer or shape_of(x)))[::-1]
    return op.Transpose(x, perm=[(inner or reverse)[axis] for axis in outer or reverse])


def _constant_target(source: Shape, shape: Shape) -> list[int]:
    """A target for Reshape, with 0 for a size that it copies and -1 for one that it works out."""
    target = [
        size if isinstance(size, int) and size else 0 if source[axis : axis + 1] == (size,) else -1
        for axis, size in enumerate(shape)
    ]
    # A copied size may be 0, and then no size can be inferred from -1.
    is_definite = -1 not in target or (target.count(-1) == 1 and 0 not in target)
    require(is_definite, "no constant describes the shape")
    return target


def _inserted_ones(short: Shape, long: Shape) -> list[int] | None:
    """The axes of size 1 that make one shape of the other, if there are such."""
    remaining, inserted = list(short), []
    for axis, size in enumerate(long):
        if remaining[:1] == [size]:
            del remaining[0]
        elif size == 1:
            inserted.append(axis)
        else:
            return None
    return None if remaining else inserted


@pattern(
    lambda op, x, y: op.bind(y, reshaped(op, reshaped(op, x))),
    priority=TIDY,
    shares=True,
    example=Example(
        lambda op, shape=(2, 3, 4), first=(-1, 4), second=(4, 6): op.Reshape(
            op.Reshape(op.input(*shape), first), second
        ),
        variants=[
            {"second": (0, 2, 2)},
            {"second": (2, 3, 4)},
            {"shape": ("n", "m", 4), "first": (0, 0, 2, 2), "second": (0, 0, 1, 4)},
            {"shape": ("n", "m", 4), "second": (2, -1)},
        ],
        near_misses=[{"shape": ("n", "m", 4), "first": (-1, 0, 2), "second": (0, 0, 2, 1)}],
    ),
)
def reshape_chain(op: Builder, x: Operand, y: Operand) -> Any:
    """Joins any two of Reshape, Flatten, Squeeze and Unsqueeze."""
    if x.shape is not None and y.shape is not None:
        if x.shape == y.shape:
            return x
        if axes := _inserted_ones(x.shape, y.shape):
            return op.Unsqueeze(x, axes=axes)
        if axes := _inserted_ones(y.shape, x.shape):
            return op.Squeeze(x, axes=axes)
    target = y.inputs[-1]
    if y.op_type == "Reshape" and target.is_constant and constant_of(target).all():
        return op.Reshape(x, target)
    return op.Reshape(x, _constant_target(shape_of(x), shape_of(y)))


def _computed_target_example(op: Any, axes: tuple[int, ...] = (0, 1)) -> Any:
    x = op.input("batch", "length", 8)
    return op.Reshape(x, op.Concat(op.Gather(op.Shape(x), axes), [2, 4], axis=0))


@pattern(
    lambda op, x, target, y: op.bind(y, op.Reshape(x, target, attributes=op.any())),
    priority=TIDY,
    example=Example(_computed_target_example, near_misses=[{"axes": (1, 0)}]),
)
def computed_target(op: Builder, x: Operand, target: Operand, y: Operand) -> Any:
    """Gives a Reshape a constant target where the graph computes one from shapes."""
    require(not target.is_constant, "the target is a constant already")
    return op.Reshape(x, _constant_target(shape_of(x), shape_of(y)))


@pattern(
    lambda op, x, inner, outer: op.bind(outer, sliced(op, op.bind(inner, sliced(op, x)))),
    priority=TIDY,
    shares=True,
    example=Example(
        lambda op, start=1, end=9, axis=0, step=1: op.Slice(
            op.Slice(op.input("n", 8), [1], [6], [1]), [start], [end], [axis], [step]
        ),
        variants=[{"axis": -1}, {"axis": 1, "end": 3, "step": 2}, {"start": -2}],
        near_misses=[{"axis": 1, "start": -2}, {"axis": 1, "start": 3, "end": 0, "step": -1}],
    ),
)
def slice_chain(op: Builder, x: Operand, inner: Operand, outer: Operand) -> Any:
    """Joins two Slices."""
    bounds = slice_bounds(inner)
    for axis, (start, end, step) in slice_bounds(outer).items():
        if axis in bounds:
            first, last, stride = bounds[axis]
            forward = min(first, last, stride, start, end, step) >= 0
            require(forward and max(first, start, stride, step) < ENDLESS, "it counts backwards")
            start, end, step = (
                first + start * stride,
                min(last, first + end * stride),
                stride * step,
            )
        bounds[axis] = start, min(end, _LARGEST), step
    starts, ends, steps = zip(*bounds.values(), strict=True)
    return op.Slice(x, starts, ends, list(bounds), None if set(steps) == {1} else steps)


def _concat_chain_example(op: Any, axis: int = 1) -> Any:
    inner = op.Concat(op.input(2, 2), op.input(2, 2), axis=axis)
    return op.Concat(inner, op.input(2 if axis else 4, 3), axis=1)


@pattern(
    lambda op, parts, axis: op.Concat(inputs=parts, axis=axis),
    priority=TIDY,
    example=Example(_concat_chain_example, variants=[{"axis": -1}], near_misses=[{"axis": 0}]),
)
def concat_chain(op: Builder, parts: list[Operand], axis: int) -> Any:
    """Joins Concats along one axis, and drops their empty inputs."""
    rank = len(shape_of(parts[0]))
    joined = []
    for part in parts:
        is_nested = part.op_type == "Concat" and part.argument("axis") % rank == axis % rank
        # The bound keeps a long chain from being copied once for each of its links.
        if is_nested and not part.is_shared and len(part.inputs) < 64:
            joined += part.inputs
        elif shape_of(part, rank)[axis] != 0:
            joined.append(part)
    changed = [part.value for part in joined] != [part.value for part in parts]
    require(joined and changed, "no input is empty or another Concat")
    return op.Concat(*joined, axis=axis)


def _rejoined_example(op: Any, order: int = 1, axis: int = 1, cut: int | None = None) -> Any:
    x = op.input(4, 4)
    parts = op.Split(x, [2, 2], axis=1, outputs=2)
    if cut is not None:
        parts = op.Slice(x, [0], [1], [1]), op.Slice(x, [cut], [cut + 3], [1])
    return op.Relu(op.Concat(*parts[::order], axis=axis))


@pattern(
    lambda op, parts, axis, y: op.bind(y, op.Concat(inputs=parts, axis=axis)),
    priority=TIDY,
    example=Example(
        _rejoined_example,
        variants=[{"cut": 1}],
        near_misses=[{"order": -1}, {"axis": 0}, {"cut": 0}, {"cut": 1, "order": -1}],
    ),
)
def rejoined(op: Builder, parts: list[Operand], axis: int, y: Operand) -> Any:
    """Removes a Concat that undoes a Split or a row of Slices."""
    kind = parts[0].op_type
    require(kind in ("Split", "Slice"), "the parts are not cut from one tensor")
    whole = parts[0].inputs[0]
    require(shape_of(whole) == shape_of(y), "the parts do not add up to the whole")
    if kind == "Split":
        split = parts[0].value.producer()
        in_order = split and list(split.outputs) == [part.value for part in parts]
        require(in_order, "the parts are in another order")
        return whole
    axis %= len(shape_of(y))
    offset: symbolic.Dim | None = 0
    for part in parts:
        require(part.op_type == kind and part.inputs[0].value is whole.value, "a part is foreign")
        bounds = slice_bounds(part)
        follows = list(bounds) == [axis] and bounds[axis][::2] == (offset, 1)
        require(follows, "a part does not start where the last one ends")
        offset = symbolic.add(offset, shape_of(part)[axis])
    return whole


@pattern(
    lambda op, x, inner, outer: op.Expand(op.Expand(x, inner), outer),
    priority=TIDY,
    shares=True,
    example=Example(
        lambda op, outer=lambda op: [2, 1, 1]: op.Expand(
            op.Expand(op.input(3, 1), [1, 4]), outer(op)
        ),
        near_misses=[{"outer": lambda op: op.Shape(op.input("n", 1, 1))}],
    ),
)
def expand_chain(op: Builder, x: Operand, inner: Operand, outer: Operand) -> Any:
    """Joins two Expands to constant shapes."""
    return op.Expand(
        x, np.broadcast_shapes(*(tuple(constant_of(each).flat) for each in (inner, outer)))
    )


@pattern(
    lambda op, operands, y: op.bind(
        y, op.either(*(op.call(op_type, inputs=operands) for op_type in _EXPANDING))
    ),
    when=lambda operands: any(operand.op_type == "Expand" for operand in operands),
    priority=TIDY,
    example=Example(
        lambda op, rows=2, by="Add", order=1: op.call(
            by, *(op.Expand(op.input(3), [2, 3]), op.input(rows, 3))[::order]
        ),
        variants=[{"order": -1}, {"by": "Sub"}, {"by": "Sub", "order": -1}, {"by": "Less"}],
        near_misses=[{"rows": 1}],
    ),
)
def implied_expand(op: Builder, operands: list[Operand], y: Operand) -> Any:
    """Removes an Expand that the broadcasting of the next operator would do anyway."""
    for position, operand in enumerate(operands):
        if operand.op_type == "Expand":
            narrowed = [*operands[:position], operand.inputs[0], *operands[position + 1 :]]
            if symbolic.broadcast_shapes(*map(shape_of, narrowed)) == shape_of(y):
                return op.call(y.op_type or "", *narrowed)
    raise Mismatch("no operand is expanded in vain")
