"""Doing the dot products of two rows of a register tile with one instruction.

`matrix_dot(a, b, c)` takes two rows of eight int8 in `a`, and two columns in `b`, and adds their
2x2 product to `c`. It replaces two dot products, with operands that are shuffled in registers, so
the weights lie just as they do for those.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from tensorkiln.dtypes import INT8, INT32
from tensorkiln.loops.sharing import share
from tensorkiln.loops.statements import Assign, Block, For, Let, Prefetch, Statement
from tensorkiln.loops.vectorize import lane, pack
from tensorkiln.te import Expr
from tensorkiln.te.expr import Apply, Var, is_op
from tensorkiln.te.traverse import replace

# Picks from two vectors of four words: their low and high halves, joined and interleaved.
_JOINED = (0, 1, 4, 5), (2, 3, 6, 7)
_INTERLEAVED = (0, 4, 1, 5), (2, 6, 3, 7)


def with_matrix_dots(block: Block) -> Block:
    result: list[Statement] = []
    for statement in block:
        if isinstance(statement, For) and (found := _paired(statement)):
            loop, pairs = found
            exchanges = [each for pair in pairs for each in _exchange(*pair)]
            again = [each for pair in pairs for each in _exchange(*pair)]
            result += [*exchanges, loop, *again]
        else:
            result.append(statement.with_blocks(with_matrix_dots))
    return tuple(result)


def _paired(loop: For) -> tuple[For, list[tuple[Var, Var]]] | None:
    """A tile's loops in matrix products, and the sums that hold 2x2 blocks while they run."""
    *before, last = loop.body or (None,)
    if isinstance(last, For) and all(isinstance(x, Let) and not x.mutable for x in before):
        inner = _paired(last)
        return inner and (dataclasses.replace(loop, body=(*before, inner[0])), inner[1])
    if (dots := _dots_of(loop.body)) is None:
        return None
    by_columns = defaultdict[tuple[Expr, ...], list[Var]](list)
    for total, steps in dots.items():
        by_columns[tuple(step.args[1] for step in steps)].append(total)
    groups = by_columns.values()
    pairs = [pair for group in groups for pair in zip(group[::2], group[1::2], strict=False)]
    if not pairs:
        return None
    # Row by row, so that a pair of rows is used up before the next is shuffled.
    pairs.sort(key=lambda pair: pair[0].serial)
    body: list[Statement] = [x for x in loop.body if isinstance(x, Prefetch)]
    for half in (0, 1):
        for upper, lower in pairs:
            above, below = (dots[total][0].args[0].args[0] for total in (upper, lower))
            rows = _shuffled(above, below, _JOINED[half])
            first, second = (step.args[1] for step in dots[upper][2 * half : 2 * half + 2])
            for total, picks in zip((upper, lower), _INTERLEAVED, strict=True):
                operands = rows, _shuffled(first, second, picks), total
                body.append(Assign(total, Apply("matrix_dot", operands, INT32, 4)))
    for odd in (group[-1] for group in groups if len(group) % 2):
        body += [Assign(odd, step) for step in dots[odd]]
    return dataclasses.replace(loop, body=tuple(share(body))), pairs


def _dots_of(body: Block) -> dict[Var, list[Expr]] | None:
    """The steps of each sum, if all do nothing but take the four parts of one row of int8."""
    values: dict[Expr, Expr] = {}
    dots = defaultdict[Var, list[Expr]](list)
    for statement in body:
        if isinstance(statement, Let) and not statement.mutable:
            values[statement.variable] = replace(statement.value, values)
        elif isinstance(statement, Assign) and is_op(statement.value, "dot"):
            dots[statement.variable].append(replace(statement.value, values))
        elif not isinstance(statement, Prefetch):
            return None
    return dots if all(_takes_a_row(*item) for item in dots.items()) else None


def _takes_a_row(total: Var, steps: Sequence[Expr]) -> bool:
    parts = [step.args[0] for step in steps]
    if not all(is_op(x, "part") and x.dtype is INT8 and x.lanes == 4 for x in parts):
        return False
    in_turn = [(x.args[0], x.args[1].lo) for x in parts] == [
        (parts[0].args[0], n) for n in range(4)
    ]
    return in_turn and all(step.args[2] is total for step in steps)


def _shuffled(a: Expr, b: Expr, picks: Sequence[int]) -> Expr:
    words = [x if x.dtype is INT32 else Apply("raw_bitcast", [x], INT32, 4) for x in (a, b)]
    return pack([lane(words[pick // 4], pick % 4) for pick in picks])


def _exchange(upper: Var, lower: Var) -> list[Statement]:
    """From two rows of four sums to two 2x2 blocks, and also back."""
    left, right = (_shuffled(upper, lower, picks) for picks in _JOINED)
    kept = Var("t", INT32, lanes=4)
    return [Let(kept, left), Assign(lower, right), Assign(upper, kept)]
