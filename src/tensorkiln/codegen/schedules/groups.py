"""Which neighbouring nests make one kernel."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from tensorkiln import te
from tensorkiln.codegen.schedules import (
    attention,
    attention_kernel,
    contraction,
    gathered,
    routed,
    rows,
    vectors,
)
from tensorkiln.codegen.schedules.access import activations
from tensorkiln.codegen.schedules.machine import Machine
from tensorkiln.codegen.schedules.products import Contraction, best_contraction
from tensorkiln.codegen.schedules.single import choose, emit_nest, is_cheap_to_repeat
from tensorkiln.codegen.schedules.tiling import Tile
from tensorkiln.loops import Builder
from tensorkiln.loops.statements import Nest, Schedule, tensors_read, tensors_written
from tensorkiln.te import Tensor
from tensorkiln.te.tensor import points
from tensorkiln.te.traverse import loads

LONGEST_GROUP = 12
_FEWEST_PIXELS_IN_A_BAND = 18

# The buffers that nothing but the given nests uses.
Private = Callable[[Sequence[Nest]], Collection[Tensor]]


# Puts the loops of some nests into a builder.
Writer = Callable[[Builder], Schedule]
# How many of the given nests a schedule takes, and their writer.
Found = tuple[int, Writer] | None
Recognizer = Callable[[Sequence[Nest], Private, Machine], Found]


@dataclass(frozen=True)
class Group:
    """Nests that `recognizer` takes as a whole. Only they use the buffers in `private`."""

    nests: Sequence[Nest]
    recognizer: Recognizer
    private: Collection[Tensor] = ()

    def stays_in_rows(self, source: Tensor) -> bool:
        """Whether it works row by row, and reads of `source` only the row that it is to write."""
        if self.recognizer is not _rows:
            return False
        found = rows.recognize(self.nests, te.product(x.extent for x in self.nests[0].axes))
        assert found is not None
        target = found.stages[-1].target
        read = (x for stage in found.stages for x in loads(stage.value) if x.tensor is source)
        length = found.lengths[target.tensor]
        return all(rows.within_row(x, found.row, length) is not None for x in (target, *read))


def alone(nest: Nest) -> Group:
    return Group([nest], _single)


def leading_group(nests: Sequence[Nest], private: Private, machine: Machine) -> Group | None:
    """A run at the start of `nests` that some schedule takes as a whole."""
    nests = list(itertools.takewhile(lambda nest: nest.schedule is None, nests))
    if machine.plain or not nests:
        return None
    for recognizer in (_planes, _borders, _gathered, _routed, _attention, _siblings, _rows, _bands):
        if found := recognizer(nests, private, machine):
            run = nests[: found[0]]
            return Group(run, recognizer, private(run))
    return None


def _single(nests: Sequence[Nest], private: Private, machine: Machine) -> Found:
    return 1, lambda code: emit_nest(code, nests[0], machine)


def _borders(nests: Sequence[Nest], private: Private, machine: Machine) -> Found:
    def fills(nest: Nest) -> bool:
        return not nest.value.reads_memory and nest.target.tensor is nests[0].target.tensor

    run = list(itertools.takewhile(fills, nests))

    def write(code: Builder) -> Schedule:
        for nest in run:
            vectors.emit(code, nest, machine)
        return Schedule("fill")

    return (len(run), write) if run else None


def _gathered(nests: Sequence[Nest], private: Private, machine: Machine) -> Found:
    if (found := gathered.recognize(nests[0])) is None:
        return None
    return 1, lambda code: gathered.emit(code, found, machine)


def _routed(nests: Sequence[Nest], private: Private, machine: Machine) -> Found:
    if (found := routed.recognize(nests[0], machine)) is None:
        return None
    return 1, lambda code: routed.emit(code, found, machine)


def _attention(nests: Sequence[Nest], private: Private, machine: Machine) -> Found:
    run = nests[: attention.chain_length(nests) or 0]
    if not run or not all(nest.target.tensor in private(run) for nest in run[:-1]):
        return None
    if (found := attention.recognize(run, machine)) is None:
        return None
    return len(run), lambda code: attention_kernel.emit(code, found, machine)


def _siblings(nests: Sequence[Nest], private: Private, machine: Machine) -> Found:
    """Products of one matrix with several constants, such as attention's Q, K and V."""
    siblings: list[Contraction] = []
    signatures = set()
    for count, nest in enumerate(nests, 1):
        product = best_contraction(vectors.in_memory_order(nest), machine)
        if product is None or product.is_integer or product.batch or not product.has_constant_panel:
            break
        sources = frozenset(load.tensor for load in activations(product.broadcast))
        signatures.add((sources, points(product.rows), points(product.terms)))
        is_chained = not set(tensors_written(nests[:count])).isdisjoint(tensors_read(nests[:count]))
        if len(signatures) > 1 or is_chained:
            break
        siblings.append(product)
    products: dict[Contraction, Tile] = {}
    for product in siblings if len(siblings) > 1 else ():
        tile = choose(product, machine)
        if not isinstance(tile, Tile) or not contraction.can_share_rows(product, tile, machine):
            break
        products[product] = tile
    if len(products) < 2:
        return None
    return len(products), lambda code: contraction.emit(code, products, machine)


def _rows(nests: Sequence[Nest], private: Private, machine: Machine) -> Found:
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


def _bands(nests: Sequence[Nest], private: Private, machine: Machine) -> Found:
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


def _planes(nests: Sequence[Nest], private: Private, machine: Machine) -> Found:
    """Padding an image and sliding a window over it, one plane at a time, within the cache."""
    image = nests[0].target.tensor
    pieces = itertools.takewhile(lambda x: x.target.tensor is image and not x.reductions, nests)
    *padding, reader = run = nests[: sum(1 for _ in pieces) + 1]
    if len(padding) < 2 or not reader.reductions or machine.frugal or image not in private(run):
        return None
    if image.capacity * image.dtype.size <= machine.target.level1_bytes:
        return None
    if best_contraction(reader := vectors.in_memory_order(reader), machine):
        return None
    for depth in reversed(range(1, len(reader.axes) - 1)):
        if found := rows.recognize(run, te.product(x.extent for x in reader.axes[:depth])):
            return _by_rows(nests, found, private, machine, "planes") if found.row.hi else None
    return None


def _by_rows(
    nests: Sequence[Nest], found: rows.Rows | None, private: Private, machine: Machine, name: str
) -> Found:
    if found is None:
        return None
    run = nests[: len(found.stages)]
    return len(run), lambda code: rows.emit(code, found, private(run), machine, name)
