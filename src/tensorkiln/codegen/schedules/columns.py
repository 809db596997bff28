"""Reductions down the columns of a wide matrix.

Going down one column would touch a new page at each term, and nothing would be prefetched. So a
few lines are read at a time, straight through, into a line of totals.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from tensorkiln import te
from tensorkiln.codegen.schedules.access import activations, step
from tensorkiln.codegen.schedules.machine import Machine
from tensorkiln.codegen.schedules.parallel import in_order
from tensorkiln.loops import Builder, steps
from tensorkiln.loops.buffers import Scratch
from tensorkiln.loops.statements import Nest
from tensorkiln.te import Axis, Expr
from tensorkiln.te.expr import Load, Reduce
from tensorkiln.te.reductions import neutral
from tensorkiln.te.scalar import binary
from tensorkiln.te.tensor import points
from tensorkiln.te.traverse import replace, substitute, unguarded

# In elements.
_FAR_APART, _LONGEST_LINE = 256, 2048
# More terms in one total would let rounding errors grow, so a long sum has several levels.
_LINES_AT_ONCE, _TERMS_IN_A_TOTAL = 8, 128


def is_recognized(nest: Nest, axis: Axis, machine: Machine) -> bool:
    """`axis` is the one that vectors run along."""
    if len(nest.reductions) != 1 or axis is not nest.axes[-1] or machine.frugal:
        return False
    (total,) = nest.reductions
    if len(total.axes) != 1 or total not in unguarded(nest.value):
        return False
    (line,), read = total.axes, activations(total.body)
    is_far = any(step(load, line) >= _FAR_APART and step(load, axis) == 1 for load in read)
    is_large = points([line, axis]) * total.dtype.size > machine.target.level2_bytes
    is_even = axis not in te.as_index(line.extent).free
    return is_far and is_large and is_even and points([line]) > 4 * _LINES_AT_ONCE


def emit(code: Builder, nest: Nest, write: Callable[[Nest], None]) -> None:
    """`write` computes a nest of one axis in vectors."""
    (total,), (*outer, axis) = nest.reductions, nest.axes
    width, start = min(_LONGEST_LINE, points([axis])), neutral(total.op, total.dtype)

    def totals(x: Axis, lines: Axis, term: Expr, initial: Expr, length: int) -> Load:
        """Each of their terms is the result of `length` lines."""
        place = Load(Scratch(width, total.dtype, "totals"), [x])
        write(Nest((x,), place, initial))
        with code.over(Axis("run", te.ceildiv(lines.extent, length))) as number:
            few = Axis("k", te.clamp(lines.extent - number * length, 0, length))
            moved = substitute(term, {lines: number * length + few})
            part: Expr = Reduce(total.op, moved, start, [few])
            if length > _LINES_AT_ONCE:
                part = totals(x, few, moved, start, length // _TERMS_IN_A_TOTAL)
            write(Nest((x,), place, binary(total.op, part, place)))
        return place

    length = _LINES_AT_ONCE
    while points(total.axes) > length * _TERMS_IN_A_TOTAL:
        length *= _TERMS_IN_A_TOTAL
    with (
        code.nested(outer, parallel=True),
        code.over(Axis("block", te.ceildiv(axis.extent, width)), parallel=True) as block,
        in_order(code),
    ):
        x = Axis("x", te.clamp(axis.extent - block * width, 0, width))
        here = {axis: block * width + x}
        term, initial = (substitute(each, here) for each in total.args)
        value = replace(nest.value, {total: totals(x, total.axes[0], term, initial, length)})
        write(
            dataclasses.replace(steps.at(dataclasses.replace(nest, value=value), here), axes=(x,))
        )
