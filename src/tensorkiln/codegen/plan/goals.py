"""Planning a fused program for speed or for RAM, and within budgets if that can be done."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tensorkiln.codegen.plan.chains import gather_chains
from tensorkiln.codegen.plan.kernels import form_kernels
from tensorkiln.codegen.plan.layout import lay_out
from tensorkiln.codegen.plan.memory import Arena, allocate, footprint
from tensorkiln.codegen.plan.narrowing import narrow_storage
from tensorkiln.codegen.plan.precision import halve_products
from tensorkiln.codegen.plan.ram import IN_PLACE, IN_STRIPS, save_ram
from tensorkiln.codegen.plan.shifts import multiply_for_shifts
from tensorkiln.codegen.plan.sizes import name_sizes
from tensorkiln.codegen.plan.tying import tie_weights
from tensorkiln.codegen.plan.variants import add_variants
from tensorkiln.codegen.schedules import Machine
from tensorkiln.errors import ModelError
from tensorkiln.loops.buffers import ALIGNMENT, Scratch, Weights
from tensorkiln.loops.program import Program
from tensorkiln.loops.statements import tensors_used


@dataclass(frozen=True)
class Goal:
    optimize_for: str = "speed"
    # In bytes: for the arena and the arguments together, and for the weights.
    max_ram: int | None = None
    max_flash: int | None = None

    @property
    def has_budget(self) -> bool:
        return self.max_ram is not None or self.max_flash is not None

    def __post_init__(self) -> None:
        if self.optimize_for not in ("speed", "ram"):
            raise ModelError(f"a model is optimized for speed or ram, not {self.optimize_for!r}")
        for name, budget in (("max_ram", self.max_ram), ("max_flash", self.max_flash)):
            if budget is not None and (not isinstance(budget, int) or budget < 0):
                raise ModelError(f"{name} must be a whole number of bytes, not {budget!r}")


@dataclass(frozen=True)
class Attempt:
    laid_out: Program
    machine: Machine

    @cached_property
    def scheduled(self) -> Program:
        program = name_sizes(tie_weights(self.laid_out, self.machine))
        return form_kernels(add_variants(program, self.machine), self.machine)

    @cached_property
    def arena(self) -> Arena:
        return allocate(self.scheduled, self.machine.threads, thorough=self.machine.frugal)

    @property
    def argument_bytes(self) -> int:
        return sum(port.tensor.capacity * port.tensor.dtype.size for port in self.laid_out.ports)

    def meets(self, goal: Goal) -> bool:
        return not self.lacks_ram(goal) and not self.lacks_flash(goal)

    def lacks_ram(self, goal: Goal) -> bool:
        return goal.max_ram is not None and self.arena.size + self.argument_bytes > goal.max_ram

    def lacks_flash(self, goal: Goal) -> bool:
        """Equal weights are kept once, so this may err towards yes."""
        if goal.max_flash is None:
            return False
        weights = (x for x in tensors_used(self.scheduled.body) if isinstance(x, Weights))
        return sum(map(footprint, weights)) + ALIGNMENT > goal.max_flash


def pursue(fused: Program, machine: Machine, goal: Goal) -> Attempt:
    """The fastest plan that meets the goal, or else the nearest."""
    fused, tried = multiply_for_shifts(fused, machine.target), []
    for attempt in _attempts(fused, machine, goal):
        if goal.optimize_for == "speed" and attempt.meets(goal):
            return attempt
        tried.append(attempt)
    # The estimates know nothing of scratch memory, nor of what fused kernels never store.
    if goal.optimize_for == "speed" and not tried[-1].lacks_ram(goal):
        return tried[-1]
    return min(tried, key=lambda each: (each.lacks_flash(goal), each.arena.size))


def _attempts(fused: Program, machine: Machine, goal: Goal) -> Iterator[Attempt]:
    """From the fastest to the smallest."""
    if not machine.target.is_microcontroller:
        yield Attempt(_laid_out(fused, machine), machine)
    machine = dataclasses.replace(machine, frugal=True)
    laid_out = _laid_out(fused, machine)
    overlapped, sparing = save_ram(laid_out, IN_PLACE), machine.target.sparing_ram
    if sparing != machine.target:
        yield Attempt(overlapped, machine)
        machine = dataclasses.replace(machine, target=sparing)
    in_place = Attempt(overlapped, machine)
    yield in_place
    if goal.optimize_for == "speed" and not in_place.lacks_ram(goal):
        return
    if goal.optimize_for == "speed" and goal.max_ram is not None:
        scratch = [footprint(x) for x in in_place.arena.offsets if isinstance(x, Scratch)]
        room = goal.max_ram - in_place.argument_bytes - max(scratch, default=0) * machine.threads
        yield Attempt(save_ram(laid_out, IN_STRIPS, room), machine)
    yield Attempt(save_ram(laid_out, IN_STRIPS), machine)


def _laid_out(fused: Program, machine: Machine) -> Program:
    laid_out = narrow_storage(lay_out(fused, machine), machine)
    return halve_products(gather_chains(laid_out, machine), machine)
