"""What a compilation is asked for, and what it reports on the way."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from tensorkiln import rewrite
from tensorkiln.codegen import plan
from tensorkiln.codegen.emit.kernels import Call
from tensorkiln.codegen.schedules import Choices, Machine
from tensorkiln.codegen.targets import Target
from tensorkiln.codegen.targets.sharing import among
from tensorkiln.files import replacing
from tensorkiln.loops.program import Program
from tensorkiln.lower import Bindings
from tensorkiln.rewrite import Pattern

log = logging.getLogger("tensorkiln")


@dataclass(frozen=True)
class Options:
    name: str
    machine: Machine
    bindings: Bindings = field(default_factory=Bindings)
    weights: str | None = None
    profile: bool = False
    # None means the built-in ones.
    patterns: tuple[Pattern, ...] | None = None
    goal: plan.Goal = field(default_factory=plan.Goal)
    # If the build picks among several. `machine` has the one that would run here.
    targets: tuple[Target, ...] = ()

    @property
    def replaceable(self) -> bool:
        """Whether other weights must give the same C. Weights that are merely large need not."""
        return self.weights == "file"

    @property
    def machines(self) -> list[Machine]:
        """One for each target. Tuned choices hold only for the one that they were measured on."""
        machine = self.machine
        if len(self.targets) < 2:
            return [machine]
        sharers = tuple(among(target, self.targets) for target in self.targets)
        tuned = {machine.target.name: machine.choices}
        return [
            replace(machine, target=x, sharers=sharers, choices=tuned.get(x.name, Choices()))
            for x in sharers
        ]

    @property
    def alone(self) -> Options:
        """For only the target that would run here, with the kernels that it has in the build."""
        own = (x for x in self.machines if x.target.name == self.machine.target.name)
        return replace(self, machine=next(own), targets=())


@dataclass(frozen=True)
class Plan:
    """The decisions behind a folder of C."""

    program: Program
    arena: plan.Arena
    calls: list[Call]


@dataclass(frozen=True)
class Observer:
    """Callbacks for progress and notes. `dump` is a folder for the text of every stage."""

    progress: Callable[[str], None] = lambda stage: None
    note: Callable[[str], None] = lambda message: None
    dump: Path | None = None
    rewritten: Callable[[rewrite.Report], None] = lambda report: None
    planned: Callable[[Plan], None] = lambda plan: None

    def about(self, part: str) -> Observer:
        """For the work on one entry or one target of several."""
        if not part:
            return self
        return replace(
            self,
            progress=lambda stage: self.progress(f"{stage} ({part})"),
            note=lambda message: self.note(f"{part}: {message}"),
            dump=self.dump and self.dump / part,
        )

    def show(self, file: str, text: Callable[[], str]) -> None:
        if self.dump is not None:
            with replacing(self.dump / file) as path:
                path.write_text(text(), encoding="utf-8")
