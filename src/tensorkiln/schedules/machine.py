"""What a schedule may count on, and what it is allowed to do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tensorkiln.targets import Target


@dataclass(frozen=True)
class Choices:
    """The plan of each problem: the recorded one, else the cost model's choice number `rank`."""

    recorded: Mapping[str, str] = field(default_factory=dict)
    rank: int = 0
    # Each problem that came up, its plan, and the nodes that it was for.
    log: list[tuple[str, str, Sequence[str]]] = field(default_factory=list, repr=False)

    def pick(self, problem: str, plans: Sequence[str], nodes: Sequence[str]) -> str:
        plan = self.recorded.get(problem, "")
        plan = plan if plan in plans else plans[min(self.rank, len(plans) - 1)]
        self.log.append((problem, plan, nodes))
        return plan


@dataclass(frozen=True)
class Machine:
    target: Target
    threads: int = 1
    # Forbids whatever changes the arithmetic beyond the order of sums.
    exact: bool = False
    # Plain loops only: what the tuned schedules are tested against.
    plain: bool = False
    choices: Choices = field(default_factory=Choices)

    @property
    def lanes(self) -> int:
        return self.target.lanes
