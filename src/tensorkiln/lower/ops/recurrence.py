"""A state that a formula advances step by step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tensorkiln.loops import Procedure
from tensorkiln.lower.ops.movement import item, sliced
from tensorkiln.lower.ops.shapes import unsqueezed
from tensorkiln.te import Dim, Tensor

State: TypeAlias = Sequence[Tensor]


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

    code = Procedure()
    kept = [
        code.tensor((steps + 1 if number < recorded else 2, *each.shape), each.dtype, "state")
        for number, each in enumerate(initial)
    ]
    keep(initial, 0)
    with code.loop(steps, "step") as time:
        keep(step(time, state_at(time)), time + 1)
    return [sliced(each, 0, 1, steps) for each in kept[:recorded]], state_at(steps)
