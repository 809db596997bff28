"""Copying the rows of a register tile into scratch memory, in the type that it multiplies."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from tensorkiln import te
from tensorkiln.codegen.schedules import vectors
from tensorkiln.codegen.schedules.access import activations, step
from tensorkiln.codegen.schedules.machine import Machine
from tensorkiln.codegen.schedules.parallel import in_order
from tensorkiln.dtypes import INT32, DType
from tensorkiln.loops import Builder, tiles
from tensorkiln.loops.buffers import ALIGNMENT, Scratch
from tensorkiln.loops.statements import Nest
from tensorkiln.loops.vectorize import vector_at
from tensorkiln.te import Axis, Dim, Expr, index
from tensorkiln.te.expr import Load
from tensorkiln.te.tensor import points
from tensorkiln.te.traverse import substitute

# Up to this many moves are written out.
_UNROLLED_MOVES = 24
# Terms this many elements apart use little of each cache line, and may all want one cache set.
_FAR_APART, _FEWEST_SCATTERED_TERMS = 256, 32

Places = Sequence[Mapping[Axis, Dim]]


class ByTerm:
    """For each term, the elements of all the tile's rows side by side."""

    def __init__(self, source: Expr, terms: Sequence[Axis], slot: Axis) -> None:
        self._source, self._terms = source, terms
        axes = [*terms, slot]
        scratch = Scratch(points(axes), source.dtype, "rows")
        self.first = Load(scratch, [te.ravel(axes, [axis.extent for axis in axes])])

    def write(self, code: Builder, places: Places, machine: Machine) -> None:
        with code.nested(self._terms):
            tiles.register_tile(code, Nest((), self.first, self._source), places)


class ByRow:
    """For each of the tile's rows and each block, the `terms` in a run of `length` elements."""

    def __init__(
        self,
        source: Expr,
        blocks: Sequence[Axis],
        terms: Sequence[Axis],
        length: int,
        dtype: DType,
        slot: Axis,
        row: Axis,
    ) -> None:
        self._source, self._blocks, self._terms = source, blocks, terms
        self._slot, self._row = slot, row
        axes = [slot, *blocks]
        scratch = Scratch(points(axes) * length, dtype, "rows")
        self.first = Load(scratch, [te.ravel(axes, [points([axis]) for axis in axes]) * length])

    def write(self, code: Builder, places: Places, machine: Machine) -> None:
        slot = Axis("slot", len(places))
        here = {**places[0], self._row: places[0][self._row] + slot, self._slot: slot}
        first = Load(self.first.tensor, [substitute(self.first.args[0], here)])
        with code.nested(self._blocks):
            _gather(code, first, substitute(self._source, here), [slot], self._terms, machine)


class ByStretch:
    """Rows that overlap or touch, as they lie in memory: one stretch at each point of `outer`.

    Each row has `length` elements along `run`, and starts `pitch` after the one before it.
    """

    def __init__(
        self,
        source: Load,
        outer: Sequence[Axis],
        run: Sequence[Axis],
        length: int,
        dtype: DType,
        slot: Axis,
        pitch: int,
    ) -> None:
        self._tensor = source.tensor
        self._offset = substitute(source.args[0], dict.fromkeys(run, 0))
        self._outer, self._length, self._pitch = outer, points(run), pitch
        room = -(-(slot.hi * pitch + length) // ALIGNMENT) * ALIGNMENT
        self._start = te.ravel(outer, [points([axis]) for axis in outer]) * room
        scratch = Scratch(points(outer) * room, dtype, "rows")
        self.first = Load(scratch, [self._start + slot * pitch])

    def write(self, code: Builder, places: Places, machine: Machine) -> None:
        along = Axis("k", (len(places) - 1) * self._pitch + self._length)
        source = Load(self._tensor, [substitute(self._offset, places[0]) + along])
        _gather(code, Load(self.first.tensor, [self._start]), source, self._outer, [along], machine)


Rows = ByTerm | ByRow | ByStretch


def is_scattered(source: Expr, terms: Sequence[Axis]) -> bool:
    is_far = isinstance(source, Load) and all(step(source, axis) >= _FAR_APART for axis in terms)
    return is_far and points(terms) >= _FEWEST_SCATTERED_TERMS


def shift(given: DType, wanted: DType) -> int | None:
    """What must be added to a value of one type for it to fit another, if anything can."""
    if wanted.lowest <= given.lowest and given.highest <= wanted.highest:
        return 0
    return int(wanted.lowest - given.lowest) if given.bits == wanted.bits else None


def run_of(source: Expr, axes: Sequence[Axis]) -> tuple[Axis, ...]:
    """The innermost axes, as far as they run through neighbouring elements."""
    run: tuple[Axis, ...] = ()
    for axis in reversed(axes) if isinstance(source, Load) and activations(source) else ():
        if index.stride(source.args[0], axis) != te.product(inner.extent for inner in run):
            break
        run = (axis, *run)
    return run


def _gather(
    code: Builder,
    first: Load,
    source: Expr,
    rows: Sequence[Axis],
    axes: Sequence[Axis],
    machine: Machine,
) -> None:
    """For each row, lay the elements of `source` along `axes` side by side from `first` on."""
    position = te.ravel(axes, [axis.extent for axis in axes])
    place = Load(first.tensor, [first.args[0] + position])
    run = run_of(source, axes)
    length = te.product(axis.extent for axis in run)
    if not isinstance(source, Load) or not run or not isinstance(length, int):
        copy = Nest((*rows, *axes), place, _converted(source, place.dtype))
        with in_order(code):
            vectors.emit(code, copy, machine)
        return
    widest = INT32.size * machine.lanes // place.dtype.size
    # Compilers convert the narrowest vectors element by element.
    fewest = 4 if source.dtype is place.dtype else 8
    width = 1 if min(length, widest) < fewest else min(1 << (length.bit_length() - 1), widest)
    count = -(-length // width)
    # On a core that issues one instruction at a time, a loop costs as much as a move.
    most = _UNROLLED_MOVES if machine.target.core.issued == 1 and length % width == 0 else 1
    each = Axis("move", next(n for n in range(most, 0, -1) if count % n == 0))
    chunk = Axis("chunk", count // points([each]))
    looped, unrolled = [*rows, *axes[: -len(run)], chunk, each], list[Axis]()
    while looped and isinstance(looped[-1].extent, int):
        if points([looped[-1], *unrolled]) > _UNROLLED_MOVES:
            break
        unrolled.insert(0, looped.pop())

    def moved(load: Load, point: dict[Axis, Dim]) -> Expr:
        # The last chunk overlaps the one before it.
        start = te.minimum((chunk * each.extent + each) * width, length - width)
        offset = substitute(load.args[0], dict.fromkeys(run, 0)) + start
        return vector_at(Load(load.tensor, [substitute(offset, point)]), width)

    with code.nested(looped):
        for numbers in itertools.product(*(range(points([axis])) for axis in unrolled)):
            point: dict[Axis, Dim] = dict(zip(unrolled, numbers, strict=True))
            code.store(moved(place, point), _converted(moved(source, point), place.dtype))


def _converted(x: Expr, dtype: DType) -> Expr:
    if not shift(x.dtype, dtype):
        return te.cast(x, dtype)
    # Half the range is the top bit.
    return te.bitcast(x ^ (x.dtype.lowest or x.dtype.highest // 2 + 1), dtype)
