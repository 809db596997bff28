"""Ordering statements so that a call which fails has not yet written to a state."""

from __future__ import annotations

from collections.abc import Collection

from tensorkiln.loops import statements as ir
from tensorkiln.te import Tensor


def write_after_checks(block: list[ir.Statement], tensors: Collection[Tensor]) -> set[Tensor]:
    """Move the block's checks ahead of the writes to these tensors.

    Returns those for which that is impossible, because a check depends on them.
    """
    early = _needed_by_checks(block) if tensors else set()
    needed = set(tensors).intersection(ir.tensors_written(early))
    deferred = set(tensors) - needed
    writers = (n for n, each in enumerate(block) if deferred & {*ir.tensors_written([each])})
    first = next(writers, len(block))
    block[first:] = sorted(block[first:], key=lambda statement: statement not in early)
    return needed


def _needed_by_checks(block: list[ir.Statement]) -> set[ir.Statement]:
    """The statements that can fail, and all that must stay ahead of those."""
    needed: set[ir.Statement] = set()
    later_reads: set[object] = set()
    later_writes: set[object] = set()
    for statement in reversed(block):
        inner = list(ir.statements([statement]))
        reads = {*ir.tensors_read([statement]), *ir.free_variables([statement])}
        writes: set[object] = {*ir.tensors_written([statement])}
        writes.update(each.variable for each in inner if isinstance(each, ir.Let | ir.Assign))
        # A size may become a stride of any later tensor, so its definition never moves down.
        is_root = isinstance(statement, ir.Let) or any(isinstance(x, ir.Check) for x in inner)
        if is_root or writes & later_reads or (reads | writes) & later_writes:
            needed.add(statement)
            later_reads |= reads
            later_writes |= writes
    return needed
