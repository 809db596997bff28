"""Turning what depends only on constants into arrays, and arrays back into expressions."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorkiln.dtypes import INT32, Array, DType
from tensorkiln.te import Axis, Expr
from tensorkiln.te.interpret import tabulate
from tensorkiln.te.learned import Learned, is_learned
from tensorkiln.te.tensor import Constant, points
from tensorkiln.te.traverse import loads, replace


def axes_of(*exprs: Expr) -> list[Axis]:
    free = {x for expr in exprs for x in expr.free if isinstance(x, Axis)}
    return sorted(free, key=lambda axis: axis.serial)


class Grid:
    """The index expressions that some constant expressions depend on."""

    def __init__(self, *exprs: Expr) -> None:
        # After a reshape a channel is `i // 49`, which takes far fewer values than `i`.
        positions = dict.fromkeys(i for load in loads(*exprs) for i in load.args)
        indices = {i: Axis("i", i.hi + 1) for i in positions if i.free and i.lo == 0}
        own, merged = axes_of(*exprs), axes_of(*(replace(expr, indices) for expr in exprs))
        self._indices = indices if points(merged) < points(own) else {}
        self._axes = merged if self._indices else own
        self.is_learned = is_learned(*exprs)

    def values(self, expr: Expr) -> Array:
        return tabulate(replace(expr, self._indices), self._axes).astype(np.float64)

    def read(self, values: Array, name: str, dtype: DType = INT32) -> Expr:
        """The expression that has these values. It is a table over the axes that matter."""
        origins = {axis: index for index, axis in self._indices.items()}
        positions = [origins.get(axis, axis) for axis in self._axes]
        return lookup(values.astype(dtype.numpy), positions, name, self.is_learned)


def lookup(values: Array, positions: Sequence[Expr], name: str, learned: bool = False) -> Expr:
    if learned:
        return Learned(np.asarray(values), name)[positions]
    for axis in reversed(range(values.ndim)):
        if values.shape[axis] and (values == values.take([0], axis)).all():
            values, positions = values.take(0, axis), [*positions[:axis], *positions[axis + 1 :]]
    return Constant(np.asarray(values), name)[positions]
