"""Borders around a tensor."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from tensorkiln import te
from tensorkiln.graph.traits import Trait
from tensorkiln.lower.ops.axes import (
    put,
    put_all,
    require_choice,
    require_shape,
    resolve_all,
    scalar,
)
from tensorkiln.lower.ops.movement import nearby, sliced
from tensorkiln.lower.ops.registry import operator
from tensorkiln.lower.ops.shapes import sizes_in
from tensorkiln.te import Dim, Expr, Operand, Shape, Tensor, index
from tensorkiln.te.checks import is_size
from tensorkiln.te.tensor import SMALL, Assembly

_WIDEST = 1 << 61


def padded(x: Tensor, before: Sequence[Dim], after: Sequence[Dim], value: Operand) -> Tensor:
    """`x` inside a constant border. Its producer writes into the whole, so nothing is copied."""
    return _bordered(x, before, after, lambda corner, shape: te.full(shape, value, x.dtype))


def _bordered(
    x: Tensor, before: Sequence[Dim], after: Sequence[Dim], slab: Callable[[Shape, Shape], Tensor]
) -> Tensor:
    """`slab` gives the piece of the border that has a corner and a shape."""
    shape = tuple(te.as_dim(a + n + b) for a, n, b in zip(before, x.shape, after, strict=True))
    if shape == x.shape:
        return x
    pieces: list[tuple[Shape, Tensor]] = [(tuple(before), x)]
    for axis in range(x.rank):
        extent = (*x.shape[:axis], *shape[axis:])
        for start, width in ((0, before[axis]), (before[axis] + x.shape[axis], after[axis])):
            corner = (*before[:axis], start, *[0] * (x.rank - axis - 1))
            pieces.append((corner, slab(corner, put(extent, axis, width))))
    return Assembly(shape, pieces, f"{x.name} (padded)")


def mirrored(position: Expr, size: Dim) -> Expr:
    """Reflected at the first and the last element, as often as it takes."""
    folded = te.maximum(position, -position) % te.maximum(2 * size - 2, 1)
    return te.minimum(folded, 2 * size - 2 - folded)


_SOURCES = {
    "edge": lambda position, size: te.clamp(position, 0, size - 1),
    "wrap": lambda position, size: position % te.maximum(size, 1),
    "reflect": mirrored,
}


@operator("Pad", traits=Trait.MOVES)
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
    require_choice(mode, ("constant", *_SOURCES), "mode")
    fill = 0 if value is None or value.size == 0 else scalar(value, "the value")
    fill = te.cast(fill, x.dtype)
    pairs = dict(zip(chosen, zip(amounts, amounts[len(chosen) :], strict=False), strict=True))
    adds = all(is_size(amount) and te.as_index(amount).lo >= 0 for amount in amounts)
    if mode == "constant" and not adds:
        return _shifted(x, pairs, fill)
    for axis, pair in pairs.items():
        bound = te.upper(x.shape[axis])
        head, tail = (te.size(te.maximum(-amount, 0), bound) for amount in pair)
        if head != 0 or tail != 0:
            x = sliced(x, axis, head, te.size(x.shape[axis] - head - tail, bound))
    widths = [te.size(te.maximum(amount, 0)) for amount in amounts]
    zeros: Shape = (0,) * x.rank
    before = put_all(zeros, chosen, widths[: len(chosen)])
    after = put_all(zeros, chosen, widths[len(chosen) :])
    if mode == "constant":
        return padded(x, before, after, fill)
    grown = [axis for axis in chosen if before[axis] != 0 or after[axis] != 0]
    for axis in grown:
        fits = (te.as_index(x.shape[axis]) > 0) | te.equal(before[axis] + after[axis], 0)
        te.require(fits, f"an empty axis cannot be padded in mode {mode}")

    def element(*i: Expr) -> Expr:
        sources = (_SOURCES[mode](i[axis] - before[axis], x.shape[axis]) for axis in grown)
        return x[put_all(i, grown, sources)]

    def slab(corner: Shape, shape: Shape) -> Tensor:
        return te.compute(shape, lambda *i: element(*map(index.add, corner, i)))

    shape = tuple(a + n + b for a, n, b in zip(before, x.shape, after, strict=True))
    # One formula takes a division for every element, but a small one folds into its readers.
    return _bordered(x, before, after, slab) if x.capacity > SMALL else slab(zeros, shape)


def _shifted(x: Tensor, pads: Mapping[int, tuple[Expr, Expr]], fill: Expr) -> Tensor:
    """A border that may crop as well as add."""
    shape, offsets = list(x.shape), [te.as_index(0)] * x.rank
    for axis, pair in pads.items():
        # Clamped so that their sum cannot wrap.
        first, last = (te.clamp(amount, -_WIDEST, _WIDEST) for amount in pair)
        shape[axis] = te.size(first + last + te.cast(x.shape[axis], "int64"))
        offsets[axis] = nearby(first, te.upper(shape[axis]) + te.upper(x.shape[axis]))

    def element(*i: Expr) -> Expr:
        source = [position - offset for position, offset in zip(i, offsets, strict=True)]
        return read_or(x, source, fill)

    return te.compute(shape, element)


def read_or(x: Tensor, position: Sequence[Expr], fill: Operand) -> Expr:
    """The element at a position, or `fill` if that lies outside."""
    return te.where(te.is_inside(position, x.shape), x[position], fill)


@operator("CenterCropPad")
def center_crop_pad(x: Tensor, shape: Tensor, *, axes: Sequence[int] | None = None) -> Tensor:
    chosen = resolve_all(range(x.rank) if axes is None else axes, x.rank)
    require_shape(shape, [len(chosen)], "the shape")
    sizes = put_all(x.shape, chosen, sizes_in(shape, "the shape"))
    offsets = [
        te.maximum(old - new, 0) // 2 - te.maximum(new - old, 0) // 2
        for old, new in zip(x.shape, sizes, strict=True)
    ]
    return te.compute(sizes, lambda *i: read_or(x, list(map(index.add, i, offsets)), 0))
