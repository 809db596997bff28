"""Asking the C compiler to unroll the loops of register tiles.

When another hardware thread shares the core, counting and branching cost a tile up to a quarter of
its speed. Steps that are written out in the C make gcc spill sums; those that it unrolls do not.
"""

from __future__ import annotations

import dataclasses

from tensorkiln.loops.statements import Assign, Block, For, Statement
from tensorkiln.te import upper
from tensorkiln.te.expr import Var

_STEPS_AT_ONCE, _FEWEST_STEPS = 4, 16
_FEWEST_SUMS, _MOST_UPDATES = 6, 32


def unroll_tiles(block: Block) -> Block:
    def marked(statement: Statement) -> Statement:
        if isinstance(statement, For) and _is_tile(statement):
            return dataclasses.replace(statement, unroll=_STEPS_AT_ONCE)
        return statement.with_blocks(unroll_tiles)

    return tuple(map(marked, block))


def _is_tile(loop: For) -> bool:
    extent = loop.axis.extent
    # Under UBSan, gcc warns of a hint on a loop whose condition has arithmetic.
    if not isinstance(extent, int | Var) or upper(extent) < _FEWEST_STEPS:
        return False
    sums = (each.variable for each in loop.body if isinstance(each, Assign))
    updates = sum(each.lanes > 1 and each.dtype.is_float for each in sums)
    return _FEWEST_SUMS <= updates <= _MOST_UPDATES and not any(each.blocks for each in loop.body)
