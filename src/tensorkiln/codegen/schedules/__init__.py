"""Schedules: pure functions from nests and a target to loops. Each recognises a structure."""

from tensorkiln.codegen.schedules.choices import Choices
from tensorkiln.codegen.schedules.groups import LONGEST_GROUP, Group, alone, leading_group
from tensorkiln.codegen.schedules.kernel import plain, schedule
from tensorkiln.codegen.schedules.machine import Machine
from tensorkiln.codegen.schedules.reuse import Kernels

__all__ = [
    "LONGEST_GROUP",
    "Choices",
    "Group",
    "Kernels",
    "Machine",
    "alone",
    "leading_group",
    "plain",
    "schedule",
]
