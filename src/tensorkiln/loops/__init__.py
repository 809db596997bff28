"""The loop IR: how something is computed."""

from tensorkiln.loops.builder import Builder, Procedure

__all__ = ["Builder", "Procedure"]
