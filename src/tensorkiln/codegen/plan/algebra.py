"""Folding constant scales and shifts, batch normalisation among them, into a sum of products."""

from __future__ import annotations

import dataclasses
from collections import Counter

import numpy as np

from tensorkiln.codegen.schedules.constants import is_constant, is_worth_a_table
from tensorkiln.codegen.schedules.products import as_contraction
from tensorkiln.dtypes import FLOAT32
from tensorkiln.loops.program import Program
from tensorkiln.loops.statements import Block, Nest, Statement
from tensorkiln.te import Expr
from tensorkiln.te.expr import Apply, Const, Reduce, is_op
from tensorkiln.te.interpret import tabulate
from tensorkiln.te.scalar import binary
from tensorkiln.te.traverse import replace, rewrite, walk


def fold_into_sums(program: Program, exact: bool) -> Program:
    def visit(block: Block) -> Block:
        return tuple(fold(statement) for statement in block)

    def fold(statement: Statement) -> Statement:
        return (
            _fold(statement, exact) if isinstance(statement, Nest) else statement.with_blocks(visit)
        )

    return dataclasses.replace(program, body=visit(program.body))


def _is_continuous(value: Expr) -> bool:
    return not any(
        is_op(node, "cast", "encode", "rint", "floor", "ceil", "eq") for node in walk(value)
    )


def _by_reciprocal(node: Expr) -> Expr | None:
    """A multiplication is several times as fast as a division, and within a rounding of it."""
    if is_op(node, "div") and node.dtype is FLOAT32 and isinstance(divisor := node.args[1], Const):
        ordinary = 2.0**-64 < abs(divisor.value) < 2.0**64
        return rewrite(node.args[0], _by_reciprocal) * (1 / divisor) if ordinary else None
    return None


def _fold(nest: Nest, exact: bool) -> Nest:
    # Elsewhere a quotient may be on its way to a rounding, where the last bit matters.
    if not exact and as_contraction(nest) and _is_continuous(nest.value):
        nest = dataclasses.replace(nest, value=rewrite(nest.value, _by_reciprocal))
    while product := as_contraction(nest):
        total = product.sum
        uses = Counter(arg for node in walk(nest.value) for arg in node.args)
        user = next((node for node in walk(nest.value) if total in node.args), None)
        if uses[total] != 1 or not isinstance(user, Apply) or len(user.args) != 2:
            break
        first = user.args[0] is total
        other = user.args[1] if first else user.args[0]
        if not (isinstance(other, Const) or is_worth_a_table(other, nest.axes)):
            break
        folded = None
        if user.op == "add" or (user.op == "sub" and first):
            folded = total.rebuild([total.body, binary(user.op, total.initial, other)])
        elif (
            total.dtype is FLOAT32
            and not exact
            and (user.op == "mul" or (user.op == "div" and first))
        ):
            folded = _scaled(total, other if user.op == "mul" else 1 / other, nest)
        if folded is None:
            break
        nest = dataclasses.replace(nest, value=replace(nest.value, {user: folded}))
    return nest


def _scaled(total: Reduce, scale: Expr, nest: Nest) -> Expr | None:
    """(b + sum(x * w)) * s = b * s + sum(x * (w * s)), if s varies only where w does."""
    x, w = sorted(total.body.args, key=is_constant)
    if not is_constant(w) or not scale.free <= w.free:
        return None
    if not np.isfinite(tabulate(scale, [axis for axis in nest.axes if axis in scale.free])).all():
        return None
    zero = total.initial is Const(0.0, total.dtype)
    return total.rebuild([x * (w * scale), total.initial if zero else total.initial * scale])
