"""From a graph to a program of nests."""

from tensorkiln.lower.bindings import Bindings
from tensorkiln.lower.model import lower

__all__ = ["Bindings", "lower"]
