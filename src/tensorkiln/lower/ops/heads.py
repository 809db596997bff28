"""Views that part an axis into heads or groups, join it again, or change its length."""

from __future__ import annotations

from tensorkiln import te
from tensorkiln.lower.ops.axes import put, require_rank
from tensorkiln.lower.ops.movement import sliced, transpose
from tensorkiln.lower.ops.padding import padded
from tensorkiln.te import Dim, Expr, Tensor


def split_axis(x: Tensor, axis: int, parts: Dim, what: str) -> Tensor:
    """The axis becomes two, of which the first counts the parts."""
    size = x.shape[axis]
    message = f"{what}, {size}, must divide into {parts} equal parts"
    te.require(parts > 0, message)
    te.require(te.equal(size % parts, 0), message)
    each = te.as_dim(size // parts)

    def element(*i: Expr) -> Expr:
        return x[*i[:axis], i[axis] * each + i[axis + 1], *i[axis + 2 :]]

    return te.compute(put(x.shape, axis, parts, each), element)


def merge_axes(x: Tensor, axis: int) -> Tensor:
    """The axis and the next become one."""
    pair = x.shape[axis : axis + 2]
    shape = (*x.shape[:axis], te.product(pair), *x.shape[axis + 2 :])
    return te.compute(shape, lambda *i: x[put(i, axis, *te.unravel(i[axis], pair))])


def split_heads(x: Tensor, heads: Dim, what: str) -> Tensor:
    """From [batch, length, heads * size] to [batch, heads, length, size]."""
    require_rank(x, 3, what)
    return transpose(split_axis(x, 2, heads, f"the last size of {what}"), perm=(0, 2, 1, 3))


def merge_heads(x: Tensor) -> Tensor:
    return merge_axes(transpose(x, perm=(0, 2, 1, 3)), 2)


def resized(x: Tensor, length: Dim) -> Tensor:
    """The last axis, cut or filled with zeros."""
    kept = te.as_dim(te.minimum(x.shape[-1], length))
    after = [0] * (x.rank - 1) + [te.as_dim(te.maximum(length - kept, 0))]
    filled = padded(sliced(x, x.rank - 1, 0, kept), [0] * x.rank, after, 0)
    return sliced(filled, x.rank - 1, 0, length)
