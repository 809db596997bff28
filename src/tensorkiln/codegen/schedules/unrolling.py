"""Unrolling the loops of register tiles.

A loop becomes an outer one and a short inner one, which the C compiler is asked to unroll whole.
That keeps the C short, and gcc allocates registers far better than when it unrolls in part.
"""

from __future__ import annotations

from collections.abc import Iterator

from tensorkiln import te
from tensorkiln.loops.buffers import ALIGNMENT
from tensorkiln.loops.sharing import without_dead_code
from tensorkiln.loops.statements import Assign, Block, For, Let, Prefetch, Statement
from tensorkiln.te import Axis, Expr, index
from tensorkiln.te.expr import Load, is_op
from tensorkiln.te.traverse import substitute

_STEPS = ("multiply_add", "accumulate", "accumulate_pairs", "accumulate_short_dot")
_FEWEST_STEPS, _FEWEST_SUMS = 16, 6
# Over more steps of integers, clang spills.
_MOST_STEPS, _MOST_INTEGER_STEPS = 8, 4
# Unrolling the tile of a tail would only lengthen the build.
_LEAST_SHARE = 0.1


def unroll_tiles(block: Block, wanted: int) -> Block:
    """Put about `wanted` multiply-adds in each pass of the loops that matter."""
    work = dict(_tile_work(block, 1))
    least = sum(work.values()) * _LEAST_SHARE

    def visit(inner: Block) -> Block:
        return tuple(new for old in inner for new in changed(old))

    def changed(statement: Statement) -> Block:
        if isinstance(statement, For) and work.get(statement, -1) >= least:
            sums = _sums(statement)
            most = _MOST_STEPS if sums[0].dtype.is_float else _MOST_INTEGER_STEPS
            return _unrolled(statement, min(wanted // len(sums), most))
        return (statement.with_blocks(visit),)

    return visit(block) if wanted else block


def _unrolled(loop: For, most: int) -> Block:
    axis = loop.axis
    divisors = (n for n in range(most, 1, -1) if index.exact_quotient(axis.extent, n) is not None)
    if (factor := next(divisors, most)) < 2:
        return (loop,)
    outer, inner = Axis(axis.name, axis.extent // factor), Axis("step", factor)
    hints = [each for each in loop.body if _stays_in_a_line(each, axis, factor)]
    steps = (Let(axis, outer * factor + inner), *(x for x in loop.body if x not in hints))
    first = [x.with_expressions(lambda y: substitute(y, {axis: outer * factor})) for x in hints]
    loops = [For(outer, (*first, For(inner, steps, unroll=factor)))]
    if (left := Axis(axis.name, axis.extent % factor)).extent != 0:
        position = Let(axis, outer.extent * factor + left)
        loops.append(For(left, without_dead_code((position, *steps[1:]))))
    return tuple(loops)


def _stays_in_a_line(statement: Statement, axis: Axis, factor: int) -> bool:
    """Whether it is a hint that serves `factor` steps."""
    if not isinstance(statement, Prefetch) or not isinstance(statement.element, Load):
        return False
    stride = index.stride(statement.element.args[0] + statement.ahead, axis)
    return (
        stride is not None and te.upper(stride) * factor * statement.element.dtype.size <= ALIGNMENT
    )


def _tile_work(block: Block, times: int) -> Iterator[tuple[Statement, int]]:
    """The innermost loop of each register tile, and the multiply-adds that it runs in all."""
    for statement in block:
        count = times * (te.upper(statement.axis.extent) if isinstance(statement, For) else 1)
        if isinstance(statement, For) and _is_tile(statement):
            yield statement, count * len(_sums(statement))
        # What stands in an `else` is a remedy for rare data.
        for inner in statement.blocks[:1]:
            yield from _tile_work(inner, count)


def _sums(loop: For) -> list[Expr]:
    values = (each.value for each in loop.body if isinstance(each, Assign))
    return [each for each in values if each.lanes > 1 and is_op(each, *_STEPS)]


def _is_tile(loop: For) -> bool:
    is_innermost = not any(each.blocks for each in loop.body)
    is_long = te.upper(loop.axis.extent) >= _FEWEST_STEPS
    return is_innermost and is_long and len(_sums(loop)) >= _FEWEST_SUMS
