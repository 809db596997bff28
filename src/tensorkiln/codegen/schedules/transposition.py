"""Nests that compute in another order than they read or write memory, a block at a time."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping

from tensorkiln import te
from tensorkiln.codegen.schedules.access import activations, step
from tensorkiln.codegen.schedules.machine import Machine
from tensorkiln.codegen.schedules.parallel import in_order
from tensorkiln.codegen.schedules.products import Contraction
from tensorkiln.loops import Builder, steps
from tensorkiln.loops.buffers import Scratch
from tensorkiln.loops.statements import Nest
from tensorkiln.loops.transposing import copy_transposed, side_of
from tensorkiln.te import Axis, index
from tensorkiln.te.expr import Load
from tensorkiln.te.tensor import points
from tensorkiln.te.traverse import replace, substitute, unguarded

_BLOCK_SIDE = 64
# Of a product: enough for a pass over its weights to be worth it.
_ROWS_IN_A_BAND = 192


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


def bands_of(code: Builder, product: Contraction, machine: Machine) -> Iterator[Contraction]:
    """The product itself, unless its result runs along its rows, as a channels-first image does.

    Its vectors would then be stored lane by lane. So it is cut into bands, which go into scratch
    memory and are transposed from there.
    """
    if not (image := _scattered_rows(product, machine)):
        yield product
        return
    (column,), (line, *within) = product.columns, image
    most = max(_ROWS_IN_A_BAND // points(within), 1)
    height = next((n for n in range(most, most // 2, -1) if points([line]) % n == 0), most)
    with (
        code.nested([axis for axis in product.rows if axis not in image], parallel=True),
        code.over(Axis("band", te.ceildiv(line.extent, height)), parallel=True) as band,
        in_order(code),
    ):
        y = Axis("y", te.clamp(line.extent - band * height, 0, height))
        nest, rows = steps.at(product.nest, {line: band * height + y}), [y, *within]
        shape = [axis.extent for axis in rows]
        scratch = Scratch(points([*rows, column]), nest.target.dtype, "band")
        kept = Load(scratch, [te.ravel(rows, shape) * column.extent + column])
        axes = (*product.batch, *rows, column)
        yield Contraction(dataclasses.replace(nest, axes=axes, target=kept))
        pixel = Axis("pixel", te.product(shape))
        where = dict(zip(rows, te.unravel(pixel, shape), strict=True))
        target, source = (substitute(each, where) for each in (nest.target, kept))
        copy_transposed(code, target, source, column, pixel, machine.lanes)


def _scattered_rows(product: Contraction, machine: Machine) -> list[Axis]:
    """The row axes that run straight through the result, if they are enough for several bands."""
    target, columns = product.nest.target, product.columns
    side = side_of(target.dtype, machine.lanes)
    has_vectors = len(columns) == 1 and isinstance(columns[0].extent, int)
    if machine.frugal or not has_vectors or not 1 < side <= points(columns):
        return []
    image: list[Axis] = []
    for axis in reversed(product.rows):
        is_next = index.stride(target.args[0], axis) == points(image)
        if is_next and isinstance(axis.extent, int) and points(image) < 2 * _ROWS_IN_A_BAND:
            image.insert(0, axis)
    return image if points(image) >= 2 * _ROWS_IN_A_BAND else []
