"""The NumPy evaluator: constant folding, and the oracle that compiled code is held against.

A tensor is an array (of `str` objects for strings), a sequence is a list, a map is a dict, and an
empty optional is None.
"""

from tensorkiln.graph.reference import operators as _operators  # noqa: F401  (fills the registry)
from tensorkiln.graph.reference.evaluator import evaluate, evaluate_node, supports
from tensorkiln.graph.reference.registry import register

__all__ = ["evaluate", "evaluate_node", "register", "supports"]
