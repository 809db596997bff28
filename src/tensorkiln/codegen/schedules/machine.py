"""What a schedule may count on, and what it is allowed to do."""

from __future__ import annotations

from dataclasses import dataclass, field

from tensorkiln.codegen.schedules.choices import Choices
from tensorkiln.codegen.targets import Target, resolve
from tensorkiln.errors import ModelError

_MOST_THREADS = 256


@dataclass(frozen=True)
class Machine:
    target: Target
    threads: int = 1
    # Forbids whatever changes the arithmetic beyond the order of sums.
    exact: bool = False
    # Lets products be as coarse as those of float16 operands.
    half: bool = False
    # Plain loops only: what the tuned schedules are tested against.
    plain: bool = False
    # Forbids whatever buys speed with larger weights or more memory.
    frugal: bool = False
    choices: Choices = field(default_factory=Choices)
    # All the targets of a build that has several. They read one copy of the weights.
    sharers: tuple[Target, ...] = ()

    @classmethod
    def of(
        cls, target: str = "native", threads: int = 1, exact: bool = False, precision: str = "full"
    ) -> Machine:
        if precision not in ("full", "half"):
            raise ModelError(f"the precision is full or half, not {precision!r}")
        if exact and precision == "half":
            raise ModelError(
                "half precision changes the arithmetic, so it cannot be exact",
                "Choose one of the two.",
            )
        if not isinstance(threads, int) or not 1 <= threads <= _MOST_THREADS:
            raise ModelError(f"threads must be a whole number from 1 to {_MOST_THREADS}")
        chosen = resolve(target)
        if threads > 1 and chosen.is_bare:
            raise ModelError(f"{chosen.name} has no threads", "Compile for one.")
        return cls(chosen, threads, exact, half=precision == "half")

    @property
    def lanes(self) -> int:
        return self.target.lanes

    @property
    def precision(self) -> str:
        return "half" if self.half else "full"
