"""Operators that rearrange elements by their positions alone."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import te
from tensorkiln.graph.traits import Trait
from tensorkiln.lower.ops.axes import (
    put,
    require_choice,
    require_rank,
    require_shape,
    resolve,
    resolve_all,
)
from tensorkiln.lower.ops.registry import operator
from tensorkiln.lower.ops.shapes import reshaped, sizes_in
from tensorkiln.te import Dim, Expr, Shape, Tensor
from tensorkiln.te.checks import is_size
from tensorkiln.te.expr import Const
from tensorkiln.te.tensor import Assembly


@operator("Transpose", traits=Trait.VIEW)
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    order = resolve_all(range(x.rank)[::-1] if perm is None else perm, x.rank)
    te.require(len(order) == x.rank, f"perm {order} must name all {x.rank} axes")
    shape = [x.shape[axis] for axis in order]
    return te.compute(shape, lambda *i: x[[i[order.index(axis)] for axis in range(x.rank)]])


@operator("Concat", traits=Trait.EXACT)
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


def item(x: Tensor, number: Dim) -> Tensor:
    return te.compute(x.shape[1:], lambda *i: x[number, *i])


@operator("Slice", traits=Trait.VIEW)
def slice_(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    firsts, lasts = te.values(starts, "the starts"), te.values(ends, "the ends")
    chosen = resolve_all(range(len(firsts)) if axes is None else axes, x.rank)
    strides = (
        [te.const(1, "int64")] * len(firsts) if steps is None else te.values(steps, "the steps")
    )
    lengths = {len(firsts), len(lasts), len(chosen), len(strides)}
    te.require(len(lengths) == 1, "starts, ends, axes and steps must be equally long")
    for axis, first, last, stride in zip(chosen, firsts, lasts, strides, strict=True):
        te.require(~te.equal(stride, 0), "a step must not be 0", te.Status.VALUE)
        size = x.shape[axis]
        step = nearby(stride, te.upper(size) + 1)
        back = te.where(step < 0, 1, 0)
        start = _clamped(first, size, 0, size - back)
        end = _clamped(last, size, -back, size - back)
        span = te.maximum(te.where(step < 0, start - end, end - start), 0)
        pace = te.maximum(abs(step), 1)
        count = te.size(te.ceildiv(span, pace), -(-te.upper(size) // pace.lo))
        x = sliced(x, axis, start, count, step)
    return x


def nearby(value: Expr, limit: int) -> Expr:
    """An integer that may be as large as its type allows, as an index from -limit to limit."""
    if not is_size(value):
        value = te.clamp(te.cast(value, "int64"), -limit, limit)
    return te.clamp(te.as_index(value), -limit, limit)


def _clamped(position: Expr, size: Dim, lo: Dim, hi: Dim) -> Expr:
    """A position that may count from the end, clamped."""
    near = te.as_index(position)
    if isinstance(near, Const) or not is_size(near):
        near = nearby(position, te.upper(size) + 1)
    return te.clamp(te.where(near < 0, near + size, near), lo, hi)


@operator("Split", traits=Trait.VIEW)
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
    te.require(num_outputs in (None, outputs), f"it must have {num_outputs} outputs")
    if split is None or split.size == 0:
        chunk = te.ceildiv(total, outputs)
        sizes = [chunk] * (outputs - 1) + [te.size(total - chunk * (outputs - 1))]
    else:
        sizes = [te.size(value, te.upper(total)) for value in te.values(split, "the split")]
    te.require(len(sizes) == outputs, f"it must have {len(sizes)} outputs")
    te.require_equal(sum(sizes), total, "the sum of the parts and the size of the axis")
    return [sliced(x, axis, sum(sizes[:number]), size) for number, size in enumerate(sizes)]


@operator("Tile", traits=Trait.MOVES)
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    require_shape(repeats, [x.rank], "the repeats")
    counts = sizes_in(repeats, "the repeats")
    interleaved = [size for pair in zip(counts, x.shape, strict=True) for size in pair]
    copies = te.compute(interleaved, lambda *i: x[i[1::2]])
    return reshaped(copies, [te.as_dim(a * b) for a, b in zip(counts, x.shape, strict=True)])


def _require_blocks(x: Tensor, blocksize: int, mode: str) -> None:
    require_rank(x, 4, "the input")
    require_choice(mode, ("DCR", "CRD"), "mode")
    te.require(blocksize > 0, "blocksize must be positive")


@operator("DepthToSpace", traits=Trait.MOVES)
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    _require_blocks(x, blocksize, mode)
    batch, channels, height, width = x.shape
    area = blocksize**2
    te.require(te.equal(channels % area, 0), f"{area} must divide the {channels} channels")
    depth = channels // area

    def element(n: Expr, c: Expr, row: Expr, column: Expr) -> Expr:
        cell = row % blocksize * blocksize + column % blocksize
        channel = cell * depth + c if mode == "DCR" else c * area + cell
        return x[n, channel, row // blocksize, column // blocksize]

    return te.compute((batch, depth, height * blocksize, width * blocksize), element)


@operator("SpaceToDepth", traits=Trait.MOVES)
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    _require_blocks(x, blocksize, mode)
    batch, depth, height, width = x.shape
    area = blocksize**2
    for size in (height, width):
        te.require(te.equal(size % blocksize, 0), f"{blocksize} must divide the size {size}")

    def element(n: Expr, channel: Expr, row: Expr, column: Expr) -> Expr:
        if mode == "DCR":
            cell, c = te.unravel(channel, (area, depth))
        else:
            c, cell = te.unravel(channel, (depth, area))
        return x[n, c, row * blocksize + cell // blocksize, column * blocksize + cell % blocksize]

    return te.compute((batch, depth * area, height // blocksize, width // blocksize), element)
