"""Operators that rearrange elements by their positions alone."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import te
from tensorkiln.ops.axes import put, resolve, resolve_all
from tensorkiln.ops.registry import operator
from tensorkiln.te import Dim, Expr, Shape, Tensor
from tensorkiln.te.tensor import Assembly


@operator("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    order = resolve_all(range(x.rank)[::-1] if perm is None else perm, x.rank)
    te.require(len(order) == x.rank, f"perm {order} must name all {x.rank} axes")
    shape = [x.shape[axis] for axis in order]
    return te.compute(shape, lambda *i: x[[i[order.index(axis)] for axis in range(x.rank)]])


@operator("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    first = parts[0]
    axis = resolve(axis, first.rank)
    pieces: list[tuple[Shape, Tensor]] = []
    end: Dim = 0
    for part in parts:
        te.require(part.rank == first.rank, "all inputs must have the same rank")
        for a, b in zip(put(first.shape, axis), put(part.shape, axis), strict=True):
            te.require_equal(a, b, "the sizes off the axis")
        pieces.append((put((0,) * first.rank, axis, end), part))
        end = te.as_dim(end + part.shape[axis])
    return Assembly(put(first.shape, axis, end), pieces, "concat") if len(parts) > 1 else first


def sliced(x: Tensor, axis: int, start: Dim, count: Dim, step: Dim = 1) -> Tensor:
    def element(*i: Expr) -> Expr:
        return x[put(i, axis, start + i[axis] * step)]

    return te.compute(put(x.shape, axis, count), element)


@operator("Slice")
def slice_(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    firsts, lasts = te.values(starts, "the starts"), te.values(ends, "the ends")
    chosen = resolve_all(range(len(firsts)) if axes is None else axes, x.rank)
    strides = [1] * len(firsts) if steps is None else te.constants(steps, "the steps")
    lengths = {len(firsts), len(lasts), len(chosen), len(strides)}
    te.require(len(lengths) == 1, "starts, ends, axes and steps must be equally long")
    for axis, first, last, step in zip(chosen, firsts, lasts, strides, strict=True):
        te.require(step != 0, "a step must not be 0")
        size = x.shape[axis]
        step = max(-te.upper(size) - 1, min(step, te.upper(size) + 1))
        if step > 0:
            start, end = _clamped(first, size, 0, size), _clamped(last, size, 0, size)
        else:
            start, end = _clamped(first, size, 0, size - 1), _clamped(last, size, -1, size - 1)
        span = te.maximum(end - start if step > 0 else start - end, 0)
        count = te.size(te.ceildiv(span, abs(step)), -(-te.upper(size) // abs(step)))
        x = sliced(x, axis, start, count, step)
    return x


def _clamped(position: Expr, size: Dim, lo: Dim, hi: Dim) -> Expr:
    """A position that may count from the end, clamped. It may be as large as an int64 gets."""
    limit = te.upper(size) + 1
    near = te.as_index(te.clamp(te.cast(position, "int64"), -limit, limit))
    near = te.clamp(near, -limit, limit)
    return te.clamp(te.where(near < 0, near + size, near), lo, hi)


@operator("Split")
def split(
    x: Tensor,
    split: Tensor | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    outputs: int,
) -> list[Tensor]:
    axis = resolve(axis, x.rank)
    total = x.shape[axis]
    if split is None:
        chunk = te.ceildiv(total, outputs)
        sizes = [chunk] * (outputs - 1) + [te.size(total - chunk * (outputs - 1))]
    else:
        sizes = [te.size(value, te.upper(total)) for value in te.values(split, "the split")]
    te.require(len(sizes) == outputs, f"it must have {len(sizes)} outputs")
    te.require_equal(sum(sizes), total, "the sum of the parts and the size of the axis")
    return [sliced(x, axis, sum(sizes[:number]), size) for number, size in enumerate(sizes)]
