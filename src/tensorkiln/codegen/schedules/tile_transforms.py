"""Applying Winograd's transforms to one tile, for a vector of channels at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorkiln.codegen.schedules.cook_toom import Transform
from tensorkiln.codegen.schedules.machine import Machine
from tensorkiln.codegen.targets import Target
from tensorkiln.loops import Builder, tiles
from tensorkiln.loops.sharing import share
from tensorkiln.loops.vectorize import store, vectorize
from tensorkiln.te import Axis, Dim, Expr
from tensorkiln.te.expr import Load


class Places(NamedTuple):
    """Where each point of the tile is: before, between the two dimensions if need be, and after."""

    source: Callable[[Sequence[Dim]], Expr]
    between: Callable[[Sequence[Dim]], Load]
    result: Callable[[Sequence[Dim]], Load]


def transform_tile(
    code: Builder,
    sides: Sequence[Transform],
    along: Callable[[Transform, Sequence[Expr]], list[Expr]],
    places: Places,
    channel: Axis,
    machine: Machine,
) -> None:
    """Transform along each of the tile's one or two dimensions in turn."""

    def line(side: Transform, read: Callable[[int], Expr], write: Callable[[int], Load]) -> int:
        """One dimension, maybe in place. Gives the number of results."""
        for (span,) in tiles.vector_strips(code, channel, machine.lanes, 1):
            data = tiles.named(code, [vectorize(read(n), span) for n in range(side.size)])
            results = along(side, data)
            code.add(*share([x for n, y in enumerate(results) for x in store(write(n), y, span)]))
        return len(results)

    outer, inner = sides[0], sides[-1]
    if len(sides) == 1:
        line(inner, lambda x: places.source([x]), lambda x: places.result([x]))
    elif outer.size * inner.size > _most_held(machine.target):
        with code.over(Axis("column", inner.size)) as x:
            rows = line(outer, lambda y: places.source([y, x]), lambda y: places.between([y, x]))
        with code.over(Axis("row", rows)) as y:
            line(inner, lambda x: places.between([y, x]), lambda x: places.result([y, x]))
    else:
        for (span,) in tiles.vector_strips(code, channel, machine.lanes, 1):
            columns = []
            for column in range(inner.size):
                data = [vectorize(places.source([n, column]), span) for n in range(outer.size)]
                columns.append(tiles.named(code, along(outer, data)))
            writes = [
                write
                for row, values in enumerate(zip(*columns, strict=True))
                for column, value in enumerate(along(inner, values))
                for write in store(places.result([row, column]), value, span)
            ]
            code.add(*share(writes))


def _most_held(target: Target) -> int:
    """The points that are worth keeping in registers. A few may spill if that is cheap."""
    return target.registers + 4 if target.core.has_memory_operands else target.registers * 5 // 8
