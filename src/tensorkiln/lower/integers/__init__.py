"""Keeping quantized arithmetic in integers, whichever operators spell it."""

from tensorkiln.lower.integers.conversion import Integers
from tensorkiln.lower.integers.leftovers import float_nodes

__all__ = ["Integers", "float_nodes"]
