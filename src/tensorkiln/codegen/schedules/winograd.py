"""Convolution of stride 1 by Winograd's algorithm, in one or two dimensions.

A block of tiles is transformed into scratch memory. Then, a panel of output channels at a time,
come one small matrix product for each point of the tile, the inverse transform and the epilogue.
Nothing between the input and the result leaves the cache.

The taps of a third dimension count as more input channels, and so do the pieces of a long kernel.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln import te
from tensorkiln.codegen.schedules import cook_toom, tiling
from tensorkiln.codegen.schedules.constants import pack_constants
from tensorkiln.codegen.schedules.contraction import product_tile
from tensorkiln.codegen.schedules.cook_toom import Transform
from tensorkiln.codegen.schedules.machine import Machine
from tensorkiln.codegen.schedules.parallel import in_order, share_of
from tensorkiln.codegen.schedules.prefetch import LINE, next_panel
from tensorkiln.codegen.schedules.products import Contraction
from tensorkiln.codegen.schedules.tile_transforms import Places, transform_tile
from tensorkiln.dtypes import FLOAT32, Array
from tensorkiln.loops import Builder, steps, tiles
from tensorkiln.loops.buffers import Scratch, Weights
from tensorkiln.loops.statements import Exposure, Nest
from tensorkiln.loops.vectorize import Span
from tensorkiln.te import Axis, Dim, Expr, index
from tensorkiln.te.expr import Load
from tensorkiln.te.interpret import tabulate
from tensorkiln.te.tensor import points
from tensorkiln.te.traverse import loads, replace, substitute

# Rounding errors multiply across dimensions, so two of them get smaller tiles than one.
_LARGEST_TILE = {1: 8, 2: 6}
_TAPS_OF_A_PIECE = (3, 4)
_CYCLES_PER_TRANSFORMED_VECTOR = {1: 2.5, 2: 4.0}
# In a block. The second number is allowed even where that many leave the cache.
_FEWEST_TILES, _AFFORDED_TILES, _MOST_TILES = 12, 30, 36


@dataclass(frozen=True)
class Slide:
    """An axis of the result, and the tap axis that steps `dilation` times as far in the input."""

    axis: Axis
    tap: Axis
    dilation: int
    transform: Transform

    @property
    def pieces(self) -> int:
        """Into how many kernels of the transform's size this one is cut."""
        return -(-points([self.tap]) // self.transform.taps)

    @property
    def tiles(self) -> Dim:
        """With dilation, that many tiles interleave."""
        return te.ceildiv(self.axis.extent, self.transform.outputs * self.dilation) * self.dilation

    def origin(self, tile: Expr) -> Expr:
        return tile // self.dilation * self.dilation * self.transform.outputs + tile % self.dilation


@dataclass(frozen=True)
class Plan:
    product: Contraction
    slides: tuple[Slide, ...]
    channel: Axis
    # The tiles that are transformed together.
    block: int

    def __str__(self) -> str:
        outputs = "x".join(str(slide.transform.outputs) for slide in self.slides)
        pieces = "x".join(str(slide.pieces) for slide in self.slides)
        is_cut = any(slide.pieces > 1 for slide in self.slides)
        return f"winograd F({outputs})" + f" in {pieces} pieces" * is_cut

    @property
    def other_taps(self) -> Sequence[Axis]:
        return self.product.sum.axes[: -1 - len(self.slides)]

    @property
    def depth(self) -> int:
        """The terms of each point's sum."""
        return points([*self.other_taps, self.channel]) * math.prod(x.pieces for x in self.slides)

    @property
    def images(self) -> list[Axis]:
        sliding = [slide.axis for slide in self.slides]
        return [axis for axis in self.product.rows if axis not in sliding]

    @property
    def grid(self) -> list[Dim]:
        return [*(axis.extent for axis in self.images), *(slide.tiles for slide in self.slides)]

    @property
    def sizes(self) -> list[int]:
        return [slide.transform.size for slide in self.slides]

    def register_tile(self, machine: Machine) -> tiling.Tile:
        return tiling.choose([self.block], points(self.product.columns), self.depth, machine.target)


def candidates(product: Contraction, machine: Machine) -> Iterator[Plan]:
    source = product.broadcast
    # Its weights are up to four times as large.
    if machine.frugal or product.nest.exposure is Exposure.DIRECT:
        return
    if machine.exact or machine.lanes == 1 or not isinstance(source, Load):
        return
    *taps, channel = product.sum.axes[-1 - max(_LARGEST_TILE) :]
    if not product.has_constant_panel or not taps or len(source.args) != 1:
        return
    slopes = {axis: index.stride(source.args[0], axis) for axis in (*product.rows, *taps, channel)}
    strides = {axis: slope for axis, slope in slopes.items() if slope is not None}
    if strides != slopes or strides[channel] != 1 or points([channel]) < machine.lanes:
        return
    if not all(isinstance(axis.extent, int) for axis in product.sum.axes):
        return
    choices = []
    for tap in taps:
        # The tap belongs to the row axis of the longest step that divides its own.
        ratios = {row: index.exact_quotient(strides[tap], strides[row]) for row in product.rows}
        whole = {
            row: ratio for row, ratio in ratios.items() if isinstance(ratio, int) and ratio > 0
        }
        if not whole:
            return
        axis = min(whole, key=whole.__getitem__)
        transforms = _transforms(points([tap]), _LARGEST_TILE[len(taps)])
        choices.append([Slide(axis, tap, whole[axis], transform) for transform in transforms])
    for slides in itertools.product(*choices):
        if len({slide.axis for slide in slides}) == len(slides):
            yield _with_block(Plan(product, slides, channel, 0), machine)


def _transforms(taps: int, largest: int) -> list[Transform]:
    """For the whole kernel, and for pieces of it."""
    whole = [Transform(size - taps + 1, taps) for size in cook_toom.SIZES if taps < size <= largest]
    return whole + [Transform(largest - n + 1, n) for n in _TAPS_OF_A_PIECE if 2 * n - 1 <= taps]


def _with_block(plan: Plan, machine: Machine) -> Plan:
    """As many tiles as fit in cache, but enough to be worth a pass over the weights."""
    total = te.upper(te.product(plan.grid))
    each = math.prod(plan.sizes) * plan.depth * FLOAT32.size
    most = min(max(machine.target.level2_bytes // 2 // each, _AFFORDED_TILES), _MOST_TILES)
    sizes = range(min(total, _FEWEST_TILES), min(total, most) + 1)
    options = [dataclasses.replace(plan, block=size) for size in sizes]
    return min(options, key=lambda option: cycles(option, machine))


def cycles(plan: Plan, machine: Machine) -> float:
    target, lanes = machine.target, machine.lanes
    columns, depth = points(plan.product.columns), plan.depth
    total, size = te.upper(te.product(plan.grid)), math.prod(plan.sizes)
    blocks = -(-total // plan.block)
    tile = plan.register_tile(machine)
    products = blocks * size * tiling.cycles(tile, [plan.block], columns, depth, target)
    vectors = total * size * (-(-depth // lanes) + -(-columns // lanes))
    transforms = vectors * _CYCLES_PER_TRANSFORMED_VECTOR[len(plan.slides)]
    weights = size * depth * columns * FLOAT32.size
    spilled = plan.block * size * depth * FLOAT32.size > target.level2_bytes // 2
    compute = products * (1 + 0.05 * spilled)
    return tiling.with_traffic(compute, weights, blocks, target) + transforms


def emit(code: Builder, plan: Plan, machine: Machine) -> str:
    _Writer(code, plan, machine).write()
    return str(plan)


class _Writer:
    def __init__(self, code: Builder, plan: Plan, machine: Machine) -> None:
        self.code, self.plan, self.machine = code, plan, machine
        nest, self.column = steps.fuse(plan.product.nest, plan.product.columns, "n")
        self.product = Contraction(nest)
        self.tile = plan.register_tile(machine)
        self.width = self.tile.vectors * machine.lanes
        self.size, self.depth = math.prod(plan.sizes), plan.depth
        self.pieces = [Axis("piece", slide.pieces) for slide in plan.slides]
        self.terms = [x for x in (*plan.other_taps, *self.pieces) if x.extent != 1] + [plan.channel]
        self.panels = -(-points([self.column]) // self.width)
        # One more line between the points keeps them from sharing a cache set.
        self.input_stride = plan.block * self.depth + LINE
        self.inputs = Scratch(self.size * self.input_stride, FLOAT32, "transformed")
        self.products = Scratch(plan.block * self.size * self.width, FLOAT32, "products")
        self.outputs = Scratch(self.size * self.width, FLOAT32, "outputs")
        count = points(plan.product.batch) * self.panels * self.size * self.depth * self.width
        self.weights = Weights(
            count, FLOAT32, loads(self.product.panel)[0].tensor.name, self._filters
        )
        total = self.product.sum
        self.position = [Axis("i", slide.transform.outputs) for slide in plan.slides]
        place = te.ravel(self.position, [axis.extent for axis in self.position]) * self.width
        result = Load(self.outputs, [place + self.column % self.width]) + total.initial
        epilogue = dataclasses.replace(nest, value=replace(nest.value, {total: result}))
        self.epilogue = pack_constants(epilogue, self.column)

    def write(self) -> None:
        code, plan = self.code, self.plan
        total = te.product(plan.grid)
        blocks = te.ceildiv(total, plan.block)
        # With too few blocks to go round, threads take panels, and each transforms the input.
        threads, most = self.machine.threads, te.upper(blocks) * points(plan.product.batch)
        slices = min(threads, self.panels) if most % threads and most < 4 * threads else 1
        with (
            code.nested(plan.product.batch, parallel=True),
            code.over(Axis("block", blocks), parallel=True) as block,
            code.over(Axis("slice", slices), parallel=True) as share_number,
            in_order(code),
        ):
            count = te.minimum(total - block * plan.block, plan.block)
            with code.over(Axis("tile", count)) as tile:
                self._transform_input(tile, self._corner(block * plan.block + tile))
            first, panels = share_of(self.panels, share_number, slices)
            with code.over(Axis("panel", panels)) as number:
                panel = code.let("panel", te.minimum(first + number, self.panels - 1))
                self._multiply(panel)
                with code.over(Axis("tile", count)) as tile:
                    self._transform_output(tile)
                    self._finish(self._corner(block * plan.block + tile), panel)

    def _corner(self, tile: Expr) -> dict[Axis, Expr]:
        """The first result of a tile."""
        plan = self.plan
        digits = te.unravel(te.minimum(tile, te.product(plan.grid) - 1), plan.grid)
        corner = dict(zip(plan.images, digits, strict=False))
        for slide, digit in zip(plan.slides, digits[len(plan.images) :], strict=True):
            corner[slide.axis] = slide.origin(digit)
        return {axis: self.code.let("corner", start) for axis, start in corner.items()}

    def _transform_input(self, tile: Expr, corner: dict[Axis, Expr]) -> None:
        plan, term = self.plan, te.ravel(self.terms, [axis.extent for axis in self.terms])

        def source(offsets: Sequence[Dim]) -> Expr:
            where: dict[Axis, Dim] = dict(corner)
            for slide, piece, offset in zip(plan.slides, self.pieces, offsets, strict=True):
                # Past the edge any finite value will do: it meets a tap of zero, or only reaches
                # results that are dropped.
                last = slide.axis.extent - 1 + (slide.tap.extent - 1) * slide.dilation
                reach = (piece * slide.transform.taps + offset) * slide.dilation
                where[slide.axis] = te.minimum(corner[slide.axis] + reach, last)
                where[slide.tap] = 0
            return substitute(self.product.broadcast, where)

        def place(offsets: Sequence[Dim]) -> Load:
            point = te.ravel(offsets, plan.sizes)
            return Load(self.inputs, [point * self.input_stride + tile * self.depth + term])

        sides = [slide.transform for slide in plan.slides]
        places = Places(source, place, place)
        with self.code.nested(self.terms[:-1]):
            transform_tile(self.code, sides, Transform.of_input, places, plan.channel, self.machine)

    def _transform_output(self, tile: Expr) -> None:
        lane, sides = Axis("lane", self.width), [slide.transform for slide in self.plan.slides]

        def product(offsets: Sequence[Dim]) -> Load:
            point = tile * self.size + te.ravel(offsets, self.plan.sizes)
            return Load(self.products, [point * self.width + lane])

        def result(offsets: Sequence[Dim]) -> Load:
            point = te.ravel(offsets, [side.outputs for side in sides])
            return Load(self.outputs, [point * self.width + lane])

        places = Places(product, product, result)
        transform_tile(self.code, sides, Transform.of_output, places, lane, self.machine)

    def _multiply(self, panel: Expr) -> None:
        plan, width = self.plan, self.width
        point, row, lane = Axis("point", self.size), Axis("m", plan.block), Axis("lane", width)
        batch, c = plan.product.batch, Axis("c", self.depth)
        outer = [te.upper(axis.extent) for axis in batch]
        shape = [*outer, self.panels, self.size, self.depth, width]
        weight = Load(self.weights, [te.ravel([*batch, panel, point, c, lane], shape)])
        source = Load(self.inputs, [point * self.input_stride + row * self.depth + c])
        target = Load(self.products, [(row * self.size + point) * width + lane])
        nest = Nest((row, lane), target, te.sum(source * weight, c))
        lanes, height = self.machine.lanes, self.tile.rows
        spans = [Span(lane, start, lanes, lanes) for start in range(0, width, lanes)]
        passes = -(-plan.block // height)
        with self.code.over(point):
            for start, count in tiles.balanced_strips(self.code, plan.block, height, "m"):
                here = spans[0].at(weight, 0)
                hints = next_panel(here, [c], width, te.ceildiv(start, height), passes)
                rows = [{row: start + number} for number in range(count)]
                product_tile(self.code, Contraction(nest), rows, spans, self.machine, hints)

    def _finish(self, corner: dict[Axis, Expr], panel: Expr) -> None:
        """Apply the epilogue to the results of one tile that are inside the image."""
        code, where, inside = self.code, dict(corner), []
        for slide, position in zip(self.plan.slides, self.position, strict=True):
            left = te.ceildiv(slide.axis.extent - corner[slide.axis], slide.dilation)
            inside.append(Axis("i", te.minimum(left, position.extent)))
            where[position] = inside[-1]
            where[slide.axis] = corner[slide.axis] + inside[-1] * slide.dilation
        whole, left = divmod(points([self.column]), self.width)
        for present, start, count in (
            (panel < whole, panel, self.width),
            (panel >= whole, whole, left),
        ):
            if count and present is not te.const(False, "bool"):
                spans = tiles.spans(self.column, start * self.width, count, self.machine.lanes)
                with code.if_(present), code.nested(inside):
                    tiles.register_tile(code, self.epilogue, [where], spans)

    def _filters(self) -> Array:
        plan, weight = self.plan, self.product.panel
        taps = [Axis("tap", slide.transform.taps) for slide in plan.slides]
        for slide, piece, tap in zip(plan.slides, self.pieces, taps, strict=True):
            number, last = piece * tap.extent + tap, slide.tap.extent - 1
            weight = substitute(weight, {slide.tap: te.minimum(number, last)})
            weight = te.where(number <= last, weight, 0)
        filters = tabulate(weight, [*plan.product.batch, *taps, *self.terms, self.column])
        matrix: Array = np.ones((1, 1))
        for slide in plan.slides:
            matrix = np.kron(matrix, slide.transform.filter_matrix)
        columns = filters.shape[-1]
        filters = filters.reshape(-1, matrix.shape[1], self.depth * columns)
        result = np.zeros(
            (len(filters), self.size, self.depth, self.panels * self.width), np.float32
        )
        result[..., :columns] = (matrix @ filters).reshape(-1, self.size, self.depth, columns)
        return np.moveaxis(result.reshape(*result.shape[:-1], self.panels, self.width), 3, 1)
