"""From a group of nests to a finished kernel."""

from __future__ import annotations

from tensorkiln.codegen.schedules import parallel
from tensorkiln.codegen.schedules.access import operations
from tensorkiln.codegen.schedules.constants import packed
from tensorkiln.codegen.schedules.groups import Group
from tensorkiln.codegen.schedules.machine import Machine
from tensorkiln.codegen.schedules.products import as_contraction
from tensorkiln.codegen.schedules.unrolling import unroll_tiles
from tensorkiln.loops import Builder, tiles
from tensorkiln.loops.sharing import hoist_indices
from tensorkiln.loops.statements import Kernel, map_expressions
from tensorkiln.te.tensor import points

_WORTH_A_MODE_SWITCH = 4096


def schedule(group: Group, machine: Machine) -> Kernel:
    code = Builder()
    name = group.write(code)
    nodes = dict.fromkeys(node for nest in group.nests for node in nest.nodes)
    work = sum(map(operations, group.nests))
    products = map(as_contraction, group.nests)
    heavy = work >= _WORTH_A_MODE_SWITCH and any(x and not x.is_integer for x in products)
    exposed = any(nest.exposure for nest in group.nests)
    flush = heavy and machine.lanes > 1 and not machine.exact and not exposed
    kernel = Kernel(
        code.block, name, tuple(nodes), work, flushes_denormals=flush, strips=group.nests[0].strips
    )
    kernel = parallel.divide(kernel, machine.threads, sum(points(x.axes) for x in group.nests))
    kernel = kernel.with_blocks(hoist_indices)
    return kernel.with_blocks(unroll_tiles) if machine.target.shares_cores else kernel


def plain(kernel: Kernel) -> Kernel:
    """Loops just as they were written. Any kernel is right under this schedule."""
    return kernel.with_blocks(lambda body: tiles.expand_block(map_expressions(body, packed)))
