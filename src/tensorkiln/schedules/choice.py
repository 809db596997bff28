"""Which schedule a kernel gets."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from tensorkiln import te
from tensorkiln.loops import Builder, tiles
from tensorkiln.loops.sharing import hoist_indices
from tensorkiln.loops.statements import Kernel, Nest, map_expressions
from tensorkiln.schedules import contraction, parallel, rows, vectors
from tensorkiln.schedules.access import operations, points
from tensorkiln.schedules.constants import pack_constants, packed
from tensorkiln.schedules.machine import Machine
from tensorkiln.te import Tensor

LONGEST_GROUP = 12


@dataclass(frozen=True)
class Group:
    """Neighbouring nests that make one kernel, and the schedule that writes it.

    `write` is told which buffers no other kernel uses, and returns the schedule's name.
    """

    nests: Sequence[Nest]
    write: Callable[[Builder, Collection[Tensor]], str] | None = None


def leading_group(nests: Sequence[Nest], machine: Machine) -> Group:
    """The longest run at the start of `nests` that some schedule takes as a whole."""
    nests = list(itertools.takewhile(lambda nest: nest.schedule is None, nests)) or nests[:1]
    if not machine.plain and nests[0].schedule is None:
        for recognize in (_borders, _row_stages):
            if group := recognize(nests, machine):
                return group
    return Group(nests[:1])


def _borders(nests: Sequence[Nest], machine: Machine) -> Group | None:
    run: list[Nest] = []
    for nest in nests:
        if nest.value.reads_memory or nest.target.tensor is not nests[0].target.tensor:
            break
        run.append(nest)

    def write(code: Builder, private: Collection[Tensor]) -> str:
        for nest in run:
            vectors.emit(code, nest, machine)
        return "fill"

    return Group(run, write) if run else None


def _row_stages(nests: Sequence[Nest], machine: Machine) -> Group | None:
    first = nests[0]
    if len(first.reductions) != 1 or points(first.reductions[0].axes) < 2 * machine.lanes:
        return None
    count, best = te.product(axis.extent for axis in first.axes), None
    for length in range(1, len(nests) + 1):
        if contraction.recognize(nests[length - 1], machine):
            break
        if (found := rows.recognize(nests[:length], count)) is None:
            break
        best = found
    if best is None or len(best.stages) < 2 or not vectors.reduces_along_memory(first):
        return None
    stages = best
    return Group(
        nests[: len(stages.stages)], lambda code, private: rows.emit(code, stages, private, machine)
    )


def schedule(group: Group, private: Collection[Tensor], machine: Machine) -> Kernel:
    code = Builder()
    if group.write is None:
        name = emit_nest(code, group.nests[0], machine)
    else:
        name = group.write(code, private)
    nodes = dict.fromkeys(node for nest in group.nests for node in nest.nodes)
    work = sum(map(operations, group.nests))
    kernel = Kernel(code.block, name, tuple(nodes), work)
    kernel = parallel.divide(kernel, machine.threads, sum(points(x.axes) for x in group.nests))
    return kernel.with_blocks(hoist_indices)


def emit_nest(code: Builder, nest: Nest, machine: Machine) -> str:
    if machine.plain:
        code.add(*plain(Kernel((nest,), "plain")).body)
        return "plain"
    if nest.schedule is not None:
        nest.schedule(code, pack_constants(nest), machine)
        return "custom"
    nest = vectors.in_memory_order(nest)
    if product := contraction.recognize(nest, machine):
        return contraction.emit(code, product, machine)
    return vectors.emit(code, nest, machine)


def plain(kernel: Kernel) -> Kernel:
    """Loops just as they were written. Any kernel is right under this schedule."""
    body = tiles.expand_block(map_expressions(kernel.body, packed))
    return dataclasses.replace(kernel, body=body)
