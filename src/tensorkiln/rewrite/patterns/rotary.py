"""Rotary position embedding"""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorkiln.graph.shape_rules import selected
from tensorkiln.rewrite.builder import Builder, Operand
from tensorkiln.rewrite.patterns.common import (
    FUSE,
    constant_of,
    fixed_size,
    require_single_precision,
    reshaped,
    shape_of,
    size_along,
    slice_bounds,
    sliced,
)
from tensorkiln.rewrite.rule import Example, pattern, require
from tensorkiln.rewrite.terms import Term, TermBuilder


def _parts(op: TermBuilder, x: Term, first: Term, second: Term) -> tuple[Term, Term]:
    left, right = op.Split(x, op.any(), axis=-1, attributes=op.any(), outputs=2)
    return (
        op.bind(first, op.either(sliced(op, x), left)),
        op.bind(second, op.either(sliced(op, x), right)),
    )


def _half_width(x: Operand, first: Operand, second: Operand, interleaved: bool) -> int:
    """Check that the parts are the two halves of the last axis, or its even and odd elements."""
    *leading, last = shape_of(x, 4)
    width = fixed_size(last, "the size of a head")
    half = width // 2
    wanted = (
        (range(0, width, 2), range(1, width, 2))
        if interleaved
        else (range(half), range(half, width))
    )
    for part, positions in zip((first, second), wanted, strict=True):
        require(width % 2 == 0 and part.shape == (*leading, half), "a part is not a half")
        if part.op_type == "Slice":
            bounds = slice_bounds(part)
            fits = list(bounds) == [3] and selected(width, *bounds[3]) == positions
            require(fits, "a part holds other elements")
        else:
            require(not interleaved, "a part holds other elements")
    return half


def _embedding(
    op: Builder, x: Operand, cos: Operand, sin: Operand, half: int, interleaved: bool
) -> Any:
    require_single_precision(x)
    batch, _, length, _ = shape_of(x)
    caches = []
    for table in (cos, sin):
        rank = len(shape_of(table))
        shape = (1,) * (4 - rank) + shape_of(table)
        require(rank <= 4 and shape[1] == 1, "the angles differ between heads")
        require(shape[3] == half, "the angles are broadcast along a head")
        cache = op.Squeeze(table, axes=[1]) if rank == 4 else table
        if rank < 3 or (shape[0], shape[2]) != (batch, length):
            sizes = op.Concat(size_along(op, x, 0), size_along(op, x, 2), [half], axis=0)
            cache = op.Expand(cache, sizes)
        caches.append(cache)
    return op.RotaryEmbedding(x, *caches, interleaved=interleaved or None)


def _repeats(table: Operand, depth: int = 8) -> bool:
    """Whether the two halves of the last axis are known to be equal."""
    shape, inputs = shape_of(table), table.inputs
    if not shape or not isinstance(shape[-1], int) or shape[-1] % 2 or not depth:
        return False
    if table.is_constant:
        first, second = np.split(constant_of(table), 2, axis=-1)
        return np.array_equal(first, second)
    last = len(shape) - 1
    match table.op_type:
        case "Concat":
            is_doubled = len(inputs) == 2 and inputs[0].value is inputs[1].value
            return is_doubled and table.argument("axis") in (-1, last)
        case "Mul":
            varying = [each for each in inputs if shape_of(each)[-1:] not in ((), (1,))]
            return all(_repeats(each, depth - 1) for each in varying)
        case "Cos" | "Sin" | "Cast" | "Reshape" | "Unsqueeze" | "Squeeze" | "Expand":
            keeps_rows = shape_of(inputs[0])[-1:] == shape[-1:]
        case "Gather":
            keeps_rows = table.argument("axis") not in (-1, len(shape_of(inputs[0])) - 1)
        case "Slice":
            keeps_rows = not {-1, last} & set(table.argument("axes") or (last,))
        case _:
            return False
    return keeps_rows and _repeats(inputs[0], depth - 1)


def _rotate_half_match(
    op: TermBuilder, x: Term, first: Term, second: Term, cos: Term, sin: Term
) -> Any:
    left, right = _parts(op, x, first, second)
    return x * cos + op.Concat(-right, left, axis=-1) * sin


def _rotate_half_example(
    op: Any, cut: int = 2, heads: int = 1, doubled: bool = True, split: bool = False
) -> Any:
    x, angles = op.input("batch", 2, 3, 4), op.input(1, heads, 3, 2)
    angles = op.Concat(angles, angles if doubled else -angles, axis=-1)
    if split:
        first, second = op.Split(x, axis=3, num_outputs=2, outputs=2)
    else:
        first, second = op.Slice(x, [0], [cut], [3]), op.Slice(x, [cut], [4], [3])
    return x * op.Cos(angles) + op.Concat(-second, first, axis=-1) * op.Sin(angles)


@pattern(
    _rotate_half_match,
    priority=FUSE,
    opset=23,
    example=Example(
        _rotate_half_example,
        variants=[{"split": True}],
        near_misses=[{"cut": 1}, {"heads": 2}, {"doubled": False}],
    ),
)
def rotary_embedding(
    op: Builder, x: Operand, first: Operand, second: Operand, cos: Operand, sin: Operand
) -> Any:
    """RotaryEmbedding from `x * cos + rotate_half(x) * sin`, if both halves get the same angles."""
    half = _half_width(x, first, second, interleaved=False)
    require(_repeats(cos) and _repeats(sin), "the two halves may have different angles")
    cos, sin = (op.Slice(table, [0], [half], [-1]) for table in (cos, sin))
    return _embedding(op, x, cos, sin, half, interleaved=False)


def _pairs_match(
    op: TermBuilder, x: Term, first: Term, second: Term, cos: Term, sin: Term, pairs: Term
) -> Term:
    left, right = _parts(op, x, first, second)
    rotated = left * cos - right * sin, right * cos + left * sin
    stacked = op.Concat(*(op.Unsqueeze(part, axes=[-1]) for part in rotated), axis=-1)
    return op.either(op.Concat(*rotated, axis=-1), reshaped(op, op.bind(pairs, stacked)))


def _pairs_example(op: Any, strided: bool = False, stacked: bool = False) -> Any:
    x, cos, sin = op.input(1, 2, 3, 4), op.weight(3, 2), op.weight(3, 2)
    bounds = [(0, 4, 2), (1, 4, 2)] if strided else [(0, 2, 1), (2, 4, 1)]
    first, second = (op.Slice(x, [start], [end], [3], [step]) for start, end, step in bounds)
    rotated = first * cos - second * sin, first * sin + second * cos
    if not stacked:
        return op.Concat(*rotated, axis=3)
    pairs = op.Concat(*(op.Unsqueeze(part, axes=[4]) for part in rotated), axis=4)
    return op.Reshape(pairs, [1, 2, 3, 4])


@pattern(
    _pairs_match,
    priority=FUSE,
    opset=23,
    example=Example(
        _pairs_example,
        variants=[{"strided": True, "stacked": True}],
        near_misses=[{"strided": True}, {"stacked": True}],
    ),
)
def rotary_pairs(
    op: Builder,
    x: Operand,
    first: Operand,
    second: Operand,
    cos: Operand,
    sin: Operand,
    pairs: Operand | None,
) -> Any:
    """RotaryEmbedding from the rotation of pairs, taken from the two halves or interleaved."""
    interleaved = pairs is not None
    return _embedding(op, x, cos, sin, _half_width(x, first, second, interleaved), interleaved)
