"""Branches and loops over whole tensors, and the values that pass through them."""

from tensorkiln.lower.flow.branches import branch
from tensorkiln.lower.flow.forks import Undecided, decide, fork
from tensorkiln.lower.flow.region import Region
from tensorkiln.lower.flow.repetition import Step, repeat
from tensorkiln.lower.flow.values import Optional, Span, TensorList, Value

__all__ = [
    "Optional",
    "Region",
    "Span",
    "Step",
    "TensorList",
    "Undecided",
    "Value",
    "branch",
    "decide",
    "fork",
    "repeat",
]
