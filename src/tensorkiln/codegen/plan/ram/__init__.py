"""Needing less RAM, by rearranging nests that are laid out but not yet scheduled.

Nothing here looks at element types or at what a nest computes: only at where it reads and writes.
"""

from __future__ import annotations

import dataclasses

from tensorkiln.codegen.plan.ram.layers import layers_of
from tensorkiln.codegen.plan.ram.loop import write_chain
from tensorkiln.codegen.plan.ram.ordering import for_least_peak
from tensorkiln.codegen.plan.ram.partition import IN_PLACE, IN_STRIPS, Effort, partition
from tensorkiln.loops.program import Program
from tensorkiln.loops.statements import Statement
from tensorkiln.te import Tensor

__all__ = ["IN_PLACE", "IN_STRIPS", "Effort", "save_ram"]


def save_ram(program: Program, effort: Effort, enough: int = 0) -> Program:
    """The program with a lower peak. Nothing is spent on getting it below `enough` bytes."""
    body: list[Statement] = []
    overlaps: dict[tuple[Tensor, Tensor], int] = {}
    for part in partition(for_least_peak(layers_of(program.body)), effort, enough):
        if isinstance(part, tuple):
            body += part
        else:
            body.append(write_chain(part))
            overlaps.update(part.overlaps.items())
    return dataclasses.replace(program, body=tuple(body), overlaps=overlaps)
