"""Memory that is written more than once: a branch's result, a carried value, a state."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tensorkiln import te
from tensorkiln.dtypes import DType
from tensorkiln.errors import Bound
from tensorkiln.loops.builder import Result
from tensorkiln.loops.statements import Let, Statement, statements, tensors_read
from tensorkiln.lower.flow.commits import write_after_checks
from tensorkiln.lower.flow.forms import Form, is_older
from tensorkiln.lower.flow.region import Region
from tensorkiln.lower.flow.values import Extent, Span, Value, room_for
from tensorkiln.te import Axis, Dim, Status, Tensor
from tensorkiln.te.checks import tracing
from tensorkiln.te.expr import Var, serial_numbers
from tensorkiln.te.tensor import Assembly, Mutable


class Slot:
    """Holds one tensor at a time, at the origin of `memory`. Sizes change, and strides do not."""

    def __init__(
        self, dtype: DType, extents: Sequence[Extent], name: str, limit: Bound | str = Bound.SIZE
    ) -> None:
        """`limit` is what to raise if a tensor does not fit: an option, or a description."""
        self.extents = tuple(extents)
        self._bound = limit if isinstance(limit, Bound) else None
        self._remedy = limit.flag if isinstance(limit, Bound) else limit
        self.memory = Mutable(room_for(extents), dtype, name)
        self.spans = {axis: span for axis, span in enumerate(extents) if isinstance(span, Span)}
        self.sizes = {axis: Var("extent") for axis in self.spans}
        self.current: Tensor = self.memory

    def declare(self, region: Region) -> None:
        for axis, size in self.sizes.items():
            region.add(Let(size, te.as_index(self.spans[axis].lo), mutable=True))

    def read(self, region: Region) -> Tensor:
        shape = list(self.memory.shape)
        for axis, span in self.spans.items():
            shape[axis] = region.define("size", self.sizes[axis], span.lo, span.hi)
        return self.view(shape)

    def view(self, shape: Sequence[Dim]) -> Tensor:
        self.current = self.memory
        if tuple(shape) != self.memory.shape:
            self.current = te.compute(shape, lambda *i: self.memory[i], self.memory.name)
        return self.current

    def require_room(self, region: Region, shape: Sequence[Dim]) -> None:
        with tracing() as trace:
            for axis, span in self.spans.items():
                message = f"a size must be at most {span.hi}; raise {self._remedy}"
                te.require(shape[axis] <= span.hi, message, Status.CAPACITY, self._bound)
        region.replay(trace)

    def write(self, region: Region, value: Tensor) -> None:
        self.require_room(region, value.shape)
        region.write(self.memory, value)
        for axis, size in self.sizes.items():
            region.assign(size, value.shape[axis])


class Variable:
    """The slots for a value of any kind."""

    def __init__(self, form: Form, name: str) -> None:
        self.form = form
        bound = Bound.SIZE if form.count is None else Bound.SEQUENCE
        self.slots = [Slot(dtype, extents, name, bound) for dtype, extents in form.parts]

    def declare(self, region: Region) -> None:
        for slot in self.slots:
            slot.declare(region)

    def read(self, region: Region) -> Value:
        return self.form.assemble([slot.read(region) for slot in self.slots])

    def changes(self, region: Region, value: Value) -> list[tuple[Slot, Tensor]]:
        parts = self.form.split(value)
        region.flush()
        return list(zip(self.slots, parts, strict=True))

    def write(self, region: Region, value: Value) -> None:
        for slot, part in self.changes(region, value):
            slot.write(region, part)


@dataclass(frozen=True)
class Mark:
    """The point in a scope where the slots have been read and nothing has been computed yet."""

    position: int
    serial: int

    @classmethod
    def now(cls, region: Region) -> Mark:
        return cls(len(region.scope.statements), next(serial_numbers))


def overwrite(
    region: Region, changes: Iterable[tuple[Slot, Tensor]], mark: Mark, atomic: bool = False
) -> None:
    """Give all the slots their next values at once.

    A value that appends to the old one, or changes a few of its elements, is made in place.
    If `atomic`, no slot changes unless all checks pass.
    """
    staged: dict[Slot, Tensor] = {}
    patched: dict[Tensor, Slot] = {}
    for slot, value in changes:
        if value is slot.current:
            continue
        staged[slot] = value
        if _appends(value, slot, mark):
            value.home = slot.memory
            with region.collecting() as checks:
                slot.require_room(region, value.shape)
            region.scope.statements[mark.position : mark.position] = checks
        elif isinstance(value, Result) and value.origin is slot.current:
            region.realize([value])
            slot.require_room(region, value.shape)
            patched[value] = slot
        else:
            slot.require_room(region, value.shape)
            staged[slot] = region.snapshot(value)
    region.realize(staged.values())
    block = region.scope.statements
    readers = _count_readers(block) if patched else Counter()
    in_place = {value for value, slot in patched.items() if readers[slot.current] == 1}
    # One that grows must be known to fit before it is written.
    guarded = {x for x in in_place if atomic or x.shape != patched[x].current.shape}
    in_place -= write_after_checks(block, guarded)
    for value, slot in patched.items():
        if value in in_place:
            value.home = slot.memory
        else:
            staged[slot] = region.snapshot(value)
    # A block of their own, so that no kernel mixes these writes with reads of the old values.
    with region.over(Axis("once", 1)):
        for slot, value in staged.items():
            slot.write(region, value)


def _count_readers(block: Iterable[Statement]) -> Counter[Tensor]:
    heads = (each.with_blocks(lambda _: ()) for each in statements(block))
    return Counter(tensor for head in heads for tensor in tensors_read([head]))


def _appends(value: Tensor, slot: Slot, mark: Mark) -> bool:
    # Whether it fits must be known before any of it is computed.
    checkable = all(
        is_older(size, mark.serial) if axis in slot.spans else size == slot.extents[axis]
        for axis, size in enumerate(value.shape)
    )
    return checkable and _extends(value, slot.current)


def _extends(whole: Tensor, start: Tensor) -> bool:
    if not isinstance(whole, Assembly) or not whole.pieces:
        return whole is start
    corner, first = whole.pieces[0]
    return all(offset == 0 for offset in corner) and _extends(first, start)
