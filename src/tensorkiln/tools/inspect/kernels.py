"""A compiled model's kernels, their dependencies, and the lifetimes of the arena's buffers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from tensorkiln.codegen.emit import Manifest
from tensorkiln.codegen.emit.manifest import KernelInfo
from tensorkiln.loops import statements as ir
from tensorkiln.loops.buffers import Scratch, Weights
from tensorkiln.options import Plan
from tensorkiln.te import Tensor


@dataclass(frozen=True)
class Rates:
    runs: int
    gflops: float
    gigabytes_per_second: float
    # The measured bandwidth for a working set of this kernel's size.
    peak_gigabytes_per_second: float
    # The nearer roofline limit, "peak" or "bandwidth", and the fraction of it that is reached.
    ceiling: str
    fraction: float


@dataclass(frozen=True, kw_only=True)
class Kernel(KernelInfo):
    """One call of a C function, at the largest sizes."""

    weight_bytes: int
    # Whether it is inside a Loop or Scan node. If so, operations and bytes are per iteration.
    in_loop: bool
    # The positions of the kernels whose results it reads.
    after: list[int]
    # The model's own inputs, outputs and states that it touches, by name.
    reads: list[str]
    writes: list[str]
    # Profile totals for one call of the model. On Cortex-M the emulator counts instructions.
    seconds: float | None = None
    instructions: int | None = None
    rates: Rates | None = None


@dataclass(frozen=True)
class Buffer:
    """A range of the arena, live from the kernel at position `first` to the one at `last`."""

    name: str
    dtype: str
    offset: int
    bytes: int
    first: int
    last: int
    scratch: bool
    kernels: list[int]


def kernels_of(plan: Plan, manifest: Manifest) -> list[Kernel]:
    ports = {port.tensor: port.name for port in plan.program.ports}
    writers: dict[Tensor, list[int]] = defaultdict(list)
    kernels: list[Kernel] = []
    looped = _in_loops(plan.program.body)
    for call, info, in_loop in zip(plan.calls, manifest.kernels, looped, strict=True):
        read, written = call.statement.read, call.statement.written
        after = sorted({writer for buffer in read for writer in writers[buffer]})
        reads = [ports[buffer] for buffer in read if buffer in ports and not writers[buffer]]
        for buffer in written:
            # Several kernels may each write a part. An in-place kernel replaces earlier writers.
            writers[buffer] = [*([] if buffer in read else writers[buffer]), len(kernels)]
        kernels.append(
            Kernel(
                **vars(info),
                weight_bytes=sum(x.nbytes for x in call.buffers if isinstance(x, Weights)),
                in_loop=in_loop and info.strips == 1,
                after=after,
                reads=reads,
                writes=[ports[buffer] for buffer in written if buffer in ports],
            )
        )
    return kernels


def buffers_of(plan: Plan) -> list[Buffer]:
    users: dict[Tensor, list[int]] = defaultdict(list)
    for position, call in enumerate(plan.calls):
        for buffer in call.buffers:
            users[buffer].append(position)
    arena, buffers = plan.arena, []
    for buffer in arena.lifetimes:
        # Skip a buffer that is live only between two kernels.
        if during := arena.kernels_during(buffer):
            place = arena.offsets[buffer], arena.bytes_of(buffer), during[0], during[-1]
            scratch = isinstance(buffer, Scratch)
            buffers.append(Buffer(buffer.name, str(buffer.dtype), *place, scratch, users[buffer]))
    return buffers


def _in_loops(block: ir.Block, inside: bool = False) -> Iterator[bool]:
    for statement in block:
        if isinstance(statement, ir.Call):
            yield inside
            continue
        for inner in statement.blocks:
            yield from _in_loops(inner, inside or _is_a_loop_of_the_model(statement))


def _is_a_loop_of_the_model(statement: ir.Statement) -> bool:
    """A loop over strips is not one: its kernels' figures already cover every strip."""
    kernels = (each for each in ir.statements([statement]) if isinstance(each, ir.Call))
    return isinstance(statement, ir.For | ir.Forever) and all(x.strips == 1 for x in kernels)
