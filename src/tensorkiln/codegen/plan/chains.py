"""Bringing the stages of an attention together, whatever the model computes between them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tensorkiln.codegen.schedules import LONGEST_GROUP, Machine, attention
from tensorkiln.codegen.schedules.products import as_contraction
from tensorkiln.loops.program import Program
from tensorkiln.loops.statements import (
    Assign,
    Block,
    Break,
    Kernel,
    Nest,
    Statement,
    free_variables,
    statements,
    tensors_read,
    tensors_written,
)

# How many statements an attention may be spread over.
_WINDOW = 64


def gather_chains(program: Program, machine: Machine) -> Program:
    def visit(block: Block) -> Block:
        order = [each if isinstance(each, Kernel) else each.with_blocks(visit) for each in block]
        position = 0
        while position < len(order):
            chain, others = _chain(order[position : position + _WINDOW])
            if others and attention.recognize(chain, machine):
                order[position : position + len(chain) + len(others)] = [*others, *chain]
            else:
                position += 1
        return tuple(order)

    return dataclasses.replace(program, body=visit(program.body))


def _chain(window: Sequence[Statement]) -> tuple[list[Nest], list[Statement]]:
    """What depends on a leading product, up to the next one, and the rest, which can go first."""
    first = window[0]
    if not isinstance(first, Nest) or not as_contraction(first):
        return [], []
    chain, others = [first], list[Statement]()
    made, used = {first.target.tensor}, {first.target.tensor, *tensors_read([first])}
    for statement in window[1:]:
        read = tensors_read([statement])
        if made.isdisjoint(read):
            has_effects = any(_affects(x, chain) for x in _outside_kernels(statement))
            if has_effects or not used.isdisjoint(tensors_written([statement])):
                break
            others.append(statement)
        elif isinstance(statement, Nest) and len(chain) < LONGEST_GROUP:
            chain.append(statement)
            if as_contraction(statement):
                return chain, others
            made.add(statement.target.tensor)
            used.update([statement.target.tensor, *read])
        else:
            break
    return [], []


def _affects(statement: Statement, chain: Sequence[Nest]) -> bool:
    if isinstance(statement, Assign):
        return statement.variable in free_variables(chain)
    return isinstance(statement, Break)


def _outside_kernels(statement: Statement) -> list[Statement]:
    return [] if isinstance(statement, Kernel) else list(statements([statement]))
