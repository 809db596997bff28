"""Which tensors of a whole model depend on time, and their formulas without the views between."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from tensorkiln import te
from tensorkiln.dtypes import INT64
from tensorkiln.loops import statements as ir
from tensorkiln.loops.builder import Result
from tensorkiln.loops.program import Program
from tensorkiln.lower.ops.cumulative import Accumulation
from tensorkiln.lower.ops.recurrence import Recurrence
from tensorkiln.lower.streaming.positions import NotStreamableError, Rhythm, is_position, sweep
from tensorkiln.te import Axis, Dim, Expr, Shape, Size, Tensor
from tensorkiln.te.checks import is_size
from tensorkiln.te.expr import Load, Reduce, Var, serial_numbers
from tensorkiln.te.tensor import Assembly, Compute, Constant
from tensorkiln.te.traverse import find, loads, replace_loads, substitute

WHOLE_SIGNAL = "it needs the whole signal"


@dataclass(frozen=True)
class Length:
    """The length of a whole signal: `multiple * count + remainder`."""

    count: Size
    multiple: int = 1
    remainder: int = 0

    @property
    def speed(self) -> dict[Var, Fraction]:
        return {self.count: Fraction(1, self.multiple)}

    def size_at(self, size: Dim, steps: int) -> int:
        return int(sweep(te.as_index(size), {self.count: steps // self.multiple})[0, 0])


class Dependence:
    """What the length of the signals decides, and what their samples do."""

    def __init__(self, program: Program, length: Size, nodes: Mapping[str, str]) -> None:
        """`nodes` gives the name of the node that has a label."""
        self.length, self._nodes = length, nodes
        self.inputs = [port.tensor for port in program.inputs if length in port.shape]
        self.on_samples = _affected(program.body, self.inputs)
        self._on_length = _affected(program.body, [length, *self.inputs])
        self.labels = {
            tensor: each.nodes[0]
            for each in ir.statements(program.body)
            if isinstance(each, ir.Nest | ir.Kernel) and each.nodes
            for tensor in ir.tensors_written([each])
        }
        self._newest = next(serial_numbers)

    def varies(self, tensor: Tensor) -> bool:
        return tensor in self._on_length or self.is_new(tensor)

    def is_new(self, tensor: Tensor) -> bool:
        """Whether streaming made it, in place of a tensor that depends on the samples."""
        return tensor.serial > self._newest

    def is_timeless(self, statement: ir.Statement) -> bool:
        return self._on_length.isdisjoint(_used_by(statement))

    @contextmanager
    def blaming(self, label: str) -> Iterator[None]:
        """The first to be blamed is the nearest to the cause."""
        try:
            yield
        except NotStreamableError as error:
            if label and error.node is None:
                error.locate(label, self._nodes.get(label))
            raise


def _affected(body: ir.Block, seeds: Iterable[object]) -> set[object]:
    """The seeds, and all tensors and variables that are made from them."""
    found = set(seeds)
    for statement in body:
        if not found.isdisjoint(_used_by(statement)):
            found.update(ir.tensors_written([statement]))
            inner = ir.statements([statement])
            found.update(x.variable for x in inner if isinstance(x, ir.Let | ir.Assign))
    return found


def _used_by(statement: ir.Statement) -> set[object]:
    tensors = ir.tensors_used([statement])
    sizes = (te.as_index(size) for tensor in tensors for size in tensor.shape)
    return {*tensors, *ir.free_variables([statement]), *(x for size in sizes for x in size.free)}


class Signals:
    """A signal is a tensor that has a time axis and is worth storing."""

    def __init__(self, dependence: Dependence, length: Length) -> None:
        self.dependence, self.length = dependence, length
        self._steps = length.multiple * length.count + length.remainder
        self.rate = functools.cache(self._rate)
        self._expanded = functools.cache(self._expand)

    def _sized(self, expr: Expr) -> Expr:
        old = self.dependence.length
        return expr if self._steps is old else substitute(expr, {old: self._steps})

    def shape(self, tensor: Tensor) -> Shape:
        return tuple(te.as_dim(self._sized(te.as_index(size))) for size in tensor.shape)

    def _rate(self, size: Dim) -> Fraction:
        """How much a size grows with each step of the input."""
        if isinstance(size, int):
            return Fraction(0)
        if size.free != {self.length.count} or not is_position(size):
            raise NotStreamableError("a size does not follow the signal's length in even steps")
        first, last = Rhythm.of([size], self.length.speed).samples
        growth = self.length.size_at(size, last) - self.length.size_at(size, first)
        return Fraction(growth, last - first)

    def time_axes(self, tensor: Tensor) -> list[int]:
        return [axis for axis, size in enumerate(self.shape(tensor)) if self.rate(size)]

    def axes(self, tensor: Tensor, time: Axis) -> tuple[Axis, ...]:
        """New axes for its dimensions, and `time` for the one that grows."""
        shape = self.shape(tensor)
        if any(not isinstance(size, int) and size != time.extent for size in shape):
            raise NotStreamableError("more than one of its sizes depends on the signal's length")
        return tuple(Axis("i", size) if isinstance(size, int) else time for size in shape)

    def reduces_over_time(self, expr: Expr) -> list[Reduce]:
        return [each for each in find(Reduce, expr) if isinstance(each.count, Expr)]

    def expanded(self, expr: Expr, kept: frozenset[Tensor] = frozenset()) -> Expr:
        """The same value, reading only signals, timeless tensors and those in `kept`."""
        return replace_loads(
            self._sized(expr), lambda x: None if x.tensor in kept else self._expanded(x)
        )

    def _expand(self, load: Load) -> Expr | None:
        tensor = load.tensor
        if isinstance(tensor, Constant) and tensor.dtype is INT64:
            return _progression(tensor, load.args)
        if not self.dependence.varies(tensor) or tensor in self.dependence.inputs:
            return None
        with self.dependence.blaming(self.dependence.labels.get(tensor, "")):
            formula = self._formula(tensor, load.args)
        return None if formula is None else self.expanded(formula)

    def _formula(self, tensor: Tensor, position: tuple[Expr, ...]) -> Expr | None:
        """None for a signal."""
        if isinstance(tensor, Result) and isinstance(tensor.procedure, Accumulation):
            history, labels = tensor.procedure.as_recurrence, self.dependence.labels
            labels |= dict.fromkeys(_parts(history), labels.get(tensor, ""))
            return history[position]
        if not isinstance(tensor, Compute | Assembly):
            raise NotStreamableError("it is not computed by a formula for each step")
        if recurrence_of(tensor):
            if not self.time_axes(tensor):
                raise NotStreamableError(f"{WHOLE_SIGNAL} for its last state")
            return None
        formula = tensor.at(position)
        is_view = isinstance(tensor, Compute) and isinstance(tensor.body, Load)
        has_samples = tensor in self.dependence.on_samples or self.dependence.is_new(tensor)
        if (is_view or not has_samples) and not formula.reduces:
            return formula
        if self.time_axes(tensor):
            return None
        if self.reduces_over_time(formula):
            raise NotStreamableError(WHOLE_SIGNAL)
        return formula

    def origin(self, result: Tensor) -> Tensor:
        """What to blame for a copy of a tensor: that, or the first before it to have lost time."""
        (tensor, *_) = *_parts(result), result
        while isinstance(tensor.size, int):
            lost = (
                x for x in _parts(tensor) if self.dependence.varies(x) and isinstance(x.size, int)
            )
            if (earlier := next(lost, None)) is None:
                break
            tensor = earlier
        return tensor


def _progression(table: Constant, position: Sequence[Expr]) -> Expr | None:
    """An element as a formula, if they rise evenly, as the offsets within a frame do."""
    steps = [np.unique(np.diff(table.array, axis=axis)) for axis in range(table.rank)]
    if (
        not table.array.size
        or any(len(x) > 1 for x in steps)
        or not all(map(is_position, position))
    ):
        return None
    terms = (i * int(step.sum()) for i, step in zip(position, steps, strict=True))
    element = te.as_index(int(table.array.flat[0]) + sum(terms))
    return te.cast(element, INT64) if is_size(element) else None


def _parts(tensor: Tensor) -> list[Tensor]:
    if isinstance(tensor, Assembly):
        return [piece for _, piece in tensor.pieces]
    return [load.tensor for load in loads(tensor.body)] if isinstance(tensor, Compute) else []


def recurrence_of(tensor: Tensor) -> Recurrence | None:
    """The recurrence that has this among its results."""
    if isinstance(tensor, Compute) and isinstance(read := tensor.body, Load):
        loop = read.tensor.procedure if isinstance(read.tensor, Result) else None
        if isinstance(loop, Recurrence) and tensor in loop.results:
            return loop
    return None
