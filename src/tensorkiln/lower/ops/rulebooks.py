"""The active sites of a sparse tensor, and which of them each window holds.

A site's key is its row-major position in the grid. Once keys are sorted, neighbours are found by
merging, so time and memory follow the number of sites, and no input is a worst case.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property

from tensorkiln import te
from tensorkiln.errors import Bound
from tensorkiln.loops import Procedure
from tensorkiln.lower.ops.selection import counted
from tensorkiln.te import Dim, Expr, Status, Tensor
from tensorkiln.te.expr import Var

ABSENT = -1
_MOST_DIGIT_BITS = 11


@dataclass(frozen=True)
class Slide:
    """How a window moves along one axis of a grid. It has `count` places."""

    size: int
    taps: int
    stride: int
    padding: int
    dilation: int
    count: int

    @property
    def most_windows(self) -> int:
        """The most windows that hold one site."""
        period = self.stride // math.gcd(self.stride, self.dilation)
        return min(-(-self.taps // period), self.count)

    def source(self, place: Expr, tap: Dim) -> Expr:
        return te.as_index(place) * self.stride - self.padding + tap * self.dilation


@dataclass(frozen=True)
class Sites:
    """`count` sites in rising order, of a grid whose first axis is the batch.

    `keys` ends with one more, above all the others. `rows` says where each site's features are,
    unless they are in this order too.
    """

    grid: tuple[int, ...]
    count: Dim
    keys: Tensor
    rows: Tensor | None = None

    @cached_property
    def coordinates(self) -> Tensor:
        def coordinate(site: Expr, axis: Expr) -> Expr:
            chosen: Expr = te.const(0, "int32")
            for number, size in enumerate(self.grid):
                quotient = self.keys[site] / math.prod(self.grid[number + 1 :])
                digit = te.cast(te.remainder(quotient, te.const(size, quotient.dtype)), "int32")
                chosen = te.where(te.equal(axis, number), digit, chosen)
            return chosen

        return te.compute((self.count, len(self.grid)), coordinate, "coordinates")

    def row(self, site: Expr) -> Expr:
        return te.cast(site, "int32") if self.rows is None else self.rows[site]


def checked_place(code: Procedure, indices: Tensor, row: Expr, grid: Sequence[int]) -> list[Expr]:
    """The coordinates in one row of `indices`. The run ends unless they lie in the grid."""
    place = [indices[row, axis] for axis in range(len(grid))]
    inside = te.is_inside([te.cast(each, "int64") for each in place], grid)
    code.check(inside, f"every site must lie in the batch and grid of {list(grid)}")
    return place


def check_distinct(code: Procedure, condition: Expr) -> None:
    code.check(condition, "no two sites may have the same coordinates", Status.VALUE)


def given_sites(indices: Tensor, grid: tuple[int, ...]) -> Sites:
    count = indices.shape[0]
    code = Procedure()
    keys = code.tensor([count + 1], _key_type(grid), "keys")
    rows = code.tensor([count + 1], "int32", "rows")
    with code.loop(count) as row:
        code.store(keys[row], _key(checked_place(code, indices, row, grid), grid))
        code.store(rows[row], row)
    keys, rows = _sorted(code, [keys, rows], count, math.prod(grid))
    code.store(keys[count], math.prod(grid))
    code.store(rows[count], ABSENT)
    with code.loop(count) as site:
        check_distinct(code, keys[site] < keys[site + 1])
    return Sites(grid, count, keys, rows)


def reached_sites(sites: Sites, slides: Sequence[Slide], limit: int | None) -> Sites:
    """The places of the window at which it holds a site. More than `limit` end the run."""
    grid = (sites.grid[0], *(slide.count for slide in slides))
    most = sites.count * math.prod(slide.most_windows for slide in slides)
    code = Procedure()
    keys = code.tensor([most + 1], _key_type(grid), "keys")
    found = code.variable("found", 0)
    with code.loop(sites.count) as site, ExitStack() as inner:
        place = [sites.coordinates[site, 0]]
        for axis, slide in enumerate(slides, 1):
            tap = inner.enter_context(code.loop(slide.taps, "tap"))
            position = te.as_index(sites.coordinates[site, axis])
            start = code.let("start", position + slide.padding - tap * slide.dilation)
            inside = (start >= 0) & (start < slide.count * slide.stride)
            inner.enter_context(code.if_(inside & te.equal(start % slide.stride, 0)))
            place.append(start // slide.stride)
        code.store(keys[found], _key(place, grid))
        code.assign(found, found + 1)
    (keys,) = _sorted(code, [keys], found, math.prod(grid))

    distinct, last = code.variable("distinct", 0), code.variable("last", -1, keys.dtype)
    with code.loop(found) as k:
        key = code.let("key", keys[k])
        code.store(keys[distinct], key)
        code.assign(distinct, distinct + te.where(last < key, 1, 0))
        code.assign(last, key)
    code.store(keys[distinct], math.prod(grid))
    bound = min(te.upper(most), math.prod(grid))
    if limit is not None and limit < bound:
        message = f"at most {limit} sites may become active; raise output_bound or --max-size"
        code.check(distinct <= limit, message, Status.CAPACITY, Bound.SIZE)
        bound = limit
    return Sites(grid, counted(code, distinct, bound, "sites"), keys)


def neighbours(inputs: Sites, outputs: Sites, slides: Sequence[Slide]) -> Tensor:
    """For each tap and output row: the input row under it, or ABSENT.

    As the window goes through the outputs in order, each line of its taps only moves forwards.
    """
    *across, along = slides
    kernel = [slide.taps for slide in slides]
    code = Procedure()
    table = code.tensor((math.prod(kernel), outputs.count), "int32", "neighbours")

    def seek(cursor: Var, key: Expr) -> None:
        with code.while_(inputs.keys[cursor] < key):
            code.assign(cursor, cursor + 1)

    with code.grid(kernel[:-1]) as line:
        cursor = code.variable("cursor", 0)
        with code.loop(outputs.count) as site:
            item, *place, last = (outputs.coordinates[site, n] for n in range(len(inputs.grid)))
            sources = [
                code.let("source", slide.source(position, tap))
                for slide, position, tap in zip(across, place, line, strict=True)
            ]
            first = code.let("first", along.source(last, 0))
            row = code.let("row", outputs.row(site))
            entries = [table[te.ravel([*line, tap], kernel), row] for tap in range(along.taps)]
            with code.if_(te.is_inside(sources, inputs.grid[1:-1])):
                origin = code.let("origin", _key([item, *sources, te.as_index(0)], inputs.grid))
                seek(cursor, origin + te.cast(te.clamp(first, 0, along.size), origin.dtype))
                probe = code.variable("probe", cursor)
                for tap, entry in enumerate(entries):
                    position = first + tap * along.dilation
                    key = origin + te.cast(position, origin.dtype)
                    inside = te.is_inside([position], [along.size])
                    if along.dilation > 1 and tap > 0:
                        with code.if_(inside):
                            seek(probe, key)
                    hit = code.let(
                        "hit", te.cast(inside & te.equal(inputs.keys[probe], key), "int32")
                    )
                    # Without a branch, which no processor could predict.
                    code.store(entry, inputs.row(probe) | (hit - 1))
                    code.assign(probe, probe + te.as_index(hit))
            with code.else_():
                for entry in entries:
                    code.store(entry, ABSENT)
    return table


def _key_type(grid: Sequence[int]) -> str:
    return "int32" if math.prod(grid) < 1 << 30 else "int64"


def _key(place: Sequence[Expr], grid: Sequence[int]) -> Expr:
    """Not an index, since those have only 32 bits on small targets."""
    dtype = _key_type(grid)
    key: Expr = te.const(0, dtype)
    for position, size in zip(place, grid, strict=True):
        key = key * size + te.cast(position, dtype)
    return key


def _sorted(code: Procedure, columns: list[Tensor], count: Dim, limit: int) -> list[Tensor]:
    """A radix sort of the first `count` rows by the first column, whose keys lie below `limit`."""
    bits = max(limit - 1, 1).bit_length()
    passes = -(-bits // _MOST_DIGIT_BITS)
    width = -(-bits // passes)
    spare = [code.tensor(each.shape, each.dtype, each.name) for each in columns]
    starts = code.tensor([1 << width], "int32", "starts")
    for shift in range(0, bits, width):

        def start_of(row: Expr, keys: Tensor = columns[0], shift: int = shift) -> Expr:
            return starts[code.let("digit", (keys[row] >> shift) & ((1 << width) - 1))]

        with code.loop(1 << width) as digit:
            code.store(starts[digit], 0)
        with code.loop(count) as row:
            start = start_of(row)
            code.store(start, start + 1)
        total = code.variable("total", 0, "int32")
        with code.loop(1 << width) as digit:
            size = code.let("size", starts[digit])
            code.store(starts[digit], total)
            code.assign(total, total + size)
        with code.loop(count) as row:
            start = start_of(row)
            slot = code.let("slot", start)
            code.store(start, slot + 1)
            for source, target in zip(columns, spare, strict=True):
                code.store(target[slot], source[row])
        columns, spare = spare, columns
    return columns
