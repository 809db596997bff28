"""A rounding shift in the form that the target does best."""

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
    if not (target.shifts_by_multiplying or target.scales_down):
        return program
    spell = _as_rescale if target.shifts_by_multiplying else _with_its_product

    def visit(node: Expr) -> Expr | None:
        if not is_op(node, "round_shift") or not all(map(is_known, node.args[1:])):
            return None
        return spell(rewrite(node.args[0], visit), *node.args[1:])

    body = map_expressions(program.body, lambda expr: rewrite(expr, visit))
    return dataclasses.replace(program, body=body)


def _as_rescale(x: Expr, count: Expr, addend: Expr) -> Expr | None:
    """x / 2^(n + 1) = x * 2^(31 - n) / 2^32, if that factor is an even int32."""
    if not _lies_in(count, 1, 30):
        return None
    return fixed.rescale(x, te.const(1 << 30, INT32) >> (count - 1), addend >> 1)


def _with_its_product(x: Expr, count: Expr, addend: Expr) -> Expr | None:
    """With h = rescale(s, 2m - 2^32, s), h >> 1 is the upper half of s * m + 2^30."""
    if not is_op(x, "rescale") or x.args[2] is not x.args[0] or not _lies_in(count, 1, 30):
        return None
    total, doubled, _ = x.args
    if not _lies_in(doubled, -(2**31), -1):
        return None
    # The zero point joins the sum, unless it could overflow there.
    fits = _lies_in(addend, -255, 257) and _lies_in(count, 1, 22)
    inner, outer = (addend, 0) if fits else (te.const(1, INT32), addend >> 1)
    return fixed.scale_down(total, doubled >> 1 & 2**31 - 1, inner << count - 1, count) + outer


def _lies_in(expr: Expr, lowest: int, highest: int) -> bool:
    if not is_known(expr):
        return False
    values = Grid(expr).values(expr)
    return bool(((values >= lowest) & (values <= highest)).all())
