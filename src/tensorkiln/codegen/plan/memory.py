"""One arena for all buffers: two share bytes only if they are never alive together.

The exception is a result that trails the input it replaces, which `Program.overlaps` allows.
"""

from __future__ import annotations

import itertools
import random
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from tensorkiln.loops.buffers import ALIGNMENT, Buffer, Persistent, Scratch
from tensorkiln.loops.program import Program
from tensorkiln.loops.statements import Block, Call, For, Forever, tensors_used
from tensorkiln.te import Tensor
from tensorkiln.te.traverse import loads

# The buffers that a thorough search may place in all.
_PLACEMENTS = 30_000


@dataclass(frozen=True)
class Arena:
    size: int
    offsets: dict[Buffer, int]
    # The first and the last step at which each buffer is alive.
    lifetimes: dict[Buffer, tuple[int, int]]
    # The step at which each kernel runs, in the order that they are written.
    kernel_steps: list[int]
    threads: int = 1

    def bytes_of(self, buffer: Buffer) -> int:
        """What it holds; for scratch memory, the room of all threads."""
        return footprint(buffer) * self.threads if isinstance(buffer, Scratch) else buffer.nbytes

    def kernels_during(self, buffer: Buffer) -> range:
        first, last = self.lifetimes[buffer]
        return range(bisect_left(self.kernel_steps, first), bisect_right(self.kernel_steps, last))

    @cached_property
    def in_use(self) -> list[int]:
        """The bytes that hold something while each kernel runs. Shared ones count once."""
        totals, reached = [0] * len(self.kernel_steps), [0] * len(self.kernel_steps)
        for buffer, start in sorted(self.offsets.items(), key=lambda item: item[1]):
            end = start + self.bytes_of(buffer)
            for kernel in self.kernels_during(buffer):
                totals[kernel] += max(end - max(start, reached[kernel]), 0)
                reached[kernel] = max(reached[kernel], end)
        return totals

    @property
    def peak(self) -> list[Buffer]:
        """The buffers that are alive when the most is in use, the largest first."""
        fullest = max(range(len(self.in_use)), key=self.in_use.__getitem__, default=-1)
        alive = (buffer for buffer in self.lifetimes if fullest in self.kernels_during(buffer))
        return sorted(alive, key=self.bytes_of, reverse=True)

    def __str__(self) -> str:
        rows = [
            f"{self.offsets[buffer]:>12} {buffer.nbytes:>12} {first:>6} {last:>6}  {buffer.name}"
            for buffer, (first, last) in self.lifetimes.items()
        ]
        header = f"{'offset':>12} {'bytes':>12} {'first':>6} {'last':>6}  buffer"
        return "\n".join([f"{self.size} bytes", header, *rows, ""])


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def footprint(buffer: Buffer) -> int:
    """Its bytes in the arena; for scratch memory, those of one thread."""
    return aligned(buffer.nbytes) + ALIGNMENT * isinstance(buffer, Scratch)


def allocate(program: Program, threads: int = 1, thorough: bool = False) -> Arena:
    """The largest buffers go first, each into the lowest gap that it fits.

    A `thorough` search goes on to try other orders.
    """
    lifetimes, steps = _lifetimes(program.body)
    sizes = {x: footprint(x) * (threads if isinstance(x, Scratch) else 1) for x in lifetimes}
    packing = _Packing(sizes, lifetimes, program.overlaps)
    lower = {low for low, _ in program.overlaps}
    offsets = packing.place(sorted(lifetimes, key=lambda each: (each not in lower, -sizes[each])))
    if thorough and offsets:
        offsets = packing.improved(offsets)
    return Arena(packing.top(offsets)[0], offsets, lifetimes, steps, threads)


class _Packing:
    def __init__(
        self,
        sizes: dict[Buffer, int],
        lifetimes: dict[Buffer, tuple[int, int]],
        overlaps: Mapping[tuple[Tensor, Tensor], int],
    ) -> None:
        self._sizes = sizes
        self._distances = {pair: aligned(distance) for pair, distance in overlaps.items()}
        self._rivals: dict[Buffer, list[Buffer]] = {buffer: [] for buffer in lifetimes}
        alive: list[Buffer] = []
        for buffer in sorted(lifetimes, key=lifetimes.__getitem__):
            alive = [other for other in alive if lifetimes[other][1] >= lifetimes[buffer][0]]
            for other in alive:
                self._rivals[other].append(buffer)
            self._rivals[buffer] += alive
            alive.append(buffer)

    def place(self, order: Sequence[Buffer]) -> dict[Buffer, int]:
        offsets: dict[Buffer, int] = {}
        for buffer in order:
            placed = (other for other in self._rivals[buffer] if other in offsets)
            taken = (
                (offsets[x] - self._distance(buffer, x), offsets[x] + self._distance(x, buffer))
                for x in placed
            )
            offset = 0
            for last_below, first_above in sorted(taken):
                if offset <= last_below:
                    break
                offset = max(offset, first_above)
            offsets[buffer] = offset
        return offsets

    def top(self, offsets: dict[Buffer, int]) -> tuple[int, list[Buffer]]:
        """The size of the arena, and the buffers that reach its end."""
        size = max((offsets[x] + self._sizes[x] for x in offsets), default=0)
        return size, [x for x in offsets if offsets[x] + self._sizes[x] == size]

    def improved(self, offsets: dict[Buffer, int]) -> dict[Buffer, int]:
        """Move a buffer at the top, or one of its rivals, to another place in the order."""
        chance = random.Random(0)
        size, highest = self.top(offsets)
        for _ in range(min(_PLACEMENTS // len(offsets), len(offsets) ** 2)):
            culprit = chance.choice(highest)
            moved = chance.choice([culprit, chance.choice([culprit, *self._rivals[culprit]])])
            order = [buffer for buffer in offsets if buffer is not moved]
            order.insert(chance.randrange(len(offsets)), moved)
            new_size, new_highest = self.top(tried := self.place(order))
            if (new_size, len(new_highest)) <= (size, len(highest)):
                offsets, size, highest = tried, new_size, new_highest
        return offsets

    def _distance(self, low: Buffer, high: Buffer) -> int:
        """How far above the start of one buffer another must start."""
        return min(self._sizes[low], self._distances.get((low, high), self._sizes[low]))


def _lifetimes(body: Block) -> tuple[dict[Buffer, tuple[int, int]], list[int]]:
    lifetimes: dict[Buffer, tuple[int, int]] = {}
    kernel_steps: list[int] = []
    loops: list[range] = []
    clock = itertools.count()

    def touch(tensors: list[Tensor], before: int | None = None) -> int:
        now = next(clock)
        for tensor in tensors:
            if isinstance(tensor, Buffer) and type(tensor) in (Buffer, Persistent, Scratch):
                first = lifetimes.get(tensor, (now, now))[0]
                if before is None or first < before:
                    lifetimes[tensor] = (first, now)
        return now

    def visit(block: Block) -> None:
        for statement in block:
            if isinstance(statement, Call):
                kernel_steps.append(touch(tensors_used([statement])))
                continue
            touch([load.tensor for load in loads(*statement.expressions)])
            start = next(clock)
            if isinstance(statement, For | Forever):
                touch([each for each in tensors_used([statement]) if isinstance(each, Persistent)])
                start = next(clock)
            for inner in statement.blocks:
                visit(inner)
            if isinstance(statement, For | Forever):
                # What came from before a loop must last through all of its iterations.
                loops.append(range(start, touch(tensors_used([statement]), before=start)))

    visit(body)
    # So must what a loop makes bit by bit and leaves behind. Inner loops come first.
    for loop in loops:
        for buffer, (first, last) in lifetimes.items():
            if first in loop and last >= loop.stop:
                lifetimes[buffer] = (loop.start, last)
    return lifetimes, kernel_steps
