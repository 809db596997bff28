"""What a schedule may count on, and what it is allowed to do."""

from __future__ import annotations

from dataclasses import dataclass, field

from tensorkiln.codegen.schedules.choices import Choices
from tensorkiln.codegen.targets import Target


@dataclass(frozen=True)
class Machine:
    target: Target
    threads: int = 1
    # Forbids whatever changes the arithmetic beyond the order of sums.
    exact: bool = False
    # Plain loops only: what the tuned schedules are tested against.
    plain: bool = False
    # Forbids whatever buys speed with larger weights or more memory.
    frugal: bool = False
    choices: Choices = field(default_factory=Choices)

    @property
    def lanes(self) -> int:
        return self.target.lanes
