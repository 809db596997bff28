"""Resize and Upsample. Where each output reads, and with what weights, is tabulated by axis."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln import limits, te
from tensorkiln.dtypes import FLOAT32, FLOAT64
from tensorkiln.loops import Procedure
from tensorkiln.lower.ops.axes import put, put_all, require_choice, require_shape, resolve_all
from tensorkiln.lower.ops.broadcasting import elementwise
from tensorkiln.lower.ops.casting import real
from tensorkiln.lower.ops.interpolation import REACH, filter_weight, whole
from tensorkiln.lower.ops.registry import operator
from tensorkiln.lower.ops.shapes import sizes_in
from tensorkiln.te import Axis, Dim, Expr, Status, Tensor, index
from tensorkiln.te.interpret import tabulate
from tensorkiln.te.known import is_known
from tensorkiln.te.tensor import Constant

# 2 / (4 / 7) is halfway between two elements, though float32 makes it 3.4999998.
_TIE = 1e-6
_ROUNDINGS: dict[str, Callable[[Expr], Expr]] = {
    "round_prefer_floor": lambda x: te.ceil(x - 0.5 - _TIE),
    "round_prefer_ceil": lambda x: te.floor(x + 0.5 + _TIE),
    "floor": te.floor,
    "ceil": te.ceil,
}
_CENTERED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
_FROM_CORNER = ("asymmetric", "tf_half_pixel_for_nn")
_CROP = "tf_crop_and_resize"
_UNROLLED_TAPS = 4


@dataclass(frozen=True)
class _Stretch:
    """One axis, which goes from `length` elements to `size`."""

    axis: int
    length: Dim
    size: Dim
    scale: Expr
    transformation: str
    region: tuple[Expr, Expr] | None

    @property
    def factor(self) -> int | None:
        """The scale, if it is always the same whole number."""
        ratio = index.exact_quotient(self.size, self.length)
        if isinstance(ratio, int) and self.scale is real(ratio) and self.region is None:
            return ratio
        return None

    def source(self, position: Expr) -> Expr:
        """Where an output lies in the input: in float32, as the runtimes round it."""
        at, last, steps = real(position), real(self.length - 1), real(self.size - 1)
        if self.region is not None:
            start, end = self.region
            spread = start * last + at * (end - start) * last / te.maximum(steps, 1)
            return te.where(steps > 0, spread, (start + end) * last / 2)
        centered = (at + 0.5) / self.scale - 0.5
        return {
            "half_pixel": centered,
            "half_pixel_symmetric": last / 2 + (at - steps / 2) / self.scale,
            "pytorch_half_pixel": te.where(steps > 0, centered, 0),
            "tf_half_pixel_for_nn": (at + 0.5) / self.scale,
            "asymmetric": at / self.scale,
            "align_corners": at * last / te.maximum(steps, 1),
        }[self.transformation]

    def rounded(self, position: Expr, prefer_ceil: bool) -> Expr:
        """The nearest input at a scale of size / length, in integers, since floats miss ties."""
        at, length, size = (_int64(x) for x in (position, self.length, self.size))
        centered = (2 * at + 1) * length - size, 2 * size
        numerator, denominator = {
            "half_pixel": centered,
            "half_pixel_symmetric": centered,
            "pytorch_half_pixel": (te.where(size > 1, centered[0], 0), 2 * size),
            "tf_half_pixel_for_nn": ((2 * at + 1) * length, 2 * size),
            "asymmetric": (at * length, size),
            "align_corners": (at * (length - 1), size - 1),
        }[self.transformation]
        denominator = te.maximum(denominator, 1)
        return (2 * numerator + denominator - int(not prefer_ceil)) / (2 * denominator)

    def clamped(self, position: Expr) -> Expr:
        return te.cast(te.clamp(position, 0, self.length - 1), "int32")


def _int64(size: Dim) -> Expr:
    return te.cast(size, "int64")


def _table(shape: Sequence[Dim], element: Callable[..., Expr]) -> Tensor:
    """Like `te.compute`, but stored: at compile time if it can be."""
    axes = [Axis("i", size) for size in shape]
    value = element(*axes)
    fixed = is_known(value) and all(isinstance(size, int) for size in shape)
    # Each step of the formula is an array of doubles while the table is made.
    if fixed and limits.table_allowance().spend(64 * te.upper(te.product(shape))):
        return te.constant(np.array(tabulate(value, axes)), name="resize_table")
    return Procedure().copy(te.compute(shape, element, "resize_table"))


@operator("Resize", since=11)
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: bool = False,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    transformation = coordinate_transformation_mode
    transformations = (*_CENTERED, *_FROM_CORNER, "align_corners", _CROP)
    require_choice(transformation, transformations, "coordinate_transformation_mode")
    require_choice(mode, ("nearest", *REACH), "mode")
    require_choice(nearest_mode, _ROUNDINGS, "nearest_mode")
    chosen = resolve_all(axes or range(x.rank), x.rank)
    lengths = [x.shape[axis] for axis in chosen]
    regions: Sequence[tuple[Expr, Expr] | None] = [None] * len(chosen)
    if transformation == _CROP:
        regions, transformation = _regions(roi, len(chosen)), "align_corners"
    is_rational = False
    if sizes is not None and sizes.size != 0:
        is_rational = keep_aspect_ratio_policy == "stretch"
        te.require(scales is None or scales.size == 0, "it takes scales or sizes, not both")
        targets = _from_sizes(lengths, sizes, keep_aspect_ratio_policy)
    else:
        targets = _from_scales(lengths, scales)
    stretches = _changing(x, chosen, targets, transformation, regions)
    if mode == "nearest":
        y = _nearest(x, stretches, nearest_mode, is_rational)
    else:
        y = _interpolated(x, stretches, _Filter(mode, cubic_coeff_a, antialias, exclude_outside))
    return _extrapolated(y, stretches, extrapolation_value)


@operator("Upsample", since=7)
@operator("Resize", since=10)
def upsample(x: Tensor, scales: Tensor, *, mode: str = "nearest") -> Tensor:
    require_choice(mode, ("nearest", "linear", "bilinear"), "mode")
    targets = _from_scales(x.shape, scales)
    stretches = _changing(x, range(x.rank), targets, "asymmetric", [None] * x.rank)
    if mode == "nearest":
        return _nearest(x, stretches, None)
    return _interpolated(x, stretches, _Filter("linear"))


def _regions(roi: Tensor | None, count: int) -> list[tuple[Expr, Expr] | None]:
    if roi is None or roi.size == 0:
        return [None] * count
    require_shape(roi, [2 * count], "the region")
    edges = [real(edge) for edge in te.values(roi, "the region")]
    pairs = zip(edges[:count], edges[count:], strict=True)
    return [None if pair == (real(0), real(1)) else pair for pair in pairs]


def _from_scales(lengths: Sequence[Dim], scales: Tensor | None) -> list[tuple[Dim, Expr]]:
    factors = [] if scales is None else te.values(scales, "the scales")
    te.require(len(factors) == len(lengths), f"it needs {len(lengths)} scales or sizes")
    te.require(te.all_of([each > 0 for each in factors]), "scales must be positive", Status.VALUE)
    return [
        (te.size(te.cast(te.floor(real(length) * scale), "int64")), scale)
        for length, scale in zip(lengths, factors, strict=True)
    ]


def _from_sizes(lengths: Sequence[Dim], sizes: Tensor, policy: str) -> list[tuple[Dim, Expr]]:
    require_choice(policy, ("stretch", "not_larger", "not_smaller"), "keep_aspect_ratio_policy")
    require_shape(sizes, [len(lengths)], "the sizes")
    wanted = sizes_in(sizes, "the sizes")

    def ratio(size: Dim, length: Dim) -> Expr:
        exact = index.exact_quotient(size, length)
        return real(exact) if isinstance(exact, int) else real(size) / real(te.maximum(length, 1))

    ratios = list(map(ratio, wanted, lengths))
    if policy == "stretch":
        return list(zip(wanted, ratios, strict=True))
    scale = functools.reduce(te.minimum if policy == "not_larger" else te.maximum, ratios)
    rounded = (te.cast(te.floor(real(length) * scale + 0.5), "int64") for length in lengths)
    return [(te.size(size), scale) for size in rounded]


def _changing(
    x: Tensor,
    axes: Sequence[int],
    targets: Sequence[tuple[Dim, Expr]],
    transformation: str,
    regions: Sequence[tuple[Expr, Expr] | None],
) -> list[_Stretch]:
    stretches = []
    for axis, (size, scale), region in zip(axes, targets, regions, strict=True):
        length = x.shape[axis]
        te.require((te.as_index(length) > 0) | te.equal(size, 0), "an empty axis cannot grow")
        stretches.append(_Stretch(axis, length, size, scale, transformation, region))
    return [each for each in stretches if each.factor != 1 and (each.length, each.size) != (0, 0)]


def _nearest(
    x: Tensor, stretches: Sequence[_Stretch], rounding: str | None, is_rational: bool = False
) -> Tensor:
    """Without a rounding, as before opset 11: down when enlarging, and up when shrinking.

    `is_rational` says that each scale is the ratio of two sizes.
    """

    def reader(stretch: _Stretch) -> Callable[[Expr], Expr]:
        centered = stretch.transformation in _CENTERED and str(rounding).startswith("round")
        floored = stretch.transformation in _FROM_CORNER and rounding in (None, "floor")
        if (factor := stretch.factor) and (centered or floored):
            return lambda position: position // factor

        def nearest(position: Expr) -> Expr:
            if is_rational and str(rounding).startswith("round") and stretch.region is None:
                return stretch.clamped(stretch.rounded(position, rounding == "round_prefer_ceil"))
            place = stretch.source(position)
            old = te.where(stretch.scale < 1, te.ceil(place), te.floor(place))
            found = whole(old if rounding is None else _ROUNDINGS[rounding](place))
            same = te.equal(stretch.scale, 1) & (stretch.region is None)
            return stretch.clamped(te.where(same, position, found))

        return _table([stretch.size], nearest).__getitem__

    axes, readers = [each.axis for each in stretches], list(map(reader, stretches))

    def element(*i: Expr) -> Expr:
        sources = (read(i[axis]) for axis, read in zip(axes, readers, strict=True))
        return x[put_all(i, axes, sources)]

    return te.compute(put_all(x.shape, axes, (each.size for each in stretches)), element)


@dataclass(frozen=True)
class _Filter:
    mode: str
    cubic_coefficient: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False

    def tables(self, stretch: _Stretch) -> tuple[Tensor, Tensor]:
        """The elements that each output reads and their weights, both as [tap, output]."""
        narrowing = te.minimum(stretch.scale, 1) if self.antialias else real(1)
        # Any scale that leaves an output is above 1 / (2 * length).
        widest = 2 * REACH[self.mode] * te.upper(stretch.length)
        needed = te.cast(te.ceil(REACH[self.mode] / narrowing), "int64")
        reach = te.size(te.minimum(needed, widest), widest, "reach")
        shape = (te.as_dim(2 * reach), stretch.size)

        def position(tap: Expr, i: Expr) -> Expr:
            return whole(te.floor(stretch.source(i))) + tap + 1 - reach

        def weight(tap: Expr, i: Expr) -> Expr:
            at = position(tap, i)
            offset = (real(at) - stretch.source(i)) * narrowing
            counts = te.is_inside([at], [stretch.length]) if self.exclude_outside else True
            return te.where(counts, filter_weight(self.mode, offset, self.cubic_coefficient), 0)

        weights = _table(shape, weight)
        if self.antialias or self.exclude_outside:
            weights = _normalized(weights)
        return _table(shape, lambda tap, i: stretch.clamped(position(tap, i))), weights


def _normalized(weights: Tensor) -> Tensor:
    if isinstance(weights, Constant):
        with np.errstate(invalid="ignore"):
            return te.constant(weights.array / weights.array.sum(0), name=weights.name)
    k = te.reduce_axis(weights.shape[0])
    totals = te.compute(weights.shape[1:], lambda i: te.sum(weights[k, i], k))
    return _table(weights.shape, lambda tap, i: weights[tap, i] / totals[i])


def _interpolated(x: Tensor, stretches: Sequence[_Stretch], kernel: _Filter) -> Tensor:
    te.require(x.dtype.is_float or x.dtype.is_integer, f"{x.dtype} cannot be interpolated")
    if not stretches:
        return x
    working = x.dtype if x.dtype.is_float else FLOAT32 if x.dtype.bits <= 16 else FLOAT64
    y = elementwise(lambda value: te.cast(value, working), x)

    def turn(stretch: _Stretch) -> int:
        """The last axis needs gathers, so it is done when the tensor is smallest."""
        grows = te.upper(stretch.size) > te.upper(stretch.length)
        return 2 * x.rank - stretch.axis if grows else stretch.axis

    for stretch in sorted(stretches, key=turn):
        y = _along(y, stretch.axis, *kernel.tables(stretch))
    return y if x.dtype.is_float else elementwise(lambda v: te.cast(te.rint(v), x.dtype), y)


def _along(x: Tensor, axis: int, positions: Tensor, weights: Tensor) -> Tensor:
    taps, size = weights.shape

    def element(*i: Expr) -> Expr:
        def term(tap: Dim) -> Expr:
            value = x[put(i, axis, positions[tap, i[axis]])]
            return value * te.cast(weights[tap, i[axis]], x.dtype)

        if isinstance(taps, int) and taps <= _UNROLLED_TAPS:
            return sum(map(term, range(taps)), te.const(0, x.dtype))
        k = te.reduce_axis(taps, "tap")
        return te.sum(term(k), k)

    return te.compute(put(x.shape, axis, size), element)


def _extrapolated(y: Tensor, stretches: Sequence[_Stretch], value: float) -> Tensor:
    cropped = [stretch for stretch in stretches if stretch.region is not None]
    if not cropped:
        return y

    def element(*i: Expr) -> Expr:
        places = ((each.source(i[each.axis]), real(each.length - 1)) for each in cropped)
        inside = te.all_of([(place >= 0) & (place <= last) for place, last in places])
        return te.where(inside, y[i], te.const(value, y.dtype))

    return te.compute(y.shape, element)
