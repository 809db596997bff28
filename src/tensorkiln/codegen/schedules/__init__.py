"""Schedules: pure functions from nests and a target to loops. Each recognises a structure."""

from tensorkiln.codegen.schedules.choices import Choices
from tensorkiln.codegen.schedules.groups import LONGEST_GROUP, alone, leading_group
from tensorkiln.codegen.schedules.kernel import plain, schedule
from tensorkiln.codegen.schedules.machine import Machine

__all__ = ["LONGEST_GROUP", "Choices", "Machine", "alone", "leading_group", "plain", "schedule"]
