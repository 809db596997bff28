"""Operators whose positions come from a tensor."""

from __future__ import annotations

from tensorkiln import te
from tensorkiln.ops.axes import put, resolve
from tensorkiln.ops.registry import operator
from tensorkiln.te import Dim, Expr, Tensor
from tensorkiln.te.known import symbolic_values


def positions_in(indices: Tensor, size: Dim) -> Tensor:
    """The indices counted from the front, after a check that all of them are in range."""
    message = f"every index must be at least -{size} and below {size}"

    def valid(value: Expr) -> Expr:
        return (te.cast(value, "int64") >= -size) & (te.cast(value, "int64") < size)

    known = symbolic_values(indices)
    if known is None:
        te.require_all(indices.shape, lambda *i: valid(indices[i]), message)
    else:
        te.require(te.all_of([valid(value) for value in known]), message, te.Status.INDEX)

    def element(*i: Expr) -> Expr:
        value = te.cast(indices[i], "int64")
        return te.where(value < 0, value + size, value)

    return te.compute(indices.shape, element)


@operator("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = resolve(axis, x.rank)
    chosen = positions_in(indices, x.shape[axis])
    end = axis + indices.rank
    shape = put(x.shape, axis, *indices.shape)
    return te.compute(shape, lambda *i: x[*i[:axis], chosen[i[axis:end]], *i[end:]])
