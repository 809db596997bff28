"""A compiled model, built into a package that its users need no C compiler for."""

from tensorkiln.tools.package.destinations import Destination
from tensorkiln.tools.package.packages import Package

__all__ = ["Destination", "Package"]
