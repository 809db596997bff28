"""Planning: which work is done together, how tensors are laid out, and where they live."""

from tensorkiln.codegen.plan.algebra import fold_into_sums
from tensorkiln.codegen.plan.exposure import mark_exposure
from tensorkiln.codegen.plan.fusion import fuse
from tensorkiln.codegen.plan.goals import Goal, pursue
from tensorkiln.codegen.plan.memory import Arena
from tensorkiln.codegen.plan.narrowing import mark_caches

__all__ = ["Arena", "Goal", "fold_into_sums", "fuse", "mark_caches", "mark_exposure", "pursue"]
