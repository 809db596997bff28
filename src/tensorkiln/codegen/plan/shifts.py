"""Rounding shifts as multiplications, for targets on which a multiplication rounds by itself."""

from __future__ import annotations

import dataclasses

from tensorkiln import te
from tensorkiln.codegen.targets import Target
from tensorkiln.dtypes import INT32
from tensorkiln.loops.program import Program
from tensorkiln.loops.statements import map_expressions
from tensorkiln.lower.integers.tables import Grid
from tensorkiln.te import Expr, fixed
from tensorkiln.te.expr import is_op
from tensorkiln.te.known import is_known
from tensorkiln.te.traverse import rewrite


def multiply_for_shifts(program: Program, target: Target) -> Program:
    if not target.shifts_by_multiplying:
        return program
    body = map_expressions(program.body, lambda expr: rewrite(expr, _as_rescale))
    return dataclasses.replace(program, body=body)


def _as_rescale(node: Expr) -> Expr | None:
    """x / 2^(n + 1) = x * 2^(31 - n) / 2^32, if that factor is an even int32."""
    if not is_op(node, "round_shift") or not is_known(node.args[1]):
        return None
    x, count, addend = node.args
    counts = Grid(count).values(count)
    if not ((counts >= 1) & (counts <= 30)).all():
        return None
    return fixed.rescale(
        rewrite(x, _as_rescale), te.const(1 << 30, INT32) >> (count - 1), addend >> 1
    )
