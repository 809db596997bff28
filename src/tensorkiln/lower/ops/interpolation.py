"""Reading a tensor between its elements: the filters that resizing and sampling share."""

from __future__ import annotations

from tensorkiln import te
from tensorkiln.lower.ops.axes import require_rank
from tensorkiln.te import Expr, Tensor

# Farther out than any axis reaches, and near enough for index arithmetic in 32 bits.
FARTHEST = 1 << 29
# How many neighbours a filter reads on each side.
REACH = {"linear": 1, "cubic": 2}


def require_images(x: Tensor, rank: int, *, or_more: bool = False) -> None:
    require_rank(x, rank, "the input", or_more=or_more)
    te.require(te.as_index(te.product(x.shape[2:])) > 0, "the images must not be empty")


def whole(place: Expr) -> Expr:
    """A coordinate without its fraction, as an index. NaN gives 0."""
    return te.as_index(te.cast(te.clamp(place, -FARTHEST, FARTHEST), "int32"))


def filter_weight(mode: str, offset: Expr, a: float = -0.75) -> Expr:
    """The weight of an element at an offset from the place that is read. `a` shapes the cubic."""
    d = abs(offset)
    if mode == "linear":
        return te.maximum(1 - d, 0)
    near = ((a + 2) * d - (a + 3)) * d * d + 1
    far = a * (((d - 5) * d + 8) * d - 4)
    return te.where(d <= 1, near, te.where(d < 2, far, 0))
