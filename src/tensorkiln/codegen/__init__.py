"""From a program to C: targets, planning, schedules and the printer."""
