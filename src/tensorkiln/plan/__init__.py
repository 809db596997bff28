"""Planning: which work is done together, how tensors are laid out, and where they live."""

from tensorkiln.plan.algebra import fold_into_sums
from tensorkiln.plan.fusion import fuse
from tensorkiln.plan.goals import Goal, pursue
from tensorkiln.plan.memory import Arena

__all__ = ["Arena", "Goal", "fold_into_sums", "fuse", "pursue"]
