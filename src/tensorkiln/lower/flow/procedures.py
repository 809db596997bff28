"""Placing an operator's own statements in the program."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING

from tensorkiln.loops.builder import Procedure, Result
from tensorkiln.loops.statements import (
    Assign,
    Block,
    For,
    Kernel,
    Nest,
    Schedule,
    Statement,
    free_variables,
    statements,
    tensors_read,
)
from tensorkiln.te import Size, Tensor
from tensorkiln.te.tensor import Assembly, Compute
from tensorkiln.te.traverse import loads

if TYPE_CHECKING:
    from tensorkiln.lower.flow.region import Region

_AS_WRITTEN = Schedule("procedure")


def splice(region: Region, procedure: Procedure, nodes: tuple[str, ...]) -> None:
    """A procedure is one kernel, unless it holds nests, which the planner must schedule."""

    def spliced(block: Block) -> Block:
        with region.nested_block() as written:
            for statement in block:
                write(statement)
        return tuple(written)

    def write(statement: Statement) -> None:
        if statement.blocks and _holds_nests([statement]):
            region.realize(load.tensor for load in loads(*statement.expressions))
            region.add(statement.with_blocks(spliced))
            return
        region.realize(tensors_read([statement]))
        if isinstance(statement, Nest):
            statement = dataclasses.replace(statement, nodes=nodes)
        region.add(Kernel((statement,), _AS_WRITTEN, nodes) if _is_closed(statement) else statement)

    if _holds_nests(procedure.block):
        region.realize(_invariants(procedure))
        for statement in procedure.block:
            write(statement)
    else:
        region.realize(tensors_read(procedure.block))
        region.add(Kernel(procedure.block, _AS_WRITTEN, nodes))


def _holds_nests(block: Iterable[Statement]) -> bool:
    return any(isinstance(statement, Nest) for statement in statements(block))


def _is_closed(statement: Statement) -> bool:
    """Whether it is a loop that changes no variable from outside, and so can be a function."""
    assigned = {each.variable for each in statements([statement]) if isinstance(each, Assign)}
    return isinstance(statement, For) and assigned.isdisjoint(free_variables([statement]))


def _invariants(procedure: Procedure) -> list[Tensor]:
    """The tensors that the procedure reads, directly or not, and that do not depend on it."""
    found: list[Tensor] = []

    @functools.cache
    def varies(tensor: Tensor) -> bool:
        parts: list[Tensor] = []
        own = isinstance(tensor, Result) and tensor.procedure is procedure
        if isinstance(tensor, Compute):
            parts = [load.tensor for load in loads(tensor.body)]
            own = not all(isinstance(each, Size) for each in tensor.body.free - set(tensor.axes))
        elif isinstance(tensor, Assembly):
            parts = [piece for _, piece in tensor.pieces]
        varying = [part for part in parts if varies(part)]
        if not own and not varying:
            found.append(tensor)
        return own or bool(varying)

    for tensor in tensors_read(procedure.block):
        varies(tensor)
    return found
