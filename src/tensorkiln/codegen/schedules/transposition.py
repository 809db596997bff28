"""Elementwise nests that read memory in another order than they write it, a block at a time."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

from tensorkiln import te
from tensorkiln.codegen.schedules.access import activations, step
from tensorkiln.codegen.schedules.machine import Machine
from tensorkiln.codegen.schedules.parallel import in_order
from tensorkiln.loops import Builder, steps
from tensorkiln.loops.buffers import Scratch
from tensorkiln.loops.statements import Nest
from tensorkiln.loops.transposing import copy_transposed, side_of
from tensorkiln.te import Axis, index
from tensorkiln.te.expr import Load
from tensorkiln.te.traverse import replace, substitute, unguarded

_BLOCK_SIDE = 64


def crossed_loads(nest: Nest, machine: Machine) -> dict[Load, Axis]:
    """The loads that run through memory along an outer axis, if that is the same for them all."""
    if not nest.axes or machine.frugal or index.stride(nest.target.args[0], nest.axes[-1]) != 1:
        return {}
    (*outer, inner), always = nest.axes, unguarded(nest.value)
    crossed: dict[Load, Axis] = {}
    for load in (each for each in activations(nest.value) if each in always):
        side, offset = side_of(load.dtype, machine.lanes), load.args[0]
        along = [x for x in outer if index.stride(offset, x) == 1 and te.upper(x.extent) >= side]
        if along and 1 < side <= min(step(load, inner), te.upper(inner.extent)):
            crossed[load] = along[0]
    return crossed if len(set(crossed.values())) == 1 else {}


def emit(
    code: Builder,
    nest: Nest,
    crossed: Mapping[Load, Axis],
    machine: Machine,
    write: Callable[[Nest], object],
) -> None:
    """Transpose a block of each load into scratch memory. `write` computes the nest from there."""
    down, across = next(iter(crossed.values())), nest.axes[-1]
    height, width = (min(_BLOCK_SIDE, te.upper(axis.extent)) for axis in (down, across))
    with (
        code.nested([x for x in nest.axes if x not in (down, across)], parallel=True),
        code.over(Axis("columns", te.ceildiv(across.extent, width)), parallel=True) as right,
        code.over(Axis("rows", te.ceildiv(down.extent, height)), parallel=True) as below,
        in_order(code),
    ):
        y = Axis("y", te.clamp(down.extent - below * height, 0, height))
        x = Axis("x", te.clamp(across.extent - right * width, 0, width))
        where = {down: below * height + y, across: right * width + x}
        if isinstance(nest.value, Load):
            target, source = (substitute(each, where) for each in (nest.target, nest.value))
            copy_transposed(code, target, source, y, x, machine.lanes)
            return
        copies = {}
        for load in crossed:
            copies[load] = Load(Scratch(height * width, load.dtype, "block"), [y * width + x])
            copy_transposed(code, copies[load], substitute(load, where), y, x, machine.lanes)
        block = steps.at(dataclasses.replace(nest, value=replace(nest.value, copies)), where)
        write(dataclasses.replace(block, axes=(y, x)))
