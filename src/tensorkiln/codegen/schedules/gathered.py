"""Sums of products in which the data decides the rows that each tap reaches: sparse convolution.

A block of rows keeps its totals in scratch memory. For each tap, the rows that take part are
listed, and register tiles run down that list, so the absent ones cost no arithmetic.
"""

from __future__ import annotations

from tensorkiln import te
from tensorkiln.codegen.schedules import instructions, tiling, totals
from tensorkiln.codegen.schedules.access import activations
from tensorkiln.codegen.schedules.constants import packed
from tensorkiln.codegen.schedules.machine import Machine
from tensorkiln.codegen.schedules.panels import Panels, strip_for
from tensorkiln.codegen.schedules.parallel import in_order
from tensorkiln.codegen.schedules.products import Contraction, as_contraction
from tensorkiln.codegen.schedules.register_tiles import RegisterTiles
from tensorkiln.dtypes import FLOAT32, INT32
from tensorkiln.loops import Builder, steps, tiles
from tensorkiln.loops.buffers import Scratch
from tensorkiln.loops.statements import Let, Nest, Schedule
from tensorkiln.te import Axis, Expr
from tensorkiln.te.expr import Const, Load, Reduce, Var, is_op
from tensorkiln.te.tensor import points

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
        if activations(present) and by_rows and fixed and product.columns and not product.blocks:
            return product
    return None


def emit(code: Builder, product: Contraction, machine: Machine) -> Schedule:
    batch = product.batch
    nest, column = steps.fuse(product.nest, product.columns, "n")
    nest, row = steps.fuse(nest, product.rows, "m")
    fitting = machine.target.level2_bytes // 4 // (points([*batch, column]) * FLOAT32.size)
    most = _FEWEST_ROWS if machine.frugal else _MOST_ROWS
    height = min(max(fitting, _FEWEST_ROWS), most, points([row]))
    blocks = Axis("block", te.ceildiv(row.extent, height))
    with code.over(blocks, parallel=True) as block, in_order(code):
        local = Axis("m", te.clamp(row.extent - block * height, 0, height))
        part = Contraction(steps.at(nest, {row: block * height + local}))
        with totals.accumulating(code, part, [local, *batch], column, machine) as total:
            tile = _accumulate(code, part, total, local, column, machine)
    return Schedule("gathered", f"{tile.rows}x{tile.vectors * machine.lanes}")


def _accumulate(
    code: Builder, product: Contraction, total: Load, row: Axis, column: Axis, machine: Machine
) -> tiling.Tile:
    """Add all the terms of a block of rows to `total`."""
    present, source, _ = product.broadcast.args
    taps = [axis for axis in product.sum.axes if axis in present.free]
    depth = [axis for axis in product.sum.axes if axis not in taps] or [Axis("k", 1)]
    batch, target, lanes = product.batch, machine.target, machine.lanes
    instruction, columns = instructions.for_floats(target), points([column])
    problem = tiling.Problem((points([row]),), columns, points(depth), instruction, target)
    tile = tiling.choose(problem)
    panels = Panels(product.panel, [*taps, *batch], column, depth)
    with code.nested(taps):
        members, count = _listed(code, packed(present), row)
        with code.nested(batch):
            if product.has_constant_panel:
                strip = strip_for(product.panel, columns, tile, instruction, target)
                weight: Expr = panels.tables(strip, lanes)
            else:
                weight = place = panels.in_scratch(tile.vectors * lanes, are_all=True)
                for spans in tiles.vector_strips(code, column, lanes, tile.vectors):
                    panels.stage(code, place, spans)
            value = Reduce("add", packed(source) * weight, total, depth)
            writer = RegisterTiles.of(Nest((row, column), total, value), instruction)
            for start, height in tiles.balanced_strips(code, count, tile.rows, "m"):
                listed = (te.as_index(members[start + n]) for n in range(height))
                rows = [{row: code.let("row", member)} for member in listed]
                for spans in tiles.vector_strips(code, column, lanes, tile.vectors):
                    writer.write(code, rows, spans)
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
