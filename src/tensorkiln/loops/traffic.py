"""How much of its buffers a kernel can reach."""

from __future__ import annotations

from collections import Counter

from tensorkiln import te
from tensorkiln.loops.buffers import Scratch
from tensorkiln.loops.statements import Block, For, Forever, Kernel, Prefetch
from tensorkiln.te import Tensor
from tensorkiln.te.expr import Load, is_op
from tensorkiln.te.traverse import walk

_ENDLESS = 1 << 62


def bytes_touched(kernel: Kernel) -> int:
    """Each buffer but scratch, at most once. A border, or some rows of a table, count as less."""
    accesses = Counter[Tensor]()

    def visit(block: Block, times: int) -> None:
        for statement in block:
            if isinstance(statement, Prefetch):
                continue
            for node in walk(*(each for each in statement.expressions if each.reads_memory)):
                if isinstance(node, Load):
                    accesses[node.tensor] += times
                elif is_op(node, "load") and isinstance(first := node.args[0], Load):
                    accesses[first.tensor] += times * (node.lanes - 1)
            turns = te.upper(statement.axis.extent) if isinstance(statement, For) else 1
            for inner in statement.blocks:
                visit(inner, _ENDLESS if isinstance(statement, Forever) else times * max(turns, 0))

    visit(kernel.body, 1 if kernel.part is None else te.upper(kernel.part.extent))
    return sum(
        min(count, buffer.capacity) * buffer.dtype.size
        for buffer, count in accesses.items()
        if not isinstance(buffer, Scratch)
    )
