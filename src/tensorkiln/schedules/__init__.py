"""Schedules: pure functions from nests and a target to loops. Each recognises a structure."""

from tensorkiln.schedules.choice import Group, leading_group, plain, schedule
from tensorkiln.schedules.machine import Machine

__all__ = ["Group", "Machine", "leading_group", "plain", "schedule"]
