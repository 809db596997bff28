"""Python values that a module takes from its example inputs, whose data tracing cannot see."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

from tensorkiln.errors import UnsupportedError

Result = TypeVar("Result")

_recorded: ContextVar[deque[Any] | None] = ContextVar("recorded", default=None)


class NotRehearsedError(UnsupportedError):
    pass


def from_example(compute: Callable[[], Result], remedy: str) -> Result:
    """`compute()`, which may read tensors. An export fixes it at its value for the example."""
    recorded = _recorded.get()
    if not torch.compiler.is_exporting():
        value = compute()
        if recorded is not None:
            recorded.append(value)
        return value
    if not recorded:
        raise NotRehearsedError(f"torch.export alone cannot read an example's data. {remedy}")
    replayed: Result = recorded.popleft()
    return replayed


def rehearsed(trace: Callable[[], Result], run: Callable[[], object]) -> Result:
    """What `trace` gives. If the module calls `from_example`, then `run` comes first."""
    try:
        return trace()
    except NotRehearsedError:
        token = _recorded.set(deque())
    try:
        run()
        return trace()
    finally:
        _recorded.reset(token)
