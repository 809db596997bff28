"""Ranks that only the run decides. The rest of the graph is lowered once for each outcome."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorkiln import te
from tensorkiln.lower.flow.branches import branch
from tensorkiln.lower.flow.forms import is_older
from tensorkiln.lower.flow.region import Region
from tensorkiln.lower.flow.values import Value
from tensorkiln.te import Dim, Expr, Tensor
from tensorkiln.te.expr import Const, is_op, serial_numbers
from tensorkiln.te.traverse import replace

# Each one doubles the code that follows it.
_MOST_NESTED = 2


class Undecided(Exception):
    """Asks for the running operator and all that follows it to be lowered in a `fork`."""

    def __init__(self, condition: Expr) -> None:
        self.condition = condition


def decide(region: Region, condition: Expr) -> bool | None:
    """Whether a condition holds on this side of a fork, or None if there can be no fork on it."""
    if isinstance(condition, Const):
        return bool(condition.value)
    decided = region.decided
    if condition in decided or sum(x is not None for x in decided.values()) >= _MOST_NESTED:
        return decided.get(condition)
    raise Undecided(condition)


def fork(region: Region, condition: Expr, rest: Callable[[], Sequence[Value]]) -> list[Value]:
    """The results of `rest`, for which `decide` answers both ways."""
    region.flush()
    decided, start = region.decided, next(serial_numbers)
    general: list[Value] = []

    def side(holds: bool) -> Sequence[Value]:
        decided[condition] = holds
        try:
            results = rest()
        finally:
            del decided[condition]
        if not holds:
            general.extend(results)
        elif general:
            results = [
                _sized_like(*x, condition, start) for x in zip(results, general, strict=True)
            ]
        return results

    return branch(region, ~condition, lambda: side(False), lambda: side(True))


def _sized_like(special: Value, general: Value, condition: Expr, start: int) -> Value:
    """Where n = 1, a size of 1 is n too. Saying so spares the result a size of its own."""
    if not (isinstance(special, Tensor) and isinstance(general, Tensor) and is_op(condition, "eq")):
        return special
    number, size = sorted(condition.args, key=lambda side: not isinstance(side, Const))

    def there(extent: Dim) -> Dim:
        return te.as_dim(replace(te.as_index(extent), {size: number}))

    alike = list(map(there, special.shape)) == list(map(there, general.shape))
    if not alike or not all(is_older(extent, start) for extent in general.shape):
        return special
    return te.compute(
        general.shape,
        lambda *i: special[[te.minimum(j, n - 1) for j, n in zip(i, special.shape, strict=True)]],
    )
