"""The product engine: the loops of a sum of products, in floats or in integers.

A tile of rows by vectors stays in registers while the sum runs. One factor is broadcast from its
rows, and the other is read from panels. Three things describe a kernel:

- The multiply-add instruction, which the operands' storage types and the target decide.
- How each operand is staged. Rows are read in place, or copied to scratch memory a tile at a time.
  Panels are packed at compile time, read in place, or copied to scratch memory.
- What stays in cache: the panels while the rows go by, the rows while the panels go by, or a block
  of each while totals in scratch memory take the sum a part at a time.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping

from tensorkiln import te
from tensorkiln.codegen.schedules import (
    instructions,
    staging,
    tiling,
    totals,
    transposition,
    vectors,
)
from tensorkiln.codegen.schedules.access import activations
from tensorkiln.codegen.schedules.machine import Machine
from tensorkiln.codegen.schedules.operands import Operands, merged_rows, packed_panel
from tensorkiln.codegen.schedules.panels import codes_in_a_byte, strip_for
from tensorkiln.codegen.schedules.parallel import in_order, share_of
from tensorkiln.codegen.schedules.prefetch import LINE, epilogue_data
from tensorkiln.codegen.schedules.products import Contraction
from tensorkiln.codegen.schedules.register_tiles import RegisterTiles
from tensorkiln.codegen.schedules.tiling import Tile
from tensorkiln.dtypes import FLOAT32, FLOAT64
from tensorkiln.loops import Builder, steps, tiles
from tensorkiln.loops.buffers import Scratch, Weights
from tensorkiln.loops.statements import Nest, Prefetch, Schedule, Statement
from tensorkiln.loops.vectorize import Span
from tensorkiln.te import Axis, Dim, Expr, index
from tensorkiln.te.expr import Load
from tensorkiln.te.tensor import points
from tensorkiln.te.traverse import loads, substitute

# A panel that comes from memory must serve this many tiles to be worth the trip or the copy.
_FEWEST_PASSES, _FEWEST_PASSES_STAGED = 8, 48
# A part of a split sum is so short that its panel stays in the first cache, unless there would be
# too many parts.
_FEWEST_TERMS_SPLIT, _TERMS_IN_A_PART, _MOST_PARTS = 1025, 128, 128

Places = list[dict[Axis, Dim]]


def candidates(product: Contraction, machine: Machine) -> dict[Tile, float]:
    """Each possible register tile, with the cycles that it is expected to take."""
    instruction, target = instructions.select(product, machine.target), machine.target
    keep = [*product.batch, *product.columns]
    merged = merged_rows(product.nest, [*keep, *product.terms])
    lines = tuple(points([axis]) for axis in merged.axes if axis not in keep)
    columns, depth = points(product.columns), points(product.terms)
    costs = tiling.costs(tiling.Problem(lines, columns, depth, instruction, target))
    weights, sharing = depth * columns * instruction.weight.size, codes_in_a_byte(product.panel)
    fitting = [tile for tile in costs if tile.vectors % sharing == 0]
    return {
        tile: points(product.batch) * tiling.with_traffic(costs[tile], weights, 1, target)
        for tile in fitting or costs
    }


def emit(code: Builder, products: Mapping[Contraction, Tile], machine: Machine) -> Schedule:
    """Several products must share their rows. They then count as one with all their columns."""
    (product, tile), *others = products.items()
    with code.nested(product.batch, parallel=True):
        if others:
            loops = [_Loops(code, *item, machine) for item in products.items()]
            with code.over(Axis("block", loops[0].row_blocks), parallel=True) as block:
                for each in loops:
                    each.write_by_panels(block, loops[0].row_blocks)
        else:
            write_one(code, product, tile, machine)
    width = tile.vectors * instructions.select(product, machine.target).lanes
    choices = tuple((str(each), str(plan)) for each, plan in products.items())
    kind = "integer" if product.is_integer else "half" if product.has_pairs else "contraction"
    return Schedule(kind, f"{tile.rows}x{width}", choices)


def write_one(code: Builder, product: Contraction, tile: Tile, machine: Machine) -> None:
    """The loops for one point of the batch."""
    if _outgrows_cache(product, tile, machine):
        _write_in_parts(code, product, tile, machine)
        return
    for band in transposition.bands_of(code, product, machine):
        _Loops(code, band, tile, machine).write()


def _row_elements(product: Contraction) -> int:
    """The windows of a convolution overlap, so its rows take less room than they would apart."""
    sources = [load.tensor.capacity for load in activations(product.broadcast)]
    return min([points([*product.rows, *product.terms]), *sources])


def can_share_rows(product: Contraction, tile: Tile, machine: Machine) -> bool:
    """Products that share their rows read them whole and in place."""
    is_scattered = staging.is_scattered(product.broadcast, product.terms)
    return not is_scattered and not _outgrows_cache(product, tile, machine)


def _outgrows_cache(product: Contraction, tile: Tile, machine: Machine) -> bool:
    """Whether the sum is so long that one panel and a few tiles of rows do not fit together."""
    rows, terms = points(product.rows), points(product.terms)
    if (
        product.sum.dtype is not FLOAT32
        or product.blocks
        or machine.frugal
        or rows <= 2 * tile.rows
    ):
        return False
    block = min(_row_elements(product), _FEWEST_PASSES * tile.rows * terms)
    needed = (block + terms * tile.vectors * machine.lanes) * FLOAT32.size
    return needed > machine.target.level2_bytes and terms >= _FEWEST_TERMS_SPLIT


def _write_in_parts(code: Builder, given: Contraction, tile: Tile, machine: Machine) -> None:
    """For a block of rows and columns, add one part of the sum after another to the totals."""
    nest, column = steps.fuse(given.nest, given.columns, "n")
    product, keep = Contraction(nest), [*given.batch, column]
    if product.has_constant_panel:
        product = product.with_factors(product.broadcast, packed_panel(product, tile, machine))
    nest = merged_rows(product.nest, keep, column)
    nest, row = steps.fuse(nest, [axis for axis in nest.axes if axis not in keep], "m")
    axes = nest.reductions[0].axes
    parts = steps.Runs.of(axes, max(_TERMS_IN_A_PART, points(axes) // _MOST_PARTS))
    # One more line keeps the rows of a tile from sharing a cache set.
    pitch = points(parts.inner) + LINE
    height, across = _block_sizes(points([row]), points([column]), pitch, tile, machine)
    with (
        code.over(Axis("rows", te.ceildiv(row.extent, height)), parallel=True) as down,
        code.over(Axis("columns", te.ceildiv(column.extent, across)), parallel=True) as along,
        in_order(code),
    ):
        m = Axis("m", te.clamp(row.extent - down * height, 0, height))
        n = Axis("n", te.clamp(column.extent - along * across, 0, across))
        block = Contraction(steps.at(nest, {row: down * height + m, column: along * across + n}))
        source, panel = (substitute(x, parts.positions) for x in block.sum.body.args)
        term = te.ravel(parts.inner, [te.upper(axis.extent) for axis in parts.inner])
        copy = Load(Scratch(height * pitch, FLOAT32, "rows"), [m * pitch + term])
        with totals.accumulating(code, block, [m], n, machine) as total, code.nested(parts.outer):
            vectors.emit(code, Nest((m, *parts.inner), copy, source), machine)
            part = Nest((m, n), total, total + te.sum(copy * panel, parts.inner))
            _Loops(code, Contraction(part), tile, machine).write()


def _block_sizes(
    rows: int, columns: int, pitch: int, tile: Tile, machine: Machine
) -> tuple[int, int]:
    """As many rows as stay in cache, and as many columns as keep the totals near it."""
    cache, threads = machine.target.level2_bytes // FLOAT32.size, machine.threads
    down = -(-rows // max(cache * 3 // 5 // pitch, tile.rows))
    height = -(-rows // down)
    along = -(-columns * height // (2 * cache))
    along *= threads // math.gcd(down * along, threads)
    whole = math.lcm(tile.vectors * machine.lanes, machine.target.strip or 1)
    return height, -(-columns // (along * whole)) * whole


class _Loops:
    def __init__(self, code: Builder, product: Contraction, tile: Tile, machine: Machine) -> None:
        self._code, self._tile, self._machine = code, tile, machine
        self._operands = operands = Operands(product, tile, machine)
        instruction, stepped = operands.instruction, operands.stepped
        self._line, self._row, self._column = operands.line, operands.row, operands.column
        self._rows = points([self._line, self._row])
        self._row_bytes = _row_elements(product) * instruction.operand.size
        self._panel_bytes = points([*product.terms, self._column]) * instruction.weight.size
        # With no loop left in the sum or over panels, gcc would hoist more constants than fit.
        is_short = points(operands.nest.reductions[0].axes) <= instruction.unroll
        if instruction.by_lane and is_short and points([self._column]) <= operands.width:
            instruction = dataclasses.replace(instruction, unroll=1)
        halves = points([stepped.half]) if stepped else 1
        self._tiles = RegisterTiles.of(operands.nest, instruction, halves)
        if not stepped and self._is_narrow:
            self._tiles = self._tiles.sharing_loads(self._row)

    @property
    def _is_narrow(self) -> bool:
        """Whether loads bound the tile, and registers are left to keep what its rows load."""
        tile, target = self._tile, self._machine.target
        has_room = (tile.rows + 1) * (tile.vectors + 1) <= target.registers
        is_one_panel = points([self._column]) <= self._operands.width
        return has_room and is_one_panel and target.core.unrolled > 0

    def write(self) -> None:
        code, operands = self._code, self._operands
        is_small = self._panel_bytes <= self._machine.target.level2_bytes // 8
        is_resident = is_small and not operands.staged_panels and self._rows > self._tile.rows
        if not operands.staged_rows and not is_resident:
            with code.over(Axis("block", self.row_blocks), parallel=True) as block:
                self.write_by_panels(block, self.row_blocks)
        elif not operands.staged_panels:
            self._write_by_rows()
        else:
            with in_order(code):
                for spans in self._panels():
                    self._stage(spans)
                self._write_by_rows()

    def write_by_panels(self, block: Expr, blocks: Dim) -> None:
        passes = te.ceildiv(self._rows_of_this_call // blocks, self._tile.rows)
        for spans in self._panels():
            self._stage(spans)
            for places, number in self._row_tiles(block, blocks):
                self._write_tile(places, spans, self._prefetches(spans[0], number, passes))

    def _write_by_rows(self) -> None:
        blocks = self._column_blocks
        with self._code.over(Axis("block", blocks), parallel=True) as block:
            for places, _ in self._row_tiles(0, 1):
                if self._operands.staged_rows:
                    self._operands.staged_rows.write(self._code, places, self._machine)
                for spans in self._panels(block, blocks):
                    self._write_tile(places, spans, [])

    @property
    def _rows_of_this_call(self) -> Dim:
        return te.product([self._line.extent, self._row.extent])

    @property
    def row_blocks(self) -> Dim:
        """Into how many parts the rows must go for each to stay in cache while the panels go by."""
        wanted = -(-self._row_bytes // (self._machine.target.level2_bytes // 2))
        passes = _FEWEST_PASSES_STAGED if self._operands.staged_panels else _FEWEST_PASSES
        most = max(min(wanted, self._rows // (passes * self._tile.rows)), 1)
        # Each block reads all the panels, so a call with fewer rows takes fewer blocks.
        needed = te.ceildiv(self._rows_of_this_call * most, max(self._rows, 1))
        return te.as_dim(index.maximum(needed, min(most, self._machine.threads)))

    @property
    def _column_blocks(self) -> int:
        """Into how many parts the columns go, for each to stay in cache while the rows go by."""
        panels = te.lower(self._column.extent) // self._operands.width
        passes, cache = -(-self._rows // self._tile.rows), self._machine.target.level2_bytes
        for_cache = -(-self._panel_bytes // (cache // 2)) if passes > 1 else 1
        threads = self._machine.threads if passes < 4 * self._machine.threads else 1
        return max(min(-(-for_cache // threads) * threads, panels), 1)

    def _panels(self, block: Dim = 0, blocks: int = 1) -> Iterator[list[Span]]:
        has_doubles = self._operands.instruction.operand is FLOAT64
        for spans in self._strips(block, blocks):
            yield [dataclasses.replace(span, has_doubles=has_doubles) for span in spans]

    def _strips(self, block: Dim, blocks: int) -> Iterator[list[Span]]:
        code, column, width = self._code, self._column, self._operands.width
        lanes = self._operands.instruction.lanes
        if blocks == 1 and (strip := self._streamed_strip):
            count = column.extent // width
            with code.over(Axis("n", count), parallel=True) as number:
                starts = ((number + each * count) * strip for each in range(width // strip))
                yield [x for start in starts for x in tiles.spans(column, start, strip, lanes)]
            yield from tiles.last_strips(code, column, lanes, self._tile.vectors)
            return
        if blocks == 1:
            yield from tiles.vector_strips(code, column, lanes, self._tile.vectors)
            return
        first, count = share_of(column.extent // width, block, blocks)
        with code.over(Axis("n", count)) as number:
            yield tiles.spans(column, (first + number) * width, width, lanes)
        with code.if_(te.equal(block, blocks - 1)):
            yield from tiles.last_strips(code, column, lanes, self._tile.vectors)

    @property
    def _streamed_strip(self) -> int | None:
        """The width of the weights' strips, if a tile is to take some that lie far apart.

        Weights that are read only once then come as a few long streams. The processor fetches
        those two fifths faster than one, or than many short ones.
        """
        weight, width = self._tiles.weight, self._operands.width
        is_read_once = self._rows <= self._tile.rows
        if weight is None or not is_read_once or not self._machine.target.core.prefetches:
            return None
        strip = self._strip_of(weight)
        return strip if strip < width and width % strip == 0 else None

    def _strip_of(self, weight: Load) -> int:
        instruction, target = self._operands.instruction, self._machine.target
        return strip_for(weight, points([self._column]), self._tile, instruction, target)

    def _row_tiles(self, block: Dim, blocks: Dim) -> Iterator[tuple[Places, Dim]]:
        """The rows of each tile of a block, and about which of its tiles that is."""
        code, height, extent = self._code, self._tile.rows, self._row.extent

        def places(line: Dim, start: Dim, count: int) -> Places:
            slot = self._operands.slot
            return [{self._line: line, self._row: start + n, slot: n} for n in range(count)]

        if blocks == 1 or self._line.extent != 1:
            first, lines = share_of(self._line.extent, block, blocks)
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

    def _stage(self, spans: list[Span]) -> None:
        if staged := self._operands.staged_panels:
            staged.panels.stage(self._code, staged.place, spans)

    def _write_tile(self, places: Places, spans: list[Span], beside: list[Statement]) -> None:
        self._code.add(*epilogue_data(self._tiles.nest, places, spans, self._machine))
        target, source = self._machine.target, self._tiles.row
        size = 0 if source is None else source.tensor.capacity * source.dtype.size
        if target.core.prefetches and size > 2 * target.level2_bytes:
            beside = [*beside, *self._tiles.hints_for_rows(self._row, places)]
        self._tiles.write(self._code, places, spans, beside)

    def _prefetches(self, first: Span, number: Dim, passes: Dim) -> list[Statement]:
        weight, target = self._packed_weight, self._machine.target
        if not target.core.prefetches:
            return []
        if weight is None and self._operands.staged_panels is None:
            return self._tiles.hints_in_place(self._column, target) if passes == 1 else []
        if weight is None:
            return self._source_prefetches(first, number)
        strip = self._strip_of(weight)
        starts = [substitute(weight.args[0], {self._column: n}) for n in (0, strip)]
        strips = -(-self._operands.width // strip)
        return self._tiles.prefetches(weight, first, strips, starts[1] - starts[0], number, passes)

    @property
    def _packed_weight(self) -> Load | None:
        """What the tiles read, or what their panels are decoded from."""
        staged = self._operands.staged_panels
        if staged and staged.panels.element.lanes > 1:
            return loads(staged.panels.element)[0]
        if staged is None or list(staged.panels.terms) != list(self._tiles.nest.reductions[0].axes):
            return self._tiles.weight
        packed = (x for x in loads(staged.panels.element) if isinstance(x.tensor, Weights))
        summed = (x for x in packed if staged.panels.terms[-1] in x.free)
        return max(summed, key=lambda load: load.tensor.capacity, default=None)

    def _source_prefetches(self, first: Span, number: Dim) -> list[Statement]:
        """Each pass fetches one cache line of each term of the panel that is staged next."""
        staged, total = self._operands.staged_panels, self._tiles.nest.reductions[0]
        if staged is None or list(total.axes) != list(staged.panels.terms):
            return []
        source, width = staged.panels.element, self._operands.width
        if not isinstance(source, Load) or first.contiguous(source) is None:
            return []
        if source.tensor.capacity * source.dtype.size <= self._machine.target.level2_bytes:
            return []
        line = te.minimum(number, -(-width // LINE) - 1)
        return [Prefetch(first.at(source, 0), width + line * LINE)]
