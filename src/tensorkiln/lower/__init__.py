"""From a graph to a program of nests."""

from tensorkiln.lower.bindings import Bindings
from tensorkiln.lower.functions import inlined_operators, is_supported
from tensorkiln.lower.model import lower

__all__ = ["Bindings", "inlined_operators", "is_supported", "lower"]
