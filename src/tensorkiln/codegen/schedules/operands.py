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
from tensorkiln.loops import steps
from tensorkiln.loops.buffers import Scratch, Weights
from tensorkiln.loops.statements import Nest
from tensorkiln.te import Axis, Expr, index
from tensorkiln.te.expr import Load
from tensorkiln.te.known import is_known
from tensorkiln.te.tensor import points
from tensorkiln.te.traverse import substitute

# With more rows, quantized weights are decoded once into scratch memory, not by each tile.
_MOST_ROWS_DECODING, _MOST_ROWS_WIDENING = 4, 64
_FEWEST_PANELS_GATHERING = 4


def packed_panel(
    product: Contraction, tile: Tile, machine: Machine, stepped: Steps | None = None
) -> Expr:
    """The stored form of a constant panel, for a product with one column axis."""
    instruction, panels = instructions.select(product, machine.target), _panels(product, stepped)
    strip = strip_for(panels.element, points(product.columns), tile, instruction, machine.target)
    if product.is_integer:
        return panels.table(panels.element, strip)
    return panels.tables(strip, instruction.lanes)


def packed_element(product: Contraction, tile: Tile, machine: Machine) -> Expr | None:
    """Where a product of two matrices keeps each weight, unless two of them share a byte."""
    instruction = instructions.select(product, machine.target)
    stepped = Steps.of(product, instruction)
    first = packed_panel(product, tile, machine, stepped)
    if stepped is None or stepped.half.extent != 1:
        return None if stepped else first
    assert isinstance(first, Load)
    (term,) = product.terms
    start = substitute(first.args[0], {stepped.step: term // instruction.depth})
    return Load(first.tensor, [start + term % instruction.depth])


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

    def _weight(self, product: Contraction) -> Expr:
        panels = _panels(product, self.stepped)
        if is_packed_ahead(product):
            weight = packed_panel(product, self._tile, self._machine, self.stepped)
            panels = dataclasses.replace(panels, element=weight)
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
            self.staged_rows = staging.ByRow(
                source,
                product.blocks,
                stepped.run,
                stepped.padded_length,
                self.instruction.operand,
                self.slot,
                self.row,
            )
            first = self.staged_rows.first
            row = Load(first.tensor, [first.args[0] + stepped.first_term])
        return product.with_sum(stepped.sum(row, stored(product.panel), product.sum.initial))

    def _gathers(self, product: Contraction) -> bool:
        """Whether rows whose terms lie far apart are read often enough to be copied together."""
        columns, cache = points([self.column]), self._machine.target.level2_bytes
        is_reused = columns >= _FEWEST_PANELS_GATHERING * self.width
        is_near = columns * points(product.terms) * self.instruction.weight.size <= 8 * cache
        may_copy = self.staged_panels is None and not self._machine.frugal
        is_scattered = staging.is_scattered(stored(product.broadcast), product.terms)
        return may_copy and is_reused and is_near and is_scattered
