"""Convolution over the active sites of a grid, and scattering those sites into a dense tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tensorkiln import te
from tensorkiln.errors import UnsupportedError
from tensorkiln.loops import Procedure
from tensorkiln.lower.flow import Region
from tensorkiln.lower.ops import rulebooks
from tensorkiln.lower.ops.activations import FORMULAS
from tensorkiln.lower.ops.axes import require_choice, require_rank, require_shape
from tensorkiln.lower.ops.broadcasting import elementwise
from tensorkiln.lower.ops.convolution import conv, kernel_of, with_bias
from tensorkiln.lower.ops.registry import operator
from tensorkiln.lower.ops.rulebooks import ABSENT, Slide
from tensorkiln.lower.ops.windows import Window, per_axis
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.checks import max_size
from tensorkiln.te.known import static_shape

_ACTIVATIONS = {"None": None, "ReLU": "Relu", "Sigmoid": "Sigmoid", "LeakyReLU": "LeakyRelu"}
_LONGEST_AXIS, _MOST_CELLS = 1 << 28, 1 << 62


@operator("spconv", "SparseConvolution")
def sparse_convolution(
    *inputs: Tensor,
    activation: str = "None",
    batch_size: int = 1,
    dilation: Sequence[int] | None = None,
    groups: int = 1,
    input_spatial_shape: Sequence[int] | None = None,
    inverse: bool = False,
    kernel_size: Sequence[int] | None = None,
    output_bound: int = 0,
    padding: Sequence[int] | None = None,
    stride: Sequence[int] | None = None,
    subm: bool = False,
    transposed: bool = False,
    outputs: int,
    region: Region,
    **descriptions: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """From (dense, W, B) or (indices, features, W, B), to dense or to (indices, features)."""
    if transposed or inverse:
        raise UnsupportedError("transposed and inverse sparse convolutions are not supported")
    require_choice(activation, _ACTIVATIONS, "activation")
    indices = inputs[0] if inputs and inputs[0] and inputs[0].dtype.is_integer else None
    operands = inputs if indices is None else inputs[1:]
    complete = len(operands) in (2, 3) and all(each is not None for each in operands)
    te.require(complete, "its inputs must be (dense, W, B) or (indices, features, W, B)")
    x, w = operands[:2]
    bias = operands[2] if len(operands) == 3 else None
    require_rank(w, 3, "the weights", or_more=True)
    filters = te.compute(
        (w.shape[0], w.shape[-1], *w.shape[1:-1]), lambda m, c, *tap: w[m, *tap, c]
    )
    kernel_of(filters, kernel_size, groups)
    kernel = static_shape(filters, "the weights")[2:]
    strides = per_axis(stride, len(kernel), 1, "stride")
    dilations = per_axis(dilation, len(kernel), 1, "dilation")
    before = after = per_axis(padding, len(kernel), 0, "padding")
    if subm:
        te.require(max(strides) == 1, "a submanifold convolution must have a stride of 1")
        before = [taps // 2 * step for taps, step in zip(kernel, dilations, strict=True)]
        after = [(taps - 1) // 2 * step for taps, step in zip(kernel, dilations, strict=True)]
    movement: dict[str, Any] = {
        "strides": strides,
        "dilations": dilations,
        "pads": [*before, *after],
    }

    def activated(y: Tensor) -> Tensor:
        name = _ACTIVATIONS[activation]
        return y if name is None else elementwise(FORMULAS[name], y)

    if indices is None:
        te.require(outputs == 1, "only indices and features can give a sparse result")
        y = activated(conv(x, filters, bias, group=groups, **movement))
        return _where_reached(y, Window(x, kernel, **movement))

    grid = _grid(indices, x, batch_size, input_spatial_shape)
    window = Window(te.placeholder((1, 1, *grid[1:])), kernel, **movement)
    counts = map(te.upper, window.shape)
    slides = tuple(map(Slide, grid[1:], kernel, strides, before, dilations, counts))
    # With a dense result, the bound that exporters write is the input's count and no limit.
    limits = [output_bound if outputs == 2 else 0, max_size() or 0]
    limit = min((each for each in limits if each > 0), default=None)
    reached, table = _rulebook(region, indices, grid, slides, subm, limit)
    y = activated(with_bias(_product(x, filters, table, groups), bias))
    if outputs == 2:
        return reached, y
    return _scattered(reached, y, (batch_size, *(slide.count for slide in slides)))


def _grid(
    indices: Tensor, features: Tensor, batch_size: int, spatial: Sequence[int] | None
) -> tuple[int, ...]:
    te.require(bool(spatial), "it needs the attribute input_spatial_shape")
    grid = (batch_size, *(spatial or ()))
    fits = all(0 < size < _LONGEST_AXIS for size in grid) and math.prod(grid) < _MOST_CELLS
    te.require(fits, f"the batch and grid {list(grid)} must have sizes from 1 to 2**28")
    te.require(indices.dtype.is_integer, f"the indices must be integers, not {indices.dtype}")
    require_rank(features, 2, "the features")
    require_shape(indices, (features.shape[0], len(grid)), "the indices")
    return grid


def _rulebook(
    region: Region,
    indices: Tensor,
    grid: tuple[int, ...],
    slides: Sequence[Slide],
    subm: bool,
    limit: int | None,
) -> tuple[Tensor, Tensor]:
    """The output's indices and its neighbours. Layers with the same sites and window share them."""
    inputs = region.once(("sites", indices, grid), lambda: rulebooks.given_sites(indices, grid))

    def build() -> tuple[Tensor, Tensor]:
        if subm:
            return indices, rulebooks.neighbours(inputs, inputs, slides)
        sites = rulebooks.reached_sites(inputs, slides, limit)
        reached = elementwise(lambda each: te.cast(each, indices.dtype), sites.coordinates)
        region.once(("sites", reached, sites.grid), lambda: sites)
        return reached, rulebooks.neighbours(inputs, sites, slides)

    return region.once(("rulebook", indices, grid, slides, subm or (limit,)), build)


def _product(x: Tensor, filters: Tensor, table: Tensor, groups: int) -> Tensor:
    count, depth, *kernel = filters.shape
    te.require_equal(x.shape[1], depth * groups, "the channels of the input and of the weights")
    tap, c = te.reduce_axis(table.shape[0], "tap"), te.reduce_axis(depth, "c")

    def element(site: Expr, m: Expr) -> Expr:
        channel = m // te.maximum(count // groups, 1) * depth + c
        term = _row_or_zero(x, table[tap, site], channel) * filters[m, c, *te.unravel(tap, kernel)]
        return te.sum(term, [tap, c])

    return te.compute((table.shape[1], count), element)


def _row_or_zero(features: Tensor, row: Expr, channel: Expr) -> Expr:
    return te.where(row > ABSENT, features[row, channel], 0)


def _where_reached(y: Tensor, window: Window) -> Tensor:
    """Every site of a dense input is active, but a window may hold nothing but padding."""
    gapped = {
        axis: slide
        for axis, slide in enumerate(window.slides, 2)
        if te.lower(slide.size) < slide.dilation
        or te.upper(slide.before) > te.upper(slide.tap.extent - 1) * slide.dilation
    }

    def element(*i: Expr) -> Expr:
        held = [x.taps_between(i[n], x.before, x.before + x.size) > 0 for n, x in gapped.items()]
        return te.where(te.all_of(held), y[i], 0)

    return te.compute(y.shape, element) if gapped else y


def _scattered(indices: Tensor, features: Tensor, grid: Sequence[int]) -> Tensor:
    """A formula over a map of the sites, so that its readers choose its layout."""
    code = Procedure()
    rows = code.tensor(grid, "int32", "rows")
    with code.grid(grid) as place:
        code.store(rows[place], ABSENT)
    with code.loop(indices.shape[0]) as row:
        cell = rows[rulebooks.checked_place(code, indices, row, grid)]
        rulebooks.check_distinct(code, te.equal(cell, ABSENT))
        code.store(cell, row)
    return te.compute(
        (grid[0], features.shape[1], *grid[1:]),
        lambda n, c, *place: _row_or_zero(features, rows[n, *place], c),
    )


@operator("spconv", "ScatterDense")
def scatter_dense(
    x: Tensor,
    features: Tensor | None = None,
    *,
    batch_size: int = 1,
    format: str = "xyz",
    input_spatial_shape: Sequence[int] | None = None,
    **descriptions: Any,
) -> Tensor:
    """`format` only names the axes: they come out in the order of the coordinates."""
    require_choice(format, ("xyz", "zyx"), "format")
    if features is None:
        return x
    return _scattered(x, features, _grid(x, features, batch_size, input_spatial_shape))
