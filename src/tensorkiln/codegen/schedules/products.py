"""Recognising sums of products: convolutions of any rank and grouping, and matrix products."""

from __future__ import annotations

import dataclasses
import itertools
from dataclasses import dataclass
from functools import cached_property

from tensorkiln import te
from tensorkiln.codegen.schedules.access import activations, step
from tensorkiln.codegen.schedules.constants import fits_a_table
from tensorkiln.codegen.schedules.machine import Machine
from tensorkiln.dtypes import FLOAT32, FLOAT64, INT32
from tensorkiln.loops.promotion import SMALL_INTEGERS
from tensorkiln.loops.statements import Nest
from tensorkiln.te import Axis, Expr
from tensorkiln.te.expr import Reduce, is_op
from tensorkiln.te.functions import multiply_add
from tensorkiln.te.tensor import points
from tensorkiln.te.traverse import replace, unguarded

_WIDE = 256


@dataclass(frozen=True)
class Contraction:
    """A nest around one sum whose terms are `broadcast * panel`, in this order.

    That sum may be a term of another, which then runs over its `blocks` and may scale each.
    """

    nest: Nest

    @property
    def sum(self) -> Reduce:
        return self.nest.reductions[0]

    @property
    def blocks(self) -> list[Axis]:
        return [axis for outer in self.nest.reductions[1:] for axis in outer.axes]

    @property
    def terms(self) -> list[Axis]:
        return [*self.blocks, *self.sum.axes]

    @property
    def broadcast(self) -> Expr:
        return self.sum.body.args[0]

    @property
    def panel(self) -> Expr:
        return self.sum.body.args[1]

    @property
    def rows(self) -> list[Axis]:
        return [axis for axis in self.nest.axes if axis not in self.panel.free]

    @property
    def columns(self) -> list[Axis]:
        own = self.panel.free - self.broadcast.free
        return [axis for axis in self.nest.axes if axis in own]

    @property
    def batch(self) -> list[Axis]:
        shared = self.panel.free & self.broadcast.free
        return [axis for axis in self.nest.axes if axis in shared]

    @property
    def is_integer(self) -> bool:
        return self.sum.dtype is INT32 and not self.has_pairs

    @property
    def has_pairs(self) -> bool:
        """Whether each term is `fixed.pairs`. Its operands move just as floats do."""
        return is_op(self.sum.body, "pairs")

    @cached_property
    def has_constant_panel(self) -> bool:
        return fits_a_table(self.panel, [*self.nest.axes, *self.terms])

    def __str__(self) -> str:
        """The problem, as a tuning record names it."""
        groups = {
            "batch": self.batch,
            "rows": self.rows,
            "columns": self.columns,
            "sum": self.terms,
        }
        sizes = {name: "x".join(str(points([x])) for x in axes) for name, axes in groups.items()}
        panel = "constant" if self.has_constant_panel else "varying"
        parts = [*(f"{name} {size}" for name, size in sizes.items() if size), panel]
        return "integer " * self.is_integer + "half " * self.has_pairs + ", ".join(parts)

    @property
    def swapped(self) -> Contraction:
        return self.with_factors(self.panel, self.broadcast)

    def with_factors(self, broadcast: Expr, panel: Expr) -> Contraction:
        term = self.sum.body.rebuild([broadcast, panel])
        return Contraction(self.with_sum(self.sum.rebuild([term, self.sum.initial])))

    def with_sum(self, total: Expr) -> Nest:
        return dataclasses.replace(self.nest, value=replace(self.nest.value, {self.sum: total}))

    @property
    def scaled_by_block(self) -> Contraction:
        """sum(x * (w * s)) as sum(s * sum(x * w)), if the scale s is the same for runs of terms."""
        axes, factors = self.sum.axes, self.panel.args if is_op(self.panel, "mul") else ()
        for weight, scale in itertools.permutations(factors, 2):
            count = max((n + 1 for n, axis in enumerate(axes) if axis in scale.free), default=0)
            if not self.blocks and weight.reads_memory and count < len(axes):
                run = te.sum(self.broadcast * weight, axes[count:])
                total = multiply_add(run, scale, self.sum.initial)
                if count:
                    total = Reduce("add", run * scale, self.sum.initial, axes[:count])
                return Contraction(self.with_sum(total))
        return self


def as_contraction(nest: Nest) -> Contraction | None:
    if len(nest.reductions) not in (1, 2):
        return None
    total, *around = nest.reductions
    if not all(outer.op == "add" and total in unguarded(outer.body) for outer in around):
        return None
    if total.op != "add" or not is_op(total.body, "mul", "pairs"):
        return None
    if is_op(total.body, "pairs"):
        return Contraction(nest)
    fitting = (
        x.reads_memory and (x.dtype in (FLOAT32, FLOAT64) or _is_code(x)) for x in total.body.args
    )
    return Contraction(nest) if all(fitting) else None


def _is_code(factor: Expr) -> bool:
    widened = factor.dtype is INT32 and is_op(factor, "cast")
    return widened and factor.args[0].dtype in SMALL_INTEGERS


def best_contraction(nest: Nest, machine: Machine) -> Contraction | None:
    """The cheaper way to see the nest as a contraction, if its vectors would be filled."""
    given = as_contraction(nest)
    if given is None or (given.sum.dtype is FLOAT64 and not machine.target.multiplies(FLOAT64)):
        return None
    best = min(given, given.swapped, key=lambda each: _relative_cost(each, machine.lanes))
    if best.sum.dtype is FLOAT32 and _gains_nothing_from_panels(best):
        return None
    along_sum = all(
        any(step(load, axis) == 1 and te.upper(axis.extent) >= 8 for axis in best.sum.axes)
        for load in activations(best.sum.body)
    )
    worth = _relative_cost(best, machine.lanes) < (3 if along_sum else 2 * machine.lanes)
    return best if worth and best.columns else None


def _gains_nothing_from_panels(product: Contraction) -> bool:
    """With one row, a window is better as a stencil, and a wide matrix is read line by line."""
    if product.has_constant_panel or points(product.rows) > 1:
        return False
    read = activations(product.panel)
    size = points([*product.batch, *product.columns, *product.terms])
    is_wide = any(step(load, product.terms[-1]) >= _WIDE for load in read)
    return is_wide or size > sum(load.tensor.capacity for load in read)


def _relative_cost(contraction: Contraction, lanes: int) -> float:
    """The time that it takes, as a multiple of that of its multiply-adds in full vectors."""
    columns = points(contraction.columns)
    cost = -(-columns // lanes) * lanes / columns + (not contraction.columns)
    if not contraction.has_constant_panel:
        read = activations(contraction.panel)
        in_line = all(any(step(x, axis) == 1 for axis in contraction.columns) for x in read)
        cost += (1 if in_line else 2 * lanes) / points(contraction.rows)
        # Integer weights are made to be a panel: packed for the instruction, with their sums known.
        cost += lanes * (contraction.is_integer and not activations(contraction.broadcast))
    if len(contraction.nest.target.args) == 1:
        target = contraction.nest.target
        scattered = all(step(target, axis) != 1 for axis in contraction.columns)
        cost += scattered * 2 * lanes / points(contraction.terms)
    return cost
