"""The packed layout of a product's second operand.

Columns are cut into strips. Within a strip, the terms of the sum follow one another, each with all
the strip's columns side by side. A panel, which one register tile reads, is one or more strips.
Constants have the target's strip whatever the tile is, so all their readers share one copy.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln import te
from tensorkiln.codegen.schedules.constants import code_bits, packed, table
from tensorkiln.codegen.schedules.tiling import Tile
from tensorkiln.codegen.targets import MultiplyAdd, Target
from tensorkiln.loops import Builder, tiles
from tensorkiln.loops.buffers import Scratch
from tensorkiln.loops.statements import Nest
from tensorkiln.loops.transposing import copy_transposed, side_of
from tensorkiln.loops.vectorize import VECTOR_TYPES, Span, vector_at, vectorize, weights_across
from tensorkiln.te import Axis, Dim, Expr, index
from tensorkiln.te.expr import Load
from tensorkiln.te.tensor import points
from tensorkiln.te.traverse import substitute


def codes_in_a_byte(element: Expr) -> int:
    """Those that share a byte go to neighbouring vectors of a tile."""
    return max(8 // (code_bits(element) or 8), 1) if element.dtype.is_float else 1


def strip_for(
    element: Expr, columns: int, tile: Tile, instruction: MultiplyAdd, target: Target
) -> int:
    group = instruction.lanes * codes_in_a_byte(element)
    return min(
        max(target.strip or tile.vectors * instruction.lanes, group), -(-columns // group) * group
    )


@dataclass(frozen=True)
class Panels:
    """`element` at every point of the other axes. `part` runs through one instruction's terms."""

    element: Expr
    batch: Sequence[Axis]
    column: Axis
    terms: Sequence[Axis]
    part: Sequence[Axis] = ()

    def table(self, element: Expr, strip: int) -> Load:
        """Pack the element, or a constant that it is made of, at compile time."""
        batch, terms = ([x for x in axes if x in element.free] for axes in (self.batch, self.terms))
        if self.column not in element.free:
            return table(element, [*batch, *terms])
        count = points([self.column])
        number, lane = Axis("strip", -(-count // strip)), Axis("lane", strip)
        value = substitute(element, {self.column: te.minimum(number * strip + lane, count - 1)})
        position: list[Dim] = [*batch, self.column // strip, *terms, self.column % strip]
        axes = [*batch, number, *terms, lane, *self.part]
        return table(value, axes, position + [0] * len(self.part))

    def tables(self, strip: int, lanes: int) -> Expr:
        """The element in terms of packed constants. Quantized ones are still to be decoded."""
        order = [*self.batch, self.column, *self.terms]
        return packed(self.element, order, lambda constant: self.table(constant, strip), lanes)

    def in_scratch(self, width: int, are_all: bool) -> Load:
        """A place for one panel, or for all of them."""
        inner = [*self.terms, *self.part]
        count = -(-points([self.column]) // width) if are_all else 1
        scratch = Scratch(count * points(inner) * width, self.element.dtype, "panels")
        term = te.ravel(self.terms, [te.upper(axis.extent) for axis in self.terms])
        row = self.column // width * points(self.terms) + term if are_all else term
        return Load(scratch, [(row * width + self.column % width) * points(self.part)])

    def stage(self, code: Builder, place: Load, spans: Sequence[Span]) -> None:
        """Copy the columns of one panel to their place."""
        element = packed(self.element)
        if element.lanes > 1:
            self._unpack(code, place, spans)
            return
        if points(self.part) == 1:
            element = substitute(element, dict.fromkeys(self.part, 0))
            if self._runs_along_terms(element, spans):
                self._transpose(code, place, element, spans)
                return
            with code.nested(self.terms):
                for span in spans:
                    # A vector that is partly filled is stored whole.
                    slot = vector_at(span.at(place, 0), span.lanes)
                    code.store(slot, vectorize(element, span))
            return
        (part,) = self.part
        lane = Axis("lane", sum(span.count for span in spans))
        copy = Nest((), Load(place.tensor, [place.args[0] + part]), element)
        column = spans[0].start + lane
        parts: list[dict[Axis, Dim]] = [
            {self.column: column, part: n} for n in range(points([part]))
        ]
        with code.nested([*self.terms, lane]):
            tiles.register_tile(code, copy, parts)

    def _unpack(self, code: Builder, place: Load, spans: Sequence[Span]) -> None:
        """The element is all the weights of one instruction, and the last term picks a nibble."""
        *looped, half = self.terms
        copy = vector_at(place, self.element.lanes), self.element
        with code.nested(looped):
            for number, span in itertools.product(range(points([half])), spans):
                code.store(*(weights_across(substitute(x, {half: number}), span) for x in copy))

    def _runs_along_terms(self, element: Expr, spans: Sequence[Span]) -> bool:
        lanes, term = spans[0].lanes, self.terms[-1]
        if not isinstance(element, Load) or len(element.args) != 1 or spans[0].has_doubles:
            return False
        is_full = all(span.count == lanes for span in spans) and te.upper(term.extent) >= lanes
        in_squares = lanes == side_of(element.dtype, lanes) > 1 and element.dtype in VECTOR_TYPES
        return is_full and in_squares and index.stride(element.args[0], term) == 1

    def _transpose(self, code: Builder, place: Load, element: Expr, spans: Sequence[Span]) -> None:
        lane = Axis("lane", len(spans) * spans[0].lanes)
        target, source = (
            substitute(x, {self.column: spans[0].start + lane}) for x in (place, element)
        )
        with code.nested(self.terms[:-1]):
            copy_transposed(code, target, source, self.terms[-1], lane, spans[0].lanes)
