"""The schedule for any nest: vectors along its best axis.

Elementwise code runs a vector at a time. Reductions along a row keep vectors of partial results,
and the others are stencils.
"""

from __future__ import annotations

import dataclasses

from tensorkiln import te
from tensorkiln.codegen.schedules import columns, stencils, transposition
from tensorkiln.codegen.schedules.access import activations, step
from tensorkiln.codegen.schedules.constants import pack_constants
from tensorkiln.codegen.schedules.machine import Machine
from tensorkiln.codegen.schedules.prefetch import LINE
from tensorkiln.dtypes import FLOAT32
from tensorkiln.loops import Builder, steps, tiles
from tensorkiln.loops.promotion import promoted
from tensorkiln.loops.statements import Nest
from tensorkiln.loops.vectorize import VECTOR_TYPES, across_lanes
from tensorkiln.te import Axis, Expr, index
from tensorkiln.te.expr import Apply, Load, Reduce, is_op
from tensorkiln.te.tensor import points
from tensorkiln.te.traverse import rewrite, walk

# Enough independent sums to hide the latency of an addition.
_PARTIAL_VECTORS = 4
_LARGEST_WINDOW = 49


def emit(code: Builder, nest: Nest, machine: Machine) -> str:
    """Write the loops, and say what kind of kernel it was."""
    nest = in_memory_order(dataclasses.replace(nest, value=promoted(nest.value)))
    if not nest.reductions:
        nest = steps.coalesce(pack_constants(nest))
        if crossed := transposition.crossed_loads(nest, machine):
            transposition.emit(code, nest, crossed, machine, lambda x: emit(code, x, machine))
            return "transpose"
    axis = _best_axis(nest, machine.lanes)
    if machine.lanes == 1 and len(nest.axes) > 1 and _is_windowed(nest):
        axis = nest.axes[-1]
    if axis is None or axis not in nest.axes:
        nest = steps.coalesce(pack_constants(nest, axis))
        if axis is not None:
            nest = _spread_over_lanes(nest, machine.lanes)
        with code.nested(nest.axes, parallel=True):
            tiles.register_tile(code, nest)
        return "scalar" if axis is None else "reduction"
    crossing = None if nest.reductions else _crossing_axis(nest, axis)
    if crossing is not None:
        _transposing(code, pack_constants(nest, axis), axis, crossing, machine.lanes)
        return "transpose"
    if columns.is_recognized(nest, axis, machine):
        columns.emit(code, nest, lambda x: _along(code, pack_constants(x), x.axes[0], machine))
        return "columns"
    if stencils.is_recognized(nest, axis):
        stencils.emit(code, nest, axis, machine)
    else:
        _along(code, pack_constants(nest, axis), axis, machine)
    return "stencil" if nest.reductions else "elementwise"


def in_memory_order(nest: Nest) -> Nest:
    """Run through the result, and in reductions through what they read, in the order it is kept."""
    read = [load for reduction in nest.reductions for load in activations(reduction.body)]

    def outermost_first(axis: Axis) -> float:
        accesses = [nest.target] if axis in nest.axes else read
        return -min((step(load, axis) for load in accesses if axis in load.free), default=0)

    return steps.reorder(nest, outermost_first)


def _best_axis(nest: Nest, lanes: int) -> Axis | None:
    """The axis whose vectors are estimated to be cheapest, unless scalars are cheaper still."""
    types = [reduction.dtype for reduction in nest.reductions] or [_computed(nest.value).dtype]
    if lanes == 1 or not all(dtype in VECTOR_TYPES for dtype in types):
        return None
    work = [(nest.value, 1), (nest.target, 1)]
    work += [(reduction.body, points(reduction.axes)) for reduction in nest.reductions]

    def cost(axis: Axis | None) -> float:
        extent = 1 if axis is None else te.upper(axis.extent)
        vectors = -(-extent // lanes) / extent
        total = 0.0
        for expr, times in work:
            share = vectors if axis in expr.free else 1 if axis not in nest.axes else vectors
            total += times * share * (1 + sum(isinstance(node, Apply) for node in walk(expr)))
            total += times * sum(_access_cost(load, axis, share) for load in activations(expr))
        return total + (0 if axis is None or axis in nest.axes else 2 * lanes)

    innermost = [reduction.axes[-1] for reduction in nest.reductions[-1:]]
    return min([None, *reversed(nest.axes), *innermost], key=cost)


def _computed(value: Expr) -> Expr:
    is_converted = (
        is_op(value, "cast") and value.args[0].dtype is FLOAT32 and not value.dtype.is_string
    )
    return value.args[0] if is_converted or is_op(value, "saturate") else value


def _is_windowed(nest: Nest) -> bool:
    """Whether it sums over a small window, which is worth sliding even without vectors."""
    return len(nest.reductions) == 1 and points(nest.reductions[0].axes) <= _LARGEST_WINDOW


def _access_cost(load: Load, axis: Axis | None, share: float) -> float:
    if axis is None or axis not in load.free or index.stride(load.args[0], axis) == 1:
        return share
    is_shuffled = load.dtype in VECTOR_TYPES and index.stride(load.args[0], axis) in (-1, 2)
    return 3 * share if is_shuffled else 1.5


def _spread_over_lanes(nest: Nest, lanes: int) -> Nest:
    def spread(node: Expr) -> Expr | None:
        if not isinstance(node, Reduce):
            return None
        long = te.upper(node.axes[-1].extent) >= 2 * _PARTIAL_VECTORS * lanes
        return across_lanes(node, lanes, _PARTIAL_VECTORS if long else 1)

    return dataclasses.replace(nest, value=rewrite(nest.value, spread))


def _crossing_axis(nest: Nest, axis: Axis) -> Axis | None:
    """The axis that runs along memory in an access whose lanes each touch another cache line."""
    for access in (nest.target, *activations(nest.value)):
        if axis in access.free and step(access, axis) >= LINE:
            along = [x for x in nest.axes if x in access.free and step(access, x) == 1]
            if along and te.upper(along[0].extent) >= LINE:
                return along[0]
    return None


def _transposing(code: Builder, nest: Nest, axis: Axis, crossing: Axis, lanes: int) -> None:
    """Use up the cache lines that a strip of lanes touches before moving on to the next strip."""
    with code.nested([x for x in nest.axes if x not in (axis, crossing)], parallel=True):
        for spans in tiles.vector_strips(code, axis, lanes, 1):
            with code.over(crossing):
                tiles.register_tile(code, nest, vectors=spans)


def _along(code: Builder, nest: Nest, axis: Axis, machine: Machine) -> None:
    is_wide = nest.reductions and not stencils.gathers_by_varying_offsets(nest, axis)
    count = _PARTIAL_VECTORS if is_wide else 1
    with code.nested([other for other in nest.axes if other is not axis], parallel=True):
        for spans in stencils.fitted_strips(code, axis, count, machine):
            tiles.register_tile(code, nest, vectors=spans)


def reduces_along_memory(nest: Nest) -> bool:
    """Whether its reductions run through neighbouring elements."""
    return all(
        any(step(load, axis) == 1 for load in activations(each.body) for axis in each.axes)
        for each in nest.reductions
    )
