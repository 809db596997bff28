"""The statements of the loop IR. They are immutable, and a block is a tuple of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, ClassVar, Self, TypeAlias

from tensorkiln.errors import Bound
from tensorkiln.te import Axis, Expr, Status, Tensor, as_index
from tensorkiln.te.expr import Load, Reduce, Var
from tensorkiln.te.traverse import find, loads

Block: TypeAlias = "tuple[Statement, ...]"


@dataclass(frozen=True, eq=False)
class Statement:
    expression_fields: ClassVar[tuple[str, ...]] = ()
    block_fields: ClassVar[tuple[str, ...]] = ()

    @property
    def expressions(self) -> list[Expr]:
        return [getattr(self, name) for name in self.expression_fields]

    @property
    def blocks(self) -> list[Block]:
        return [getattr(self, name) for name in self.block_fields]

    def with_expressions(self, change: Callable[[Expr], Expr]) -> Self:
        return self._changed(self.expression_fields, change)

    def with_blocks(self, change: Callable[[Block], Block]) -> Self:
        return self._changed(self.block_fields, change)

    def _changed(self, names: tuple[str, ...], change: Callable[[Any], object]) -> Self:
        fields = {}
        for name in names:
            if (new := change(old := getattr(self, name))) != old:
                fields[name] = new
        return dataclasses.replace(self, **fields) if fields else self


@dataclass(frozen=True, eq=False)
class Let(Statement):
    variable: Var
    value: Expr
    mutable: bool = False
    expression_fields = ("value",)


@dataclass(frozen=True, eq=False)
class Assign(Statement):
    variable: Var
    value: Expr
    expression_fields = ("value",)


@dataclass(frozen=True, eq=False)
class Store(Statement):
    """`target` is the expression that would read the same place: an element or a vector."""

    target: Expr
    value: Expr
    expression_fields = ("target", "value")


@dataclass(frozen=True, eq=False)
class Prefetch(Statement):
    """A hint to fetch the cache line `ahead` elements past `element`, in bounds or not."""

    element: Expr
    ahead: Expr
    expression_fields = ("element", "ahead")


@dataclass(frozen=True, eq=False)
class Check(Statement):
    """End the run with `status` unless the condition holds."""

    condition: Expr
    status: Status
    message: str
    # The option that would relax the condition.
    bound: Bound | None = None
    expression_fields = ("condition",)


@dataclass(frozen=True, eq=False)
class For(Statement):
    """The iterations of a parallel loop are independent, but for their scratch buffers."""

    axis: Axis
    body: Block
    parallel: bool = False
    # A hint to the C compiler.
    unroll: int = 1
    block_fields = ("body",)


@dataclass(frozen=True, eq=False)
class Forever(Statement):
    body: Block
    block_fields = ("body",)


@dataclass(frozen=True, eq=False)
class Break(Statement):
    """Leave the innermost loop."""


@dataclass(frozen=True, eq=False)
class If(Statement):
    condition: Expr
    then: Block
    otherwise: Block = ()
    expression_fields = ("condition",)
    block_fields = ("then", "otherwise")


class Exposure(IntEnum):
    """Whether a value reaches an operation that shows its last bits, such as `floor` or `log`."""

    NONE = 0
    # Only through a sum of products, whose own rounding hides the size of an error.
    INDIRECT = 1
    DIRECT = 2


@dataclass(frozen=True, eq=False)
class Nest(Statement):
    """`target = value` at every point of `axes`, in no particular order yet: one stage of work.

    `nodes` names what it came from in the model. `schedule` is a user's own, if there is one.
    If it is a strip of a layer, it runs `strips` times.
    """

    axes: tuple[Axis, ...]
    target: Load
    value: Expr
    nodes: tuple[str, ...] = ()
    schedule: Callable[..., object] | None = None
    strips: int = 1
    exposure: Exposure = Exposure.NONE
    expression_fields = ("target", "value")

    @cached_property
    def reductions(self) -> list[Reduce]:
        return find(Reduce, self.value)


@dataclass(frozen=True)
class Schedule:
    """How a kernel's loops were written."""

    kind: str
    detail: str = ""
    # Each problem that a tuning record can name, with the plan that it got.
    choices: tuple[tuple[str, str], ...] = ()
    # Whether it runs phases in turn that each need all the registers.
    has_phases: bool = False

    def __str__(self) -> str:
        return f"{self.kind} {self.detail}".rstrip()


@dataclass(frozen=True, eq=False)
class Kernel(Statement):
    """Statements that become one C function. `operations` counts its arithmetic at the bounds.

    With a `part`, the body runs once for each value of it, on as many threads.
    """

    body: Block
    schedule: Schedule
    nodes: tuple[str, ...] = ()
    operations: int = 0
    part: Axis | None = None
    # Whether it may take denormal numbers for zero, which some processors are very slow with.
    flushes_denormals: bool = False
    block_fields = ("body",)

    @cached_property
    def buffers(self) -> list[Tensor]:
        return tensors_used(self.body)

    @cached_property
    def read(self) -> list[Tensor]:
        return tensors_read(self.body)

    @cached_property
    def written(self) -> list[Tensor]:
        return tensors_written(self.body)

    @cached_property
    def sizes(self) -> list[Var]:
        return free_variables([self])

    @cached_property
    def checks(self) -> list[Check]:
        return checks(self.body)


@dataclass(frozen=True, eq=False)
class Call(Statement):
    """A scheduled kernel, run with each of its buffers replaced as `buffers` says.

    If it computes a strip of a layer, it runs `strips` times.
    """

    kernel: Kernel
    buffers: Mapping[Tensor, Tensor]
    nodes: tuple[str, ...]
    strips: int = 1

    @property
    def expressions(self) -> list[Expr]:
        return [*(Load(x, [as_index(0)]) for x in self.buffers.values()), *self.kernel.sizes]

    @property
    def read(self) -> list[Tensor]:
        return [self.buffers[each] for each in self.kernel.read]

    @property
    def written(self) -> list[Tensor]:
        return [self.buffers[each] for each in self.kernel.written]


def statements(block: Iterable[Statement]) -> Iterator[Statement]:
    """Every statement, each before those inside it."""
    stack = list(block)[::-1]
    while stack:
        yield (statement := stack.pop())
        for name in statement.block_fields[::-1]:
            stack += getattr(statement, name)[::-1]


def checks(block: Iterable[Statement]) -> list[Check]:
    """Every check, those of the kernels that are called included."""
    found = (each.kernel.checks if isinstance(each, Call) else [each] for each in statements(block))
    return [each for group in found for each in group if isinstance(each, Check)]


def expressions(block: Iterable[Statement]) -> list[Expr]:
    return [expr for statement in statements(block) for expr in statement.expressions]


def map_expressions(block: Iterable[Statement], change: Callable[[Expr], Expr]) -> Block:
    return tuple(
        statement.with_expressions(change).with_blocks(lambda inner: map_expressions(inner, change))
        for statement in block
    )


def element_of(target: Expr) -> Load:
    """The element that a store's target starts at."""
    element = target if isinstance(target, Load) else target.args[0]
    assert isinstance(element, Load)
    return element


def tensors_written(block: Iterable[Statement]) -> list[Tensor]:
    targets = [s.target for s in statements(block) if isinstance(s, Store | Nest)]
    return list(dict.fromkeys(element_of(target).tensor for target in targets))


def tensors_read(block: Iterable[Statement]) -> list[Tensor]:
    roots: list[Expr] = []
    for statement in statements(block):
        if isinstance(statement, Store | Nest):
            roots += [*element_of(statement.target).args, statement.value]
        else:
            roots += statement.expressions
    return list(dict.fromkeys(load.tensor for load in loads(*roots)))


def tensors_used(block: Iterable[Statement]) -> list[Tensor]:
    return list(dict.fromkeys(load.tensor for load in loads(*expressions(block))))


def variables_defined(statement: Statement) -> tuple[Var, ...]:
    """By the statement itself, and not by those inside it."""
    match statement:
        case Let(variable) | For(variable) | Kernel(part=Axis() as variable):
            return (variable,)
        case Nest(axes):
            return axes
    return ()


def free_variables(block: Iterable[Statement]) -> list[Var]:
    """The variables that come from outside the block, oldest first."""
    used: set[Var] = set()
    defined: set[Var] = set()
    for statement in statements(block):
        bound = variables_defined(statement)
        extents = [as_index(axis.extent) for axis in bound if isinstance(axis, Axis)]
        used.update(*[expr.free for expr in (*statement.expressions, *extents)])
        defined.update(bound)
    return sorted(used - defined, key=lambda variable: variable.serial)
