"""Fetching packed weights ahead of their use; they may be as far off as DRAM."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensorkiln import te
from tensorkiln.codegen.schedules.machine import Machine
from tensorkiln.dtypes import FLOAT32
from tensorkiln.loops.buffers import ALIGNMENT
from tensorkiln.loops.statements import Nest, Prefetch, Statement
from tensorkiln.loops.vectorize import Span
from tensorkiln.te import Axis, Dim, Expr, index
from tensorkiln.te.tensor import points
from tensorkiln.te.traverse import loads, substitute, unguarded

LINE = ALIGNMENT // FLOAT32.size
_LEAST_DISTANCE = 32 * LINE


def next_panel(
    here: Expr, axes: Sequence[Axis], width: int, number: Dim, passes: Dim
) -> list[Statement]:
    """The hints for one step of pass `number` over a panel, which is being read at `here`.

    Each pass fetches its share of the next panel, so that memory is busy all the time.
    """
    if te.lower(passes) > 2 * width:
        return []
    size, start = points(axes) * width, substitute(here, dict.fromkeys(axes, 0))
    share, extents = te.ceildiv(width, index.maximum(passes, 1)), [axis.extent for axis in axes]
    if not isinstance(share, int):
        # The number of hints is fixed, and one to a step serves all but the fewest passes.
        share = index.minimum(share, LINE)
    progress = (number * te.product(extents) + te.ravel(axes, extents)) * share
    distance = _LEAST_DISTANCE if passes == 1 else max(size, _LEAST_DISTANCE)
    lines = range(0, te.upper(share), LINE)
    return [Prefetch(start, progress + distance + line) for line in lines]


def epilogue_data(
    nest: Nest, rows: Sequence[Mapping[Axis, Dim]], spans: Sequence[Span], machine: Machine
) -> list[Statement]:
    """Hints for what a tile will read and write once its sum is done, if that may be far off."""
    if machine.target.is_bare:
        return []
    summed = loads(*nest.reductions)
    touched = [nest.target, *(load for load in loads(nest.value) if load not in summed)]
    return [
        Prefetch(span.at(substitute(load, row), 0), te.as_index(0))
        for load in dict.fromkeys(touched)
        if load.tensor.capacity * load.dtype.size > machine.target.level2_bytes // 2
        if load in unguarded(nest.target, nest.value) and spans[0].contiguous(load) is not None
        for row in rows
        for span in spans[:: max(LINE // machine.lanes, 1)]
    ]
