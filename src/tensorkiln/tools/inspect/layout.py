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
    """A box sits just below its last source. A tree that feeds one reader sits just above that."""
    ranks: list[int] = []
    is_tree: list[bool] = []
    for sources in predecessors:
        ranks.append(max((ranks[source] + 1 for source in sources), default=0))
        is_tree.append(all(is_tree[x] and len(successors[x]) == 1 for x in sources))
    for box in reversed(range(len(ranks))):
        if is_tree[box]:
            ranks[box] = min((ranks[x] - 1 for x in successors[box]), default=ranks[box])
    return ranks


def _columns(
    rows: Sequence[list[int]],
    predecessors: Sequence[Sequence[int]],
    successors: Sequence[Sequence[int]],
) -> list[float]:
    """Move each box as near to the barycentre of its neighbours as the others of its row allow."""
    columns = [0.0] * len(predecessors)

    def sweep(order: Sequence[list[int]], neighbours: Sequence[Sequence[int]]) -> None:
        beside: set[int] = set()
        for row in order:
            # A long edge runs in a lane, and so does not pull.
            near = {box: beside.intersection(neighbours[box]) or [box] for box in row}
            wanted = {box: fmean(columns[each] for each in near[box]) for box in row}
            row.sort(key=wanted.__getitem__)
            for box, column in zip(row, _apart([wanted[box] for box in row]), strict=True):
                columns[box] = column
            beside = set(row)

    sweep(rows, predecessors)
    for _ in range(_SWEEPS):
        sweep(rows[::-1], successors)
        sweep(rows, predecessors)
    return columns


def _apart(wanted: Sequence[float]) -> list[float]:
    """The nearest places that are in order and a unit apart: pool adjacent violators."""
    pools: list[tuple[float, int]] = []
    for position, place in enumerate(wanted):
        total, count = place - position, 1
        while pools and pools[-1][0] / pools[-1][1] > total / count:
            total, count = total + pools[-1][0], count + pools.pop()[1]
        pools.append((total, count))
    # Halves are exact, and keep the edges of a chain straight.
    shifts = (round(2 * total / count) / 2 for total, count in pools for _ in range(count))
    return [position + shift for position, shift in enumerate(shifts)]


def _lanes(
    rows: Sequence[list[int]],
    ranks: Sequence[int],
    columns: Sequence[float],
    successors: Sequence[Sequence[int]],
) -> list[float | None]:
    """Place short lanes first, so that longer ones pass outside them."""
    # How far each row extends to the right, and to the left.
    reach = {
        side: np.array([max(side * columns[box] for box in row) + 0.5 for row in rows])
        for side in (1, -1)
    }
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
            free = {side: float(reach[side][passed].max()) + _LANE_WIDTH for side in reach}
            side = min(free, key=lambda each: abs(each * free[each] - preferred))
            lanes[box], reach[side][passed] = round(side * free[side], 3), free[side]
    return lanes
