"""Constants that training or calibration decides, in a build whose weights may be replaced.

The compiler may compute with their values, but none of them may become a literal of the code.
"""

from __future__ import annotations

from tensorkiln.te.expr import Const, Expr, Load
from tensorkiln.te.interpret import tabulate
from tensorkiln.te.known import is_known
from tensorkiln.te.tensor import Constant
from tensorkiln.te.traverse import loads


class Learned(Constant):
    def element(self, indices: tuple[Expr, ...]) -> Expr:
        return Load(self, indices)


def is_learned(*exprs: Expr) -> bool:
    return any(isinstance(load.tensor, Learned) for load in loads(*exprs))


def is_number(expr: Expr) -> bool:
    """Whether it is a literal, or one value that is worked out from learned ones."""
    return isinstance(expr, Const) or (not expr.free and is_known(expr) and is_learned(expr))


def number(expr: Expr) -> float:
    """Its value if it `is_number`, and else NaN, which fails every comparison."""
    if isinstance(expr, Const):
        return float(expr.value)
    return float(tabulate(expr, []).item()) if is_number(expr) else float("nan")


def data_in(expr: Expr) -> list[Load]:
    """Its loads, but for those that stand for a number."""
    return [load for load in loads(expr) if not is_number(load)]
