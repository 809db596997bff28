"""The cost model that sizes a contraction's register tile."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tensorkiln.codegen.targets import MultiplyAdd, Target
from tensorkiln.loops import steps
from tensorkiln.loops.statements import Nest
from tensorkiln.loops.tiles import even_strips
from tensorkiln.te import Axis

_TILE_SETUP, _CYCLES_PER_DIVISION = 10, 4
# The instructions that count and branch.
_LOOP = 2
_MEMORY_BYTES_PER_CYCLE, _CACHE_BYTES_PER_CYCLE = 4, 8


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


@dataclass(frozen=True)
class Problem:
    """The sizes of a product. `lines` are the extents of its row axes, the innermost last."""

    lines: tuple[int, ...]
    columns: int
    depth: int
    instruction: MultiplyAdd
    target: Target

    @property
    def vectors(self) -> int:
        return -(-self.columns // self.instruction.lanes)


@functools.lru_cache(maxsize=1024)
def costs(problem: Problem) -> Mapping[Tile, float]:
    """Each tile that fits in registers, with the cycles that it is expected to take."""
    shapes = {
        (vectors, rows)
        for most_rows, most_vectors in problem.instruction.tiles
        for rows in range(1, min(most_rows, math.prod(problem.lines)) + 1)
        for vectors in range(1, min(most_vectors, problem.vectors) + 1)
    }
    crossings = (False, True) if len(problem.lines) > 1 else (False,)
    tiles = (Tile(rows, vectors, each) for vectors, rows in sorted(shapes) for each in crossings)
    return {tile: _cycles(tile, problem) for tile in tiles}


def choose(problem: Problem) -> Tile:
    options = costs(problem)
    return min(options, key=options.__getitem__)


def _cycles(tile: Tile, problem: Problem) -> float:
    lines, steps = problem.lines, -(-problem.depth // problem.instruction.depth)
    rows = math.prod(lines)
    run = rows if tile.crosses_lines or not lines else lines[-1]
    whole, left = divmod(problem.vectors, tile.vectors)
    total = 0.0
    for count, height in even_strips(run, tile.rows):
        dividing = tile.crosses_lines * height * (len(lines) - 1) * _CYCLES_PER_DIVISION
        # Where all memory is near, each tile of rows meets all the panels, and divides only once.
        once = problem.target.is_microcontroller
        total += count * dividing * once
        setup = _TILE_SETUP + dividing * (not once)
        for panels, vectors in ((whole, tile.vectors), (bool(left), left)):
            total += count * panels * (setup + steps * _step_cycles(height, vectors, problem))
    return total * rows / run


def _step_cycles(rows: int, vectors: int, problem: Problem) -> float:
    instruction, core = problem.instruction, problem.target.core
    arithmetic = rows * vectors * instruction.cost + (rows + vectors) * instruction.unpacking
    loads = vectors + (rows / instruction.lanes if instruction.by_lane else rows)
    issued = arithmetic + loads + _LOOP / instruction.unroll
    bound = max(arithmetic / core.ports, loads / core.ports, issued / core.issued, core.latency)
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
