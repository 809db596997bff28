"""Folding constant scales and shifts, batch normalisation among them, into a sum of products."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence

import numpy as np

from tensorkiln.codegen.plan.tying import lookup_tables
from tensorkiln.codegen.schedules.constants import is_constant, is_worth_a_table
from tensorkiln.codegen.schedules.products import as_contraction
from tensorkiln.dtypes import FLOAT32
from tensorkiln.loops.program import Program
from tensorkiln.loops.statements import Block, Exposure, Nest, statements
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.expr import Apply, Const, Reduce, is_op
from tensorkiln.te.interpret import tabulate
from tensorkiln.te.scalar import binary
from tensorkiln.te.tensor import Constant
from tensorkiln.te.traverse import loads, replace, rewrite, walk

_LEAST_SCALE = 2.0**-40


def fold_into_sums(program: Program, exact: bool) -> Program:
    readers = Counter(x for each in statements(program.body) for x in _constants(each.expressions))
    transposed = {table.shape[::-1] for table in lookup_tables(program)}
    # Scaling a weight that has another reader, maybe of a transposed copy, would store it twice.
    shared = {x for x in readers if x.rank > 1 and (readers[x] > 1 or x.shape in transposed)}

    def visit(block: Block) -> Block:
        return tuple(
            _fold(each, exact, shared) if isinstance(each, Nest) else each.with_blocks(visit)
            for each in block
        )

    return dataclasses.replace(program, body=visit(program.body))


def _constants(roots: Sequence[Expr]) -> set[Tensor]:
    return {load.tensor for load in loads(*roots) if isinstance(load.tensor, Constant)}


def _by_reciprocal(node: Expr) -> Expr | None:
    """A multiplication is several times as fast as a division, and within a rounding of it."""
    if is_op(node, "div") and node.dtype is FLOAT32 and isinstance(divisor := node.args[1], Const):
        ordinary = 2.0**-64 < abs(divisor.value) < 2.0**64
        return rewrite(node.args[0], _by_reciprocal) * (1 / divisor) if ordinary else None
    return None


def _fold(nest: Nest, exact: bool, shared: set[Tensor]) -> Nest:
    may_scale = not exact and not nest.exposure
    if may_scale and as_contraction(nest):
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
        is_scale = total.dtype is FLOAT32 and (user.op == "mul" or (user.op == "div" and first))
        if user.op == "add" or (user.op == "sub" and first):
            if total.dtype is not FLOAT32 or nest.exposure is not Exposure.DIRECT:
                folded = total.rebuild([total.body, binary(user.op, total.initial, other)])
        elif may_scale and is_scale and shared.isdisjoint(_constants([total.body])):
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
    # An extreme scale could take the weights out of range, where the result is not.
    sizes = np.abs(tabulate(scale, [axis for axis in nest.axes if axis in scale.free]))
    if not np.all((sizes == 0) | ((sizes > _LEAST_SCALE) & (sizes < 1 / _LEAST_SCALE))):
        return None
    zero = total.initial is Const(0.0, total.dtype)
    return total.rebuild([x * (w * scale), total.initial if zero else total.initial * scale])
