"""Products in which the data chooses one of several constant matrices for each row: experts.

The rows of each matrix are listed, and the product engine runs down that list. So a matrix is read
once however many rows choose it, and not at all if none does.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from tensorkiln import te
from tensorkiln.codegen.schedules import contraction
from tensorkiln.codegen.schedules.access import activations
from tensorkiln.codegen.schedules.constants import packed
from tensorkiln.codegen.schedules.machine import Machine
from tensorkiln.codegen.schedules.parallel import in_order
from tensorkiln.codegen.schedules.products import Contraction, as_contraction
from tensorkiln.dtypes import FLOAT64, INT32
from tensorkiln.loops import Builder, steps
from tensorkiln.loops.buffers import Scratch
from tensorkiln.loops.statements import Let, Nest, Schedule
from tensorkiln.te import Axis, Dim, Expr, index
from tensorkiln.te.expr import Var
from tensorkiln.te.tensor import Constant, points
from tensorkiln.te.traverse import loads, replace, substitute, unguarded


@dataclass(frozen=True)
class Routed:
    """`product` is that of every row with every matrix. A row needs only `matrix == choice`."""

    product: Contraction
    matrix: Axis
    choice: Expr

    @property
    def rows(self) -> list[Axis]:
        return [axis for axis in self.product.nest.axes if axis in self.choice.free]

    def place(self, row: Expr) -> dict[Axis, Dim]:
        position = te.unravel(row, [axis.extent for axis in self.rows])
        return dict(zip(self.rows, position, strict=True))


def recognize(nest: Nest, machine: Machine) -> Routed | None:
    given = as_contraction(nest)
    if given is None or given.sum.dtype is FLOAT64:
        return None
    for product in (given, given.swapped):
        if (found := _choice_in(product)) is None:
            continue
        choice, matrix = found
        value = replace(product.nest.value, {choice: matrix})
        whole = Contraction(dataclasses.replace(nest, axes=(matrix, *nest.axes), value=value))
        columns = [axis for axis in whole.columns if axis is not matrix]
        is_wide = points(columns) >= max(machine.lanes // 2, 2)
        if is_wide and choice.free.isdisjoint([*whole.panel.free, *whole.terms]):
            return Routed(whole, matrix, choice) if whole.has_constant_panel else None
    return None


def _choice_in(product: Contraction) -> tuple[Expr, Axis] | None:
    """An index that the data gives into the panel's constants, and an axis over all its values."""
    always = unguarded(product.nest.value, product.panel)
    for load in loads(product.panel):
        if not isinstance(load.tensor, Constant) or load not in always:
            continue
        for position, size in zip(load.args, load.tensor.shape, strict=True):
            for choice in (atom for term in index.terms(position) for atom in term):
                if not activations(choice):
                    continue
                # The read is within bounds, and so the choice is too.
                stride = index.terms(position).get((choice,), 0)
                rest = position - choice * stride
                if 0 <= rest.lo <= rest.hi < stride and te.upper(size) >= 2 * stride:
                    return choice, Axis("matrix", te.upper(size) // stride)
    return None


def emit(code: Builder, routed: Routed, machine: Machine) -> Schedule:
    """The threads take turns at the matrices that are chosen."""
    matrix, threads = routed.matrix, machine.threads
    with code.over(Axis("thread", threads), parallel=True) as thread, in_order(code):
        order, starts = _sorted_rows(code, routed)
        turn = code.variable("turn", 0)

        def multiply(height: Dim) -> None:
            member = Axis("m", height)
            row = te.as_index(order[te.as_index(starts[matrix]) + member])
            nest = steps.at(routed.product.nest, routed.place(row))
            nest = dataclasses.replace(nest, axes=(member, *nest.axes))
            _multiply(code, Contraction(steps.drop_unit_axes(nest)), matrix, machine)

        with code.over(matrix):
            count = Var("count", lo=0, hi=points(routed.rows))
            code.add(Let(count, te.as_index(starts[matrix + 1] - starts[matrix])))
            with code.if_((count > 0) & te.equal(turn % threads, thread)):
                # A single row is the usual case when a decoder writes, and wants a wider tile.
                with code.if_(te.equal(count, 1)):
                    multiply(1)
                if count.hi > 1:
                    with code.else_():
                        multiply(count)
            code.assign(turn, turn + te.minimum(count, 1))
    return Schedule("routed")


def _sorted_rows(code: Builder, routed: Routed) -> tuple[Scratch, Scratch]:
    """A counting sort: the rows in the order of their choices, and where each choice starts."""
    row, slots = Axis("m", te.product(x.extent for x in routed.rows)), points([routed.matrix]) + 1
    choice = packed(substitute(routed.choice, routed.place(row)))
    order, starts = Scratch(points([row]), INT32, "order"), Scratch(slots, INT32, "starts")
    with code.loop(slots) as slot:
        code.store(starts[slot], 0)
    with code.over(row):
        code.store(starts[choice], starts[choice] + 1)
    with code.loop(slots - 1) as slot:
        code.store(starts[slot + 1], starts[slot + 1] + starts[slot])
    with code.over(row):
        code.store(starts[choice], starts[choice] - 1)
        code.store(order[starts[choice]], row)
    return order, starts


def _multiply(code: Builder, product: Contraction, matrix: Axis, machine: Machine) -> None:
    costs = contraction.candidates(product, machine)
    with code.nested([axis for axis in product.batch if axis is not matrix]):
        contraction.write_one(code, product, min(costs, key=costs.__getitem__), machine)
