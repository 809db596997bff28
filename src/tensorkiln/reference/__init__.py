"""The NumPy evaluator: constant folding, and the oracle that compiled code is held against."""

from tensorkiln.reference.evaluator import evaluate, evaluate_node

__all__ = ["evaluate", "evaluate_node"]
