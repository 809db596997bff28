"""From a group of nests to a finished kernel."""

from __future__ import annotations

import dataclasses

from tensorkiln.codegen.schedules import parallel
from tensorkiln.codegen.schedules.access import operations
from tensorkiln.codegen.schedules.constants import packed
from tensorkiln.codegen.schedules.groups import Group, Writer
from tensorkiln.codegen.schedules.machine import Machine
from tensorkiln.codegen.schedules.products import as_contraction
from tensorkiln.codegen.schedules.reuse import Kernels
from tensorkiln.codegen.schedules.unrolling import unroll_tiles
from tensorkiln.loops import Builder, tiles
from tensorkiln.loops.matrix_dots import with_matrix_dots
from tensorkiln.loops.sharing import hoist_indices, without_dead_code
from tensorkiln.loops.statements import (
    Call,
    Kernel,
    Nest,
    map_expressions,
    tensors_used,
)
from tensorkiln.te.tensor import points

_WORTH_A_MODE_SWITCH = 4096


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
    if machine.target.multiplies_matrices:
        kernel = kernel.with_blocks(with_matrix_dots)
    unroll = machine.target.core.unrolled
    return kernel.with_blocks(
        lambda body: unroll_tiles(hoist_indices(without_dead_code(body)), unroll)
    )


def plain(kernel: Kernel) -> Call:
    """Loops just as they were written. Any kernel is right under this schedule."""
    body = tiles.expand_block(map_expressions(kernel.body, packed))
    kernel = dataclasses.replace(kernel, body=without_dead_code(body))
    return Call(kernel, {buffer: buffer for buffer in kernel.buffers}, kernel.nodes)
