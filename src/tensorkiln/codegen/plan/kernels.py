"""Grouping nests into kernels, working in place where possible, and scheduling each."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable, Sequence

from tensorkiln.codegen import schedules
from tensorkiln.codegen.schedules import LONGEST_GROUP, Group, Machine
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
    tensors_read,
    tensors_written,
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
        if _could_share(source, result)
        and {load.args for load in read if load.tensor is source} == {nest.target.args}
        and source not in summed
    ]


def _replaceable_by(group: Group) -> list[Tensor]:
    """The buffers of which a group is done with each row before it writes that of its result."""
    last = group.nests[-1]
    result, late, written = last.target.tensor, tensors_read([last]), tensors_written(group.nests)
    return [
        source
        for source in tensors_read(group.nests)
        if _could_share(source, result)
        and source not in written
        and (source not in late or source in replaceable(last))
        and group.stays_in_rows(source)
    ]


def _could_share(a: Tensor, b: Tensor) -> bool:
    return type(a) is type(b) is Buffer and (a.dtype, a.size) == (b.dtype, b.size)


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
                if group and self._take_over(group.nests[-1], _replaceable_by(group), seen):
                    group = dataclasses.replace(group, nests=[*map(self._aliased, group.nests)])
                if not group:
                    self._take_over(statement, replaceable(statement), seen)
                    group = schedules.alone(self._aliased(statement))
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

    def _take_over(self, nest: Nest, sources: Iterable[Tensor], seen: Counter[Tensor]) -> bool:
        """Let the result have the buffer of a source that dies here, if one does."""
        result = nest.target.tensor
        source = next((x for x in sources if seen[x] == self._uses[x]), None)
        if source is None or seen[result] > 1 or result in self._aliases:
            return False
        self._aliases[result] = self.alias(source)
        return True

    def _aliased(self, nest: Nest) -> Nest:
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
