"""Reductions over windows, such as depthwise convolutions and pools.

Neighbouring results are computed together. That hides the latency of their sums, and where their
windows overlap it saves loads.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence

from tensorkiln import te
from tensorkiln.codegen.schedules.access import activations, sliding_taps
from tensorkiln.codegen.schedules.constants import pack_constants
from tensorkiln.codegen.schedules.machine import Machine
from tensorkiln.dtypes import INT8, INT16, INT32, UINT8
from tensorkiln.loops import Builder, steps, tiles
from tensorkiln.loops.statements import Nest
from tensorkiln.loops.vectorize import Span
from tensorkiln.te import Axis, Dim, Expr, fixed, index
from tensorkiln.te.expr import Reduce, is_op
from tensorkiln.te.tensor import points
from tensorkiln.te.traverse import rewrite

_FEWEST_RESULTS, _UNROLLED_TAPS = 6, 9


def is_recognized(nest: Nest, axis: Axis) -> bool:
    """`axis` is the one that vectors run along."""
    outer = [other for other in nest.axes if other is not axis]
    has_neighbours = bool(nest.reductions and outer) and te.upper(outer[-1].extent) > 1
    return has_neighbours and not gathers_by_varying_offsets(nest, axis)


def gathers_by_varying_offsets(nest: Nest, axis: Axis) -> bool:
    """Unrolled, each lane of each tap of each result would spell out a polynomial of sizes."""
    read = (load.args[0] for each in nest.reductions for load in activations(each.body))
    gathered = (offset for offset in read if index.stride(offset, axis) not in (0, 1))
    return any(isinstance(x, te.Size) for offset in gathered for x in offset.free)


def emit(code: Builder, given: Nest, axis: Axis, machine: Machine) -> None:
    nest, target = given, machine.target
    if target.multiplies(INT32):
        nest = dataclasses.replace(nest, value=rewrite(nest.value, _with_pairs))
    # With the channels outermost, weights that must be widened stay in registers for a whole image.
    is_near = points(nest.axes) <= target.level2_bytes // 8
    by_channels = nest.value is not given.value and is_near
    if not machine.frugal:
        nest, axis = _with_pixels_in_lanes(nest, axis, machine.lanes)
    outer = [other for other in nest.axes if other is not axis]
    row = next((x for x in reversed(outer) if sliding_taps(nest, x)), outer[-1])
    taps = sliding_taps(nest, row)
    nest = pack_constants(steps.reorder(nest, lambda each: each in taps), axis)
    most = _most_results(nest, machine)
    if by_channels:
        for spans in fitted_strips(code, axis, 1, machine):
            for neighbours in _neighbours(code, outer, row, most):
                tiles.register_tile(code, nest, neighbours, spans, _UNROLLED_TAPS)
        return
    for neighbours in _neighbours(code, outer, row, most):
        for spans in fitted_strips(code, axis, 1, machine):
            tiles.register_tile(code, nest, neighbours, spans, _UNROLLED_TAPS)


def _neighbours(
    code: Builder, axes: Sequence[Axis], row: Axis, most: int
) -> Iterator[list[dict[Axis, Dim]]]:
    """Cover the axes with runs along `row`."""
    position = axes.index(row)
    with code.nested(axes[:position], parallel=True):
        for start, count in tiles.balanced_strips(code, row.extent, most, "x", parallel=True):
            with code.nested(axes[position + 1 :], parallel=True):
                yield [{row: start + number} for number in range(count)]


def fitted_strips(
    code: Builder, axis: Axis, vectors: int, machine: Machine
) -> Iterator[list[Span]]:
    """A partly filled vector is put together lane by lane, so a narrower one is better."""
    half = machine.lanes // 2
    for spans in tiles.vector_strips(code, axis, machine.lanes, vectors):
        fits = machine.target.has_half_vectors and te.upper(spans[0].count) <= half
        yield [dataclasses.replace(spans[0], lanes=half)] if fits else spans


def _most_results(nest: Nest, machine: Machine) -> int:
    target, registers = machine.target, machine.target.registers
    if machine.lanes == 1 and any(reduction.dtype.is_integer for reduction in nest.reductions):
        registers = target.core_registers
    in_flight = int(target.core.ports * target.core.latency) * (machine.lanes > 1)
    # Each result takes a register for its sum, and one for the element that it passes on.
    return min(max(in_flight, _FEWEST_RESULTS), (registers - 2) // 2)


def _with_pixels_in_lanes(nest: Nest, channel: Axis, lanes: int) -> tuple[Nest, Axis]:
    """If the channels leave lanes empty, those of several neighbouring pixels count as one axis."""
    pixel, channels = nest.axes[-2], channel.extent
    if not isinstance(channels, int) or not isinstance(pixel.extent, int):
        return nest, channel
    offsets = [load.args[0] for load in (nest.target, *activations(nest.value))]
    strides = {(index.stride(x, pixel), index.stride(x, channel)) for x in offsets}
    count = math.gcd(lanes // math.gcd(channels, lanes), pixel.extent)
    if strides != {(channels, 1)} or count == 1 or channels > 2 * lanes:
        return nest, channel
    wider, _, inner = steps.split(nest, pixel, count)
    wider, both = steps.fuse(wider, [inner, channel])
    # Whatever still tells the pixels apart would be computed lane by lane.
    is_even = not steps.is_divided(pack_constants(wider, both), [both])
    return (wider, both) if is_even else (nest, channel)


def _with_pairs(node: Expr) -> Expr | None:
    """A product of 16-bit pairs is faster than one of 32 bits, and equal if one upper half is 0."""
    if not isinstance(node, Reduce) or node.op != "add" or not is_op(node.body, "mul"):
        return None
    x, weight = sorted(node.body.args, key=lambda factor: not activations(factor))
    codes = [each.args[0].dtype for each in (x, weight) if is_op(each, "cast")]
    if node.dtype is not INT32 or len(codes) < 2 or not set(codes) <= {INT8, UINT8, INT16}:
        return None
    term = fixed.pairs(x, weight if UINT8 in codes else weight & 0xFFFF)
    return node.rebuild([term, node.initial])
