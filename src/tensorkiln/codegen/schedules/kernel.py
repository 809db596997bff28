"""From a group of nests to a finished kernel."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from tensorkiln.codegen.schedules import parallel
from tensorkiln.codegen.schedules.access import operations
from tensorkiln.codegen.schedules.constants import packed
from tensorkiln.codegen.schedules.groups import Group, Writer
from tensorkiln.codegen.schedules.machine import Machine
from tensorkiln.codegen.schedules.products import as_contraction
from tensorkiln.codegen.schedules.reuse import Kernels
from tensorkiln.loops import Builder, tiles
from tensorkiln.loops.sharing import hoist_indices, without_dead_code
from tensorkiln.loops.statements import (
    Assign,
    Block,
    Call,
    For,
    Kernel,
    Nest,
    Statement,
    map_expressions,
    tensors_used,
)
from tensorkiln.te import upper
from tensorkiln.te.expr import Var
from tensorkiln.te.tensor import points

_WORTH_A_MODE_SWITCH = 4096
_FEWEST_STEPS, _FEWEST_SUMS, _MOST_STEPS = 16, 6, 4
# Unrolling the tile of a tail would only lengthen the build.
_LEAST_SHARE_UNROLLED = 0.1


def schedule(group: Group, machine: Machine, known: Kernels) -> Call:
    """The call of a kernel for the group, which is a new one only if none of `known` serves."""

    def new(nests: list[Nest]) -> Kernel:
        found = group.recognizer(nests, lambda _: group.private, machine)
        assert found is not None and found[0] == len(nests)
        return _finished(nests, found[1], machine)

    private = tuple(tensor in group.private for tensor in tensors_used(group.nests))
    kernel, buffers = known.get(group.nests, (group.recognizer, private), new)
    nodes = dict.fromkeys(node for nest in group.nests for node in nest.nodes)
    return Call(kernel, buffers, tuple(nodes), group.nests[0].strips)


def _finished(nests: list[Nest], write: Writer, machine: Machine) -> Kernel:
    code = Builder()
    written = write(code)
    work = sum(map(operations, nests))
    products = map(as_contraction, nests)
    heavy = work >= _WORTH_A_MODE_SWITCH and any(x and not x.is_integer for x in products)
    may_flush = machine.lanes > 1 and not machine.exact and not any(x.exposure for x in nests)
    kernel = Kernel(code.block, written, operations=work, flushes_denormals=heavy and may_flush)
    kernel = parallel.divide(kernel, machine.threads, sum(points(x.axes) for x in nests))
    unroll = machine.target.core.unrolled
    return kernel.with_blocks(
        lambda body: _unroll_tiles(hoist_indices(without_dead_code(body)), unroll)
    )


def _unroll_tiles(block: Block, wanted: int) -> Block:
    """Ask the C compiler for `wanted` multiply-adds in each pass of the loops that matter.

    Steps that are written out in the C make gcc spill sums. Those that it unrolls do not.
    """
    work = dict(_tile_work(block, 1))
    least = sum(work.values()) * _LEAST_SHARE_UNROLLED

    def marked(statement: Statement) -> Statement:
        if isinstance(statement, For) and statement in work and work[statement] >= least:
            return dataclasses.replace(
                statement, unroll=min(wanted // _sums(statement), _MOST_STEPS)
            )
        return statement.with_blocks(lambda inner: tuple(map(marked, inner)))

    return tuple(map(marked, block)) if wanted else block


def _tile_work(block: Block, times: int) -> Iterator[tuple[Statement, int]]:
    """The innermost loop of each register tile, and the multiply-adds that it runs in all."""
    for statement in block:
        count = times * (upper(statement.axis.extent) if isinstance(statement, For) else 1)
        if isinstance(statement, For) and _is_tile(statement):
            yield statement, count * _sums(statement)
        # What stands in an `else` is a remedy for rare data.
        for inner in statement.blocks[:1]:
            yield from _tile_work(inner, count)


def _sums(loop: For) -> int:
    sums = (each.variable for each in loop.body if isinstance(each, Assign))
    return sum(each.lanes > 1 and each.dtype.is_float for each in sums)


def _is_tile(loop: For) -> bool:
    extent = loop.axis.extent
    # Under UBSan, gcc warns of a hint on a loop whose condition has arithmetic.
    if not isinstance(extent, int | Var) or upper(extent) < _FEWEST_STEPS:
        return False
    return _sums(loop) >= _FEWEST_SUMS and not any(each.blocks for each in loop.body)


def plain(kernel: Kernel) -> Call:
    """Loops just as they were written. Any kernel is right under this schedule."""
    body = tiles.expand_block(map_expressions(kernel.body, packed))
    kernel = dataclasses.replace(kernel, body=without_dead_code(body))
    return Call(kernel, {buffer: buffer for buffer in kernel.buffers}, kernel.nodes)
