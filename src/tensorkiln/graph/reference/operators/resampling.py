"""Resizing, and pooling over regions of interest."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.graph.reference.arithmetic import (
    along,
    axis_of,
    check_range,
    convert,
    integers,
    is_integer,
)
from tensorkiln.graph.reference.registry import operator

# Coordinates are float32, as in the runtimes: the rounding decides which neighbour is nearest.
_SINGLE = np.float32
_TIE = 1e-6  # 2 / (4 / 7) is halfway, though float32 says 3.4999998

_ROUNDINGS: dict[str, Callable[[Array], Any]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5 - _TIE),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


@operator("Resize", since=11)
def resize(
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
) -> Any:
    axes = [axis_of(axis, x.ndim) for axis in axes or range(x.ndim)]
    is_rational = sizes is not None and sizes.size and keep_aspect_ratio_policy == "stretch"
    scales, sizes = _targets([x.shape[a] for a in axes], scales, sizes, keep_aspect_ratio_policy)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    regions: Any = np.reshape(roi, (2, -1)).T if crops and roi is not None else [(0, 1)] * len(axes)
    y, outside = x, np.array(False)
    for axis, scale, size, region in zip(axes, scales, sizes, regions, strict=True):
        length = x.shape[axis]
        if scale == 1 and size == length and tuple(region) == (0, 1):
            continue
        source = _sources(coordinate_transformation_mode, length, int(size), scale, region)
        if crops:
            outside = outside | along((source < 0) | (source > length - 1), axis, x.ndim)
        if mode == "nearest":
            nearest = _ROUNDINGS[nearest_mode](source.astype(np.float64))
            if is_rational and nearest_mode.startswith("round") and not crops:
                nearest = _rounded(coordinate_transformation_mode, length, int(size), nearest_mode)
            y = y.take(np.clip(nearest, 0, length - 1).astype(int), axis)
            continue
        narrowing = min(float(scale), 1.0) if antialias and scale else 1.0
        taps, weights = _filter(source, mode, narrowing, cubic_coeff_a)
        if exclude_outside:
            weights = weights * ((taps >= 0) & (taps < length))
        weights = weights / weights.sum(0)
        y = functools.reduce(
            np.add,
            (
                y.take(tap, axis, mode="clip") * along(weight, axis, x.ndim)
                for tap, weight in zip(taps, weights, strict=True)
            ),
        )
    if y.dtype != x.dtype:
        y = convert(np.rint(y) if is_integer(x.dtype) else y, x.dtype)
    return np.where(outside, convert(np.array(extrapolation_value), x.dtype), y) if crops else y


def _targets(
    shape: Sequence[int], scales: Array | None, sizes: Array | None, policy: str
) -> tuple[Array, Array]:
    lengths = np.array(shape, _SINGLE)
    if sizes is None or not sizes.size:
        if scales is None or scales.shape != lengths.shape or not (scales > 0).all():
            raise ValueError("it needs a size, or a positive scale, for each axis")
        return scales.astype(_SINGLE), np.floor(lengths * scales.astype(_SINGLE)).astype(int)
    ratios = np.where(sizes == lengths, 1, sizes.astype(_SINGLE) / lengths)
    if policy == "stretch":
        return ratios, sizes
    common = ratios.min() if policy == "not_larger" else ratios.max()
    return np.full_like(ratios, common), np.floor(lengths * common + 0.5).astype(int)


def _sources(transformation: str, length: int, size: int, scale: Any, region: Any) -> Any:
    """Where each position of the output lies in the input."""
    position = np.arange(size, dtype=_SINGLE)
    match transformation:
        case "half_pixel":
            return (position + 0.5) / scale - 0.5
        case "half_pixel_symmetric":
            return (length - 1) / 2 + (position - (size - 1) / 2) / scale  # the centres coincide
        case "pytorch_half_pixel":
            return (position + 0.5) / scale - 0.5 if size > 1 else position
        case "tf_half_pixel_for_nn":
            return (position + 0.5) / scale
        case "asymmetric":
            return position / scale
        case "align_corners":
            return position * (length - 1) / max(size - 1, 1)
        case "tf_crop_and_resize":
            start, end = np.array(region, _SINGLE)
            if size == 1:
                return position + (start + end) * (length - 1) / 2
            return start * (length - 1) + position * (end - start) * (length - 1) / (size - 1)
    raise ValueError(f"{transformation!r} is not a coordinate transformation")


def _rounded(transformation: str, length: int, size: int, mode: str) -> Array:
    """The nearest inputs in exact arithmetic, since float32 cannot tell a tie."""
    half, step = Fraction(1, 2), Fraction(length, max(size, 1))
    first = step / 2 - half
    if transformation == "align_corners":
        step = Fraction(length - 1, max(size - 1, 1))
    if transformation == "tf_half_pixel_for_nn":
        first = step / 2
    is_single = transformation == "pytorch_half_pixel" and size == 1
    if transformation in ("asymmetric", "align_corners") or is_single:
        first = Fraction(0)
    places = (first + position * step for position in range(size))
    if mode == "round_prefer_ceil":
        return np.array([math.floor(place + half) for place in places], int)
    return np.array([math.ceil(place - half) for place in places], int)


def _filter(source: Array, mode: str, narrowing: float, a: float) -> tuple[Array, Array]:
    """The inputs that each output reads and their weights, both `[tap, output]`."""
    if mode not in ("linear", "bilinear", "cubic"):
        raise ValueError(f"{mode!r} is not a mode of interpolation")
    reach = math.ceil((2 if mode == "cubic" else 1) / narrowing)
    taps = np.floor(source).astype(int) + np.arange(1 - reach, reach + 1)[:, None]
    d = np.abs(taps - source) * narrowing
    if mode != "cubic":
        return taps, np.maximum(1 - d, 0)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    return taps, np.select([d <= 1, d < 2], [near, far])


@operator("Upsample", since=7)
@operator("Resize", since=10)
def upsample(
    x: Array, factors: Array | None = None, *, scales: Sequence[float] = (), mode: str = "nearest"
) -> Any:
    for axis, scale in enumerate(scales if factors is None else factors):
        x = resize(
            x,
            scales=np.array([scale], _SINGLE),
            axes=[axis],
            mode=mode,
            coordinate_transformation_mode="asymmetric",
            nearest_mode="ceil" if scale < 1 else "floor",
        )
    return x


@operator("RoiAlign")
def roi_align(
    x: Array,
    rois: Array,
    batch_indices: Array,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str = "half_pixel",
    opset: int,
) -> Any:
    check_range(batch_indices, 0, len(x) - 1)
    centered = opset >= 16 and coordinate_transformation_mode == "half_pixel"

    def samples(start: Any, end: Any, bins: int, length: int) -> list[tuple[Array, Array]]:
        """The two neighbours of each sample and their weights, as `[bin, sample]`."""
        step = (end - start if centered else max(end - start, 1)) / bins
        count = sampling_ratio if sampling_ratio > 0 else max(math.ceil(step), 0)
        offsets = (np.arange(count, dtype=x.dtype) + 0.5) * step / max(count, 1)
        place = start + np.arange(bins, dtype=x.dtype)[:, None] * step + offsets
        inside = (place >= -1) & (place <= length)
        fraction, low = np.modf(np.clip(place, 0, length - 1))
        high = np.minimum(low + 1, length - 1)
        return [(low.astype(int), (1 - fraction) * inside), (high.astype(int), fraction * inside)]

    y = np.zeros((len(rois), x.shape[1], output_height, output_width), x.dtype)
    for region, box in enumerate(rois * spatial_scale - (0.5 if centered else 0)):
        image = x[batch_indices[region]]
        corners = np.array(
            [
                image[:, rows][..., columns] * np.multiply.outer(row_weights, column_weights)
                for rows, row_weights in samples(box[1], box[3], output_height, x.shape[2])
                for columns, column_weights in samples(box[0], box[2], output_width, x.shape[3])
            ]
        )
        if corners.size:
            y[region] = corners.sum(0).mean((2, 4)) if mode == "avg" else corners.max((0, 3, 5))
    return y


@operator("MaxRoiPool")
def max_roi_pool(
    x: Array, rois: Array, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Any:
    def bins(first: int, last: int, count: int) -> list[slice]:
        edges = np.arange(count + 1, dtype=_SINGLE) * (_SINGLE(max(last - first + 1, 1)) / count)
        starts, ends = np.floor(edges[:-1]) + first, np.ceil(edges[1:]) + first
        return list(map(slice, integers(starts.clip(0)), integers(ends.clip(0))))

    items = rois[:, 0].astype(int)
    check_range(items, 0, len(x) - 1)
    y = np.zeros((len(rois), x.shape[1], *pooled_shape), x.dtype)
    for region, box in enumerate(rois[:, 1:] * spatial_scale):
        left, top, right, bottom = integers(box + np.copysign(0.5, box))
        for i, rows in enumerate(bins(top, bottom, pooled_shape[0])):
            for j, columns in enumerate(bins(left, right, pooled_shape[1])):
                if (cell := x[items[region], :, rows, columns]).size:
                    y[region, :, i, j] = cell.max((1, 2))
    return y


@operator("GridSample")
def grid_sample(
    x: Array,
    grid: Array,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Any:
    def reflected(place: Array, length: int) -> Any:
        low, span = (0, length - 1) if align_corners else (-0.5, length)
        return low + span - np.abs((place - low) % (2 * span) - span) if span else 0 * place

    def neighbours(coordinates: Array, length: int) -> list[tuple[Array, Array]]:
        unit = np.nan_to_num(coordinates.ravel()) + 1
        place = unit / 2 * (length - 1) if align_corners else (unit * length - 1) / 2
        place = place.clip(-(2**31), 2**31)
        if mode == "nearest":
            taps, weights = np.rint(place).astype(int)[None], np.ones((1, place.size))
        else:
            taps, weights = _filter(place, mode.removeprefix("bi"), 1.0, -0.75)
        if padding_mode == "zeros":
            weights = weights * ((taps >= 0) & (taps < length))
        elif padding_mode == "reflection":
            taps = reflected(taps, length).astype(int)
        shape = (len(taps), *coordinates.shape)
        return list(
            zip(taps.clip(0, length - 1).reshape(shape), weights.reshape(shape), strict=True)
        )

    items = along(np.arange(len(x)), 0, grid.ndim - 1)
    axes = (neighbours(grid[..., -1 - axis], length) for axis, length in enumerate(x.shape[2:]))
    y = np.zeros((*grid.shape[:-1], x.shape[1]))
    for corner in itertools.product(*axes):
        taps, weights = zip(*corner, strict=True)
        weight = functools.reduce(np.multiply, weights)[..., None]
        y += np.where(weight == 0, 0, np.moveaxis(x, 1, -1)[items, *taps] * weight)
    return convert(np.moveaxis(y, -1, 1), x.dtype)
