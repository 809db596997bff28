"""The schedule for any nest: vectors along its best axis.

Elementwise code runs a vector at a time. Stencils (depthwise convolution, pooling) keep several
neighbouring results in registers. Reductions along a row keep vectors of partial results.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from tensorkiln import te
from tensorkiln.codegen.schedules.access import activations, step
from tensorkiln.codegen.schedules.constants import pack_constants
from tensorkiln.codegen.schedules.machine import Machine
from tensorkiln.codegen.schedules.parallel import in_order
from tensorkiln.codegen.schedules.prefetch import LINE
from tensorkiln.dtypes import FLOAT32
from tensorkiln.loops import Builder, steps, tiles
from tensorkiln.loops.buffers import Scratch
from tensorkiln.loops.promotion import promoted
from tensorkiln.loops.statements import Nest
from tensorkiln.loops.transposing import copy_transposed, side_of
from tensorkiln.loops.vectorize import VECTOR_TYPES, Span, across_lanes
from tensorkiln.te import Axis, Expr, index
from tensorkiln.te.expr import Apply, Load, Reduce, is_op
from tensorkiln.te.reductions import neutral
from tensorkiln.te.scalar import binary
from tensorkiln.te.tensor import points
from tensorkiln.te.traverse import replace, rewrite, substitute, unguarded, walk

# Enough independent sums to hide the latency of an addition.
_ACCUMULATORS = 6
_PARTIAL_VECTORS = 4
_UNROLLED_TAPS, _LARGEST_WINDOW = 9, 49
# What a microcontroller has left for values, of its core registers.
_CORE_REGISTERS = 10
# In elements.
_TRANSPOSED_RUN, _FAR_APART, _LONGEST_LINE = 64, 256, 2048
_LINES_AT_ONCE, _RUNS_IN_A_TOTAL = 8, 128


def emit(code: Builder, nest: Nest, machine: Machine) -> str:
    """Write the loops, and say what kind of kernel it was."""
    nest = in_memory_order(dataclasses.replace(nest, value=promoted(nest.value)))
    if not nest.reductions:
        nest = steps.coalesce(pack_constants(nest))
        if crossed := _crossed_loads(nest, machine):
            _in_squares(code, nest, crossed, machine)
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
    if _runs_down_columns(nest, axis, machine):
        _by_lines(code, nest, axis, machine)
        return "columns"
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


def _crossed_loads(nest: Nest, machine: Machine) -> dict[Load, Axis]:
    """The loads that run through memory along another axis than the result does: all the same."""
    if not nest.axes or machine.target.is_microcontroller:
        return {}
    *outer, axis = nest.axes
    crossed: dict[Load, Axis] = {}
    for load in unguarded(nest.value).intersection(activations(nest.value)):
        side, offset = side_of(load.dtype, machine.lanes), load.args[0]
        along = [x for x in outer if index.stride(offset, x) == 1 and te.upper(x.extent) >= side]
        if side > 1 and along and step(load, axis) >= side <= te.upper(axis.extent):
            crossed[load] = along[0]
    alike = len({(side_of(x.dtype, machine.lanes), along) for x, along in crossed.items()}) == 1
    in_line = index.stride(nest.target.args[0], axis) == 1
    return (
        {x: crossed[x] for x in activations(nest.value) if x in crossed}
        if alike and in_line
        else {}
    )


def _in_squares(code: Builder, nest: Nest, crossed: dict[Load, Axis], machine: Machine) -> None:
    """Transpose a block of each such load into scratch memory, and compute the nest from there."""
    down, across = next(iter(crossed.values())), nest.axes[-1]
    height = min(_TRANSPOSED_RUN, te.upper(down.extent))
    width = min(_TRANSPOSED_RUN, te.upper(across.extent))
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
        copies = {
            load: Load(Scratch(height * width, load.dtype, "block"), [y * width + x])
            for load in crossed
        }
        for load, copy in copies.items():
            copy_transposed(code, copy, substitute(load, where), y, x, machine.lanes)
        block = steps.at(dataclasses.replace(nest, value=replace(nest.value, copies)), where)
        emit(code, dataclasses.replace(block, axes=(y, x)), machine)


def _runs_down_columns(nest: Nest, axis: Axis, machine: Machine) -> bool:
    """Whether each term of a long reduction lies on another page, so that nothing is prefetched."""
    if len(nest.reductions) != 1 or axis is not nest.axes[-1] or machine.frugal:
        return False
    (total,) = nest.reductions
    terms, width = total.axes[-1], te.upper(axis.extent)
    is_far = any(step(x, terms) >= _FAR_APART for x in activations(total.body) if axis in x.free)
    is_large = width * points(total.axes) * total.dtype.size > machine.target.level2_bytes
    return len(total.axes) == 1 and is_far and is_large and points([terms]) > 4 * _LINES_AT_ONCE


def _by_lines(code: Builder, nest: Nest, axis: Axis, machine: Machine) -> None:
    """Read a few lines at a time, straight through, into a line of totals."""
    (total,) = nest.reductions
    width = min(_LONGEST_LINE, te.upper(axis.extent))
    with (
        code.nested(nest.axes[:-1], parallel=True),
        code.over(Axis("block", te.ceildiv(axis.extent, width)), parallel=True) as block,
        in_order(code),
    ):
        x = Axis("x", te.clamp(axis.extent - block * width, 0, width))

        def in_line(terms: Axis, term: Expr, initial: Expr, longest: int) -> Load:
            """Each level of totals takes few terms, so that rounding errors stay small."""
            line = Load(Scratch(width, total.dtype, "totals"), [x])
            _along(code, pack_constants(Nest((x,), line, initial), x), x, machine)
            with code.over(Axis("lines", te.ceildiv(terms.extent, longest))) as number:
                few = Axis("k", te.clamp(terms.extent - number * longest, 0, longest))
                moved, start = (
                    substitute(term, {terms: number * longest + few}),
                    neutral(total.op, total.dtype),
                )
                if longest > _LINES_AT_ONCE:
                    part: Expr = in_line(few, moved, start, longest // _RUNS_IN_A_TOTAL)
                else:
                    part = Reduce(total.op, moved, start, [few])
                _along(
                    code,
                    pack_constants(Nest((x,), line, binary(total.op, part, line)), x),
                    x,
                    machine,
                )
            return line

        longest, here = _LINES_AT_ONCE, {axis: block * width + x}
        while points(total.axes) > longest * _RUNS_IN_A_TOTAL:
            longest *= _RUNS_IN_A_TOTAL
        line = in_line(total.axes[0], *(substitute(each, here) for each in total.args), longest)
        rest = steps.at(dataclasses.replace(nest, value=replace(nest.value, {total: line})), here)
        _along(code, pack_constants(dataclasses.replace(rest, axes=(x,)), x), x, machine)


def _along(code: Builder, nest: Nest, axis: Axis, machine: Machine) -> None:
    lanes, registers = machine.lanes, machine.target.registers
    if lanes == 1 and any(reduction.dtype.is_integer for reduction in nest.reductions):
        registers = _CORE_REGISTERS
    # Each result takes a register for its sum, and one for the element that it passes on.
    most = min(_ACCUMULATORS, (registers - 2) // 2)
    outer = [other for other in nest.axes if other is not axis]
    # Neighbouring windows overlap, so computing them together saves loads.
    sliding = bool(nest.reductions and outer) and te.upper(outer[-1].extent) > 1
    wide = _ACCUMULATORS - 2 if nest.reductions and not sliding else 1
    if _gathers_by_varying_offsets(nest, axis):
        sliding, wide = False, 1
    with code.nested(outer[:-1] if sliding else outer, parallel=True):
        if not sliding:
            for spans in _fitted_strips(code, axis, wide, machine):
                tiles.register_tile(code, nest, vectors=spans)
            return
        row = outer[-1]
        for start, width in tiles.balanced_strips(code, row.extent, most, "x", True):
            neighbours = [{row: start + number} for number in range(width)]
            for spans in _fitted_strips(code, axis, 1, machine):
                tiles.register_tile(code, nest, neighbours, spans, _UNROLLED_TAPS)


def _fitted_strips(
    code: Builder, axis: Axis, vectors: int, machine: Machine
) -> Iterator[list[Span]]:
    """A partly filled vector is put together lane by lane, so a narrower one is better."""
    half = machine.lanes // 2
    for spans in tiles.vector_strips(code, axis, machine.lanes, vectors):
        fits = machine.target.has_half_vectors and te.upper(spans[0].count) <= half
        yield [dataclasses.replace(spans[0], lanes=half)] if fits else spans


def _gathers_by_varying_offsets(nest: Nest, axis: Axis) -> bool:
    """Unrolled, each lane of each tap of each result would spell out a polynomial of sizes."""
    read = (load.args[0] for each in nest.reductions for load in activations(each.body))
    gathered = (offset for offset in read if index.stride(offset, axis) not in (0, 1))
    return any(isinstance(x, te.Size) for offset in gathered for x in offset.free)


def reduces_along_memory(nest: Nest) -> bool:
    """Whether its reductions run through neighbouring elements."""
    return all(
        any(step(load, axis) == 1 for load in activations(each.body) for axis in each.axes)
        for each in nest.reductions
    )
