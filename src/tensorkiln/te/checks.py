"""What an operator requires of its inputs: decided now if it can be, else during the run."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from tensorkiln.dtypes import BOOL, INDEX, INT64
from tensorkiln.errors import Bound, ModelError, UnsupportedError
from tensorkiln.te import index, reductions
from tensorkiln.te.expr import Axis, Const, Dim, Expr, Operand, Size, is_op
from tensorkiln.te.known import unfolded
from tensorkiln.te.ranges import value_range
from tensorkiln.te.ratios import without_floats
from tensorkiln.te.scalar import as_expr, cast, equal
from tensorkiln.te.tensor import compute
from tensorkiln.te.traverse import replace

LARGEST_SIZE = (1 << 31) - 1
_DEEPEST_FORMULA = 16


class Status(enum.IntEnum):
    """What the generated function returns. The numbers are part of the C interface."""

    DIMS = 1
    SHAPE = 2
    INDEX = 3
    CAPACITY = 4
    VALUE = 5
    CPU = 6
    WEIGHTS = 7


class UnboundedSizeError(ModelError):
    """Nothing bounds `size`, which is known only in the run."""

    def __init__(self, size: Dim) -> None:
        super().__init__(
            "only the data decides one of its sizes",
            "Bound it with --max-size N (max_size=N).",
            bounds=[Bound.SIZE],
        )
        self.size = size


@dataclass(frozen=True)
class Requirement:
    condition: Expr
    status: Status
    message: str
    bound: Bound | None = None


@dataclass
class Trace:
    """What one operator asked for beside its results, in the order in which it asked.

    `sizes` are those that earlier operators have defined.
    """

    max_size: int | None = None
    sizes: Sequence[Size] = ()
    events: list[Requirement | Size] = field(default_factory=list)


_current: ContextVar[Trace] = ContextVar("trace")


@contextmanager
def tracing(max_size: int | None = None, sizes: Sequence[Size] = ()) -> Iterator[Trace]:
    token = _current.set(Trace(max_size, sizes))
    try:
        yield _current.get()
    finally:
        _current.reset(token)


def current_trace() -> Trace:
    return _current.get(None) or Trace()


def _trace(reason: str) -> Trace:
    if _current.get(None) is None:
        raise UnsupportedError(f"only an operator of a model can check at run time that {reason}")
    return _current.get()


def require(
    condition: Operand, message: str, status: Status = Status.SHAPE, bound: Bound | None = None
) -> None:
    """Refuse the model, or stop the run, unless the condition holds.

    `message` states the condition. `bound` is the option that would relax it.
    """
    holds = as_expr(condition, BOOL)
    if not isinstance(holds, Const):
        _trace(message).events.append(Requirement(holds, status, message, bound))
    elif not holds.value:
        raise ModelError(message, bounds=[bound] if bound else [])


def require_equal(a: Dim, b: Dim, what: str) -> None:
    require(equal(a, b), f"{what} must be equal, and are {a} and {b}")


def require_all(
    shape: Sequence[Dim],
    condition: Callable[..., Expr],
    message: str,
    status: Status = Status.INDEX,
    bound: Bound | None = None,
) -> None:
    """Require `condition(i, j, ...)` at every position of `shape`."""
    axes = [Axis("k", extent) for extent in shape]
    each = as_expr(condition(*axes), BOOL)
    if each is not Const(True, BOOL):
        valid = compute((), lambda: reductions.all(each, axes), "valid")
        require(valid[()], message, status, bound)


def size(value: Dim, bound: int | None = None, name: str = "size") -> Dim:
    """A size from an integer expression, which may read tensors and so be known only in the run.

    `bound` is the most that it can be. The expression may imply another; if there is neither, the
    user's `max_size` bounds it.
    """
    number = formula = as_expr(value)
    defined = {} if is_size(number) else _defined_sizes()
    if not is_size(number):
        symbols = {key: cast(each, key.dtype) for key, each in defined.items()}
        formula = without_floats(replace(_formula(number), symbols))
    if is_size(formula):
        count = index.as_index(formula)
        require(count >= 0, f"a size cannot be negative, and this one is {count}")
        return index.as_dim(index.maximum(count, 0))

    trace = _trace("a size is in range")
    # The value that a size was defined from is bounded by that size.
    facts = {
        argument: (-math.inf, each.hi)
        for key, each in defined.items()
        if is_op(key, "max")
        for argument in key.args
        if not isinstance(argument, Const)
    }
    least, most = value_range(formula, facts)
    most, option = min(most, math.inf if bound is None else bound), None
    if most >= LARGEST_SIZE:
        if trace.max_size is None:
            raise UnboundedSizeError(value)
        most, option = trace.max_size, Bound.SIZE
    limit = int(max(most, 0))
    floor = 0 if formula.reads_memory else int(max(min(least, limit - 1), 0))
    # Compared in its own type, which may be wider than the target's indices.
    wide = number if number.dtype is INDEX else cast(number, INT64)
    require(wide >= floor, f"a size must be at least {floor}")
    remedy = f"; raise {option.flag}" if option else ""
    require(wide <= limit, f"a size must be at most {limit}{remedy}", Status.CAPACITY, option)
    if limit == 0:
        return 0
    symbol = Size(name, floor, limit, definition=index.as_index(number))
    trace.events.append(symbol)
    return symbol


def is_size(value: Dim) -> bool:
    """Whether an integer depends on sizes alone, and index algebra can hold it."""
    count = index.as_index(value)
    return not count.reads_memory and count.lo >= -LARGEST_SIZE and count.hi <= LARGEST_SIZE


def max_size() -> int | None:
    """The user's bound for a size that only the data decides."""
    return _current.get(Trace()).max_size


def _formula(number: Expr) -> Expr:
    """One spelling for a number, whichever small tensors it has passed through."""
    formula = unfolded(number, _DEEPEST_FORMULA)
    converted = is_op(formula, "cast") and formula.args[0].dtype.is_integer
    return formula.args[0] if converted and formula.dtype.bits == 64 else formula


def _defined_sizes() -> dict[Expr, Size]:
    trace = _current.get(Trace())
    sizes = (each for each in (*trace.sizes, *trace.events) if isinstance(each, Size))
    return {_formula(each.definition): each for each in sizes if each.definition is not None}
