"""Which neighbouring nests make one kernel."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from tensorkiln import te
from tensorkiln.codegen.schedules import attention, contraction, gathered, rows, vectors
from tensorkiln.codegen.schedules.access import activations
from tensorkiln.codegen.schedules.machine import Machine
from tensorkiln.codegen.schedules.products import Contraction, best_contraction
from tensorkiln.codegen.schedules.single import choose, emit_nest, is_cheap_to_repeat
from tensorkiln.codegen.schedules.tiling import Tile
from tensorkiln.loops import Builder
from tensorkiln.loops.statements import Nest, tensors_read, tensors_written
from tensorkiln.te import Tensor
from tensorkiln.te.tensor import points

LONGEST_GROUP = 12
_FEWEST_PIXELS_IN_A_BAND = 18

# The buffers that nothing but the given nests uses.
Private = Callable[[Sequence[Nest]], Collection[Tensor]]


@dataclass(frozen=True)
class Group:
    """`write` puts the loops into a builder, and returns the name of the schedule."""

    nests: Sequence[Nest]
    write: Callable[[Builder], str]


def alone(nest: Nest, machine: Machine) -> Group:
    return Group([nest], lambda code: emit_nest(code, nest, machine))


def leading_group(nests: Sequence[Nest], private: Private, machine: Machine) -> Group | None:
    """A run at the start of `nests` that some schedule takes as a whole."""
    nests = list(itertools.takewhile(lambda nest: nest.schedule is None, nests))
    if machine.plain or not nests:
        return None
    kinds = (_borders, _gathered, _attention, _siblings, _rows, _bands)
    groups = (each(nests, private, machine) for each in kinds)
    return next(filter(None, groups), None)


def _borders(nests: Sequence[Nest], private: Private, machine: Machine) -> Group | None:
    def fills(nest: Nest) -> bool:
        return not nest.value.reads_memory and nest.target.tensor is nests[0].target.tensor

    run = list(itertools.takewhile(fills, nests))

    def write(code: Builder) -> str:
        for nest in run:
            vectors.emit(code, nest, machine)
        return "fill"

    return Group(run, write) if run else None


def _gathered(nests: Sequence[Nest], private: Private, machine: Machine) -> Group | None:
    if (found := gathered.recognize(nests[0])) is None:
        return None
    return Group(nests[:1], lambda code: gathered.emit(code, found, machine))


def _attention(nests: Sequence[Nest], private: Private, machine: Machine) -> Group | None:
    found = attention.recognize(nests, machine)
    if found is None:
        return None
    run = nests[: found.length]
    if not all(nest.target.tensor in private(run) for nest in run[:-1]):
        return None
    return Group(run, lambda code: attention.emit(code, found, machine))


def _siblings(nests: Sequence[Nest], private: Private, machine: Machine) -> Group | None:
    """Products of one matrix with several constants, such as attention's Q, K and V."""
    products: dict[Contraction, Tile] = {}
    signatures = set()
    for nest in nests:
        product = best_contraction(vectors.in_memory_order(nest), machine)
        if product is None or product.is_integer or product.batch or not product.has_constant_panel:
            break
        sources = frozenset(load.tensor for load in activations(product.broadcast))
        signatures.add((sources, points(product.rows), points(product.sum.axes)))
        written = tensors_written(nests[: len(products) + 1])
        read = tensors_read(nests[: len(products) + 1])
        if len(signatures) > 1 or not set(written).isdisjoint(read):
            break
        if not isinstance(tile := choose(product, machine), Tile):
            break
        products[product] = tile
    if len(products) < 2:
        return None
    return Group(nests[: len(products)], lambda code: contraction.emit(code, products, machine))


def _rows(nests: Sequence[Nest], private: Private, machine: Machine) -> Group | None:
    """A reduction along memory, and the stages after it that stay within its rows."""
    first = nests[0]
    if len(first.reductions) != 1 or points(first.reductions[0].axes) < 2 * machine.lanes:
        return None
    if not vectors.reduces_along_memory(first):
        return None
    count, best = te.product(axis.extent for axis in first.axes), None
    for length in range(1, len(nests) + 1):
        if best_contraction(nests[length - 1], machine):
            break
        if (found := rows.recognize(nests[:length], count)) is None:
            break
        best = found if length > 1 else None
    return _by_rows(nests, best, private, machine, "rows")


def _bands(nests: Sequence[Nest], private: Private, machine: Machine) -> Group | None:
    """A layer and the next, a band of rows at a time, if what is between would leave the cache.

    This joins a depthwise layer to its pointwise one, and a convolution to its pool.
    """
    if machine.frugal:
        return None
    pair = nests[:2]
    between = pair[0].target.tensor
    if len(pair) < 2 or not all(nest.reductions for nest in pair) or between not in private(pair):
        return None
    if between.capacity * between.dtype.size <= 2 * machine.target.level1_bytes:
        return None
    if not all(is_cheap_to_repeat(nest, machine) for nest in pair):
        return None
    axes = vectors.in_memory_order(pair[1]).axes[:-1]
    for depth in reversed(range(1, len(axes))):
        count, pixels = te.product(x.extent for x in axes[:depth]), points(axes[depth:])
        if pixels >= _FEWEST_PIXELS_IN_A_BAND and (found := rows.recognize(pair, count)):
            return _by_rows(nests, found, private, machine, "bands")
    return None


def _by_rows(
    nests: Sequence[Nest], found: rows.Rows | None, private: Private, machine: Machine, name: str
) -> Group | None:
    if found is None:
        return None
    run = nests[: len(found.stages)]

    def write(code: Builder) -> str:
        rows.emit(code, found, private(run), machine)
        return name

    return Group(run, write)
