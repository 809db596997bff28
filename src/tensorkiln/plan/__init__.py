"""Planning: which work is done together, how tensors are laid out, and where they live."""

from tensorkiln.plan.algebra import fold_into_sums
from tensorkiln.plan.fusion import fuse
from tensorkiln.plan.kernels import form_kernels
from tensorkiln.plan.layout import lay_out
from tensorkiln.plan.memory import Arena, allocate

__all__ = ["Arena", "allocate", "fold_into_sums", "form_kernels", "fuse", "lay_out"]
