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
from tensorkiln.te.expr import Load
from tensorkiln.te.traverse import loads, substitute, unguarded

LINE = ALIGNMENT // FLOAT32.size
# What memory delivers in the time that it takes to answer.
_BYTES_AHEAD = 2048


def next_panel(
    here: Load, axes: Sequence[Axis], strips: int, pitch: Dim, number: Dim, passes: Dim
) -> list[Statement]:
    """The hints for one step of pass `number` over a panel, which is being read at `here`.

    The panel is so many `strips` that lie `pitch` apart, and the next one follows it. Each pass
    fetches its share of that, so that memory is busy all the time.
    """
    line, start = ALIGNMENT // here.dtype.size, substitute(here, dict.fromkeys(axes, 0))
    per_step = index.stride(here.args[0], axes[-1])
    # A single pass reads several streams straight through, which the processor fetches itself.
    if not isinstance(per_step, int) or passes == 1 or te.lower(passes) > 2 * strips * per_step:
        return []
    at_once = -(-strips // passes) if isinstance(passes, int) else 1
    share = te.ceildiv(per_step, index.maximum(passes * at_once // strips, 1))
    if not isinstance(share, int):
        # The number of hints is fixed, and one to a step serves all but the fewest passes.
        share = index.minimum(share, line)
    extents, hints = [axis.extent for axis in axes], list[Statement]()
    for task in (number * at_once + n for n in range(at_once)):
        progress = (task // strips * te.product(extents) + te.ravel(axes, extents)) * share
        ahead = (strips + task % strips) * pitch + progress
        hints += [Prefetch(start, ahead + offset) for offset in range(0, te.upper(share), line)]
    return hints


def straight_ahead(here: Expr, count: int) -> list[Statement]:
    """The hints for a step that reads the next `count` elements of a stream from `here` on."""
    assert isinstance(here, Load)
    size = here.dtype.size
    offsets = range(_BYTES_AHEAD, _BYTES_AHEAD + min(count * size, _BYTES_AHEAD), ALIGNMENT)
    return [Prefetch(here, te.as_index(offset // size)) for offset in offsets]


def epilogue_data(
    nest: Nest, rows: Sequence[Mapping[Axis, Dim]], spans: Sequence[Span], machine: Machine
) -> list[Statement]:
    """Hints for what a tile will read and write once its sum is done, if that may be far off."""
    if not machine.target.core.prefetches:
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
