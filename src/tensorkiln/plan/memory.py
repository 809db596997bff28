"""One arena for all buffers: two share bytes only if they are never alive together."""

from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import dataclass

from tensorkiln.loops.buffers import ALIGNMENT, Buffer, Persistent, Scratch
from tensorkiln.loops.statements import Block, For, Forever, Kernel, tensors_used
from tensorkiln.program import Program
from tensorkiln.te import Tensor
from tensorkiln.te.traverse import loads


@dataclass(frozen=True)
class Arena:
    size: int
    offsets: dict[Buffer, int]
    # The first and the last step at which each buffer is alive.
    lifetimes: dict[Buffer, tuple[int, int]]
    # The step at which each kernel runs, in the order that they are written.
    kernel_steps: list[int]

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


def allocate(program: Program, threads: int = 1) -> Arena:
    """The largest buffers go first, each into the lowest gap that it fits."""
    lifetimes, steps = _lifetimes(program.body)
    sizes = {x: footprint(x) * (threads if isinstance(x, Scratch) else 1) for x in lifetimes}
    offsets: dict[Buffer, int] = {}
    alive_at: dict[int, list[Buffer]] = defaultdict(list)
    for buffer in sorted(lifetimes, key=lambda each: -sizes[each]):
        first, last = lifetimes[buffer]
        rivals = {other for moment in range(first, last + 1) for other in alive_at[moment]}
        offset = 0
        for start, size in sorted((offsets[other], sizes[other]) for other in rivals):
            if offset + sizes[buffer] <= start:
                break
            offset = max(offset, start + size)
        offsets[buffer] = offset
        for moment in range(first, last + 1):
            alive_at[moment].append(buffer)
    size = max((offsets[x] + sizes[x] for x in offsets), default=0)
    return Arena(size, offsets, lifetimes, steps)


def _lifetimes(body: Block) -> tuple[dict[Buffer, tuple[int, int]], list[int]]:
    lifetimes: dict[Buffer, tuple[int, int]] = {}
    kernel_steps: list[int] = []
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
            if isinstance(statement, Kernel):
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
                touch(tensors_used([statement]), before=start)

    visit(body)
    return lifetimes, kernel_steps
