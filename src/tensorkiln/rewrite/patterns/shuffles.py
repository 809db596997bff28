"""Shuffles of channels and pixels"""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorkiln.graph.symbolic import multiply
from tensorkiln.rewrite.builder import Builder, Operand
from tensorkiln.rewrite.patterns.common import FUSE, fixed_size, reshaped, shape_of
from tensorkiln.rewrite.rule import Example, pattern, require
from tensorkiln.rewrite.terms import Term, TermBuilder

_BLOCKS_FIRST, _CHANNELS_FIRST = (0, 3, 4, 1, 5, 2), (0, 1, 4, 2, 5, 3)
_GATHERING = (0, 3, 5, 1, 2, 4)


def _shuffled(op: TermBuilder, x: Term, split: Term, perm: Term) -> Term:
    """Axes are split, reordered and joined. The driver checks the shape that they join to."""
    return reshaped(op, op.Transpose(op.bind(split, reshaped(op, x)), perm=perm))


def _example(shape: Any, split: Any, perm: Any, joined: Any, **others: Any) -> Example:
    def build(op: Any, split: Any = split, perm: Any = perm, joined: Any = joined) -> Any:
        return op.Reshape(op.Transpose(op.Reshape(op.input(*shape), split), perm=perm), joined)

    return Example(build, **others)


@pattern(
    _shuffled,
    priority=FUSE,
    opset=11,
    example=_example(
        ("n", 8, 3, 3),
        (-1, 2, 2, 2, 3, 3),
        _CHANNELS_FIRST,
        (-1, 2, 6, 6),
        variants=[{"perm": _BLOCKS_FIRST}],
        near_misses=[
            {"perm": (0, 1, 4, 3, 5, 2)},
            {"split": (-1, 2, 1, 4, 3, 3)},
            {"joined": (-1, 2, 3, 12)},
        ],
    ),
)
def depth_to_space(op: Builder, x: Operand, split: Operand, perm: Any) -> Any:
    """DepthToSpace, in either mode, from Reshape, Transpose and Reshape."""
    require(perm in (_BLOCKS_FIRST, _CHANNELS_FIRST), "the axes are in another order")
    shape, parts = shape_of(x, 4), shape_of(split, 6)
    rows, columns = parts[perm[3]], parts[perm[5]]
    only_channels = (parts[0], *parts[4:]) == (shape[0], *shape[2:])
    require(only_channels and rows == columns, "the channels are not split into square blocks")
    mode = "DCR" if perm == _BLOCKS_FIRST else "CRD"
    return op.DepthToSpace(x, blocksize=fixed_size(rows, "the block's size"), mode=mode)


@pattern(
    _shuffled,
    priority=FUSE,
    example=_example(
        ("n", 2, 4, 6),
        (-1, 2, 2, 2, 3, 2),
        _GATHERING,
        (-1, 8, 2, 3),
        near_misses=[{"perm": (0, 1, 3, 5, 2, 4)}, {"split": (-1, 2, 3, 2, 2, 2)}],
    ),
)
def space_to_depth(op: Builder, x: Operand, split: Operand, perm: Any) -> Any:
    """SpaceToDepth from Reshape, Transpose and Reshape."""
    require(perm == _GATHERING, "the axes are in another order")
    batch, channels, height, rows, width, columns = shape_of(split, 6)
    whole = batch, channels, multiply(height, rows), multiply(width, columns)
    require(x.shape == whole and rows == columns, "the image is not split into square blocks")
    return op.SpaceToDepth(x, blocksize=fixed_size(rows, "the block's size"))


@pattern(
    _shuffled,
    priority=FUSE,
    when_compiling=False,
    example=_example(
        ("n", 6, 2, 2),
        (-1, 2, 3, 2, 2),
        (0, 2, 1, 3, 4),
        (-1, 6, 2, 2),
        variants=[{"split": (-1, 3, 2, 4), "perm": (0, 2, 1, 3)}],
        near_misses=[
            {"perm": (0, 2, 1, 4, 3)},
            {"split": (-1, 2, 2, 3, 2)},
            {"joined": (-1, 3, 4, 2)},
        ],
    ),
)
def channel_shuffle(op: Builder, x: Operand, split: Operand, perm: Any) -> Any:
    """One Gather of channels from the Reshape, Transpose and Reshape that interleave groups."""
    shape, parts = shape_of(x), shape_of(split)
    require(perm == (0, 2, 1, *range(3, len(parts))), "the axes are in another order")
    groups, members = (fixed_size(size, "the number of channels") for size in parts[1:3])
    require(shape[:2] == (parts[0], groups * members), "more than the channels are split")
    return op.Gather(x, np.arange(groups * members).reshape(groups, members).T.ravel(), axis=1)
