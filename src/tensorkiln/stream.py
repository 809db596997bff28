"""How the blocks of a streamed model make up its whole signals."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class StreamOutput:
    """Its joined blocks are `delay` zeros, then the whole signal's output, and then zeros."""

    axis: int
    delay: int
    # Its whole length for a signal of 0, 1, 2... multiples. The next round is `growth` longer.
    lengths: list[int]
    growth: int
    # The numerator and the denominator of its steps for each step of the input.
    rate: list[int]
    # With `rate`, when its steps come: see `given`.
    phase: int

    def given(self, steps: int) -> int:
        """How long the joined blocks are after so many steps of the input."""
        return (steps * self.rate[0] + self.phase) // self.rate[1]


@dataclass(frozen=True)
class Stream:
    dimension: str
    # The length of a whole signal must be `remainder` more than a multiple of `multiple`.
    multiple: int
    remainder: int
    # After so many steps, every call does what an earlier one has done.
    horizon: int
    # Two states: the steps taken so far, and one more than the signal's length once that is known.
    position: str
    end: str
    # The time axis of each input that has one.
    inputs: dict[str, int]
    outputs: dict[str, StreamOutput]

    @classmethod
    def of(cls, outputs: dict[str, dict[str, Any]], **fields: Any) -> Stream:
        return cls(**fields, outputs={name: StreamOutput(**x) for name, x in outputs.items()})

    @property
    def delay(self) -> int:
        """That of the first output, and so of all at its rate."""
        return next(iter(self.outputs.values())).delay

    def length(self, output: str, steps: int) -> int:
        """How long the output is for a whole signal of so many steps."""
        each = self.outputs[output]
        rounds, rest = divmod(steps // self.multiple, len(each.lengths))
        return max(rounds * each.growth + each.lengths[rest], 0)
