"""Addressing by pointers that walk through a kernel's loops, as in hand-written assembly.

Left to itself, gcc keeps a pointer for each level of loops, adds to it before every load that is
out of an immediate offset's reach, and hoists more loads than a small core has registers for. A
cursor is one pointer for all levels. It moves only when it must, and gcc cannot see its value.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from tensorkiln.codegen.targets.description import Reach
from tensorkiln.loops.buffers import Scratch, Weights
from tensorkiln.loops.statements import (
    Assign,
    Block,
    Break,
    For,
    Let,
    Statement,
    Store,
    element_of,
    statements,
    tensors_written,
    variables_defined,
)
from tensorkiln.te import Expr, Tensor, as_index, index
from tensorkiln.te.expr import Load, Var, is_op
from tensorkiln.te.traverse import replace, substitute, walk

_WORD = 4


class Cursor(Tensor):
    """A pointer into `buffer`. Its indices may be negative."""

    def __init__(self, buffer: Tensor, writes: bool, is_aligned: bool) -> None:
        super().__init__(buffer.shape, buffer.dtype, buffer.name)
        self.buffer, self.writes = buffer, writes
        # Whether it always points to the start of a word.
        self.is_aligned = is_aligned


@dataclass(frozen=True, eq=False)
class Point(Statement):
    cursor: Cursor
    offset: Expr


@dataclass(frozen=True, eq=False)
class Move(Statement):
    cursor: Cursor
    distance: Expr


@dataclass(frozen=True)
class _Walk:
    """Where a cursor must be before some statements, and where they leave it."""

    cursor: Cursor
    start: Expr
    end: Expr


@dataclass
class _Window:
    """Accesses that one position of a cursor reaches, each with the number of its statement."""

    reach: range
    accesses: list[tuple[int, Load]] = field(default_factory=list)

    @property
    def offsets(self) -> list[int]:
        return [_constant(load) for _, load in self.accesses]

    def admits(self, load: Load) -> bool:
        offsets = [*self.offsets, _constant(load)]
        return max(offsets) - min(offsets) < len(self.reach)

    @property
    def position(self) -> int:
        """At its first element if that reaches the rest, since short offsets have short codes."""
        lowest, highest = min(self.offsets), max(self.offsets)
        beyond = max(highest - lowest - self.reach[-1], 0)
        return lowest + -(-beyond // _WORD) * _WORD


def is_at_a_word(element: Expr) -> bool:
    if not isinstance(element, Load) or not isinstance(element.tensor, Cursor):
        return False
    return element.tensor.is_aligned and _constant(element) * element.dtype.size % _WORD == 0


def with_cursors(block: Block, reach: Reach) -> Block:
    changing = {each.variable for each in statements(block) if isinstance(each, Assign)}
    addressing = _Addressing(reach, changing, set(tensors_written(block)))
    parts = (addressing.block((each,))[0] if _gains(each) else (each,) for each in block)
    return tuple(statement for part in parts for statement in part)


def _gains(statement: Statement) -> bool:
    """gcc does better by itself with copies, with fills, and with sums of floats."""
    sums = (each.variable for each in statements([statement]) if isinstance(each, Assign))
    return any(not total.dtype.is_float for total in sums)


@dataclass(frozen=True)
class _Addressing:
    reach: Reach
    changing: set[Var]
    written: set[Tensor]

    def block(self, block: Block, loop: For | None = None) -> tuple[Block, list[_Walk]]:
        """The block with cursors, and those that `loop`, whose body it is, takes from outside."""
        changed, before = list(block), defaultdict[int, list[Statement]](list)
        walks: list[tuple[int, _Walk]] = []
        for number, statement in enumerate(block):
            if isinstance(statement, For):
                body, inner = self.block(statement.body, statement)
                changed[number] = dataclasses.replace(statement, body=body)
                walks += [(number, each) for each in inner]
            else:
                changed[number] = statement.with_blocks(lambda x: self.block(x)[0])
        for base, windows in self._streams(block) if loop else ():
            cursor = self._cursor(base, windows)
            for previous, window in zip([windows[0], *windows], windows, strict=False):
                if distance := window.position - previous.position:
                    before[window.accesses[0][0]].append(Move(cursor, as_index(distance)))
                for number, load in window.accesses:
                    near = Load(cursor, [as_index(_constant(load) - window.position)])
                    changed[number] = _replaced(changed[number], load, near)
            ends = (base.args[0] + windows[n].position for n in (0, -1))
            walks.append((windows[0].accesses[0][0], _Walk(cursor, *ends)))

        local = {variable for statement in block for variable in variables_defined(statement)}
        carried, moves = [], []
        for number, each in walks:
            if loop and (found := _through(loop, each, local)):
                carried.append(found[0])
                moves += found[1]
            else:
                before[number].append(Point(each.cursor, each.start))
        placed = (x for number, last in enumerate(changed) for x in (*before[number], last))
        return (*placed, *moves), carried

    def _streams(self, block: Block) -> Iterator[tuple[Load, list[_Window]]]:
        """For each cursor, what its accesses have in common, and its windows in order."""
        by_base = defaultdict[Load, list[tuple[int, Load, range]]](list)
        for number, statement in enumerate(block):
            nodes = (
                walk(*statement.expressions) if isinstance(statement, Let | Assign | Store) else []
            )
            vectors = {element_of(node) for node in nodes if is_op(node, "load")}
            for load in (node for node in nodes if isinstance(node, Load)):
                offset = load.args[0]
                is_plain = not offset.reads_memory and offset.free.isdisjoint(self.changing)
                if is_plain and not load.dtype.is_string:
                    reach = self.reach.vectors if load in vectors else self.reach.scalars
                    by_base[Load(load.tensor, [offset - _constant(load)])].append(
                        (number, load, reach)
                    )
        for base, accesses in by_base.items():
            shortest = min((reach for *_, reach in accesses), key=len)
            windows: list[_Window] = []
            for number, load, _ in accesses:
                if (window := next((x for x in reversed(windows) if x.admits(load)), None)) is None:
                    windows.append(window := _Window(shortest))
                window.accesses.append((number, load))
            yield from ((base, turns) for turns in _in_turns(windows))

    def _cursor(self, base: Load, windows: list[_Window]) -> Cursor:
        """Only weights and scratch memory are sure to start at a word."""
        steps = [*index.terms(base.args[0]).values(), *(window.position for window in windows)]
        in_words = math.gcd(*steps) * base.dtype.size % _WORD == 0
        is_aligned = in_words and isinstance(base.tensor, Weights | Scratch)
        return Cursor(base.tensor, base.tensor in self.written, is_aligned)


def _in_turns(windows: list[_Window]) -> list[list[_Window]]:
    """Windows that are in use at the same time need a cursor each."""
    cursors: list[list[_Window]] = []
    for window in windows:
        free = (x for x in cursors if x[-1].accesses[-1][0] < window.accesses[0][0])
        if (turns := next(free, None)) is None:
            cursors.append(turns := [])
        turns.append(window)
    return cursors


def _through(loop: For, inner: _Walk, local: set[Var]) -> tuple[_Walk, list[Move]] | None:
    """The walk of the whole loop, if a move at the end of each pass leads to the next."""
    axis, stride = loop.axis, index.stride(inner.start, loop.axis)
    if not isinstance(stride, int) or not local.isdisjoint(inner.start.free | inner.end.free):
        return None
    if any(isinstance(each, Break) for each in statements(loop.body)):
        return None
    start = substitute(inner.start, {axis: 0})
    if axis.extent == 1:
        return _Walk(inner.cursor, start, substitute(inner.end, {axis: 0})), []
    if as_index(axis.extent).lo < 0 or axis in (inner.start - inner.end).free:
        return None
    move = Move(inner.cursor, as_index(inner.start + stride - inner.end))
    return _Walk(inner.cursor, start, start + stride * axis.extent), [move]


def _constant(load: Load) -> int:
    return index.terms(load.args[0]).get((), 0)


def _replaced(statement: Statement, old: Load, new: Load) -> Statement:
    return statement.with_expressions(lambda expr: replace(expr, {old: new}))
