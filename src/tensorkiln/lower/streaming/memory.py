"""What a stream remembers between calls: the past steps of its signals, and recurrent states."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln import te
from tensorkiln.dtypes import INT32, DType
from tensorkiln.loops.program import Port
from tensorkiln.lower.flow import Region
from tensorkiln.lower.ops.movement import sliced, transpose
from tensorkiln.lower.ops.recurrence import State
from tensorkiln.lower.streaming.positions import NotStreamableError
from tensorkiln.lower.streaming.signals import Signals
from tensorkiln.lower.streaming.stages import Stage
from tensorkiln.lower.streaming.timing import Timing
from tensorkiln.te import Dim, Expr, Shape, Tensor
from tensorkiln.te.expr import Const, Reduce
from tensorkiln.te.tensor import Mutable
from tensorkiln.te.traverse import find, loads


class Members:
    """The members of the state struct. Their names begin with `prefix`, and are not `taken`."""

    def __init__(self, prefix: str, taken: Sequence[str]) -> None:
        self.ports: list[Port] = []
        self._prefix, self._taken = prefix, set(taken)

    def add(self, wish: str, shape: Shape, dtype: DType, first: Const | None = None) -> Tensor:
        if dtype.is_string or dtype.is_packed:
            raise NotStreamableError(f"it would have to remember values of type {dtype}")
        name, number = self._prefix + wish, 1
        while name in self._taken:
            number += 1
            name = f"{self._prefix}{wish}_{number}"
        self._taken.add(name)
        memory = Mutable(shape, dtype, name)
        value = None if first is None else np.array(first.value, dtype.numpy)
        port = Port(name, memory, shape, source=f"next {name}", first=value, in_struct=True)
        self.ports.append(port)
        return memory


def counter(region: Region, name: str, value: Expr, most: int) -> Dim:
    """Clamped, so that no contents of the state lead outside it."""
    return region.define(name, te.clamp(value, 0, most), 0, most)


class History:
    """The last `kept` steps of a signal, with room for a block right after them.

    So any window is one run of memory. A history that is longer than a block slides through twice
    its length, and moves back only at the end of that.
    """

    def __init__(
        self,
        members: Members,
        signal: Tensor,
        order: Sequence[int],
        kept: int,
        counts: range,
        first: Const | None,
    ) -> None:
        """`order` lists the signal's axes from the outermost, which is time."""
        self.kept, self._order = kept, order
        slack = 0 if kept <= counts.start else kept
        shape = (slack + kept + counts[-1], *(te.upper(signal.shape[n]) for n in order[1:]))
        self._memory = members.add("stream_history", shape, signal.dtype, first)
        self._offset = members.add("stream_offset", (), INT32) if slack else None
        self._start: Dim = 0

    def open(self, region: Region) -> None:
        if self._offset is not None:
            self._start = counter(region, "offset", self._offset[()], self.kept)

    def append(self, region: Region, block: Tensor) -> None:
        corner = [self._start + self.kept, *[0] * (block.rank - 1)]
        region.write(self._memory, transpose(block, perm=self._order), corner)

    def element(self, position: Sequence[Expr]) -> Expr:
        """Time counts from the start of the block, and so is negative in the past."""
        time, *others = (position[axis] for axis in self._order)
        return self._memory[self._start + self.kept + time, *others]

    def advance(self, region: Region, count: Dim) -> None:
        start = te.as_index(self._start + count)
        if self._offset is None:
            region.write(self._memory, sliced(self._memory, 0, start, self.kept))
            return
        region.store(self._offset[()], te.where(start > self.kept, 0, start))
        with region.if_(start > self.kept):
            region.write(self._memory, sliced(self._memory, 0, start, self.kept))


@dataclass(frozen=True)
class Plan:
    signals: Signals
    timing: Timing
    histories: Mapping[Tensor, History]
    # For each recurrence along time, its state after the last call.
    carried: Mapping[Stage, State]


def plan_memory(
    members: Members, signals: Signals, stages: Sequence[Stage], timing: Timing, block: Dim
) -> Plan:
    histories, carried, sliding = {}, {}, _sliding_axes(stages)
    for stage in stages:
        with signals.dependence.blaming(stage.label):
            counts, first = timing.progress[stage].counts(block), timing.prefix.get(stage)
            for signal, along in stage.results.items():
                if kept := timing.kept[signal]:
                    # Channels go last, as the contractions that read them want.
                    others = sorted(range(signal.rank), key=lambda n: (signal, n) not in sliding)
                    order = [along, *(axis for axis in others if axis != along)]
                    histories[signal] = History(members, signal, order, kept, counts, first)
            if (loop := stage.loop) and loop.step is stage.time:
                state = loop.recurrence.before
                carried[stage] = [members.add("stream_carried", x.shape, x.dtype) for x in state]
    return Plan(signals, timing, histories, carried)


def _sliding_axes(stages: Sequence[Stage]) -> set[tuple[Tensor, int]]:
    """The axes of signals along which some window slides."""
    return {
        (load.tensor, axis)
        for stage in stages
        for total in find(Reduce, *stage.formulas)
        for load in loads(total)
        for axis, position in enumerate(load.args)
        if len(position.free) > 1 and not position.free.isdisjoint(total.axes)
    }
