"""Branches and loops over whole tensors, and the values that pass through them."""

from tensorkiln.flow.branches import branch
from tensorkiln.flow.region import Region
from tensorkiln.flow.repetition import Step, repeat
from tensorkiln.flow.values import Optional, Span, TensorList, Value

__all__ = ["Optional", "Region", "Span", "Step", "TensorList", "Value", "branch", "repeat"]
