"""Schedules: pure functions from nests and a target to loops. Each recognises a structure."""

from tensorkiln.schedules.choices import Choices
from tensorkiln.schedules.groups import LONGEST_GROUP, alone, leading_group
from tensorkiln.schedules.kernel import plain, schedule
from tensorkiln.schedules.machine import Machine

__all__ = ["LONGEST_GROUP", "Choices", "Machine", "alone", "leading_group", "plain", "schedule"]
