"""Placing a graph on a grid, from top to bottom, in time near to linear in its size.

A box is one unit wide and one rank high. An edge that passes ranks runs down a straight lane
beside their boxes, and all such edges from one box share a lane.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

_LANE_WIDTH = 0.05
_SWEEPS = 2


@dataclass(frozen=True)
class Layout:
    ranks: list[int]
    # The middle of each box.
    columns: list[float]
    # For each box, the lane of its long edges, if it has any.
    lanes: list[float | None]


def lay_out(after: Sequence[Sequence[int]]) -> Layout:
    """`after` gives each box's predecessors, which must come before it."""
    before: list[list[int]] = [[] for _ in after]
    for box, sources in enumerate(after):
        for source in sources:
            before[source].append(box)
    ranks = _ranks(after, before)
    rows: list[list[int]] = [[] for _ in range(max(ranks, default=-1) + 1)]
    for box, rank in enumerate(ranks):
        rows[rank].append(box)
    columns = _columns(rows, after, before)
    return Layout(ranks, columns, _lanes(rows, ranks, columns, before))


def _ranks(after: Sequence[Sequence[int]], before: Sequence[Sequence[int]]) -> list[int]:
    """Results are as high as they can be, and all else is just above its first reader."""
    ranks: list[int] = []
    for sources in after:
        ranks.append(max((ranks[source] + 1 for source in sources), default=0))
    for box in reversed(range(len(ranks))):
        ranks[box] = min((ranks[reader] - 1 for reader in before[box]), default=ranks[box])
    return ranks


def _columns(
    rows: Sequence[list[int]], after: Sequence[Sequence[int]], before: Sequence[Sequence[int]]
) -> list[float]:
    """Each row is centred, and sorted by where its boxes' neighbours are."""
    columns = [0.0] * len(after)

    def sweep(order: Sequence[list[int]], neighbours: Sequence[Sequence[int]]) -> None:
        for row in order:
            row.sort(key=lambda box: fmean(columns[each] for each in neighbours[box] or [box]))
            for position, box in enumerate(row):
                columns[box] = position - (len(row) - 1) / 2

    sweep(rows, after)
    for _ in range(_SWEEPS):
        sweep(rows[::-1], before)
        sweep(rows, after)
    return columns


def _lanes(
    rows: Sequence[list[int]],
    ranks: Sequence[int],
    columns: Sequence[float],
    before: Sequence[Sequence[int]],
) -> list[float | None]:
    """Short lanes go first, so that longer ones pass outside them."""
    reach = {side: np.array([len(row) / 2 for row in rows]) for side in (1, -1)}
    ends = {
        box: max(ranks[each] for each in readers) for box, readers in enumerate(before) if readers
    }
    lanes: list[float | None] = [None] * len(ranks)
    for box in sorted(ends, key=lambda each: ends[each] - ranks[each]):
        passed = slice(ranks[box] + 1, ends[box])
        if passed.start < passed.stop:
            wish = fmean(columns[each] for each in (box, *before[box]))
            free = [side * (float(reach[side][passed].max()) + _LANE_WIDTH) for side in reach]
            lanes[box] = lane = round(min(free, key=lambda place: abs(place - wish)), 3)
            reach[1 if lane > 0 else -1][passed] = abs(lane)
    return lanes
