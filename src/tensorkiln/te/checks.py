"""What an operator requires of its inputs: decided now if it can be, else during the run."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from tensorkiln.dtypes import BOOL
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.te import index, reductions
from tensorkiln.te.expr import Axis, Const, Dim, Expr, Operand, Size
from tensorkiln.te.scalar import as_expr, equal
from tensorkiln.te.tensor import compute


class Status(enum.IntEnum):
    """What the generated function returns. The numbers are part of the C interface."""

    DIMS = 1
    SHAPE = 2
    INDEX = 3
    CAPACITY = 4
    VALUE = 5


class UnboundedSizeError(ModelError):
    """Nothing bounds `size`, which is known only in the run."""

    def __init__(self, size: Dim) -> None:
        super().__init__(
            "only the data decides one of its sizes. Bound it with --max-size N (max_size=N)."
        )
        self.size = size


@dataclass(frozen=True)
class Requirement:
    condition: Expr
    status: Status
    message: str


@dataclass
class Trace:
    """What one operator asked for beside its results, in the order in which it asked."""

    max_size: int | None = None
    events: list[Requirement | Size] = field(default_factory=list)


_current: ContextVar[Trace] = ContextVar("trace")


@contextmanager
def tracing(max_size: int | None = None) -> Iterator[Trace]:
    token = _current.set(Trace(max_size))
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


def require(condition: Operand, message: str, status: Status = Status.SHAPE) -> None:
    """Refuse the model, or stop the run, unless the condition holds. `message` says what must."""
    holds = as_expr(condition, BOOL)
    if not isinstance(holds, Const):
        _trace(message).events.append(Requirement(holds, status, message))
    elif not holds.value:
        raise ModelError(message)


def require_equal(a: Dim, b: Dim, what: str) -> None:
    require(equal(a, b), f"{what} must be equal, and are {a} and {b}")


def require_all(
    shape: Sequence[Dim],
    condition: Callable[..., Expr],
    message: str,
    status: Status = Status.INDEX,
) -> None:
    """Require `condition(i, j, ...)` at every position of `shape`."""
    axes = [Axis("k", extent) for extent in shape]
    holds = compute((), lambda: reductions.all(condition(*axes), axes), "valid")
    require(holds[()], message, status)


def size(value: Dim, bound: int | None = None, name: str = "size") -> Dim:
    """A size from an integer expression, which may read tensors and so be known only in the run.

    `bound` is the most that it can be. Without one, the user's `max_size` bounds it.
    """
    count = index.as_index(value)
    if not count.reads_memory and count.hi < 1 << 31:
        require(count >= 0, f"a size cannot be negative, and this one is {count}")
        return index.as_dim(index.maximum(count, 0))
    trace = _trace("a size is in range")
    derived = min(count.hi, count.hi if bound is None else bound)
    limits = [derived] if derived < (1 << 31) - 1 else []
    limits += [trace.max_size] if trace.max_size is not None and bound is None else []
    if not limits:
        raise UnboundedSizeError(value)
    limit = max(min(limits), 0)
    # Compared in its own type, which may be wider than the target's indices.
    require(value >= 0, "a size cannot be negative")
    require(value <= limit, f"a size must be at most {limit}; raise --max-size", Status.CAPACITY)
    if limit == 0:
        return 0
    symbol = Size(name, min(max(count.lo, 0), limit - 1), limit, definition=count)
    trace.events.append(symbol)
    return symbol
