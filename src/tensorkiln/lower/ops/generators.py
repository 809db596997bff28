"""Operators whose elements follow from their positions: ranges, diagonals and triangles."""

from __future__ import annotations

from tensorkiln import dtypes, te
from tensorkiln.lower.ops.axes import number, put, require_rank, require_shape, resolve
from tensorkiln.lower.ops.movement import nearby
from tensorkiln.lower.ops.registry import operator
from tensorkiln.te import Expr, Status, Tensor


@operator("Range")
def range_(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    wide = "float64" if start.dtype.is_float else "int64"
    named = {"the start": start, "the limit": limit, "the delta": delta}
    first, last, step = (te.cast(number(each, what), wide) for what, each in named.items())
    te.require(~te.equal(step, 0), "the delta must not be 0", Status.VALUE)
    if start.dtype.is_float:
        count = te.maximum(te.cast(te.ceil((last - first) / step), "int64"), 0)
    else:
        span = te.where(step > 0, te.maximum(last, first) - first, first - te.minimum(last, first))
        rounded = span + (abs(step) - 1)
        te.require((span >= 0) & (rounded >= 0), "the range must fit in int64", Status.CAPACITY)
        count = rounded / abs(step)
    shape = [te.size(count)]
    return te.compute(shape, lambda i: te.cast(first + te.cast(i, wide) * step, start.dtype))


@operator("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    require_rank(x, 2, "the input")
    kind = x.dtype if dtype is None else dtypes.from_onnx(dtype)
    return te.compute(x.shape, lambda row, column: te.cast(te.equal(column - row, k), kind))


@operator("Trilu")
def trilu(x: Tensor, k: Tensor | None = None, *, upper: bool = True) -> Tensor:
    require_rank(x, 2, "the input", or_more=True)
    farthest = max(map(te.upper, x.shape[-2:]))
    offset = 0 if k is None else nearby(number(k, "k"), farthest)

    def element(*i: Expr) -> Expr:
        above = i[-1] - i[-2]
        return te.where(above >= offset if upper else above <= offset, x[i], 0)

    return te.compute(x.shape, element)


@operator("OneHot")
def one_hot(
    indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1, opset: int
) -> Tensor:
    axis = resolve(axis, indices.rank + 1)
    require_shape(values, [2], "the values")
    count = te.size(te.cast(number(depth, "the depth"), "int64"))

    def element(*i: Expr) -> Expr:
        label = te.cast(indices[put(i, axis)], "int64")
        if opset >= 11:
            label = te.where(label < 0, label + count, label)
        return te.where(te.equal(label, i[axis]), values[1], values[0])

    return te.compute((*indices.shape[:axis], count, *indices.shape[axis:]), element)
