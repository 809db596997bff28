"""Each target as data: what schedules size their tiles from, and what compilers are told."""

from tensorkiln.codegen.targets.description import Instruction, MultiplyAdd, Target
from tensorkiln.codegen.targets.table import TARGETS, host_can_run, lacking, resolve, variants

__all__ = [
    "TARGETS",
    "Instruction",
    "MultiplyAdd",
    "Target",
    "host_can_run",
    "lacking",
    "resolve",
    "variants",
]
