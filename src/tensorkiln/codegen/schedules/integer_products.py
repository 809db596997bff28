"""Sums of products of small integers, on the target's dot-product instruction.

A tile of rows runs across all the panels of a block of columns. Its rows are read where they lie
if they come in runs that the instruction takes. Otherwise they are first gathered into scratch
memory, in the instruction's element type. Weights keep their size in either case.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln import te
from tensorkiln.codegen.schedules import staging
from tensorkiln.codegen.schedules.constants import code_bits, pack_constants, table
from tensorkiln.codegen.schedules.machine import Machine
from tensorkiln.codegen.schedules.parallel import in_order, share_of
from tensorkiln.codegen.schedules.products import Contraction
from tensorkiln.codegen.schedules.tiling import Tile
from tensorkiln.codegen.targets import Dot
from tensorkiln.dtypes import INT8, INT32, Array
from tensorkiln.loops import Builder, steps, tiles
from tensorkiln.loops.buffers import Scratch
from tensorkiln.loops.statements import Nest
from tensorkiln.loops.vectorize import Span, vector_at
from tensorkiln.te import Axis, Dim, Expr, fixed
from tensorkiln.te.expr import Load, Reduce, is_op
from tensorkiln.te.interpret import tabulate
from tensorkiln.te.tensor import points, position_on
from tensorkiln.te.traverse import replace, substitute, walk

# In instructions.
_TILE_SETUP, _LOOP, _DIVISION = 12, 2, 8
# Panels come from further away than the rows do.
_PANEL_LOAD = 1.5


def emit(code: Builder, product: Contraction, machine: Machine) -> str:
    dot = _instruction(product, machine)
    nest, column = steps.fuse(product.nest, product.columns, "n")
    batch = product.batch
    nest = steps.coalesce(nest, keep=[*batch, column, *product.sum.axes])
    rows = [axis for axis in nest.axes if axis is not column and axis not in batch]
    tile = _choose(product, dot, rows, machine)
    nest, line, row = tile.fuse_rows(nest, rows)
    with code.nested(batch, parallel=True):
        _Loops(code, Contraction(nest), dot, tile, batch, line, row, column, machine).write()
    return f"integer {tile.rows}x{tile.vectors * dot.lanes}"


def _codes(factor: Expr) -> Expr:
    return factor.args[0]


def _is_packed_ahead(product: Contraction) -> bool:
    """The zeros that fill up a panel's last step must lie where the sum ends."""
    sizes = [axis.extent for axis in (*product.columns, *product.sum.axes)]
    return product.has_constant_panel and all(isinstance(size, int) for size in sizes)


def _instruction(product: Contraction, machine: Machine) -> Dot:
    """Changing the sign of a type takes the sums of the panel, so that must be constant."""
    given = _codes(product.broadcast).dtype
    for dot in machine.target.dots if _codes(product.panel).dtype is INT8 else ():
        shift = staging.shift(given, dot.operand)
        fits = shift == 0 or (shift is not None and _is_packed_ahead(product))
        if fits and (dot.pair_limit is None or _largest_pair(product) <= dot.pair_limit):
            return dot
    sums = 4 if machine.target.is_microcontroller else 8
    return Dot(given, depth=1, lanes=machine.lanes, tiles=((sums // 2, 2), (1, sums)), cost=2)


def _weights(product: Contraction) -> Array:
    return tabulate(_codes(product.panel), [*product.batch, *product.columns, *product.sum.axes])


def _has_nibbles(product: Contraction, dot: Dot) -> bool:
    """Whether the weights came in 4 bits or fewer, and still fit them without their zero point."""
    if not _is_packed_ahead(product) or (code_bits(product.panel) or 8) > 4:
        return False
    weights = _weights(product)
    return (dot.depth > 1 or dot.lanes == 1) and bool(weights.min() >= -8 and weights.max() < 8)


def _largest_pair(product: Contraction) -> float:
    """The magnitude that the weights of two neighbouring terms of the sum reach together."""
    if not _is_packed_ahead(product):
        return math.inf
    weights = _weights(product).reshape(-1, points(product.sum.axes))
    return int(np.abs(weights[:, :-1:2].astype(np.int16) + weights[:, 1::2]).max(initial=0))


def _choose(product: Contraction, dot: Dot, rows: Sequence[Axis], machine: Machine) -> Tile:
    vectors, depth = -(-points(product.columns) // dot.lanes), points(product.sum.axes)

    def instructions(tile: Tile) -> float:
        run = points(rows if tile.crosses_lines else rows[-1:])
        whole, left = divmod(vectors, tile.vectors)
        total = 0.0
        for count, height in tiles.even_strips(run, tile.rows):
            total += count * tile.crosses_lines * height * (len(rows) - 1) * _DIVISION
            for panels, width in ((whole, tile.vectors), (bool(left), left)):
                operands = (height + width * _PANEL_LOAD) * (1 + dot.unpacking)
                step = height * width * dot.cost + operands + _LOOP / dot.unroll
                total += count * panels * (_TILE_SETUP + step * -(-depth // dot.depth))
        return total / run

    shapes = {
        Tile(height, width, crosses)
        for most_rows, most_vectors in dot.tiles
        for height in range(1, min(most_rows, points(rows)) + 1)
        for width in range(1, min(most_vectors, vectors) + 1)
        for crosses in {False, len(rows) > 1}
    }
    ranked = {str(tile): tile for tile in sorted(sorted(shapes, key=str), key=instructions)}
    return ranked[machine.choices.pick(f"integer {product}", list(ranked), product.nest.nodes)]


@dataclass
class _Loops:
    code: Builder
    product: Contraction
    dot: Dot
    tile: Tile
    batch: Sequence[Axis]
    line: Axis
    row: Axis
    column: Axis
    machine: Machine

    def __post_init__(self) -> None:
        axes, source = self.product.sum.axes, _codes(self.product.broadcast)
        # A byte of 4-bit weights serves two dot products in a row.
        self.half = Axis("half", 2 if _has_nibbles(self.product, self.dot) else 1)
        self.stride = self.dot.depth * points([self.half])
        run = staging.run_of(source, axes)
        whole = isinstance(length := te.product(x.extent for x in run), int)
        in_place = whole and length % self.stride == 0 and source.dtype is self.dot.operand
        self.is_staged = not in_place and self.stride > 1
        # Each step of the sum takes `stride` points of `run`, at one point of `outer`.
        self.run = axes if self.is_staged else run
        self.outer = axes[: len(axes) - len(self.run)]
        self.length = te.product(axis.extent for axis in self.run)
        self.step = Axis("k", te.ceildiv(self.length, self.stride))
        self.width = self.tile.vectors * self.dot.lanes
        # With no loop left in the sum or over panels, gcc would hoist more constants than fit NEON.
        short = points([*self.outer, self.step]) <= self.dot.unroll
        flat = short and points([self.column]) <= self.width
        looped = flat and self.machine.target.multiplies_by_lane
        self.unroll = max(1 if looped else self.dot.unroll, points([self.half]))
        # Which row of its tile a row is, and where it is staged.
        self.slot, self.pitch = Axis("slot", self.tile.rows), points([self.step]) * self.stride
        self.scratch = Scratch(self.tile.rows * self.pitch, self.dot.operand, "rows")

    def write(self) -> None:
        code = self.code
        if _is_packed_ahead(self.product):
            self._write_blocks(self._constant_panels())
            return
        with in_order(code):
            self._write_blocks(self._staged_panels())

    def _write_blocks(self, panels: Load) -> None:
        code, nest = self.code, self._in_dots(panels)
        block = Axis("block", self._blocks)
        with code.nested([block, self.line], parallel=True):
            extent, height = self.row.extent, self.tile.rows
            for start, count in tiles.balanced_strips(code, extent, height, "m", parallel=True):
                places: list[dict[Axis, Dim]] = [
                    {self.row: start + n, self.slot: n} for n in range(count)
                ]
                self._stage(start, count)
                for spans in self._panels_of(block):
                    tiles.register_tile(code, nest, places, spans, self.unroll)

    @property
    def _blocks(self) -> int:
        """Into how many parts the columns go, for each to stay in cache while the rows go by."""
        panels = te.lower(self.column.extent) // self.width
        passes = -(-points([self.line, self.row]) // self.tile.rows)
        size = points([*self.product.sum.axes, self.column])
        for_cache = -(-size // (self.machine.target.level2_bytes // 2)) if passes > 1 else 1
        threads = self.machine.threads if passes < 4 * self.machine.threads else 1
        return max(min(-(-for_cache // threads) * threads, panels), 1)

    def _panels_of(self, block: Expr) -> Iterator[list[Span]]:
        code, column, lanes = self.code, self.column, self.dot.lanes
        if self._blocks == 1:
            yield from tiles.vector_strips(code, column, lanes, self.tile.vectors)
            return
        first, count = share_of(column.extent // self.width, block, self._blocks)
        with code.over(Axis("n", count)) as number:
            yield tiles.spans(column, (first + number) * self.width, self.width, lanes)
        with code.if_(te.equal(block, self._blocks - 1)):
            yield from tiles.last_strips(code, column, lanes, self.tile.vectors)

    def _stage(self, start: Dim, count: int) -> None:
        if self.is_staged:
            slot = Axis("slot", count)
            source = substitute(_codes(self.product.broadcast), {self.row: start + slot})
            place = Load(self.scratch, [slot * self.pitch])
            staging.gather(self.code, place, source, slot, self.run, self.machine)

    def _in_dots(self, panels: Load) -> Nest:
        """The nest, with one dot product for each step of its sum."""
        depth, total = self.dot.depth, self.product.sum
        source, initial = _codes(self.product.broadcast), total.initial
        position = self._first_term
        if self.is_staged:
            if shift := staging.shift(source.dtype, self.dot.operand):
                initial = initial - shift * self._panel_sums()
            source = Load(self.scratch, [self.slot * self.pitch + position])
        else:
            source = self._along_run(source, position)
        weights = vector_at(panels, depth)
        if self.half.extent == 2:
            weights = fixed.nibbles(weights, self.half * 4)
        if depth == 1:
            term = te.cast(source, INT32) * te.cast(weights, INT32)
        else:
            term = fixed.dot(vector_at(source, depth), weights)
        summed = Reduce("add", term, initial, [*self.outer, self.step, self.half])
        nest = self.product.nest
        nest = dataclasses.replace(nest, value=replace(nest.value, {total: summed}))
        count = self.step.extent if isinstance(self.step.extent, int) else 1
        most = self.unroll // points([self.half])
        factor = max(n for n in range(1, most + 1) if count % n == 0)
        if self.machine.target.multiplies_by_lane and depth > 1 and factor == self.machine.lanes:
            nest, _, inner = steps.split(nest, self.step, factor)
            nest = _loading_once(nest, inner)
        elif 1 < factor < count:
            nest = steps.split(nest, self.step, factor)[0]
        return pack_constants(nest, self.column)

    @property
    def _first_term(self) -> Expr:
        """Where in the run one dot product starts."""
        return self.step * self.stride + position_on(self.half) * self.dot.depth

    def _along_run(self, expr: Expr, position: Expr) -> Expr:
        digits = te.unravel(position, [axis.extent for axis in self.run])
        return substitute(expr, dict(zip(self.run, digits, strict=True)))

    def _panel_layout(self) -> tuple[Expr, list[Axis], list[Dim]]:
        """The element of the panels, the axes that they are laid out along, and where to read."""
        panel = Axis("panel", te.ceildiv(self.column.extent, self.width))
        lane, part = Axis("lane", self.width), Axis("part", self.dot.depth)
        n, k = panel * self.width + lane, self._first_term + part
        element = self._along_run(substitute(_codes(self.product.panel), {self.column: n}), k)
        element = te.where((n < self.column.extent) & (k < self.length), element, 0)
        if self.half.extent == 2:
            low, high = (te.cast(substitute(element, {self.half: n}), INT32) + 8 for n in (0, 1))
            element = te.cast(low | high << 4, INT8)
        inner = [*self.outer, self.step]
        read_at: list[Dim] = [self.column // self.width, *inner, self.column % self.width, 0]
        return element, [panel, *inner, lane, part], read_at

    def _constant_panels(self) -> Load:
        element, axes, read_at = self._panel_layout()
        return table(element, [*self.batch, *axes], [*self.batch, *read_at])

    def _staged_panels(self) -> Load:
        element, axes, read_at = self._panel_layout()
        shape = [te.upper(axis.extent) for axis in axes]
        scratch = Scratch(points(axes), element.dtype, "panels")
        nest = pack_constants(Nest(tuple(axes), Load(scratch, [te.ravel(axes, shape)]), element))
        with self.code.nested(axes[:-1]):
            tiles.register_tile(self.code, nest, [{axes[-1]: n} for n in range(self.dot.depth)])
        return Load(scratch, [te.ravel(read_at, shape)])

    def _panel_sums(self) -> Expr:
        outer = [*self.batch, self.column]
        values = _weights(self.product)
        sums = values.sum(tuple(range(len(outer), values.ndim)), np.int32)
        return te.constant(sums, name="sums")[outer]


def _loading_once(nest: Nest, inner: Axis) -> Nest:
    """One load of a row serves all the steps along `inner`, each of which takes a part of it."""
    (dot,) = (node for node in walk(nest.value) if is_op(node, "dot"))
    row = dot.args[0]
    whole = vector_at(substitute(row.args[0], {inner: 0}), row.lanes * points([inner]))
    value = replace(nest.value, {row: fixed.part(whole, inner, row.lanes)})
    return dataclasses.replace(nest, value=value)
