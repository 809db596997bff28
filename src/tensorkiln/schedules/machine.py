"""What a schedule may count on, and what it is allowed to do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from tensorkiln.errors import ModelError
from tensorkiln.loops.statements import Nest
from tensorkiln.targets import Target

_MOST_THREADS = 256


Plan = TypeVar("Plan")


class Chooser(Protocol):
    def __call__(self, nest: Nest, plans: Sequence[Plan]) -> Plan: ...


def first_choice(nest: Nest, plans: Sequence[Plan]) -> Plan:
    return plans[0]


@dataclass(frozen=True)
class Machine:
    target: Target
    threads: int = 1
    # Forbids whatever changes the arithmetic beyond the order of sums.
    exact: bool = False
    # Plain loops only: what the tuned schedules are tested against.
    plain: bool = False
    # Picks one of the plans for a nest, which come in the cost model's order.
    chooser: Chooser = field(default=first_choice, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.threads, int) or not 1 <= self.threads <= _MOST_THREADS:
            raise ModelError(f"threads must be a whole number from 1 to {_MOST_THREADS}")

    @property
    def lanes(self) -> int:
        return self.target.lanes
