"""A state that a formula advances step by step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tensorkiln.loops import Procedure
from tensorkiln.lower.ops.movement import item, sliced
from tensorkiln.lower.ops.shapes import unsqueezed
from tensorkiln.te import Axis, Dim, Tensor
from tensorkiln.te.tensor import Assembly, Compute
from tensorkiln.te.traverse import loads

State: TypeAlias = Sequence[Tensor]


class Recurrence(Procedure):
    """It remembers its formulas, for a stream to run them a block at a time."""

    initial: State
    recorded: int
    # In the step numbered `step`, `inner` is computed, and the state goes from `before` to `after`.
    step: Axis
    before: State
    after: State
    # The recorded histories, and then the last state.
    results: State

    @property
    def inner(self) -> list[Compute | Assembly]:
        """Each after those that it reads."""
        found: dict[Compute | Assembly, None] = {}

        def visit(tensor: Tensor) -> None:
            is_own = self.before[-1].serial < tensor.serial < self.results[0].serial
            if is_own and isinstance(tensor, Compute | Assembly) and tensor not in found:
                for load in loads(tensor.at([Axis("i", size) for size in tensor.shape])):
                    visit(load.tensor)
                found[tensor] = None

        for tensor in self.after:
            visit(tensor)
        return list(found)


def recur(
    steps: Dim, initial: State, step: Callable[[Dim, State], State], recorded: int = 1
) -> tuple[State, State]:
    """The values after each step of the state's first `recorded` tensors, and the last state."""
    if steps == 1:
        final = step(0, initial)
        return [unsqueezed(each, [0]) for each in final[:recorded]], final

    def slot(number: int, time: Dim) -> Dim:
        """The other tensors alternate between two places, so no step overwrites what it reads."""
        return time if number < recorded else time % 2

    def state_at(time: Dim) -> State:
        return [item(each, slot(number, time)) for number, each in enumerate(kept)]

    def keep(state: State, time: Dim) -> None:
        for number, value in enumerate(state):
            code.fill(kept[number], value, at=[slot(number, time)])

    code = Recurrence()
    kept = [
        code.tensor((steps + 1 if number < recorded else 2, *each.shape), each.dtype, "state")
        for number, each in enumerate(initial)
    ]
    keep(initial, 0)
    code.initial, code.recorded, code.step = initial, recorded, Axis("step", steps)
    with code.over(code.step) as time:
        code.before = state_at(time)
        code.after = step(time, code.before)
        keep(code.after, time + 1)
    code.results = [*(sliced(each, 0, 1, steps) for each in kept[:recorded]), *state_at(steps)]
    return code.results[:recorded], code.results[recorded:]
