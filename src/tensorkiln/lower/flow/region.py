"""Turning tensors into statements, each once and after its operands."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tensorkiln import te
from tensorkiln.errors import Error, ModelError
from tensorkiln.loops import Builder
from tensorkiln.loops.builder import Result
from tensorkiln.loops.statements import Check, Let, Nest, Statement
from tensorkiln.lower.flow.procedures import splice
from tensorkiln.te import Axis, Dim, Expr, Size, Tensor
from tensorkiln.te.checks import Trace, current_trace, tracing
from tensorkiln.te.expr import Load, serial_numbers
from tensorkiln.te.tensor import Assembly, Compute, position_on
from tensorkiln.te.traverse import loads

DEFAULT_MAX_SEQUENCE = 32

Made = TypeVar("Made")


@dataclass
class Scope:
    """A branch or a loop's body. What is made inside it does not exist after it."""

    # Tensors and variables with lower serial numbers come from outside.
    start: int = field(default_factory=lambda: next(serial_numbers))
    statements: list[Statement] = field(default_factory=list)
    written: set[object] = field(default_factory=set)
    sizes: list[Size] = field(default_factory=list)
    remembered: dict[Hashable, Any] = field(default_factory=dict)


class Region(Builder):
    """`label` names the node whose work is being written."""

    def __init__(self, max_sequence: int | None = None, exact: bool = False) -> None:
        super().__init__()
        self.label = ""
        # Whether an operator must decline any coarser arithmetic that its model permits.
        self.exact = exact
        self.max_sequence = DEFAULT_MAX_SEQUENCE if max_sequence is None else max_sequence
        if not isinstance(self.max_sequence, int) or not 1 <= self.max_sequence < 1 << 24:
            raise ModelError(f"max_sequence must lie in 1..2**24-1, not {max_sequence!r}")
        # What outlives a call in the caller's context, by the name of its field.
        self.context: dict[str, Tensor] = {}
        # The side that is being written of each fork, or None for a fork that has failed.
        self.decided: dict[Expr, bool | None] = {}
        self._scopes = [Scope(0, self._open[0])]

    @contextmanager
    def on_behalf_of(self, label: str) -> Iterator[None]:
        """For checks and sizes that belong to no node."""
        outer, self.label = self.label, label
        try:
            with tracing():
                yield
                self.flush()
        except Error as error:
            error.locate(label)
            raise
        finally:
            self.label = outer

    @property
    def scope(self) -> Scope:
        return self._scopes[-1]

    @property
    def sizes(self) -> list[Size]:
        """The sizes in scope that operators have defined."""
        return [size for scope in self._scopes for size in scope.sizes]

    @contextmanager
    def inside(self, scope: Scope) -> Iterator[Scope]:
        self.flush()
        try:
            with self._entered(scope):
                yield scope
                self.flush()
        finally:
            current_trace().events.clear()

    @contextmanager
    def nested_block(self) -> Iterator[list[Statement]]:
        """A scope for statements that were built earlier. Their tensors are not hoisted."""
        with self._entered(scope := Scope(self.scope.start)):
            yield scope.statements

    @contextmanager
    def _entered(self, scope: Scope) -> Iterator[None]:
        self._scopes.append(scope)
        self._open.append(scope.statements)
        try:
            yield
        finally:
            self._scopes.pop()
            self._open.pop()

    def adopt(self, scope: Scope) -> None:
        """Move a finished scope's statements into the current one."""
        self.flush()
        self.add(*scope.statements)
        self.scope.written |= scope.written
        self.scope.sizes += scope.sizes

    def once(self, key: Hashable, make: Callable[[], Made]) -> Made:
        """The result of `make`, shared by all operators in scope that ask with this key."""
        self.flush()
        scope = next((each for each in self._scopes if key in each.remembered), self.scope)
        if key not in scope.remembered:
            scope.remembered[key] = make()
            self.flush()
        made: Made = scope.remembered[key]
        return made

    def realize(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            key = tensor.procedure if isinstance(tensor, Result) else tensor
            if isinstance(tensor, Compute | Assembly | Result) and not self._has(key):
                with self._where_made(tensor):
                    self.scope.written.add(key)
                    self._compute(tensor)

    def write(self, destination: Tensor, source: Tensor, corner: Sequence[Dim] = ()) -> None:
        """Copy `source` into `destination` at `corner`. Planning removes most such copies."""
        axes = [Axis(f"i{number}", size) for number, size in enumerate(source.shape)]
        self._nest(destination, axes, source[[position_on(axis) for axis in axes]], corner)

    def snapshot(self, source: Tensor) -> Tensor:
        """The elements as they are now. Fusion may put off any other read until after a write."""
        copy = te.placeholder(source.shape, source.dtype, source.name)
        self.write(copy, source)
        return copy

    def value(self, expr: Expr) -> Expr:
        """The expression, once everything that it reads exists."""
        self.realize(load.tensor for load in loads(expr))
        return expr

    def define(self, name: str, value: Dim, lo: int, hi: int) -> Dim:
        """A size that keeps the value as it is now, which must lie in the range."""
        if lo >= hi:
            return hi
        definition = self.value(te.as_index(value))
        size = Size(name, lo, hi, definition)
        self.add(Let(size, definition))
        return size

    def flush(self) -> None:
        self.replay(current_trace())

    def replay(self, trace: Trace) -> None:
        """Write the checks and the size definitions that an operator has asked for so far."""
        for event in trace.events:
            if isinstance(event, Size):
                assert event.definition is not None
                self.add(Let(event, self.value(event.definition)))
                self.scope.sizes.append(event)
            elif not self._has(event.condition):
                message = f"{self.label}: {event.message}"
                self.add(Check(self.value(event.condition), event.status, message, event.bound))
                self.scope.written.add(event.condition)
        trace.events.clear()

    def _has(self, key: object) -> bool:
        return any(key in scope.written for scope in self._scopes)

    @contextmanager
    def _where_made(self, tensor: Tensor) -> Iterator[None]:
        """What was defined before a loop is computed before it, even if first read inside."""
        before = self._scopes, self._open
        if entered := sum(scope.start > tensor.serial for scope in self._scopes):
            self._scopes, self._open = self._scopes[:-entered], self._open[:-entered]
        try:
            yield
        finally:
            self._scopes, self._open = before

    def _compute(self, tensor: Compute | Assembly | Result) -> None:
        if isinstance(tensor, Compute):
            self._nest(tensor, tensor.axes, tensor.body)
        elif isinstance(tensor, Assembly):
            self.realize(piece for _, piece in tensor.pieces)
            for corner, piece in tensor.pieces:
                self.write(tensor, piece, corner)
        else:
            splice(self, tensor.procedure, self._nodes)

    @property
    def _nodes(self) -> tuple[str, ...]:
        return (self.label,) if self.label else ()

    def _nest(
        self, tensor: Tensor, axes: Sequence[Axis], value: Expr, corner: Sequence[Dim] = ()
    ) -> None:
        if all(te.upper(axis.extent) > 0 for axis in axes):
            starts = corner or [0] * len(axes)
            place = [start + position_on(axis) for start, axis in zip(starts, axes, strict=True)]
            own = tensor.schedule if isinstance(tensor, Compute) else None
            self.add(Nest(tuple(axes), Load(tensor, place), self.value(value), self._nodes, own))
