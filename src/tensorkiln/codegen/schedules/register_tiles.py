"""The innermost loop of every product: a tile of rows by vectors that stays in registers."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tensorkiln import te
from tensorkiln.codegen.schedules import access
from tensorkiln.codegen.schedules.prefetch import next_panel, straight_ahead
from tensorkiln.codegen.targets import MultiplyAdd, Target
from tensorkiln.loops import Builder, steps, tiles
from tensorkiln.loops.buffers import ALIGNMENT, Argument, Scratch, Weights
from tensorkiln.loops.statements import Nest, Prefetch, Statement
from tensorkiln.loops.vectorize import Span, vector_at
from tensorkiln.te import Axis, Dim, Expr, fixed, index
from tensorkiln.te.expr import Apply, Load, is_op
from tensorkiln.te.tensor import points
from tensorkiln.te.traverse import replace, substitute, unguarded

_LONGEST_ROW_BYTES, _MOST_SHARED_TAPS = 512, 7


@dataclass(frozen=True)
class RegisterTiles:
    """A nest around a sum of `row * weight`, or of dot products, and the steps to write out."""

    nest: Nest
    unroll: int
    sums_at_once: int | None = None

    @classmethod
    def of(cls, nest: Nest, instruction: MultiplyAdd, halves: int = 1) -> RegisterTiles:
        """The sum's last axis counts its steps, or else the two `halves` of each."""
        total, most = nest.reductions[0], max(instruction.unroll // halves, 1)
        step, row = total.axes[-halves], total.body.args[0]
        divisors = (
            n for n in range(most, 1, -1) if index.exact_quotient(step.extent, n) is not None
        )
        factor, first = next(divisors, 1), _first_element(row)
        in_line = isinstance(first, Load) and index.stride(first.args[0], step) == row.lanes
        if instruction.by_lane and in_line and factor == instruction.lanes:
            nest, _, inner = steps.split(nest, step, factor)
            nest = _loading_once(nest, inner)
        elif factor not in (1, step.extent):
            nest = steps.split(nest, step, factor)[0]
        return cls(nest, most * halves, instruction.sums_at_once)

    def sharing_loads(self, row: Axis) -> RegisterTiles:
        """With the tap written out along which the rows' windows overlap, if there is one."""
        nest, source = self.nest, self.row
        axis = next((x for x in access.sliding_taps(nest, row) if isinstance(x.extent, int)), None)
        if source is None or axis is None or len(nest.reductions) > 1:
            return self
        # The tap may have been fused with the channels.
        apart = int(access.step(source, row) // access.step(source, axis))
        channels = math.gcd(points([axis]), apart)
        if points([axis]) > channels * _MOST_SHARED_TAPS:
            return self
        nest, tap, _ = steps.split(nest, axis, channels)
        return RegisterTiles(steps.reorder(nest, lambda each: each is tap), points([tap]))

    @property
    def weight(self) -> Load | None:
        """The first element that a step reads of the panel, if that is packed weights."""
        read = self._panel
        return read if isinstance(read, Load) and isinstance(read.tensor, Weights) else None

    @property
    def row(self) -> Load | None:
        """The first element that a step reads of a row, if it is read in place."""
        read = _first_element(self.nest.reductions[0].body.args[0])
        return read if isinstance(read, Load) and len(read.args) == 1 else None

    @property
    def _panel(self) -> Expr:
        read = self.nest.reductions[0].body.args[1]
        while is_op(read, "cast", "nibbles", "unsigned_nibbles", "load"):
            read = read.args[0]
        return read

    def hints_in_place(self, column: Axis, target: Target) -> list[Statement]:
        """For the only pass over a narrow matrix of the caller's, such as a cache of values."""
        read, axes = self._panel, self.nest.reductions[0].axes
        if not isinstance(read, Load) or not isinstance(read.tensor, Argument):
            return []
        pitch = index.stride(read.args[0], axes[-1])
        if not isinstance(pitch, int) or pitch * read.dtype.size > _LONGEST_ROW_BYTES:
            return []
        if read.tensor.nbytes <= target.level1_bytes or tiles.unrolling(axes, self.unroll)[1]:
            return []
        return straight_ahead(substitute(read, {column: 0}), pitch)

    def prefetches(
        self, weight: Load, first: Span, strips: int, pitch: Dim, number: Dim, passes: Dim
    ) -> list[Statement]:
        """For pass `number` of `passes` over a panel of `strips` strips that lie `pitch` apart."""
        if not (looped := self._looped):
            return []
        # The loops of a tile may have cut up the steps of a panel that was staged for it.
        inner = [x for x in weight.free - self.nest.value.free if x not in looped]
        here = first.at(substitute(weight, dict.fromkeys(inner, 0)), 0)
        assert isinstance(here, Load)
        return next_panel(here, looped, strips, pitch, number, passes)

    def hints_for(self, first: Expr, count: int, part: Dim = 0, parts: int = 1) -> list[Statement]:
        """Fetch one part of the `count` elements from `first` on, a little at each step."""
        if not (looped := self._looped):
            return []
        progress = part * points(looped) + te.ravel(looped, [axis.extent for axis in looped])
        share, line = -(-count // (parts * points(looped))), ALIGNMENT // first.dtype.size
        return [Prefetch(first, progress * share + offset) for offset in range(0, share, line)]

    def hints_for_rows(self, row: Axis, places: Sequence[Mapping[Axis, Dim]]) -> list[Statement]:
        """Fetch what the next tile is the first to read, if its rows follow these without gaps."""
        source, terms = self.row, [x for each in self.nest.reductions for x in each.axes]
        pitch = None if source is None else index.stride(source.args[0], row)
        depth = points(terms) * self.nest.reductions[0].body.args[0].lanes
        if source is None or not isinstance(pitch, int) or not 0 < pitch <= depth:
            return []
        if any(not te.as_index(axis.extent).free.isdisjoint(places[-1]) for axis in terms):
            return []
        last = substitute(source, {**places[-1], **{axis: axis.extent - 1 for axis in terms}})
        return self.hints_for(last, len(places) * pitch)

    @property
    def _looped(self) -> list[Axis]:
        """The axes of the sum and of its blocks that are not written out."""
        looped, _ = tiles.unrolling(self.nest.reductions[0].axes, self.unroll)
        return [*(axis for outer in self.nest.reductions[:0:-1] for axis in outer.axes), *looped]

    def write(
        self,
        code: Builder,
        places: Sequence[Mapping[Axis, Dim]],
        spans: Sequence[Span],
        beside: Sequence[Statement] = (),
    ) -> None:
        vector = dataclasses.replace(spans[0], count=len(spans), lanes=len(spans))
        if self.sums_at_once == len(spans) and self._can_finish(vector):
            self._write_through_memory(code, places, spans, vector)
        else:
            tiles.register_tile(code, self.nest, places, spans, self.unroll, beside)

    def _can_finish(self, vector: Span) -> bool:
        is_always_summed = self.nest.reductions[-1] in unguarded(self.nest.value)
        return is_always_summed and vector.contiguous(self.nest.target) is not None

    def _write_through_memory(
        self,
        code: Builder,
        places: Sequence[Mapping[Axis, Dim]],
        spans: Sequence[Span],
        vector: Span,
    ) -> None:
        """Store scalar sums side by side, and finish each row's as one vector."""
        total, width = self.nest.reductions[-1], len(spans)
        scratch, slot = Scratch(len(places) * width, total.dtype, "sums"), Axis("slot", len(places))
        kept = Load(scratch, [slot * width + vector.axis - vector.start])
        rows = [{**place, slot: number} for number, place in enumerate(places)]
        turn = max(width // len(places), 1)
        for first in range(0, width, turn):
            some = spans[first : first + turn]
            tiles.register_tile(code, Nest((), kept, total), rows, some, self.unroll)
        rest = dataclasses.replace(self.nest, value=replace(self.nest.value, {total: kept}))
        tiles.register_tile(code, rest, rows, [vector])


def _first_element(row: Expr) -> Expr:
    return row.args[0] if is_op(row, "load") else row


def _loading_once(nest: Nest, inner: Axis) -> Nest:
    """One load of a row serves all the steps along `inner`, each of which takes a part of it."""
    term = nest.reductions[0].body
    row = term.args[0]
    whole = vector_at(substitute(_first_element(row), {inner: 0}), row.lanes * points([inner]))
    if row.lanes > 1:
        part = fixed.part(whole, inner, row.lanes)
    else:
        part = Apply("lane", (whole, inner), row.dtype)
    value = replace(nest.value, {term: term.rebuild([part, *term.args[1:]])})
    return dataclasses.replace(nest, value=value)
