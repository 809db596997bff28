"""Fetching packed weights ahead of their use; they may be as far off as DRAM."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import te
from tensorkiln.dtypes import FLOAT32
from tensorkiln.loops.buffers import ALIGNMENT
from tensorkiln.loops.statements import Prefetch, Statement
from tensorkiln.schedules.access import points
from tensorkiln.te import Axis, Dim, Expr
from tensorkiln.te.traverse import substitute

LINE = ALIGNMENT // FLOAT32.size
_LEAST_DISTANCE = 32 * LINE


def next_panel(
    here: Expr, axes: Sequence[Axis], width: int, number: Dim, passes: int
) -> list[Statement]:
    """The hints for one step of pass `number` over a panel, which is being read at `here`.

    Each pass fetches its share of the next panel, so that memory is busy all the time.
    """
    if passes > 2 * width:
        return []
    depth, share = points(list(axes)), -(-width // passes)
    start = substitute(here, dict.fromkeys(axes, 0))
    progress = (number * depth + te.ravel(axes, [axis.extent for axis in axes])) * share
    distance = _LEAST_DISTANCE if passes == 1 else max(depth * width, _LEAST_DISTANCE)
    return [Prefetch(start, progress + distance + line) for line in range(0, share, LINE)]
