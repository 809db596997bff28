"""Borders around a tensor."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import te
from tensorkiln.ops.axes import put, put_all, resolve_all, scalar
from tensorkiln.ops.movement import sliced
from tensorkiln.ops.registry import operator
from tensorkiln.te import Dim, Expr, Operand, Shape, Tensor
from tensorkiln.te.tensor import Assembly


def padded(x: Tensor, before: Sequence[Dim], after: Sequence[Dim], value: Operand) -> Tensor:
    """`x` inside a constant border. Its producer writes into the whole, so nothing is copied."""
    shape = tuple(te.as_dim(a + n + b) for a, n, b in zip(before, x.shape, after, strict=True))
    if shape == x.shape:
        return x
    pieces: list[tuple[Shape, Tensor]] = [(tuple(before), x)]
    for axis in range(x.rank):
        corner = (*before[:axis], *[0] * (x.rank - axis))
        extent = (*x.shape[:axis], *shape[axis:])
        for start, width in ((0, before[axis]), (before[axis] + x.shape[axis], after[axis])):
            slab = te.full(put(extent, axis, width), value, x.dtype)
            pieces.append((put(corner, axis, start), slab))
    return Assembly(shape, pieces, "padded")


def _mirrored(position: Expr, size: Dim) -> Expr:
    folded = abs(position) % te.maximum(2 * size - 2, 1)
    return te.minimum(folded, 2 * size - 2 - folded)


_SOURCES = {
    "edge": lambda position, size: te.clamp(position, 0, size - 1),
    "wrap": lambda position, size: position % te.maximum(size, 1),
    "reflect": _mirrored,
}


@operator("Pad")
def pad(
    x: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    chosen = resolve_all(range(x.rank) if axes is None else axes, x.rank)
    amounts = te.values(pads, "the pads")
    te.require(len(amounts) == 2 * len(chosen), f"it must have {2 * len(chosen)} pads")
    for axis, first, last in zip(chosen, amounts, amounts[len(chosen) :], strict=False):
        bound = te.upper(x.shape[axis])
        head, tail = (te.size(te.maximum(-amount, 0), bound) for amount in (first, last))
        if head != 0 or tail != 0:
            x = sliced(x, axis, head, te.size(x.shape[axis] - head - tail, bound))
    widths = [te.size(te.maximum(amount, 0)) for amount in amounts]
    zeros: Shape = (0,) * x.rank
    before = put_all(zeros, chosen, widths[: len(chosen)])
    after = put_all(zeros, chosen, widths[len(chosen) :])
    if mode == "constant":
        return padded(x, before, after, 0 if value is None else scalar(value, "the value"))
    te.require(mode in _SOURCES, f"mode={mode!r} is not known")
    grown = [axis for axis in chosen if before[axis] != 0 or after[axis] != 0]
    for axis in grown:
        fits = (te.as_index(x.shape[axis]) > 0) | te.equal(before[axis] + after[axis], 0)
        te.require(fits, f"an empty axis cannot be padded in mode {mode}")

    def element(*i: Expr) -> Expr:
        sources = (_SOURCES[mode](i[axis] - before[axis], x.shape[axis]) for axis in grown)
        return x[put_all(i, grown, sources)]

    return te.compute([a + n + b for a, n, b in zip(before, x.shape, after, strict=True)], element)
