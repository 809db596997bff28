"""A few rows times a matrix that also runs along the sum: one token's queries against many keys.

Vectors run along the sum, so nothing is transposed or staged, and each key is read once for all the
rows. The partial sums of neighbouring keys are folded into one vector together.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tensorkiln import te
from tensorkiln.codegen.schedules.access import activations
from tensorkiln.codegen.schedules.constants import pack_constants
from tensorkiln.codegen.schedules.machine import Machine
from tensorkiln.codegen.schedules.prefetch import straight_ahead
from tensorkiln.codegen.schedules.products import Contraction, as_contraction
from tensorkiln.dtypes import FLOAT32
from tensorkiln.loops import Builder, steps, tiles
from tensorkiln.loops.buffers import Scratch
from tensorkiln.loops.statements import Nest, Schedule, Statement
from tensorkiln.loops.vectorize import Span, lane, pack, vector_at, vectorize
from tensorkiln.te import Axis, Expr, index
from tensorkiln.te.expr import Load, Reduce
from tensorkiln.te.tensor import points
from tensorkiln.te.traverse import substitute, unguarded

_MOST_ROWS, _MOST_ROWS_AT_ONCE, _MOST_KEYS_AT_ONCE = 8, 4, 4


def recognize(nest: Nest, machine: Machine) -> Contraction | None:
    given, lanes = as_contraction(nest), machine.lanes
    if given is None or given.blocks or given.sum.dtype is not FLOAT32 or not nest.axes:
        return None
    if lanes == 1 or machine.target.is_microcontroller or given.sum not in unguarded(nest.value):
        return None
    key, term = nest.axes[-1], given.terms[-1]
    product = given if key in given.panel.free else given.swapped
    is_fixed = all(isinstance(axis.extent, int) for axis in (*product.rows, *product.terms))
    if not is_fixed or key not in product.columns or points([term]) % lanes:
        return None
    read = [activations(factor) for factor in (product.broadcast, product.panel)]
    strides = {index.stride(load.args[0], term) for load in itertools.chain(*read)}
    is_few = points(product.rows) <= _MOST_ROWS and points([key]) >= 2 * lanes
    return product if all(read) and strides == {1} and is_few else None


def emit(code: Builder, product: Contraction, machine: Machine) -> Schedule:
    *outer, key = (axis for axis in product.nest.axes if axis not in product.rows)
    nest, row = steps.fuse(pack_constants(product.nest, key), product.rows, "m")
    product, lanes = Contraction(nest), machine.lanes
    totals = Scratch(points([row]) * lanes, FLOAT32, "totals")
    with code.nested(outer, parallel=True):
        for (span,) in tiles.vector_strips(code, key, lanes, 1):
            code.add(*_prefetches(product, span, machine))
            for start, count in tiles.balanced_strips(code, row.extent, _MOST_ROWS_AT_ONCE, "m"):
                rows = [{row: start + number} for number in range(count)]
                sums = _totals(code, product, rows, span, machine)
                for place, total in zip(rows, sums, strict=True):
                    code.store(vector_at(Load(totals, [place[row] * lanes]), lanes), total)
            total = Load(totals, [row * lanes + key - span.start]) + product.sum.initial
            with code.over(row):
                tiles.register_tile(code, product.with_sum(total), vectors=[span])
    return Schedule("dots")


def _totals(
    code: Builder,
    product: Contraction,
    rows: Sequence[dict[Axis, Expr]],
    span: Span,
    machine: Machine,
) -> list[Expr]:
    """For each row, the vector of its sums with the keys of the span."""
    *outer, term = product.sum.axes
    lanes, step = span.lanes, Axis("k", term.extent // span.lanes)
    # Each row takes a register for its vector, beside those for its sums.
    fits = len(rows) * (_MOST_KEYS_AT_ONCE + 1) < machine.target.registers
    width = _MOST_KEYS_AT_ONCE if fits else _MOST_KEYS_AT_ONCE // 2
    along, zero = Span(term, step * lanes, lanes, lanes), te.const(0, FLOAT32)
    folded: list[list[Expr]] = [[] for _ in rows]
    for first in range(0, lanes, width):
        keys = range(first, first + width)
        terms = (span.at(substitute(product.sum.body, row), n) for row in rows for n in keys)
        partial = [Reduce("add", vectorize(x, along), zero, [*outer, step]) for x in terms]
        sums = tiles.expand_reductions(code, partial)
        for number, vectors in enumerate(folded):
            vectors.append(_folded(code, sums[number * width : (number + 1) * width], 1))
    return [_folded(code, vectors, width) for vectors in folded]


def _folded(code: Builder, vectors: Sequence[Expr], distance: int) -> Expr:
    """Add lanes that are `distance` apart, which makes room for two vectors in one, and so on."""
    if len(vectors) == 1:
        return vectors[0]

    def blended(a: Expr, b: Expr) -> Expr:
        return pack([lane(b if number & distance else a, number) for number in range(a.lanes)])

    def fold(a: Expr, b: Expr) -> Expr:
        moved = code.let("moved", blended(b, a))
        swapped = pack([lane(moved, number ^ distance) for number in range(a.lanes)])
        return code.let("folded", blended(a, b) + swapped)

    return _folded(code, list(map(fold, vectors[::2], vectors[1::2])), 2 * distance)


def _prefetches(product: Contraction, span: Span, machine: Machine) -> list[Statement]:
    """A cache is as far off as the weights are, and is read as seldom."""
    hints: list[Statement] = []
    for load in activations(product.panel) if machine.target.core.prefetches else ():
        if index.stride(load.args[0], span.axis) == (length := points(product.terms)):
            first = span.at(substitute(load, dict.fromkeys(product.terms, 0)), 0)
            hints += straight_ahead(first, span.lanes * length)
    return hints
