"""Grouping nests into kernels, working in place where possible, and scheduling each."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence

from tensorkiln import schedules
from tensorkiln.loops.buffers import Buffer
from tensorkiln.loops.statements import (
    Block,
    Kernel,
    Nest,
    Statement,
    map_expressions,
    statements,
    tensors_used,
)
from tensorkiln.program import Program
from tensorkiln.schedules import LONGEST_GROUP, Machine
from tensorkiln.schedules.constants import packed
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.expr import Load
from tensorkiln.te.traverse import loads, replace_loads


def form_kernels(program: Program, machine: Machine) -> Program:
    return dataclasses.replace(program, body=_Kernels(program.body, machine).visit(program.body))


def _count_uses(block: Sequence[Statement]) -> Counter[Tensor]:
    """How many statements touch each buffer."""
    touched = ({load.tensor for load in loads(*each.expressions)} for each in statements(block))
    return Counter(tensor for tensors in touched for tensor in tensors)


class _Kernels:
    def __init__(self, body: Block, machine: Machine) -> None:
        self._machine = machine
        self._uses = _count_uses(body)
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
                seen.update(_count_uses(group.nests if group else [statement]))
                group = group or schedules.alone(self._in_place(statement, seen), self._machine)
                statement = schedules.schedule(group, self._machine)
                position += len(group.nests) - 1
            elif isinstance(statement, Kernel):
                statement = schedules.plain(statement)
            else:
                statement = statement.with_expressions(packed).with_blocks(self.visit)
            if any(tensor in self._aliases for tensor in tensors_used([statement])):
                (statement,) = map_expressions([statement], self._renamed)
            result.append(statement)
            position += 1
        return tuple(result)

    def _private(self, nests: Sequence[Nest]) -> set[Tensor]:
        uses = _count_uses(nests)
        return {x for x in uses if uses[x] == self._uses[x] and type(x) is Buffer}

    def _in_place(self, nest: Nest, seen: Counter[Tensor]) -> Nest:
        """Let the result take over a buffer that dies here and is read just where it is written."""
        result = nest.target.tensor
        if type(result) is Buffer and seen[result] == 1 and result not in self._aliases:
            summed = {load.tensor for load in loads(*nest.reductions)}
            read = loads(nest.value)
            for source in dict.fromkeys(load.tensor for load in read):
                alike = type(source) is Buffer and source.dtype is result.dtype
                places = {load.args for load in read if load.tensor is source}
                dies = seen[source] == self._uses[source] and source not in summed
                if alike and dies and places == {nest.target.args} and source.size == result.size:
                    self._aliases[result] = self._aliases.get(source, source)
                    break
        return nest.with_expressions(self._renamed)

    def _renamed(self, expr: Expr) -> Expr:
        def rename(load: Load) -> Expr:
            return Load(self._aliases.get(load.tensor, load.tensor), load.args)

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
