"""Dividing a kernel's parallel loops among threads.

Each element is still computed by the same instructions, so the result does not depend on how
many threads there are.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from contextlib import contextmanager

from tensorkiln import te
from tensorkiln.loops import Builder
from tensorkiln.loops import statements as ir
from tensorkiln.te import Axis, Dim
from tensorkiln.te.traverse import substitute

# Handing work to a waiting thread takes about as long as this many operations.
_LEAST_WORK = 400_000
_OPERATIONS_PER_ELEMENT_MOVED = 8
_EVEN_ENOUGH = 0.93


@contextmanager
def in_order(code: Builder) -> Iterator[None]:
    """For stages that must follow one another: none of the loops inside is parallel."""
    with code.collecting() as stages:
        yield
    code.add(*_serial(tuple(stages)))


def _serial(block: ir.Block) -> ir.Block:
    cleared = (
        dataclasses.replace(s, parallel=False) if isinstance(s, ir.For) else s for s in block
    )
    return tuple(statement.with_blocks(_serial) for statement in cleared)


def share_of(total: Dim, part: Dim, parts: Dim) -> tuple[Dim, Dim]:
    """The start and the length of one of several nearly equal parts."""
    start = te.as_dim(total * part // parts)
    length = te.as_index(total * (part + 1) // parts - start)
    return start, te.as_dim(te.clamp(length, 0, -(-te.upper(total) // te.lower(parts))))


def divide(kernel: ir.Kernel, threads: int, elements: int) -> ir.Kernel:
    """The kernel as one of `threads` parts, unless it is too small for that to pay."""
    work = kernel.operations + _OPERATIONS_PER_ELEMENT_MOVED * elements
    if threads == 1 or work < _LEAST_WORK or not _is_divisible(kernel.body):
        return kernel
    part = Axis("part", threads)
    return dataclasses.replace(kernel, body=_divided(kernel.body, part, threads), part=part)


def _is_divisible(block: ir.Block) -> bool:
    def divisible(statement: ir.Statement) -> bool:
        if isinstance(statement, ir.If):
            return all(map(_is_divisible, statement.blocks))
        return isinstance(statement, ir.For) and statement.parallel

    return all(map(divisible, block))


def _evenness(block: ir.Block, threads: int) -> float:
    """The share of the threads that the best division of the block's first loop keeps busy."""
    loop = next((each for each in block if isinstance(each, ir.For)), None)
    if loop is None or not _is_divisible(block):
        return 0
    return max(_own_evenness(loop, threads), _evenness(loop.body, threads))


def _own_evenness(loop: ir.For, threads: int) -> float:
    # A varying extent is judged at the middle of its range.
    count = max((te.lower(loop.axis.extent) + te.upper(loop.axis.extent)) // 2, 1)
    busy = count / (-(-count // threads) * threads)
    return busy if isinstance(loop.axis.extent, int) else busy * 0.9


def _divided(block: ir.Block, part: Axis, threads: int) -> ir.Block:
    def divided(statement: ir.Statement) -> ir.Statement:
        if isinstance(statement, ir.For):
            own = _own_evenness(statement, threads)
            if own >= min(_EVEN_ENOUGH, _evenness(statement.body, threads)):
                start, length = share_of(statement.axis.extent, part, threads)
                axis = Axis(statement.axis.name, length)
                return ir.For(axis, _rebound(statement.body, {statement.axis: start + axis}))
        return statement.with_blocks(lambda inner: _divided(inner, part, threads))

    return tuple(map(divided, block))


def _rebound(block: ir.Block, values: dict[Axis, Dim]) -> ir.Block:
    """Substitute in a block, the extents of its loops included."""
    result: list[ir.Statement] = []
    for statement in block:
        inner = values
        if isinstance(statement, ir.For):
            old = statement.axis
            if not te.as_index(old.extent).free.isdisjoint(values):
                new = Axis(old.name, substitute(te.as_index(old.extent), values))
                statement, inner = dataclasses.replace(statement, axis=new), {**values, old: new}
        changed = statement.with_expressions(lambda expr: substitute(expr, values))
        result.append(changed.with_blocks(functools.partial(_rebound, values=inner)))
    return tuple(result)
