"""A layered drawing of a graph, from top to bottom, in nearly linear time.

A box is one unit wide and one rank high. An edge that skips ranks runs down a vertical lane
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


def lay_out(predecessors: Sequence[Sequence[int]]) -> Layout:
    """The boxes must be in topological order."""
    successors: list[list[int]] = [[] for _ in predecessors]
    for box, sources in enumerate(predecessors):
        for source in sources:
            successors[source].append(box)
    ranks = _ranks(predecessors, successors)
    rows: list[list[int]] = [[] for _ in range(max(ranks, default=-1) + 1)]
    for box, rank in enumerate(ranks):
        rows[rank].append(box)
    columns = _columns(rows, predecessors, successors)
    return Layout(ranks, columns, _lanes(rows, ranks, columns, successors))


def _ranks(predecessors: Sequence[Sequence[int]], successors: Sequence[Sequence[int]]) -> list[int]:
    """Sinks take the earliest rank possible. Other boxes sit just above their first reader."""
    ranks: list[int] = []
    for sources in predecessors:
        ranks.append(max((ranks[source] + 1 for source in sources), default=0))
    for box in reversed(range(len(ranks))):
        ranks[box] = min((ranks[reader] - 1 for reader in successors[box]), default=ranks[box])
    return ranks


def _columns(
    rows: Sequence[list[int]],
    predecessors: Sequence[Sequence[int]],
    successors: Sequence[Sequence[int]],
) -> list[float]:
    """Centre each row, and sort it by the barycentres of its boxes' neighbours."""
    columns = [0.0] * len(predecessors)

    def sweep(order: Sequence[list[int]], neighbours: Sequence[Sequence[int]]) -> None:
        for row in order:
            row.sort(key=lambda box: fmean(columns[each] for each in neighbours[box] or [box]))
            for position, box in enumerate(row):
                columns[box] = position - (len(row) - 1) / 2

    sweep(rows, predecessors)
    for _ in range(_SWEEPS):
        sweep(rows[::-1], successors)
        sweep(rows, predecessors)
    return columns


def _lanes(
    rows: Sequence[list[int]],
    ranks: Sequence[int],
    columns: Sequence[float],
    successors: Sequence[Sequence[int]],
) -> list[float | None]:
    """Place short lanes first, so that longer ones pass outside them."""
    reach = {side: np.array([len(row) / 2 for row in rows]) for side in (1, -1)}
    ends = {
        box: max(ranks[each] for each in readers)
        for box, readers in enumerate(successors)
        if readers
    }
    lanes: list[float | None] = [None] * len(ranks)
    for box in sorted(ends, key=lambda each: ends[each] - ranks[each]):
        passed = slice(ranks[box] + 1, ends[box])
        if passed.start < passed.stop:
            preferred = fmean(columns[each] for each in (box, *successors[box]))
            free = [side * (float(reach[side][passed].max()) + _LANE_WIDTH) for side in reach]
            lanes[box] = lane = round(min(free, key=lambda place: abs(place - preferred)), 3)
            reach[1 if lane > 0 else -1][passed] = abs(lane)
    return lanes
