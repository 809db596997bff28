"""Operators that read images at coordinates which a tensor gives."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorkiln import te
from tensorkiln.dtypes import FLOAT64
from tensorkiln.lower.ops.axes import require_choice, require_rank, require_shape
from tensorkiln.lower.ops.convolution import kernel_of, with_bias
from tensorkiln.lower.ops.interpolation import FARTHEST, REACH, filter_weight, require_images, whole
from tensorkiln.lower.ops.padding import mirrored, padded
from tensorkiln.lower.ops.registry import operator
from tensorkiln.lower.ops.shapes import sizes_in
from tensorkiln.lower.ops.windows import Window
from tensorkiln.te import Dim, Expr, Tensor

# For each point that is sampled: one of its neighbours along an axis, and that one's weight.
Tap = tuple[Tensor, Tensor]


def _clamped(position: Expr, length: Dim) -> Expr:
    return te.clamp(position, 0, length - 1)


def _in_frame(position: Expr, length: Dim) -> Expr:
    return te.clamp(position, -1, length) + 1


def _framed(x: Tensor) -> Tensor:
    """Each plane inside a frame of zeros, which stands for all that lies outside."""
    widths = (0, 0, *[1] * (x.rank - 2))
    return padded(x, widths, widths, 0)


def _mirrored_at_edges(position: Expr, length: Dim) -> Expr:
    folded = position % te.maximum(2 * length, 1)
    return te.minimum(folded, 2 * length - 1 - folded)


def _taps(places: Tensor, length: Dim, mode: str, fold: Callable[[Expr, Dim], Expr]) -> list[Tap]:
    """`fold` brings a position into the axis."""

    def tap(offset: int) -> Tap:
        def position(*i: Expr) -> Expr:
            near = te.floor(places[i]) if mode in REACH else te.rint(places[i])
            return te.cast(fold(whole(near) + offset, length), "int32")

        def weight(*i: Expr) -> Expr:
            place = te.clamp(places[i], -FARTHEST, FARTHEST)
            return filter_weight(mode, place - te.floor(place) - offset)

        return te.compute(places.shape, position), te.compute(places.shape, weight)

    offsets = range(1 - REACH[mode], 1 + REACH[mode]) if mode in REACH else [0]
    return list(map(tap, offsets))


def _sample(
    x: Tensor, outer: Sequence[Expr], taps: Sequence[Sequence[Tap]], point: Sequence[Expr]
) -> Expr:
    """The slice of `x` at `outer`, interpolated at one point along each remaining axis."""
    if not taps:
        return x[outer]
    first, *others = (
        te.cast(_sample(x, (*outer, position[point]), taps[1:], point), weight.dtype)
        * weight[point]
        for position, weight in taps[0]
    )
    return sum(others, first)


@operator("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: bool = False,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    require_images(x, 3, or_more=True)
    require_rank(grid, x.rank, "the grid")
    require_shape(grid, (x.shape[0], *grid.shape[1:-1], x.rank - 2), "the grid")
    mode = mode.removeprefix("bi")
    require_choice(mode, ("nearest", *REACH), "mode")
    reflected = mirrored if align_corners else _mirrored_at_edges
    folds = {"zeros": _in_frame, "border": _clamped, "reflection": reflected}
    require_choice(padding_mode, folds, "padding_mode")
    working = FLOAT64 if x.dtype.bits == 64 or x.dtype.name.endswith("int32") else grid.dtype

    def taps_along(axis: int) -> list[Tap]:
        length = te.cast(x.shape[axis], working)

        def place(*i: Expr) -> Expr:
            given = te.cast(grid[*i, x.rank - 1 - axis], working)
            unit = te.where(te.isnan(given), 0, te.clamp(given, -FARTHEST, FARTHEST)) + 1
            return unit / 2 * (length - 1) if align_corners else (unit * length - 1) / 2

        return _taps(te.compute(grid.shape[:-1], place), x.shape[axis], mode, folds[padding_mode])

    taps = [taps_along(axis) for axis in range(2, x.rank)]
    source = _framed(x) if padding_mode == "zeros" else x

    def element(n: Expr, c: Expr, *position: Expr) -> Expr:
        if mode in REACH:
            return te.cast(_sample(source, (n, c), taps, (n, *position)), x.dtype)
        return source[n, c, *(at[n, *position] for ((at, _),) in taps)]

    return te.compute((*x.shape[:2], *grid.shape[1:-1]), element)


@operator("AffineGrid")
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: bool = False) -> Tensor:
    asked = sizes_in(size, "the size")
    te.require(len(asked) in (4, 5), "the size must have 4 or 5 elements")
    lengths = asked[2:]
    rank = len(lengths)
    require_shape(theta, (asked[0], rank, rank + 1), "theta")

    def coordinate(position: Expr, length: Dim) -> Expr:
        if align_corners:
            return 2 * te.cast(position, theta.dtype) / te.maximum(length - 1, 1) - 1
        return te.cast(2 * position + 1, theta.dtype) / length - 1

    def element(n: Expr, *i: Expr) -> Expr:
        point = list(map(coordinate, i, lengths))[::-1]
        terms = (theta[n, i[-1], k] * value for k, value in enumerate(point))
        return sum(terms, theta[n, i[-1], rank])

    return te.compute((theta.shape[0], *lengths, rank), element)


@operator("DeformConv")
def deform_conv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    offset_group: int = 1,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    require_images(x, 3, or_more=True)
    kernel = kernel_of(w, kernel_shape, group)
    window = Window(x, kernel, strides=strides, dilations=dilations, pads=pads)
    (batch, channels), (filters, depth) = x.shape[:2], w.shape[:2]
    rank, area = len(kernel), te.product(kernel)
    te.require_equal(channels, depth * group, "the channels of the input and of the weights")
    te.require(offset_group > 0, "offset_group must be positive")
    te.require(te.equal(channels % offset_group, 0), "offset_group must divide the channels")
    require_shape(offset, (batch, offset_group * area * rank, *window.shape), "the offsets")
    if mask is not None:
        require_shape(mask, (batch, offset_group * area, *window.shape), "the mask")

    def taps_along(axis: int) -> list[Tap]:
        slide = window.slides[axis]

        def place(n: Expr, point: Expr, *position: Expr) -> Expr:
            tap = te.unravel(point % area, kernel)[axis]
            regular = position[axis] * slide.stride + tap * slide.dilation - slide.before
            return offset[n, point * rank + axis, *position] + regular

        places = te.compute((batch, offset_group * area, *window.shape), place)
        return _taps(places, slide.size, "linear", _in_frame)

    taps = [taps_along(axis) for axis in range(rank)]
    source = _framed(x)

    def patch(n: Expr, c: Expr, tap: Expr, *position: Expr) -> Expr:
        point = (n, c // te.maximum(channels // offset_group, 1) * area + tap, *position)
        value = _sample(source, (n, c), taps, point)
        return value if mask is None else value * mask[point]

    patches = te.compute((batch, channels, area, *window.shape), patch, "patches")
    c = te.reduce_axis(depth, "c")

    def element(n: Expr, m: Expr, *position: Expr) -> Expr:
        channel = m // te.maximum(filters // group, 1) * depth + c
        value = patches[n, channel, te.ravel(window.taps, kernel), *position]
        return te.sum(value * w[m, c, *window.taps], [c, *window.taps])

    return with_bias(te.compute((batch, filters, *window.shape), element), bias)
