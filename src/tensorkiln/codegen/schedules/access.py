"""How a nest moves through memory."""

from __future__ import annotations

import math

from tensorkiln import te
from tensorkiln.loops.statements import Nest
from tensorkiln.te import Axis, Expr, index
from tensorkiln.te.expr import Apply, Load, Reduce
from tensorkiln.te.tensor import Constant, points
from tensorkiln.te.traverse import loads, substitute, walk

_COUNTS = {"cast": 0, "pairs": 3}


def activations(expr: Expr) -> list[Load]:
    """The loads whose layout is given; constants are laid out to suit."""
    return [load for load in loads(expr) if not isinstance(load.tensor, Constant)]


def step(load: Load, axis: Axis) -> float:
    """The elements between neighbours along `axis`: exactly if it is even, else a guess."""
    offset = load.args[0]
    slope = index.stride(offset, axis)
    # A kernel serves any constants, so the guess must not read a table of indices.
    if any(axis in each.free for each in loads(offset)):
        return load.tensor.capacity
    if slope is None:
        origin = {variable: 0 for variable in offset.free if isinstance(variable, Axis)}
        slope = substitute(offset, origin | {axis: 1}) - substitute(offset, origin)
    return min(max(abs(te.lower(slope)), abs(te.upper(slope))), load.tensor.capacity)


def pace(load: Load, axis: Axis) -> float:
    """Like `step`, but never 0 for an axis that moves only now and then, as in an upsampling."""
    moving = (
        abs(factor) * math.prod(max(te.upper(x), 1) for x in monomial if axis not in x.free)
        for monomial, factor in index.terms(load.args[0]).items()
        if any(axis in atom.free for atom in monomial)
    )
    return step(load, axis) or min(moving, default=0)


def sliding_taps(nest: Nest, row: Axis) -> list[Axis]:
    """The axes of its reductions along which the windows of neighbouring results overlap."""
    return [
        tap
        for reduction in nest.reductions
        for load in activations(reduction.body)
        for tap in reduction.axes
        if 0 < step(load, tap) <= step(load, row) < step(load, tap) * te.upper(tap.extent)
    ]


def operations(nest: Nest) -> int:
    """Arithmetic on data, at the largest sizes."""

    def count(root: Expr) -> int:
        inner = {
            node for each in walk(root) if isinstance(each, Reduce) for node in walk(each.body)
        }
        total = 0
        for node in walk(root):
            if isinstance(node, Reduce) and node not in inner:
                total += points(node.axes) * (1 + count(node.body))
            elif isinstance(node, Apply) and node not in inner and node.reads_memory:
                total += _COUNTS.get(node.op, 1) * bool(activations(node))
        return total

    return points(nest.axes) * count(nest.value)
