"""Convolution of stride 1 by Winograd's algorithm, in one or two dimensions.

A block of tiles is transformed into scratch memory. Then, a panel of output channels at a time,
come one small matrix product for each point of the tile, the inverse transform and the epilogue.
Nothing between the input and the result leaves the cache.

The taps of a third dimension count as more input channels, and so do the pieces of a long kernel.

The transforms mix all the pixels of a tile, so each result gets the rounding errors of them all. A
tile in which some window is far smaller than the whole, or that is not finite, is computed again
directly. That keeps each result's error small beside its own terms.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln import te
from tensorkiln.codegen.schedules import cook_toom, instructions, tiling
from tensorkiln.codegen.schedules.access import activations
from tensorkiln.codegen.schedules.constants import code_bits, pack_constants
from tensorkiln.codegen.schedules.cook_toom import Transform
from tensorkiln.codegen.schedules.machine import Machine
from tensorkiln.codegen.schedules.panels import Panels
from tensorkiln.codegen.schedules.parallel import in_order, share_of
from tensorkiln.codegen.schedules.prefetch import LINE
from tensorkiln.codegen.schedules.products import Contraction
from tensorkiln.codegen.schedules.register_tiles import RegisterTiles
from tensorkiln.codegen.schedules.reuse import ask
from tensorkiln.codegen.schedules.tile_transforms import Places, transform_tile
from tensorkiln.dtypes import FLOAT32, INT32, Array
from tensorkiln.loops import Builder, steps, tiles
from tensorkiln.loops.buffers import Scratch, Weights
from tensorkiln.loops.statements import Exposure, Nest, Schedule
from tensorkiln.loops.vectorize import Span, horizontal, vectorize
from tensorkiln.te import Axis, Dim, Expr, index
from tensorkiln.te.expr import Load, Var
from tensorkiln.te.functions import multiply_add
from tensorkiln.te.interpret import tabulate
from tensorkiln.te.learned import is_learned
from tensorkiln.te.scalar import all_of
from tensorkiln.te.tensor import points
from tensorkiln.te.traverse import replace, substitute

# Rounding errors multiply across dimensions, so two of them get smaller tiles than one.
_LARGEST_TILE = {1: 8, 2: 6}
# Eight points double the error of six, and a later step or pole may magnify that.
_LARGEST_EXPOSED_TILE = 6
_TAPS_OF_A_PIECE = (3, 4)
_CYCLES_PER_TRANSFORMED_VECTOR = {1: 2.5, 2: 4.0}
# In a block. The second number is allowed even where that many leave the cache.
_FEWEST_TILES, _AFFORDED_TILES, _MOST_TILES = 12, 30, 36
# With weights that are far larger than the cache, fewer passes over them matter more than it does.
_MOST_TILES_STREAMING = 64
# Each window must hold a pixel of at least this share of the tile's mean magnitude.
_LEAST_SHARE = 1 / 16
# Weights count as absent below this share of the largest.
_NEGLIGIBLE = 2.0**-12
# Magnitudes are scaled up this far, so that they overflow before any transform can.
_HEADROOM = 2.0**20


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

    def probes(self, corner: Expr) -> list[Expr]:
        """Pixels of a tile, such that each window has one. They keep clear of the padding."""
        outputs, taps = self.transform.outputs, self.transform.taps
        last = index.maximum(self.axis.extent - 1 - corner, 0) // self.dilation + (taps - 1) // 2
        groups = np.array_split(range(outputs), -(-outputs // taps))
        middle = self.transform.size // 2
        common = (min(max(middle, group[-1]), group[0] + taps - 1) for group in groups)
        return [index.minimum(int(pixel), last) for pixel in common]


@dataclass(frozen=True)
class Plan:
    product: Contraction
    slides: tuple[Slide, ...]
    channel: Axis
    # The tiles that are transformed together.
    block: int

    def __str__(self) -> str:
        return f"winograd {self.shape}"

    @property
    def shape(self) -> str:
        outputs = "x".join(str(slide.transform.outputs) for slide in self.slides)
        pieces = "x".join(str(slide.pieces) for slide in self.slides)
        is_cut = any(slide.pieces > 1 for slide in self.slides)
        return f"F({outputs})" + f" in {pieces} pieces" * is_cut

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

    def problem(self, machine: Machine) -> tiling.Problem:
        """The product at each point of a tile."""
        columns, instruction = points(self.product.columns), instructions.for_floats(machine.target)
        return tiling.Problem((self.block,), columns, self.depth, instruction, machine.target)


def candidates(product: Contraction, machine: Machine) -> Iterator[Plan]:
    source = product.broadcast
    # Its weights are float32, and four times as many, which would undo a quantization.
    if machine.frugal or product.sum.dtype is not FLOAT32 or (code_bits(product.panel) or 16) < 16:
        return
    if product.blocks or product.nest.exposure is Exposure.DIRECT:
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
        largest = _LARGEST_EXPOSED_TILE if product.nest.exposure else _LARGEST_TILE[len(taps)]
        transforms = _transforms(points([tap]), largest)
        choices.append([Slide(axis, tap, whole[axis], transform) for transform in transforms])
    if not ask(lambda weight: is_learned(weight) or _is_dense(product, weight), product.panel):
        return
    for slides in itertools.product(*choices):
        if len({slide.axis for slide in slides}) == len(slides):
            yield _with_block(Plan(product, slides, channel, 0), machine)


def _is_dense(product: Contraction, weight: Expr) -> bool:
    """Whether each filter uses every tap and most channels, so that any pixel speaks for it."""
    *taps, channel = product.sum.axes
    axes = [*product.batch, *product.columns, *taps, channel]
    sizes = np.abs(tabulate(weight, axes)).reshape(-1, points(taps), points([channel]))
    by_tap, by_channel = sizes.max(2), sizes.max(1)
    least = by_tap.max(1, keepdims=True) * _NEGLIGIBLE
    used = by_channel >= least
    return bool((by_tap >= least).all() and 2 * used.sum(1).min() >= (by_channel > 0).any(0).sum())


def _transforms(taps: int, largest: int) -> list[Transform]:
    """For the whole kernel, and for pieces of it."""
    whole = [Transform(size - taps + 1, taps) for size in cook_toom.SIZES if taps < size <= largest]
    return whole + [Transform(largest - n + 1, n) for n in _TAPS_OF_A_PIECE if 2 * n - 1 <= taps]


def _with_block(plan: Plan, machine: Machine) -> Plan:
    """As many tiles as fit in cache, but enough to be worth a pass over the weights."""
    total = te.upper(te.product(plan.grid))
    each = math.prod(plan.sizes) * plan.depth * FLOAT32.size
    most = min(max(machine.target.level2_bytes // 2 // each, _AFFORDED_TILES), _MOST_TILES)
    if each * points(plan.product.columns) > 2 * machine.target.level2_bytes:
        most = _MOST_TILES_STREAMING
    sizes = range(min(total, _FEWEST_TILES), min(total, most) + 1)
    options = [dataclasses.replace(plan, block=size) for size in sizes]
    return min(options, key=lambda option: cycles(option, machine))


def _spills(plan: Plan, machine: Machine) -> bool:
    """Whether the weights push a block's transformed inputs out of the cache."""
    size = plan.block * math.prod(plan.sizes) * plan.depth * FLOAT32.size
    return size > machine.target.level2_bytes // 2


def cycles(plan: Plan, machine: Machine) -> float:
    target, lanes = machine.target, machine.lanes
    columns, depth = points(plan.product.columns), plan.depth
    total, size = te.upper(te.product(plan.grid)), math.prod(plan.sizes)
    blocks = -(-total // plan.block)
    products = blocks * size * min(tiling.costs(plan.problem(machine)).values())
    vectors = total * size * (-(-depth // lanes) + -(-columns // lanes))
    transforms = vectors * _CYCLES_PER_TRANSFORMED_VECTOR[len(plan.slides)]
    weights = size * depth * columns * FLOAT32.size
    compute = products * (1 + 0.05 * _spills(plan, machine))
    return tiling.with_traffic(compute, weights, blocks, target) + transforms


def emit(code: Builder, plan: Plan, machine: Machine) -> Schedule:
    _Writer(code, plan, machine).write()
    return Schedule("winograd", plan.shape, ((str(plan.product), str(plan)),), has_phases=True)


class _Writer:
    def __init__(self, code: Builder, plan: Plan, machine: Machine) -> None:
        self.code, self.plan, self.machine = code, plan, machine
        nest, self.column = steps.fuse(plan.product.nest, plan.product.columns, "n")
        self.product = Contraction(nest)
        self.tile = tiling.choose(plan.problem(machine))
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
        # Weights lie in strips of columns. Targets that share them cannot go by their own tiles.
        self.strip = (machine.sharers and machine.target.strip) or self.width
        self.strips = -(-points([self.column]) // self.strip)
        count = points(plan.product.batch) * self.strips * self.size * self.depth * self.strip
        self.weights = Weights(count, FLOAT32, self.product.panel, self._filters)
        self.is_even = Scratch(plan.block, INT32, "is_even")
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
                corner = self._corner(block * plan.block + tile)
                is_even = te.cast(self._has_even_magnitudes(corner), INT32)
                code.store(self.is_even[tile], is_even * self._density)
                self._transform_input(tile, corner)
            first, panels = share_of(self.panels, share_number, slices)
            with code.over(Axis("panel", panels)) as number:
                panel = code.let("panel", te.minimum(first + number, self.panels - 1))
                self._multiply(panel, block, count)
                with code.over(Axis("tile", count)) as tile:
                    corner = self._corner(block * plan.block + tile)
                    with code.if_(self.is_even[tile] > 0):
                        self._transform_output(tile)
                    with code.else_():
                        self._compute_directly(corner, panel)
                    self._finish(corner, panel)

    @property
    def _density(self) -> Expr | int:
        """Weights that may be replaced say themselves if every tile must be computed directly."""
        product = self.plan.product
        if not ask(is_learned, product.panel):
            return 1
        return Weights(1, INT32, product.panel, lambda x: np.full(1, _is_dense(product, x), "i4"))[
            0
        ]

    def _corner(self, tile: Expr) -> dict[Axis, Expr]:
        """The first result of a tile."""
        plan = self.plan
        digits = te.unravel(te.minimum(tile, te.product(plan.grid) - 1), plan.grid)
        corner = dict(zip(plan.images, digits, strict=False))
        for slide, digit in zip(plan.slides, digits[len(plan.images) :], strict=True):
            corner[slide.axis] = slide.origin(digit)
        return {axis: self.code.let("corner", start) for axis, start in corner.items()}

    def _pixel(self, corner: dict[Axis, Expr], offsets: Sequence[Dim]) -> Expr:
        where: dict[Axis, Dim] = dict(corner)
        for slide, piece, offset in zip(self.plan.slides, self.pieces, offsets, strict=True):
            # Past the edge any pixel will do: it meets a tap of zero, or only reaches results
            # that are dropped.
            last = slide.axis.extent - 1 + (slide.tap.extent - 1) * slide.dilation
            reach = (piece * slide.transform.taps + offset) * slide.dilation
            where[slide.axis] = te.minimum(corner[slide.axis] + reach, last)
            where[slide.tap] = 0
        return substitute(self.product.broadcast, where)

    def _has_even_magnitudes(self, corner: dict[Axis, Expr]) -> Expr:
        """A pixel's magnitude is the sum over its channels, each times its largest weight."""
        code, plan, lanes = self.code, self.plan, self.machine.lanes
        axes = [*plan.product.batch, *self.terms]
        gains = Weights(points(axes), FLOAT32, self.product.panel, self._gains)
        gain = gains[te.ravel(axes, [axis.extent for axis in axes])]

        def add_up(magnitudes: list[Expr], loops: Sequence[Axis]) -> list[Var]:
            sums = [code.variable("magnitude", 0, FLOAT32, lanes) for _ in magnitudes]
            with code.nested([*self.terms[:-1], *loops]):
                for (span,) in tiles.vector_strips(code, plan.channel, lanes, 1):
                    for each, term in zip(sums, magnitudes, strict=True):
                        code.assign(each, vectorize(multiply_add(term, gain, each), span))
            return sums

        lines = [Axis("y", size) for size in plan.sizes[:-1]]
        line = [abs(self._pixel(corner, [*lines, x])) for x in range(plan.sizes[-1])]
        (whole,) = add_up([functools.reduce(operator.add, line)], lines)
        # A piece that is filled up with zero taps has pixels outside the window.
        pairs = zip(self.pieces, plan.slides, strict=True)
        is_full = all_of([piece < x.tap.extent // x.transform.taps for piece, x in pairs])
        spots = itertools.product(*(slide.probes(corner[slide.axis]) for slide in plan.slides))
        probes = add_up([te.where(is_full, abs(self._pixel(corner, x)), 0) for x in spots], [])
        margins = (probe * (self.size / _LEAST_SHARE) - whole for probe in probes)
        # An infinite or NaN magnitude makes the second term NaN.
        totals = [horizontal("add", margin + (whole - whole), lanes) for margin in margins]
        return all_of([total >= 0 for total in tiles.named(code, totals)])

    def _compute_directly(self, corner: dict[Axis, Expr], panel: Expr) -> None:
        plan, product, lane = self.plan, self.product, Axis("lane", self.width)
        panels = Panels(product.panel, plan.product.batch, self.column, product.terms)
        weight = panels.tables(self.machine.target.strip or self.width, self.machine.lanes)
        where: dict[Axis, Dim] = {**corner, self.column: panel * self.width + lane}
        for slide, position in zip(plan.slides, self.position, strict=True):
            reached = corner[slide.axis] + position * slide.dilation
            where[slide.axis] = te.minimum(reached, slide.axis.extent - 1)
        place = te.ravel(self.position, [axis.extent for axis in self.position])
        value = substitute(te.sum(product.broadcast * weight, product.terms), where)
        nest = Nest((), Load(self.outputs, [place * self.width + lane]), value)
        *outer, inner = self.position
        spans = tiles.spans(lane, 0, self.width, self.machine.lanes)
        with self.code.nested(outer):
            for start, count in tiles.balanced_strips(self.code, inner.extent, 2, "i"):
                rows = [{inner: start + number} for number in range(count)]
                tiles.register_tile(self.code, nest, rows, spans)

    def _transform_input(self, tile: Expr, corner: dict[Axis, Expr]) -> None:
        plan, term = self.plan, te.ravel(self.terms, [axis.extent for axis in self.terms])

        def place(offsets: Sequence[Dim]) -> Load:
            point = te.ravel(offsets, plan.sizes)
            return Load(self.inputs, [point * self.input_stride + tile * self.depth + term])

        sides = [slide.transform for slide in plan.slides]
        places = Places(functools.partial(self._pixel, corner), place, place)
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

    def _multiply(self, panel: Expr, block: Expr, present: Expr) -> None:
        plan, width = self.plan, self.width
        point, row, lane = Axis("point", self.size), Axis("m", plan.block), Axis("lane", width)
        batch, c = plan.product.batch, Axis("c", self.depth)
        outer = [te.upper(axis.extent) for axis in batch]
        lanes, height = self.machine.lanes, self.tile.rows
        place_in_strips: list[Dim] = [panel, point, c, lane]
        if self.strip != width:
            vectors = self.strip // lanes
            vector = te.minimum(panel * width // lanes + lane // lanes, self.strips * vectors - 1)
            place_in_strips = [vector // vectors, point, c, vector % vectors * lanes + lane % lanes]
        shape = [*outer, self.strips, self.size, self.depth, self.strip]
        weight = Load(self.weights, [te.ravel([*batch, *place_in_strips], shape)])
        source = Load(self.inputs, [point * self.input_stride + row * self.depth + c])
        place = Load(self.products, [(row * self.size + point) * width + lane])
        nest, target = Nest((row, lane), place, te.sum(source * weight, c)), self.machine.target
        writer = RegisterTiles.of(nest, instructions.for_floats(target))
        spans = [Span(lane, start, lanes, lanes) for start in range(0, width, lanes)]
        passes, prefetches = -(-plan.block // height), target.core.prefetches
        with self.code.over(point):
            # While a block has about as many tiles as points, each point can fetch for one.
            lines = self._far_lines((block + 1) * plan.block + point)
            for start, count in tiles.balanced_strips(self.code, plan.block, height, "m"):
                number = te.ceildiv(start, height)
                ahead = 1, self.depth * self.strip, number, passes
                firsts = spans[:: self.strip // lanes]
                hints = [hint for x in firsts for hint in writer.prefetches(weight, x, *ahead)]
                if _spills(plan, self.machine):
                    following = te.minimum(point + 1, point.hi)
                    its_rows = substitute(source, {point: following, row: start, c: 0})
                    hints += writer.hints_for(its_rows, count * self.depth)
                for first, length, line in lines:
                    for turn in range(0, points([line]), passes):
                        here = substitute(first, {line: te.minimum(turn + number, line.hi)})
                        hints += writer.hints_for(here, length, panel, self.panels)
                rows = [{row: start + n} for n in range(count)]
                with self.code.if_(start < present):
                    writer.write(self.code, rows, spans, hints * prefetches)

    def _far_lines(self, tile: Expr) -> list[tuple[Expr, int, Axis]]:
        """What a tile is the first to read or write of large images, to fetch during the products.

        Each is given by the start of a line, its length, and the axis that counts the lines.
        """
        *outer, inner = self.plan.slides
        nest, cache, found = self.product.nest, self.machine.target.level2_bytes, []
        line = Axis("line", math.prod(slide.transform.outputs for slide in outer))
        where: dict[Axis, Dim] = dict.fromkeys([self.column, *self.product.terms], 0)
        where |= self._corner(tile) | {slide.tap: slide.tap.hi for slide in self.plan.slides}
        for slide in outer:
            where[slide.axis] = te.minimum(where[slide.axis] + line, slide.axis.extent - 1)
        for load in (nest.target, *activations(nest.value)):
            channel = self.plan.channel if load is self.product.broadcast else self.column
            strides = [index.stride(load.args[0], axis) for axis in (channel, inner.axis)]
            is_dense = strides == [1, channel.extent] and inner.dilation == 1
            if is_dense and load.tensor.capacity * load.dtype.size > cache:
                length = points([channel]) * inner.transform.outputs
                found.append((substitute(load, where), length, line))
        return found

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

    def _kernels(self, weight: Expr) -> Array:
        """The weights by batch, tap, term and column."""
        plan = self.plan
        taps = [Axis("tap", slide.transform.taps) for slide in plan.slides]
        for slide, piece, tap in zip(plan.slides, self.pieces, taps, strict=True):
            number, last = piece * tap.extent + tap, slide.tap.extent - 1
            weight = substitute(weight, {slide.tap: te.minimum(number, last)})
            weight = te.where(number <= last, weight, 0)
        filters = tabulate(weight, [*plan.product.batch, *taps, *self.terms, self.column])
        return filters.reshape(-1, points(taps), self.depth, filters.shape[-1])

    def _gains(self, weight: Expr) -> Array:
        largest = np.abs(self._kernels(weight)).max((1, 3)).astype(np.float64)
        top = largest.max() or 1
        return np.asarray(
            np.maximum(largest / top, _NEGLIGIBLE) * _HEADROOM * max(top, 1), np.float32
        )

    def _filters(self, weight: Expr) -> Array:
        filters = self._kernels(weight)
        matrix: Array = np.ones((1, 1))
        for slide in self.plan.slides:
            matrix = np.kron(matrix, slide.transform.filter_matrix)
        columns = filters.shape[-1]
        filters = filters.reshape(-1, matrix.shape[1], self.depth * columns)
        result = np.zeros(
            (len(filters), self.size, self.depth, self.strips * self.strip), np.float32
        )
        result[..., :columns] = (matrix @ filters).reshape(-1, self.size, self.depth, columns)
        return np.moveaxis(result.reshape(*result.shape[:-1], self.strips, self.strip), 3, 1)
