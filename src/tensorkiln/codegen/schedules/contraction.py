"""The loops of a sum of products in floating point.

A tile of rows by vectors stays in registers for the whole sum. One factor is broadcast from
wherever it lies. The other is read from panels that are a tile wide: packed at compile time if it
is constant, and else into scratch memory.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tensorkiln import te
from tensorkiln.codegen.schedules import tiling
from tensorkiln.codegen.schedules.access import activations, step
from tensorkiln.codegen.schedules.constants import code_bits, pack_constants, packed, table
from tensorkiln.codegen.schedules.machine import Machine
from tensorkiln.codegen.schedules.parallel import in_order, share_of
from tensorkiln.codegen.schedules.prefetch import epilogue_data, next_panel
from tensorkiln.codegen.schedules.products import Contraction
from tensorkiln.dtypes import FLOAT32
from tensorkiln.loops import Builder, steps, tiles
from tensorkiln.loops.buffers import Scratch, Weights
from tensorkiln.loops.statements import Nest, Statement, map_expressions
from tensorkiln.loops.vectorize import Span, vectorize
from tensorkiln.te import Axis, Dim, Expr, index
from tensorkiln.te.expr import Apply, Load
from tensorkiln.te.tensor import points
from tensorkiln.te.traverse import loads, substitute

# A panel that comes from memory must serve this many tiles to be worth the trip or the copy.
_FEWEST_PASSES, _FEWEST_PASSES_STAGED = 8, 48
_FEWEST_STREAMS = 3
# With more rows, quantized weights are decoded once into scratch memory, not by each tile.
_MOST_ROWS_DECODING = 4
# Terms this many elements apart use little of each cache line, and may all want one cache set.
_FAR_APART, _FEWEST_TERMS_GATHERING, _FEWEST_PANELS_GATHERING = 256, 32, 4


def candidates(product: Contraction, machine: Machine) -> dict[tiling.Tile, float]:
    """Each possible register tile, with the cycles that it is expected to take."""
    lines, columns = _merged_extents(product), te.product(x.extent for x in product.columns)
    depth, target = points(product.sum.axes), machine.target
    weights = depth * te.upper(columns) * FLOAT32.size

    def cycles(tile: tiling.Tile) -> float:
        compute = tiling.cycles(tile, lines, columns, depth, target)
        return points(product.batch) * tiling.with_traffic(compute, weights, 1, target)

    options = list(tiling.candidates(lines, columns, target))
    # Codes that share a byte go to neighbouring vectors of a tile.
    sharing = max(8 // (code_bits(product.panel) or 8), 1)
    fitting = [tile for tile in options if tile.vectors % sharing == 0]
    return {tile: cycles(tile) for tile in fitting or options}


def emit(code: Builder, products: Mapping[Contraction, tiling.Tile], machine: Machine) -> str:
    """Several products must share their rows. They then count as one with all their columns."""
    first, *others = (_prepare(code, *item, machine) for item in products.items())
    with code.nested(next(iter(products)).batch, parallel=True):
        if (first.is_resident or first.gathers_rows) and not others:
            first.write_by_rows()
        else:
            with code.over(Axis("block", first.blocks), parallel=True) as block:
                for each in (first, *others):
                    each.write_by_panels(block, first.blocks)
    return f"contraction {first.tile.rows}x{first.width}"


def product_tile(
    code: Builder,
    product: Contraction,
    places: Sequence[Mapping[Axis, Dim]],
    spans: Sequence[Span],
    machine: Machine,
    beside: Sequence[Statement] = (),
) -> None:
    """One register tile. Where the target multiplies by a lane, one load serves several steps."""
    lanes, last, source = machine.lanes, product.sum.axes[-1], product.broadcast
    if not (
        machine.target.multiplies_by_lane
        and isinstance(source, Load)
        and index.stride(source.args[0], last) == 1
        and index.exact_quotient(last.extent, lanes) not in (None, 0)
    ):
        tiles.register_tile(code, product.nest, places, spans, beside=beside)
        return
    nest, _, inner = steps.split(product.nest, last, lanes)
    split = Contraction(nest)
    vector = vectorize(split.broadcast, Span(inner, 0, lanes, lanes))
    by_lane = split.with_factors(Apply("lane", (vector, inner), FLOAT32), split.panel)
    hints = map_expressions(beside, lambda x: substitute(x, {last: split.sum.axes[-2] * lanes}))
    tiles.register_tile(code, by_lane.nest, places, spans, lanes, hints)


def _prepare(
    code: Builder, contraction: Contraction, tile: tiling.Tile, machine: Machine
) -> _Loops:
    nest, column = steps.fuse(contraction.nest, contraction.columns, "n")
    product = Contraction(nest)
    depth = points(product.sum.axes)
    width = tile.vectors * machine.lanes
    staged = None
    is_coded = product.has_constant_panel and code_bits(product.panel) is not None
    if product.has_constant_panel:
        # One core draws more from memory through several streams than through one.
        large = depth * points([column]) * FLOAT32.size > machine.target.level2_bytes
        streams = large and points(product.rows) <= tile.rows and tile.vectors >= _FEWEST_STREAMS
        across = machine.lanes if streams and not is_coded else width
        panels = _packed_panels(product, column, across, machine.lanes)
        product = product.with_factors(product.broadcast, panels)
    if is_coded:
        is_staged = points(product.rows) > _MOST_ROWS_DECODING
    else:
        is_staged = not contraction.has_constant_panel and _needs_staging(product, column, tile)
    if is_staged:
        staged = product
        scratch = Scratch(depth * width, FLOAT32, "panel")
        position = te.ravel(product.sum.axes, [axis.extent for axis in product.sum.axes])
        read = Load(scratch, [position * width + column % width])
        product = product.with_factors(product.broadcast, read)
    batch = contraction.batch
    nest = steps.coalesce(pack_constants(product.nest, column), keep=[*batch, column])
    rows = [axis for axis in nest.axes if axis is not column and axis not in batch]
    nest, line, row = tile.fuse_rows(nest, rows)
    return _Loops(code, Contraction(nest), line, row, column, tile, staged, machine)


def _merged_extents(product: Contraction) -> list[Dim]:
    """The extents of the rows, once those that lie in one line in memory count as one."""
    keep = [*product.batch, *product.columns]
    merged = steps.coalesce(pack_constants(product.nest), keep=[*keep, *product.sum.axes])
    return [axis.extent for axis in merged.axes if axis not in keep]


def _packed_panels(product: Contraction, column: Axis, width: int, lanes: int) -> Expr:
    count = te.upper(column.extent)
    panel, lane = Axis("panel", -(-count // width)), Axis("lane", width)
    position = panel * width + lane

    def layout(part: Expr) -> Load:
        batch = [axis for axis in product.batch if axis in part.free]
        inner = [axis for axis in product.sum.axes if axis in part.free]
        if column not in part.free:
            return table(part, [*batch, *inner])
        value = substitute(part, {column: te.minimum(position, count - 1)})
        read_at = [*batch, column // width, *inner, column % width]
        return table(value, [*batch, panel, *inner, lane], read_at)

    return packed(product.panel, [*product.batch, column, *product.sum.axes], layout, lanes)


def _needs_staging(product: Contraction, column: Axis, tile: tiling.Tile) -> bool:
    """A copy pays unless the factor lies in line and is in cache already or is read only once."""
    panel = product.panel
    if not isinstance(panel, Load) or not activations(panel):
        return True
    few_passes = points(product.rows) <= 2 * tile.rows
    near = few_passes or isinstance(panel.tensor, Scratch | Weights)
    return not near or index.stride(panel.args[0], column) != 1


@dataclass
class _Loops:
    code: Builder
    product: Contraction
    line: Axis
    row: Axis
    column: Axis
    tile: tiling.Tile
    # The contraction as it was before its panel was moved to scratch memory.
    staged: Contraction | None
    machine: Machine

    @property
    def width(self) -> int:
        return self.tile.vectors * self.machine.lanes

    @property
    def _rows(self) -> int:
        return points([self.line, self.row])

    @property
    def _rows_of_this_call(self) -> Dim:
        return te.product([self.line.extent, self.row.extent])

    @property
    def is_resident(self) -> bool:
        """Whether all panels stay in cache while the rows go by."""
        size = points([*self.product.sum.axes, self.column]) * FLOAT32.size
        small = size <= self.machine.target.level2_bytes // 8
        return small and self.staged is None and self._rows > self.tile.rows

    @property
    def gathers_rows(self) -> bool:
        """Whether the terms of a row lie so far apart that they are worth copying side by side."""
        source, axes = self.product.broadcast, self.product.sum.axes
        if not isinstance(source, Load) or self.staged is not None or self.machine.target.is_bare:
            return False
        far = all(step(source, axis) >= _FAR_APART for axis in axes)
        near = points([*axes, self.column]) * FLOAT32.size <= 8 * self.machine.target.level2_bytes
        reused = points([self.column]) >= _FEWEST_PANELS_GATHERING * self.width
        return far and near and reused and points(axes) >= _FEWEST_TERMS_GATHERING

    @property
    def blocks(self) -> Dim:
        """Into how many parts the rows must go for each to stay in cache while the panels go by."""
        sources = [load.tensor.capacity for load in activations(self.product.broadcast)]
        footprint = min([self._rows * points(self.product.sum.axes), *sources]) * FLOAT32.size
        wanted = -(-footprint // (self.machine.target.level2_bytes // 2))
        passes = _FEWEST_PASSES if self.staged is None else _FEWEST_PASSES_STAGED
        most = max(min(wanted, self._rows // (passes * self.tile.rows)), 1)
        # Each block reads all the panels, so a call with fewer rows takes fewer blocks.
        needed = te.ceildiv(self._rows_of_this_call * most, max(self._rows, 1))
        return te.as_dim(index.maximum(needed, min(most, self.machine.threads)))

    def write_by_rows(self) -> None:
        for places, _ in self._row_tiles(0, 1):
            if self.gathers_rows:
                with in_order(self.code):
                    self._gathered(places)._across_panels(places)
            else:
                self._across_panels(places)

    def _across_panels(self, places: list[dict[Axis, Dim]]) -> None:
        for spans in self._panels():
            self._tile(places, spans)

    def _gathered(self, places: list[dict[Axis, Dim]]) -> _Loops:
        """Copy the rows of one tile to scratch memory, and give the loops that read them there."""
        product, axes, first = self.product, self.product.sum.axes, places[0][self.row]
        scratch = Scratch(points(axes) * len(places), FLOAT32, "rows")
        term = te.ravel(axes, [axis.extent for axis in axes])
        place = Load(scratch, [term * len(places) + self.row - first])
        with self.code.nested(axes):
            tiles.register_tile(self.code, Nest((), place, product.broadcast), places)
        return dataclasses.replace(self, product=product.with_factors(place, product.panel))

    def write_by_panels(self, block: Expr, blocks: Dim) -> None:
        passes = te.ceildiv(self._rows_of_this_call // blocks, self.tile.rows)
        for spans in self._panels():
            self._stage(spans)
            for places, number in self._row_tiles(block, blocks):
                self._tile(places, spans, self._prefetches(spans, number, passes))

    def _panels(self) -> Iterator[list[Span]]:
        return tiles.vector_strips(self.code, self.column, self.machine.lanes, self.tile.vectors)

    def _row_tiles(self, block: Dim, blocks: Dim) -> Iterator[tuple[list[dict[Axis, Dim]], Dim]]:
        """The rows of each tile of a block, and about which of its tiles that is."""
        code, height, extent = self.code, self.tile.rows, self.row.extent

        def places(line: Dim, start: Dim, count: int) -> list[dict[Axis, Dim]]:
            return [{self.line: line, self.row: start + number} for number in range(count)]

        if blocks == 1 or self.line.extent != 1:
            first, lines = share_of(self.line.extent, block, blocks)
            with code.over(Axis("y", lines), parallel=True) as line:
                for start, count in tiles.balanced_strips(code, extent, height, "m", parallel=True):
                    number = line * te.ceildiv(extent, height) + te.ceildiv(start, height)
                    yield places(first + line, start, count), number
            return
        first, whole = share_of(extent // height, block, blocks)
        with code.over(Axis("m", whole), parallel=True) as number:
            yield places(0, (first + number) * height, height), number
        with code.if_(te.equal(block, blocks - 1)):
            left = te.as_dim(extent % height)
            for start, count in tiles.balanced_strips(code, left, height, "m", parallel=True):
                yield places(0, extent - left + start, count), whole

    def _tile(
        self, places: list[dict[Axis, Dim]], spans: list[Span], beside: Sequence[Statement] = ()
    ) -> None:
        self.code.add(*epilogue_data(self.product.nest, places, spans, self.machine))
        product_tile(self.code, self.product, places, spans, self.machine, beside)

    def _stage(self, spans: list[Span]) -> None:
        if self.staged is None:
            return
        axes = self.staged.sum.axes
        source = packed(self.staged.panel)
        (scratch,) = loads(self.product.panel)
        lane, lanes = Axis("lane", self.width), self.machine.lanes
        position = te.ravel(axes, [axis.extent for axis in axes])
        place = Load(scratch.tensor, [position * self.width + lane])
        with self.code.nested(axes):
            for span in spans:
                slot = Span(lane, span.start % self.width, lanes, lanes)
                self.code.store(vectorize(place, slot), vectorize(source, span))

    def _prefetches(self, spans: list[Span], number: Dim, passes: Dim) -> list[Statement]:
        panel = self.product.panel
        if not self.machine.target.prefetches or not isinstance(panel, Load):
            return []
        in_one_stream = index.stride(panel.args[0], self.product.sum.axes[-1]) == self.width
        if not isinstance(panel.tensor, Weights) or not in_one_stream:
            return []
        here, axes = spans[0].at(panel, 0), self.product.sum.axes
        return next_panel(here, axes, self.width, number, passes)
