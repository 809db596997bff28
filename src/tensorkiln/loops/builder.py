"""Writing loop IR the way one writes Python."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from tensorkiln import te
from tensorkiln.dtypes import BOOL, INDEX, DType, dtype_of
from tensorkiln.errors import Bound
from tensorkiln.loops.statements import (
    Assign,
    Block,
    Break,
    Check,
    For,
    Forever,
    If,
    Let,
    Nest,
    Statement,
    Store,
)
from tensorkiln.te import Axis, Dim, Expr, Operand, Status, Tensor
from tensorkiln.te.expr import Const, Load, Var
from tensorkiln.te.scalar import as_expr
from tensorkiln.te.tensor import Placeholder, position_on

Formula = Callable[[Sequence[Expr]], Expr]


class Builder:
    def __init__(self) -> None:
        self._open: list[list[Statement]] = [[]]

    @property
    def block(self) -> Block:
        return tuple(self._open[0])

    def add(self, *statements: Statement) -> None:
        self._open[-1].extend(statements)

    @contextmanager
    def collecting(self) -> Iterator[list[Statement]]:
        """Gather statements aside, to be put inside another."""
        self._open.append([])
        try:
            yield self._open[-1]
        finally:
            self._open.pop()

    def let(self, name: str, value: Operand) -> Expr:
        """The value as it is now, computed once."""
        expr = as_expr(value)
        if isinstance(expr, Const):
            return expr
        variable = Var(name, expr.dtype, lo=expr.lo, hi=expr.hi, lanes=expr.lanes)
        self.add(Let(variable, expr))
        return variable

    def variable(
        self, name: str, initial: Operand, dtype: DType | str | None = None, lanes: int = 1
    ) -> Var:
        """A variable that `assign` can change. A bare Python integer makes it an index."""
        value = as_expr(initial) if dtype is None else te.cast(initial, dtype)
        variable = Var(name, value.dtype, lanes=max(lanes, value.lanes))
        self.add(Let(variable, value, mutable=True))
        return variable

    def assign(self, variable: Var, value: Operand) -> None:
        self.add(Assign(variable, _converted(value, variable.dtype)))

    def store(self, target: Expr, value: Operand) -> None:
        """`code.store(y[i, j], value)`"""
        self.add(Store(target, _converted(value, target.dtype)))

    def check(
        self,
        condition: Operand,
        message: str,
        status: Status = Status.INDEX,
        bound: Bound | None = None,
    ) -> None:
        holds = as_expr(condition, BOOL)
        if holds is not Const(True, BOOL):
            self.add(Check(holds, status, message, bound))

    @contextmanager
    def loop(self, extent: Dim, name: str = "i", parallel: bool = False) -> Iterator[Expr]:
        """Run from 0 up to `extent`, which is read once, before the first iteration."""
        count = te.as_index(extent)
        if count.reads_memory or not all(isinstance(v, Axis | te.Size) for v in count.free):
            count = self.let("count", count)
        with self.over(Axis(name, count), parallel) as position:
            yield position

    @contextmanager
    def over(self, axis: Axis, parallel: bool = False) -> Iterator[Expr]:
        with self.collecting() as body:
            yield position_on(axis)
        if body and te.upper(axis.extent) > 0:
            self.add(For(axis, tuple(body), parallel))

    @contextmanager
    def grid(self, shape: Iterable[Dim], parallel: bool = False) -> Iterator[tuple[Expr, ...]]:
        """Nested loops, the last one innermost."""
        with ExitStack() as stack:
            yield tuple(stack.enter_context(self.loop(size, "i", parallel)) for size in shape)

    @contextmanager
    def nested(self, axes: Sequence[Axis], parallel: bool = False) -> Iterator[None]:
        with ExitStack() as stack:
            for axis in axes:
                stack.enter_context(self.over(axis, parallel))
            yield

    @contextmanager
    def while_(self, condition: Operand) -> Iterator[None]:
        with self.collecting() as body:
            self.break_if(~as_expr(condition, BOOL))
            yield
        self.add(Forever(tuple(body)))

    def break_if(self, condition: Operand) -> None:
        if as_expr(condition, BOOL) is not Const(False, BOOL):
            with self.if_(condition):
                self.add(Break())

    @contextmanager
    def if_(self, condition: Operand) -> Iterator[None]:
        with self.collecting() as body:
            yield
        self.add(If(as_expr(condition, BOOL), tuple(body)))

    @contextmanager
    def else_(self) -> Iterator[None]:
        branch = self._open[-1].pop()
        assert isinstance(branch, If), "else_ must follow if_"
        with self.collecting() as body:
            yield
        self.add(dataclasses.replace(branch, otherwise=tuple(body)))


def _converted(value: Operand, dtype: DType) -> Expr:
    expr = as_expr(value, dtype)
    if expr.dtype is not dtype and INDEX not in (expr.dtype, dtype):
        raise TypeError(f"a value of type {expr.dtype} cannot go into {dtype} without a cast")
    return te.cast(expr, dtype)


class Procedure(Builder):
    """An operator's own statements, for what no formula per element says: sorting, scattering."""

    def tensor(self, shape: Iterable[Dim], dtype: DType | str, name: str = "t") -> Tensor:
        """A tensor for the procedure to fill: one of its results, or working memory."""
        return Result(shape, dtype_of(dtype), name, self)

    def copy(self, source: Tensor) -> Tensor:
        """A tensor that starts with the elements of `source`."""
        result = Result(source.shape, source.dtype, source.name, self)
        result.origin = source if len(self._open) == 1 else None
        with self.grid(source.shape) as position:
            self.store(result[position], source[position])
        return result

    def grown(self, source: Tensor, shape: Iterable[Dim]) -> Tensor:
        """A tensor that starts with `source` in its corner. The rest is still to be filled."""
        result = Result(shape, source.dtype, source.name, self)
        result.origin = source if len(self._open) == 1 else None
        self.fill(result, source)
        return result

    def fill(self, tensor: Tensor, source: Tensor, at: Sequence[Dim] = ()) -> None:
        """`tensor[*at] = source`, fused and scheduled like the formulas of any operator.

        `source` may be made of formulas that read the procedure's tensors and loop positions;
        what reads neither is computed once, ahead. Fusion may delay a formula until its last
        reader, so the elements that it reads must not be overwritten before then.
        """
        self.update(
            source.shape, lambda i: Load(tensor, [*map(te.as_index, at), *i]), source.__getitem__
        )

    def update(self, shape: Sequence[Dim], place: Formula, value: Formula) -> None:
        """`place(i) = value(i)` at every point `i` of a shape, in no particular order."""
        axes = tuple(Axis(f"i{number}", size) for number, size in enumerate(shape))
        if all(te.upper(axis.extent) > 0 for axis in axes):
            target = place(position := [position_on(axis) for axis in axes])
            assert isinstance(target, Load)
            self.add(Nest(axes, target, _converted(value(position), target.dtype)))


class Result(Placeholder):
    # The tensor that it starts as a copy of.
    origin: Tensor | None = None

    def __init__(self, shape: Iterable[Dim], dtype: DType, name: str, procedure: Procedure) -> None:
        super().__init__(shape, dtype, name)
        self.procedure = procedure
