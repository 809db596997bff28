"""Loops over whole tensors.

The body is traced to a fixed point: each round widens the forms of the carried values to cover its
results. A value that the body passes through unchanged needs no variable, and stays as it is.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tensorkiln import te
from tensorkiln.dtypes import BOOL, INT32, INT64
from tensorkiln.errors import Bound, UnsupportedError
from tensorkiln.loops.statements import For
from tensorkiln.lower.flow.forms import Form, is_older
from tensorkiln.lower.flow.region import Region, Scope
from tensorkiln.lower.flow.slots import Mark, Slot, Variable, overwrite
from tensorkiln.lower.flow.values import Extent, Span, Value, span_of
from tensorkiln.te import Axis, Dim, Expr, Operand, Status, Tensor
from tensorkiln.te.checks import UnboundedSizeError, current_trace
from tensorkiln.te.expr import Const
from tensorkiln.te.scalar import as_expr

# Indices are 32 bits wide on small targets.
_MOST_ITERATIONS = int(INT32.highest) - 1
# Exporters write a huge trip count for "until the condition fails". It bounds nothing.
_NO_BOUND = 1 << 24
_MOST_ROUNDS = 64


@dataclass(frozen=True)
class Step:
    """One iteration's results: the next carried values, a row for each stack, whether to go on."""

    carried: Sequence[Value]
    rows: Sequence[Tensor] = ()
    going: Operand = True


Body: TypeAlias = Callable[[Expr, list[Any]], Step]


def repeat(
    region: Region, trips: Dim, initial: Sequence[Value], body: Body
) -> tuple[list[Any], list[Tensor]]:
    """Run `body(iteration, carried)` at most `trips` times.

    Gives the last carried values, and the rows of all iterations stacked along a new first axis.
    """
    region.flush()
    loop = _Loop(region, trips, initial, body)
    for round_number in range(_MOST_ROUNDS + len(initial)):
        trace = loop.trace()
        if not loop.widen(trace, may_converge=round_number <= len(initial) + 1):
            return loop.write(trace)
    raise UnsupportedError("the sizes of the values that it carries cannot be bounded")


@dataclass(frozen=True)
class _Trace:
    scope: Scope
    mark: Mark
    given: list[Value]
    step: Step


class _Loop:
    def __init__(self, region: Region, trips: Dim, initial: Sequence[Value], body: Body) -> None:
        self._region, self._initial, self._body = region, initial, body
        self._asked = trips
        most = max(te.upper(te.as_index(trips)), 0)
        self._bounded = most < _NO_BOUND
        self._trips = te.as_dim(te.clamp(te.as_index(trips), 0, _MOST_ITERATIONS + 1))
        if isinstance(self._trips, Expr) and self._trips.reads_memory:
            self._trips = region.define("trips", self._trips, self._trips.lo, self._trips.hi)
        self._axis = Axis("iteration", self._trips)
        self._variables: list[Variable | None] = [None] * len(initial)
        self._iteration: Dim = 0

    def trace(self) -> _Trace:
        region = self._region
        with region.inside(Scope()) as scope:
            # A size and not an axis, so that no schedule reorders or splits this loop.
            self._iteration = region.define("iteration", self._axis, 0, self._axis.hi)
            given = [
                value if variable is None else variable.read(region)
                for value, variable in zip(self._initial, self._variables, strict=True)
            ]
            mark = Mark.now(region)
            iteration = te.as_index(self._iteration)
            if not self._bounded:
                # Read from memory, so that sizes derived from it count as data-dependent.
                iteration = region.snapshot(te.full([], iteration, INT64))[()]
            step = self._body(iteration, list(given))
        count = len(step.carried)
        te.require(count == len(given), f"its body carries {count} values, not {len(given)}")
        return _Trace(scope, mark, given, step)

    def widen(self, trace: _Trace, may_converge: bool) -> bool:
        """Widen the forms to cover the body's results. Returns whether any changed."""
        changed = False
        for number, variable in enumerate(self._variables):
            before, after = trace.given[number], trace.step.carried[number]
            if self._trips == 0 or (variable is None and after is before):
                continue
            first = Form.of(self._initial[number])
            old = variable.form if variable else first
            form = old.join(Form.of(after).outside_scope(trace.scope.start))
            if variable and len(old.extents) == len(form.extents):
                form = self._extrapolated(form, old, first, (before, after), trace, may_converge)
            if variable is None or form != old:
                self._variables[number], changed = Variable(form, "carried"), True
        return changed

    def _extrapolated(
        self,
        form: Form,
        old: Form,
        first: Form,
        values: tuple[Value, Value],
        trace: _Trace,
        may_converge: bool,
    ) -> Form:
        """Bound a growing size by trips times growth, or else by a limit that the run checks."""
        before, after = (Form.of(value).extents for value in values)
        carried_sizes = {size for value in trace.given for size in _own_sizes(value, trace.scope)}
        extents: list[Extent] = []
        columns = itertools.zip_longest(before, after, first.extents, fillvalue=0)
        for axis, (wide, was, (read, written, start)) in enumerate(
            zip(form.extents, old.extents, columns, strict=False)
        ):
            if not isinstance(was, Span) or not isinstance(wide, Span):
                extents.append(wide)
                continue
            lo, hi = 0 if wide.lo < was.lo else wide.lo, wide.hi
            if hi > was.hi:
                growth = _steady_growth(read, written, carried_sizes)
                if growth is not None and self._bounded:
                    hi = span_of(start).hi + te.upper(self._trips) * growth
                elif growth is not None or not may_converge:
                    hi = self._capacity(form.count is not None and axis == 0)
                    hi = max(hi, span_of(start).hi, was.lo + 1)
            extents.append(Span(lo, hi))
        return form.with_extents(extents)

    def _capacity(self, of_sequence: bool = False) -> int:
        limit = self._region.max_sequence if of_sequence else current_trace().max_size
        if limit is None:
            raise UnboundedSizeError(self._asked)
        return limit

    def write(self, trace: _Trace) -> tuple[list[Any], list[Tensor]]:
        region, step = self._region, trace.step
        going = as_expr(step.going, BOOL)
        counted = going is Const(True, BOOL)
        limit = min(te.upper(self._trips), _MOST_ITERATIONS)
        if step.rows and not (self._bounded and (counted or current_trace().max_size is None)):
            limit = min(limit, self._capacity())
        for variable, value in zip(self._variables, self._initial, strict=True):
            if variable:
                variable.declare(region)
                variable.write(region, value)
        stacks = [_Stack(region, row, limit, trace.scope) for row in step.rows]
        done = region.variable("done", 0)
        with region.inside(trace.scope):
            if limit < te.upper(self._trips):
                remedy = "; raise --max-size" * bool(stacks)
                message = f"it must run at most {limit} times{remedy}"
                bound = Bound.SIZE if stacks else None
                te.require(te.as_index(self._iteration) < limit, message, Status.CAPACITY, bound)
                region.flush()
            for stack, row in zip(stacks, step.rows, strict=True):
                stack.write(row, self._iteration)
            going = region.let("going", region.value(going))
            pairs = zip(self._variables, step.carried, strict=True)
            changes = [each for x, value in pairs if x for each in x.changes(region, value)]
            overwrite(region, changes, trace.mark)
            region.assign(done, self._iteration + 1)
            region.break_if(~going)
        if self._trips != 0:
            region.add(For(self._axis, tuple(trace.scope.statements)))
        count = self._trips
        if not counted or limit < te.upper(count):
            count = region.define("iterations", done, 0, limit)
        pairs = zip(self._variables, self._initial, strict=True)
        finals = [variable.read(region) if variable else value for variable, value in pairs]
        return finals, [stack.read(count) for stack in stacks]


class _Stack:
    """A scan output: one row per iteration. Later rows must have the first one's shape."""

    def __init__(self, region: Region, row: Tensor, limit: int, body: Scope) -> None:
        self._region = region
        extents = Form.of(row).outside_scope(body.start).extents
        self._slot = Slot(row.dtype, [limit, *extents], "stacked")
        self._slot.declare(region)

    def write(self, row: Tensor, iteration: Dim) -> None:
        region = self._region
        for axis, size in self._slot.sizes.items():
            message = f"{region.label}: what it stacks must have one shape in all iterations"
            same = te.equal(iteration, 0) | te.equal(size, row.shape[axis - 1])
            region.check(same, message, Status.SHAPE)
            region.assign(size, row.shape[axis - 1])
        if self._slot.memory.capacity:
            single = te.compute([1, *row.shape], lambda _, *i: row[i])
            region.write(self._slot.memory, single, [iteration, *[0] * row.rank])

    def read(self, count: Dim) -> Tensor:
        return self._slot.view([count, *self._slot.read(self._region).shape[1:]])


def _own_sizes(value: Value, body: Scope) -> list[Extent]:
    return [size for size in Form.of(value).extents if not is_older(size, body.start)]


def _steady_growth(read: Extent, written: Extent, carried_sizes: set[Extent]) -> int | None:
    """The most that a size grows in one iteration, if no carried size affects that."""
    if isinstance(read, Span) or isinstance(written, Span):
        return None
    growth = te.as_index(written - read)
    return growth.hi if growth.free.isdisjoint(carried_sizes) else None
