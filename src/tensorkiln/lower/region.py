"""Writing tensors out as statements, each once and after all that it reads."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from tensorkiln import te
from tensorkiln.loops import Builder
from tensorkiln.loops.builder import Result
from tensorkiln.loops.statements import Check, Let, Nest
from tensorkiln.lower.procedures import splice
from tensorkiln.te import Axis, Dim, Expr, Size, Tensor
from tensorkiln.te.checks import Trace
from tensorkiln.te.expr import Load
from tensorkiln.te.tensor import Assembly, Compute, position_on
from tensorkiln.te.traverse import loads


class Region(Builder):
    """`label` names the node whose work is being written."""

    def __init__(self) -> None:
        super().__init__()
        self.label = ""
        self._written: dict[object, None] = {}

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What is written inside a branch or a loop does not exist after it."""
        before = dict(self._written)
        try:
            yield
        finally:
            self._written = before

    def realize(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            key = tensor.procedure if isinstance(tensor, Result) else tensor
            if key in self._written:
                continue
            self._written[key] = None
            if isinstance(tensor, Compute):
                self._nest(tensor, tensor.axes, tensor.body)
            elif isinstance(tensor, Assembly):
                self.realize(piece for _, piece in tensor.pieces)
                for corner, piece in tensor.pieces:
                    self.write(tensor, piece, corner)
            elif isinstance(tensor, Result):
                splice(self, tensor.procedure, self._nodes)

    def write(self, destination: Tensor, source: Tensor, corner: Sequence[Dim] = ()) -> None:
        """Copy `source` to a corner of `destination`. Planning removes most such copies."""
        axes = [Axis(f"i{number}", size) for number, size in enumerate(source.shape)]
        self._nest(destination, axes, source[[position_on(axis) for axis in axes]], corner)

    def value(self, expr: Expr) -> Expr:
        """The expression, once everything that it reads exists."""
        self.realize(load.tensor for load in loads(expr))
        return expr

    def replay(self, trace: Trace) -> None:
        """Write the checks and the size definitions that an operator has asked for so far."""
        for event in trace.events:
            if isinstance(event, Size):
                assert event.definition is not None
                self.add(Let(event, self.value(event.definition)))
            elif event.condition not in self._written:
                message = f"{self.label}: {event.message}"
                self.add(Check(self.value(event.condition), event.status, message))
                self._written[event.condition] = None
        trace.events.clear()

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
