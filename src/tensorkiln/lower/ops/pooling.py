"""Pools of any rank."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tensorkiln import te
from tensorkiln.errors import UnsupportedError
from tensorkiln.graph.traits import Trait
from tensorkiln.lower.ops.axes import require_rank
from tensorkiln.lower.ops.reductions import mean_over, reduced
from tensorkiln.lower.ops.registry import operator
from tensorkiln.lower.ops.windows import Slide, Window
from tensorkiln.te import Axis, Expr, Tensor


@operator("MaxPool", traits=Trait.MOVES | Trait.HOMOGENEOUS)
def max_pool(
    x: Tensor, *, kernel_shape: Sequence[int], storage_order: int = 0, **geometry: Any
) -> tuple[Tensor, Tensor]:
    window = Window(x, kernel_shape, **geometry)
    source = window.pad(x, x.dtype.lowest)
    shape = (*x.shape[:2], *window.shape)
    y = source
    for slides in _passes(window):
        y = _largest(y, slides)

    def first_place(n: Expr, c: Expr, *position: Expr) -> Expr:
        at = [
            slide.source(i) - slide.before for slide, i in zip(window.slides, position, strict=True)
        ]
        found = te.equal(x[n, c, *at], y[n, c, *position]) | te.isnan(x[n, c, *at])
        hit = te.where(te.is_inside(at, x.shape[2:]), found, False)
        return te.min(
            te.where(hit, te.ravel(at, x.shape[2:]), te.product(x.shape[2:])), window.taps
        )

    first = te.compute(shape, first_place)

    def place(*i: Expr) -> Expr:
        spatial = te.as_index(first[i])
        if storage_order:
            spatial = te.ravel(te.unravel(spatial, x.shape[2:])[::-1], x.shape[:1:-1])
        return te.ravel(i[:2], x.shape[:2]) * te.product(x.shape[2:]) + spatial

    return y, te.compute(shape, place)


def _passes(window: Window) -> list[dict[int, Slide]]:
    """A large window is taken one axis at a time."""
    slides = dict(enumerate(window.slides, 2))
    taps = [te.upper(slide.tap.extent) for slide in window.slides]
    is_dense = all(slide.stride <= 2 for slide in window.slides)
    if is_dense and 2 * math.prod(taps) >= 5 * sum(taps):
        return [{axis: slide} for axis, slide in slides.items()]
    return [slides]


def _largest(x: Tensor, slides: Mapping[int, Slide]) -> Tensor:
    def element(*i: Expr) -> Expr:
        source = [slides[axis].source(k) if axis in slides else k for axis, k in enumerate(i)]
        return te.max(x[source], [slide.tap for slide in slides.values()])

    sizes = [slides[axis].count if axis in slides else size for axis, size in enumerate(x.shape)]
    return te.compute(sizes, element)


@operator("AveragePool", traits=Trait.ARITHMETIC | Trait.HOMOGENEOUS)
def average_pool(
    x: Tensor, *, kernel_shape: Sequence[int], count_include_pad: bool = False, **geometry: Any
) -> Tensor:
    window = Window(x, kernel_shape, **geometry)
    if count_include_pad and geometry.get("ceil_mode") and any(map(_is_disputed, window.slides)):
        raise UnsupportedError(
            "its last dilated window reaches past the padding, and ONNX's own test and ONNX "
            "Runtime divide such a sum differently",
            "State the padding in pads, without ceil_mode.",
        )
    source = window.pad(x, 0)

    def element(n: Expr, c: Expr, *position: Expr) -> Expr:
        counts = [
            slide.taps_between(i, 0, slide.before + slide.size + slide.after)
            if count_include_pad
            else slide.taps_between(i, slide.before, slide.before + slide.size)
            for slide, i in zip(window.slides, position, strict=True)
        ]
        total = te.sum(source[n, c, *window.source(position)], window.taps)
        return total / te.cast(math.prod(counts), x.dtype)

    return te.compute((*x.shape[:2], *window.shape), element)


def _is_disputed(slide: Slide) -> bool:
    """PyTorch settles that an overhang is not padding, but it has no dilated average."""
    return (
        slide.dilation > 1
        and te.upper(slide.tap.extent) > 1
        and te.upper(slide.overhang - slide.after) > 0
    )


def _norm(x: Expr, axes: Sequence[Axis], p: float) -> Expr:
    te.require(p > 0, f"p must be positive, not {p}")
    powers = te.sum(te.power(abs(x), p), axes)
    return te.sqrt(powers) if p == 2 else te.power(powers, 1 / p)


@operator("LpPool")
def lp_pool(x: Tensor, *, kernel_shape: Sequence[int], p: float = 2, **geometry: Any) -> Tensor:
    window = Window(x, kernel_shape, **geometry)
    source = window.pad(x, 0)

    def element(n: Expr, c: Expr, *position: Expr) -> Expr:
        return _norm(source[n, c, *window.source(position)], window.taps, p)

    return te.compute((*x.shape[:2], *window.shape), element)


def spatial_axes(x: Tensor) -> range:
    require_rank(x, 2, "the input", or_more=True)
    return range(2, x.rank)


@operator("GlobalAveragePool", traits=Trait.ARITHMETIC | Trait.HOMOGENEOUS)
def global_average_pool(x: Tensor) -> Tensor:
    return mean_over(x, spatial_axes(x))


@operator("GlobalMaxPool", traits=Trait.MOVES | Trait.HOMOGENEOUS)
def global_max_pool(x: Tensor) -> Tensor:
    return reduced(te.max, x, spatial_axes(x))


@operator("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: float = 2) -> Tensor:
    return reduced(lambda value, axes: _norm(value, axes, p), x, spatial_axes(x))
