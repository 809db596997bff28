"""Grouping nests into kernels, working in place where possible, and scheduling each."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence

from tensorkiln.codegen import schedules
from tensorkiln.codegen.schedules import LONGEST_GROUP, Machine
from tensorkiln.codegen.schedules.constants import packed
from tensorkiln.loops.buffers import Buffer
from tensorkiln.loops.program import Program
from tensorkiln.loops.statements import (
    Block,
    For,
    Kernel,
    Nest,
    Statement,
    map_expressions,
    statements,
)
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.expr import Load
from tensorkiln.te.traverse import loads, replace_loads


def form_kernels(program: Program, machine: Machine) -> Program:
    kernels = _Kernels(program.body, machine)
    body, alias = kernels.visit(program.body), kernels.alias
    overlaps = {(alias(low), alias(high)): gap for (low, high), gap in program.overlaps.items()}
    return dataclasses.replace(program, body=body, overlaps=overlaps)


def replaceable(nest: Nest) -> list[Tensor]:
    """The buffers that the result can take over, since they are read just where it is written."""
    result, read = nest.target.tensor, loads(nest.value)
    summed = {load.tensor for load in loads(*nest.reductions)}
    return [
        source
        for source in dict.fromkeys(load.tensor for load in read)
        if type(source) is type(result) is Buffer
        and (source.dtype, source.size) == (result.dtype, result.size)
        and {load.args for load in read if load.tensor is source} == {nest.target.args}
        and source not in summed
    ]


def count_uses(block: Sequence[Statement]) -> Counter[Tensor]:
    """How many statements touch each buffer."""
    touched = ({load.tensor for load in loads(*each.expressions)} for each in statements(block))
    return Counter(tensor for tensors in touched for tensor in tensors)


class _Kernels:
    def __init__(self, body: Block, machine: Machine) -> None:
        self._machine = machine
        self._known = schedules.Kernels()
        self._uses = count_uses(body)
        self._aliases: dict[Tensor, Tensor] = {}

    def visit(self, block: Block) -> Block:
        result: list[Statement] = []
        # Counted in this block alone, so that nothing that a loop reads again seems finished.
        seen: Counter[Tensor] = Counter()
        position = 0
        while position < len(block):
            statement = block[position]
            if isinstance(statement, Nest):
                nests = _nests_from(block, position)
                group = schedules.leading_group(nests, self._private, self._machine)
                seen.update(count_uses(group.nests if group else [statement]))
                group = group or schedules.alone(self._in_place(statement, seen))
                call = schedules.schedule(group, self._machine, self._known)
                buffers = {formal: self.alias(actual) for formal, actual in call.buffers.items()}
                statement = dataclasses.replace(call, buffers=buffers)
                position += len(group.nests) - 1
            elif isinstance(statement, Kernel):
                body = map_expressions(statement.body, self._renamed)
                statement = schedules.plain(dataclasses.replace(statement, body=body))
            else:
                if isinstance(statement, For) and self._machine.frugal:
                    seen.update(count_uses([statement]))
                statement = statement.with_expressions(lambda expr: self._renamed(packed(expr)))
                statement = statement.with_blocks(self.visit)
            result.append(statement)
            position += 1
        return tuple(result)

    def alias(self, tensor: Tensor) -> Tensor:
        return self._aliases.get(tensor, tensor)

    def _private(self, nests: Sequence[Nest]) -> set[Tensor]:
        uses = count_uses(nests)
        return {x for x in uses if uses[x] == self._uses[x] and type(x) is Buffer}

    def _in_place(self, nest: Nest, seen: Counter[Tensor]) -> Nest:
        """Let the result take over a buffer that dies here."""
        result = nest.target.tensor
        if seen[result] == 1 and result not in self._aliases:
            dying = (source for source in replaceable(nest) if seen[source] == self._uses[source])
            if (source := next(dying, None)) is not None:
                self._aliases[result] = self.alias(source)
        return nest.with_expressions(self._renamed)

    def _renamed(self, expr: Expr) -> Expr:
        def rename(load: Load) -> Expr:
            return Load(self.alias(load.tensor), load.args)

        return replace_loads(expr, rename)


def _nests_from(block: Block, position: int) -> list[Nest]:
    """The nests from here on that may be interleaved: none overwrites what an earlier one reads."""
    nests: list[Nest] = []
    read: set[Tensor] = set()
    for statement in block[position : position + LONGEST_GROUP]:
        if not isinstance(statement, Nest) or statement.target.tensor in read:
            break
        nests.append(statement)
        read.update(load.tensor for load in loads(statement.value))
    return nests
