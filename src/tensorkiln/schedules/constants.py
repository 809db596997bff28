"""Working out at compile time whatever depends on constants alone, in the order it is read."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from tensorkiln import te
from tensorkiln.dtypes import BOOL, INDEX
from tensorkiln.loops.buffers import Weights
from tensorkiln.loops.statements import Nest
from tensorkiln.te import Axis, Dim, Expr
from tensorkiln.te.expr import Load, Reduce
from tensorkiln.te.interpret import tabulate
from tensorkiln.te.tensor import Constant
from tensorkiln.te.traverse import find, loads, rewrite

_FREE_ELEMENTS = 1024


def is_constant(expr: Expr) -> bool:
    """Whether it reads constants, and nothing else that only a run can know."""
    read = loads(expr)
    known = all(isinstance(variable, Axis) for variable in expr.free) and not find(Reduce, expr)
    return bool(read) and known and all(isinstance(load.tensor, Constant) for load in read)


def is_worth_a_table(expr: Expr, axes: Sequence[Axis]) -> bool:
    if not expr.free.issubset(axes) or not is_constant(expr):
        return False
    size = math.prod(te.upper(axis.extent) for axis in axes if axis in expr.free)
    return size <= 2 * sum(load.tensor.capacity for load in loads(expr)) + _FREE_ELEMENTS


def table(expr: Expr, axes: Sequence[Axis], position: Sequence[Dim] | None = None) -> Load:
    """The read, at `position`, of the expression's values laid out along `axes`."""
    shape = [te.upper(axis.extent) for axis in axes]
    name = max((load.tensor for load in loads(expr)), key=lambda tensor: tensor.capacity).name
    weights = Weights(math.prod(shape), expr.dtype, name, lambda: tabulate(expr, axes))
    return Load(weights, [te.ravel(axes if position is None else position, shape)])


def pack_constants(nest: Nest, innermost: Axis | None = None) -> Nest:
    reduced = [axis for reduction in reversed(nest.reductions) for axis in reduction.axes]
    order = sorted(dict.fromkeys([*nest.axes, *reduced]), key=lambda axis: axis is innermost)
    return dataclasses.replace(nest, value=packed(nest.value, order))


def packed(root: Expr, order: Sequence[Axis] = ()) -> Expr:
    """Replace each largest constant part by a table over those axes of `order` that it uses."""
    whole: dict[Constant, Weights] = {}

    def visit(node: Expr) -> Expr | None:
        if not node.reads_memory:
            return node
        storable = node.dtype not in (INDEX, BOOL) or isinstance(node, Load)
        if storable and is_worth_a_table(node, order):
            return table(node, [axis for axis in order if axis in node.free])
        if isinstance(node, Load) and isinstance(source := node.tensor, Constant):
            weights = Weights(source.capacity, source.dtype, source.name, lambda: source.array)
            position = te.ravel([rewrite(i, visit) for i in node.args], source.shape)
            return Load(whole.setdefault(source, weights), [position])
        return None

    return rewrite(root, visit)
