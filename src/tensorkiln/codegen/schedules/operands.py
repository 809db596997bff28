"""A product's operands as its register tiles read them: in place, packed, or staged in scratch."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln import te
from tensorkiln.codegen.schedules import instructions, staging
from tensorkiln.codegen.schedules.constants import code_bits, pack_constants, table
from tensorkiln.codegen.schedules.instructions import Steps, is_packed_ahead, stored
from tensorkiln.codegen.schedules.machine import Machine
from tensorkiln.codegen.schedules.panels import Panels, strip_for
from tensorkiln.codegen.schedules.products import Contraction
from tensorkiln.codegen.schedules.tiling import Tile
from tensorkiln.dtypes import FLOAT16, INT32
from tensorkiln.loops import steps
from tensorkiln.loops.buffers import Scratch, Weights
from tensorkiln.loops.statements import Nest
from tensorkiln.loops.vectorize import vector_at
from tensorkiln.te import Axis, Expr, index
from tensorkiln.te.expr import Const, Load, is_op
from tensorkiln.te.known import is_known
from tensorkiln.te.tensor import points
from tensorkiln.te.traverse import loads, replace

# With more rows, quantized weights are decoded once into scratch memory, not by each tile.
_MOST_ROWS_DECODING, _MOST_ROWS_WIDENING = 4, 24
_FEWEST_PANELS_GATHERING, _MOST_TILES_UNPACKING = 4, 4


def packed_panel(
    product: Contraction, tile: Tile, machine: Machine, stepped: Steps | None = None
) -> Expr:
    """The stored form of a constant panel, for a product with one column axis."""
    instruction, panels = instructions.select(product, machine.target), _panels(product, stepped)
    strip = _strip(product, panels, tile, machine)
    if product.is_integer:
        return panels.table(panels.element, strip)
    return panels.tables(strip, instruction.lanes)


def _strip(product: Contraction, panels: Panels, tile: Tile, machine: Machine) -> int:
    instruction = instructions.select(product, machine.target)
    return strip_for(panels.element, points(product.columns), tile, instruction, machine.target)


def packed_element(product: Contraction, load: Load, tile: Tile, machine: Machine) -> Expr | None:
    """One of the constants that a product reads, in terms of the weights that it packs."""
    instruction = instructions.select(product, machine.target)
    panels = _panels(product, stepped := Steps.of(product, instruction))
    strip = _strip(product, panels, tile, machine)
    if load not in loads(product.panel):
        return _by_block(product, load, strip)
    if not product.is_integer:
        code = te.cast(load, INT32) if load.dtype.is_packed and load.dtype.is_integer else load
        packed = dataclasses.replace(panels, element=code).tables(strip, instruction.lanes)
        return te.cast(packed, load.dtype)
    if (shift := _shift_of(product.panel, load)) is None:
        return None
    first = panels.table(panels.element, strip)
    return te.cast(te.cast(stepped.element(first) if stepped else first, INT32) - shift, load.dtype)


def _shift_of(weight: Expr, code: Load) -> int | None:
    """What a weight adds to its code, if that is always the same."""
    if stored(weight) is code:
        return 0
    if loads(weight) != [code] or code.dtype.bits > 8:
        return None
    codes = range(int(code.dtype.lowest), int(code.dtype.highest) + 1)
    shift, *others = {replace(weight, {code: te.const(n, code.dtype)}) - n for n in codes}
    return int(shift.value) if isinstance(shift, Const) and not others else None


def _by_block(product: Contraction, element: Expr, strip: int) -> Expr:
    """What belongs to each block lies in strips too, so that it is read straight through."""
    (column,) = product.columns
    return Panels(element, product.batch, column, product.blocks).tables(strip, 1)


def _panels(product: Contraction, stepped: Steps | None) -> Panels:
    element, (column,) = stored(product.panel), product.columns
    if stepped is None:
        return Panels(element, product.batch, column, product.terms)
    terms = [*product.blocks, *stepped.outer, stepped.step]
    return Panels(stepped.weight(element), product.batch, column, terms, [stepped.part])


def merged_rows(nest: Nest, keep: Sequence[Axis], column: Axis | None = None) -> Nest:
    """With rows that lie in one line in memory counted as one axis."""
    return steps.coalesce(pack_constants(nest, column), keep)


@dataclass(frozen=True)
class StagedPanels:
    panels: Panels
    place: Load


class Operands:
    """`nest` has the axes `line`, `row` and `column`, and its sum is in the instruction's terms."""

    def __init__(self, given: Contraction, tile: Tile, machine: Machine) -> None:
        self._tile, self._machine = tile, machine
        self.instruction = instructions.select(given, machine.target)
        self.width = tile.vectors * self.instruction.lanes
        # Which row of its tile a row is.
        self.slot = Axis("slot", tile.rows)
        self.staged_panels: StagedPanels | None = None
        self.staged_rows: staging.Rows | None = None

        nest, self.column = steps.fuse(given.nest, given.columns, "n")
        product = Contraction(nest)
        if self._decodes_in_tiles(product) and not machine.exact and not nest.exposure:
            product = product.scaled_by_block
        self.stepped = Steps.of(product, self.instruction)
        weight = self._weight(product)
        term = product.sum.body.rebuild([product.broadcast, te.cast(weight, product.sum.dtype)])
        nest = product.with_sum(product.sum.rebuild([term, self._initial(product)]))
        if product.blocks and is_packed_ahead(product):
            strip = _strip(product, _panels(product, self.stepped), tile, machine)
            body = _by_block(product, (outer := nest.reductions[-1]).body, strip)
            value = replace(nest.value, {outer: outer.rebuild([body, outer.initial])})
            nest = dataclasses.replace(nest, value=value)

        keep = [*given.batch, self.column]
        nest = merged_rows(nest, [*keep, *(product.terms if self.stepped else ())], self.column)
        nest, self.line, self.row = tile.fuse_rows(nest, [x for x in nest.axes if x not in keep])
        self.nest = self._with_rows(Contraction(nest))

    def _decodes_in_tiles(self, product: Contraction) -> bool:
        is_coded = not product.is_integer and code_bits(product.panel) is not None
        is_one_instruction = (
            code_bits(product.panel) == 16 and self._machine.target.converts_float16
        )
        most = _MOST_ROWS_WIDENING if is_one_instruction else _MOST_ROWS_DECODING
        few_rows = points(product.rows) <= most
        return is_coded and few_rows and product.has_constant_panel

    def _unpacks_ahead(self, product: Contraction, stepped: Steps) -> bool:
        """Whether so many tiles read a panel of nibbles that it is better made into bytes first."""
        is_reused = points(product.rows) > _MOST_TILES_UNPACKING * self._tile.rows
        has_vectors = min(self.instruction.depth, self.instruction.lanes) > 1
        may_copy = stepped.in_place and has_vectors and not self._machine.frugal
        return stepped.half.extent == 2 and is_reused and may_copy

    def _weight(self, product: Contraction) -> Expr:
        panels = _panels(product, self.stepped)
        if is_packed_ahead(product):
            weight = packed_panel(product, self._tile, self._machine, self.stepped)
            panels = dataclasses.replace(panels, element=weight)
            if self.stepped and self._unpacks_ahead(product, self.stepped):
                terms, element = [*panels.terms, self.stepped.half], self.stepped.unpacked(weight)
                panels = dataclasses.replace(panels, element=element, terms=terms)
                self.staged_panels = StagedPanels(panels, panels.in_scratch(self.width, False))
                return self.staged_panels.place
            if code_bits(weight) is None or self._decodes_in_tiles(product):
                return weight
        elif not self.stepped and self._is_near(panels.element, points(product.rows)):
            return panels.element
        # Rows that are staged go by in the outer loop, and each meets all the panels.
        are_all = self.stepped is not None and not self.stepped.in_place
        self.staged_panels = StagedPanels(panels, panels.in_scratch(self.width, are_all))
        return self.staged_panels.place

    def _is_near(self, panel: Expr, rows: int) -> bool:
        """A copy pays unless the panel lies in line, and is in cache or hardly read again."""
        if is_op(panel, "cast") and panel.args[0].dtype is FLOAT16 and rows <= self._tile.rows:
            panel = panel.args[0]
        if not isinstance(panel, Load) or len(panel.args) != 1:
            return False
        if isinstance(panel.tensor, Weights):
            return True
        is_cheap = isinstance(panel.tensor, Scratch) or rows <= 2 * self._tile.rows
        return is_cheap and index.stride(panel.args[0], self.column) == 1

    def _initial(self, product: Contraction) -> Expr:
        """sum((x + c) * w) = sum(x * w) + c * sum(w), for rows that change their type's sign."""
        initial = product.sum.initial
        if not self.stepped or self.stepped.in_place:
            return initial
        if not (shift := staging.shift(stored(product.broadcast).dtype, self.instruction.operand)):
            return initial
        excess = shift * te.sum(product.panel, product.sum.axes)
        axes = [*product.batch, *product.blocks, self.column]
        if is_known(initial) and initial.free <= set(axes):
            return table(initial - excess, axes)
        return initial - table(excess, axes)

    def _with_rows(self, product: Contraction) -> Nest:
        source, stepped = stored(product.broadcast), self.stepped
        if stepped is None:
            if not self._gathers(product):
                return product.nest
            self.staged_rows = staging.ByTerm(source, product.terms, self.slot)
            row = te.cast(self.staged_rows.first, product.sum.dtype)
            return product.with_factors(row, product.panel).nest
        if stepped.in_place:
            row = stepped.at(source, stepped.first_term)
        else:
            self.staged_rows = self._in_scratch(source, [*product.blocks, *stepped.outer], stepped)
            first = self.staged_rows.first
            row = Load(first.tensor, [first.args[0] + stepped.first_term])
        weights = stored(product.panel)
        if stepped.half in weights.free:
            weights = vector_at(weights, points([stepped.part]))
        else:
            weights = stepped.unpacked(weights)
        return product.with_sum(stepped.sum(row, weights, product.sum.initial))

    def _in_scratch(self, source: Expr, outer: Sequence[Axis], stepped: Steps) -> staging.Rows:
        run = stepped.run
        shape = outer, run, stepped.padded_length, self.instruction.operand, self.slot
        is_straight = self.instruction.lanes > 1 and len(staging.run_of(source, run)) == len(run)
        if is_straight and isinstance(source, Load) and isinstance(run[0].extent, int):
            pitch = index.stride(source.args[0], self.row)
            if isinstance(pitch, int) and 0 < pitch <= points(run):
                return staging.ByStretch(source, *shape, pitch)
        return staging.ByRow(source, *shape, self.row)

    def _gathers(self, product: Contraction) -> bool:
        """Whether rows whose terms lie far apart are read often enough to be copied together."""
        columns, cache = points([self.column]), self._machine.target.level2_bytes
        is_reused = columns >= _FEWEST_PANELS_GATHERING * self.width
        is_near = columns * points(product.terms) * self.instruction.weight.size <= 8 * cache
        may_copy = self.staged_panels is None and not self._machine.frugal
        is_scattered = staging.is_scattered(stored(product.broadcast), product.terms)
        return may_copy and is_reused and is_near and is_scattered
