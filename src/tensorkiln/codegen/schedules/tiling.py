"""The cost model that sizes a contraction's register tile."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorkiln import te
from tensorkiln.codegen.targets import Target
from tensorkiln.loops import steps
from tensorkiln.loops.statements import Nest
from tensorkiln.loops.tiles import even_strips
from tensorkiln.te import Axis, Dim

# A current core starts two multiply-adds and two loads in a cycle, of four instructions in all.
_PORTS, _ISSUED, _LATENCY = 2, 4, 4.5
_CYCLES_PER_DIVISION = 4
_MEMORY_BYTES_PER_CYCLE, _CACHE_BYTES_PER_CYCLE = 5, 20
_MOST_ROWS, _MOST_VECTORS, _MOST_HELIUM_ROWS = 8, 8, 4


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    # Whether a tile may run from the end of one line of an image into the next.
    crosses_lines: bool = False

    def fuse_rows(self, nest: Nest, rows: Sequence[Axis]) -> tuple[Nest, Axis, Axis]:
        """Leave two axes of `rows`: one over the lines, and the one that tiles run along."""
        nest, line = steps.fuse(nest, [] if self.crosses_lines else rows[:-1], "y")
        nest, row = steps.fuse(nest, rows if self.crosses_lines else rows[-1:], "m")
        return nest, line, row

    def __str__(self) -> str:
        return f"{self.rows} rows x {self.vectors} vectors" + " across lines" * self.crosses_lines


def candidates(lines: Sequence[Dim], columns: Dim, target: Target) -> Iterator[Tile]:
    needed = -(-te.upper(columns) // target.lanes)
    for vectors in range(1, min(needed, _MOST_VECTORS) + 1):
        for rows in range(1, min(te.upper(te.product(lines)), _MOST_ROWS) + 1):
            if _registers(rows, vectors, target) <= target.registers:
                yield Tile(rows, vectors)
                if len(lines) > 1:
                    yield Tile(rows, vectors, crosses_lines=True)


def _registers(rows: int, vectors: int, target: Target) -> int:
    """The sums, and the factors that are held while the others go by."""
    panel = vectors if rows > 1 else 0
    if target.multiplies_by_lane:
        # Over several steps at once, gcc needs a few to spare.
        return rows * vectors + rows + vectors + 4
    if target.is_microcontroller and target.lanes > 1:
        # Helium takes the broadcast factors from core registers, one to a row.
        return rows * vectors + max(panel, 1) if rows <= _MOST_HELIUM_ROWS else target.registers + 1
    return rows * vectors + panel + (1 if target.fused_multiply_add else 2)


def choose(lines: Sequence[Dim], columns: Dim, depth: int, target: Target) -> Tile:
    """`lines` are the extents of the row axes, the innermost last."""
    return _cheapest(tuple(map(te.upper, lines)), te.upper(columns), depth, target)


@functools.lru_cache(maxsize=4096)
def _cheapest(lines: tuple[int, ...], columns: int, depth: int, target: Target) -> Tile:
    options = candidates(lines, columns, target)
    return min(options, key=lambda tile: cycles(tile, lines, columns, depth, target))


def cycles(tile: Tile, lines: Sequence[Dim], columns: Dim, depth: int, target: Target) -> float:
    rows = math.prod(map(te.upper, lines))
    run = rows if tile.crosses_lines or not lines else te.upper(lines[-1])
    whole, left = divmod(-(-te.upper(columns) // target.lanes), tile.vectors)
    total = 0.0
    for count, height in even_strips(run, tile.rows):
        setup = 10 + tile.crosses_lines * height * (len(lines) - 1) * _CYCLES_PER_DIVISION
        for panels, vectors in ((whole, tile.vectors), (bool(left), left)):
            total += count * panels * (setup + depth * _step_cycles(height, vectors, target))
    return total * rows / run


def _step_cycles(rows: int, vectors: int, target: Target) -> float:
    products = rows * vectors
    loads = vectors + (rows / target.lanes if target.multiplies_by_lane else rows)
    if target.is_microcontroller:
        # One instruction at a time, and a few of them for the loop.
        return products + loads + 3
    bound = max(products / _PORTS, loads / _PORTS, (products + loads + 2) / _ISSUED, _LATENCY)
    # Panels come from further away than the rows do.
    return bound + 0.05 * rows + 0.2 * vectors


def with_traffic(compute: float, weight_bytes: int, passes: int, target: Target) -> float:
    """Cycles, given that weights come once from memory and then from the outer cache.

    Prefetching hides most of the shorter of computing and fetching.
    """
    if weight_bytes <= target.level2_bytes // 2:
        return compute
    fetch = weight_bytes * (1 / _MEMORY_BYTES_PER_CYCLE + (passes - 1) / _CACHE_BYTES_PER_CYCLE)
    return max(compute, fetch) + 0.3 * min(compute, fetch)
