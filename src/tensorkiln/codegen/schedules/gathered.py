"""Sums of products in which the data decides the rows that each tap reaches: sparse convolution.

A block of rows keeps its totals in scratch memory. For each tap, the rows that take part are
listed, and register tiles run down that list, so the absent ones cost no arithmetic.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tensorkiln import te
from tensorkiln.codegen.schedules import tiling, vectors
from tensorkiln.codegen.schedules.access import activations
from tensorkiln.codegen.schedules.constants import packed, table
from tensorkiln.codegen.schedules.machine import Machine
from tensorkiln.codegen.schedules.parallel import in_order
from tensorkiln.codegen.schedules.products import Contraction, as_contraction
from tensorkiln.dtypes import FLOAT32, INT32
from tensorkiln.loops import Builder, steps, tiles
from tensorkiln.loops.buffers import Scratch
from tensorkiln.loops.statements import Let, Nest
from tensorkiln.te import Axis, Expr
from tensorkiln.te.expr import Const, Load, Reduce, Var, is_op
from tensorkiln.te.tensor import points
from tensorkiln.te.traverse import replace, substitute

_FEWEST_ROWS, _MOST_ROWS = 32, 1024


def recognize(nest: Nest) -> Contraction | None:
    """A contraction that broadcasts `where(present, x, 0)`, for whole rows at a time."""
    given = as_contraction(nest)
    for product in (given, given.with_factors(given.panel, given.broadcast)) if given else ():
        factor = product.broadcast
        if not is_op(factor, "where") or factor.args[2] is not Const(0.0, FLOAT32):
            continue
        present, sizes = factor.args[0], [*product.batch, *product.columns, *product.sum.axes]
        by_rows = present.free.isdisjoint(product.batch) and present.free & set(product.rows)
        fixed = all(isinstance(axis.extent, int) for axis in sizes)
        if activations(present) and by_rows and fixed and product.columns:
            return product
    return None


def emit(code: Builder, product: Contraction, machine: Machine) -> str:
    batch = product.batch
    nest, column = steps.fuse(product.nest, product.columns, "n")
    nest, row = steps.fuse(nest, product.rows, "m")
    # Whole vectors, so that only the epilogue has a partly filled one.
    wide = Axis("n", -(-points([column]) // machine.lanes) * machine.lanes)
    fitting = machine.target.level2_bytes // 4 // (points([*batch, wide]) * FLOAT32.size)
    most = _FEWEST_ROWS if machine.frugal else _MOST_ROWS
    height = min(max(fitting, _FEWEST_ROWS), most, points([row]))
    totals = Scratch(height * points([*batch, wide]), FLOAT32, "totals")

    blocks = Axis("block", te.ceildiv(row.extent, height))
    with code.over(blocks, parallel=True) as block, in_order(code):
        local = Axis("m", te.clamp(row.extent - block * height, 0, height))
        part = Contraction(steps.at(nest, {row: block * height + local}))
        axes = (local, *batch, column)
        place = te.ravel([local, *batch, wide], [x.extent for x in (local, *batch, wide)])
        padded = Load(totals, [place])
        total = Load(totals, [substitute(place, {wide: column})])
        initial = substitute(part.sum.initial, {column: te.minimum(wide, column.extent - 1)})
        vectors.emit(code, Nest((local, *batch, wide), padded, initial), machine)
        tile = _accumulate(code, part, padded, local, batch, (column, wide), machine)
        epilogue = replace(part.nest.value, {part.sum: total})
        vectors.emit(code, dataclasses.replace(part.nest, axes=axes, value=epilogue), machine)
    return f"gathered {tile.rows}x{tile.vectors * machine.lanes}"


def _accumulate(
    code: Builder,
    product: Contraction,
    total: Load,
    row: Axis,
    batch: Sequence[Axis],
    columns: tuple[Axis, Axis],
    machine: Machine,
) -> tiling.Tile:
    """Add all the terms of a block of rows to `total`."""
    column, wide = columns
    present, source, _ = product.broadcast.args
    taps = [axis for axis in product.sum.axes if axis in present.free]
    depth = [axis for axis in product.sum.axes if axis not in taps]
    tile = tiling.choose([row.extent], wide.extent, points(depth), machine.target)
    width = tile.vectors * machine.lanes

    strip, lane = Axis("panel", te.ceildiv(wide.extent, width)), Axis("lane", width)
    position = te.minimum(strip * width + lane, column.extent - 1)
    weights = substitute(product.panel, {column: position})
    order, read_at = [*batch, strip, *depth, lane], [*batch, wide // width, *depth, wide % width]
    with code.nested(taps):
        if product.has_constant_panel:
            panel = table(weights, [*taps, *order], [*taps, *read_at])
        else:
            panel = _staged(code, weights, order, read_at, machine)
        term = packed(source) * panel
        value = Reduce("add", term, total, depth) if depth else total + term
        step = Nest((row, *batch, wide), total, value)
        members, count = _listed(code, packed(present), row)
        for start, height in tiles.balanced_strips(code, count, tile.rows, "m"):
            rows = [{row: code.let("row", te.as_index(members[start + n]))} for n in range(height)]
            with code.nested(batch):
                for spans in tiles.vector_strips(code, wide, machine.lanes, tile.vectors):
                    tiles.register_tile(code, step, rows, spans)
    return tile


def _listed(code: Builder, present: Expr, row: Axis) -> tuple[Scratch, Var]:
    """The rows at which the condition holds, and how many they are."""
    members = Scratch(points([row]), INT32, "members")
    found = code.variable("found", 0)
    with code.over(row):
        code.store(members[found], row)
        code.assign(found, found + te.as_index(te.cast(present, INT32)))
    count = Var("count", lo=0, hi=points([row]))
    code.add(Let(count, found))
    return members, count


def _staged(
    code: Builder, weights: Expr, order: Sequence[Axis], read_at: Sequence[Expr], machine: Machine
) -> Load:
    """Pack the weights of one tap during the run."""
    scratch, shape = Scratch(points(order), FLOAT32, "panel"), [x.extent for x in order]
    vectors.emit(
        code, Nest(tuple(order), Load(scratch, [te.ravel(order, shape)]), weights), machine
    )
    return Load(scratch, [te.ravel(read_at, shape)])
