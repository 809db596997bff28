"""Bounds on what a model may ask for. Each is far above what real models need."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from tensorkiln.errors import ModelError


@dataclass(frozen=True)
class Limit:
    most: int
    unit: str

    def check(self, count: int, subject: str, remedy: str = "") -> None:
        """`subject` starts the message: "the graph has"."""
        if count > self.most:
            shown = f"{count:,}" if count < 1 << 64 else f"over 2**{count.bit_length() - 1}"
            cause = f"{subject} {shown} {self.unit}, and the limit is {self.most:,}"
            raise ModelError(cause, remedy)


@dataclass
class Allowance:
    """For optional work, which is left undone once this is used up."""

    left: int

    def spend(self, amount: int) -> bool:
        fits = amount <= self.left
        self.left -= max(amount, 0) * fits
        return fits


# What protocol buffers can hold.
FILE = Limit((1 << 31) - 1, "bytes")
NODES = Limit(1_000_000, "nodes")
INLINED_NODES = Limit(100_000, "nodes")
NESTING = Limit(24, "levels")
NESTED_LOOPS = Limit(6, "loops")
RANK = Limit(32, "axes")
# Of sizes, axes or the like, which an operator reads one by one.
LIST = Limit(4096, "entries")
FACTORS = Limit(64, "operands")
# Products of a size with a stride and an element's width stay far inside 64 bits.
ELEMENTS = Limit(1 << 48, "elements")
# For the arena, and for each input, output and state.
MEMORY = Limit(1 << 36, "bytes")
# For a sequence among those, which NumPy must be able to describe as one struct.
CONTAINER = Limit((1 << 31) - 64, "bytes")
# For constants that the file does not hold, but only describes.
MADE_CONSTANTS = Limit(1 << 28, "bytes")


def check_shape(sizes: Sequence[int], subject: str) -> None:
    RANK.check(len(sizes), f"{subject} has")
    if min(sizes, default=0) < 0:
        raise ModelError(f"{subject} has a negative size: {list(sizes)}")
    ELEMENTS.check(math.prod(filter(None, sizes)), f"the sizes of {subject} multiply to")


_tables: ContextVar[Allowance] = ContextVar("tables")


@contextmanager
def rationing_tables() -> Iterator[None]:
    """Meanwhile, all operators share one allowance for the tables that they compute."""
    token = _tables.set(Allowance(MADE_CONSTANTS.most))
    try:
        yield
    finally:
        _tables.reset(token)


def table_allowance() -> Allowance:
    return _tables.get(Allowance(MADE_CONSTANTS.most))
