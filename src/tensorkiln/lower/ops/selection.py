"""Operators that keep the elements which meet a condition, so that the data decides a size."""

from __future__ import annotations

from tensorkiln import te
from tensorkiln.graph.traits import Trait
from tensorkiln.loops import Procedure
from tensorkiln.lower.ops.axes import require_rank, resolve
from tensorkiln.lower.ops.indexing import taken
from tensorkiln.lower.ops.registry import operator
from tensorkiln.lower.ops.shapes import reshaped
from tensorkiln.te import Dim, Expr, Tensor


def counted(code: Procedure, count: Expr, bound: int, name: str) -> Dim:
    """End a procedure, and give the final value of one of its variables as a size."""
    result = code.tensor((), "int64", name)
    code.store(result[()], count)
    return te.size(result[()], bound, name)


def true_places(x: Tensor) -> Tensor:
    """The position of each element that is not zero, as a row, in row-major order."""
    code = Procedure()
    places = code.tensor((x.size, x.rank), "int64", "places")
    count = code.variable("count", 0)
    with code.grid(x.shape) as i, code.if_(te.cast(x[i], "bool")):
        for axis, position in enumerate(i):
            code.store(places[count, axis], position)
        code.assign(count, count + 1)
    found = counted(code, count, x.capacity, "found")
    return te.compute((found, x.rank), lambda *i: places[i])


@operator("NonZero", traits=Trait.ABRUPT)
def non_zero(x: Tensor) -> Tensor:
    places = true_places(x)
    return te.compute(places.shape[::-1], lambda axis, k: places[k, axis])


@operator("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    require_rank(condition, 1, "the condition")
    x = reshaped(x, [x.size]) if axis is None else x
    axis = resolve(axis or 0, x.rank)
    length = te.as_dim(te.minimum(condition.shape[0], x.shape[axis]))
    te.require_all(
        [condition.shape[0] - length],
        lambda k: ~condition[length + k],
        "the condition must not select past the end of the axis",
    )
    places = true_places(te.compute([length], lambda k: condition[k]))
    return taken(x, te.compute(places.shape[:1], lambda k: places[k, 0]), axis)
