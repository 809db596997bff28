"""Operations on float vectors that C has, but that a target's table does better."""

from __future__ import annotations

from tensorkiln.codegen.emit.c_types import short_name
from tensorkiln.codegen.emit.expansions import Expansion, raw
from tensorkiln.codegen.targets import Target
from tensorkiln.dtypes import BOOL, FLOAT32
from tensorkiln.te.expr import Apply


def selected(node: Apply, target: Target) -> tuple[Apply, Expansion] | None:
    """The instruction that stands for the node, and its meaning in plain C."""
    if node.lanes == 1 or node.args[0].dtype is not FLOAT32:
        return None

    def exists(op: str) -> bool:
        return f"{op}_{short_name(FLOAT32, node.lanes)}" in target.instructions

    if node.op in ("lt", "le", "eq") and exists(node.op):
        return node, lambda a, b: Apply(f"raw_{node.op}", (a, b), BOOL, a.lanes)
    if node.op in ("add", "sub", "mul") and exists(node.op):
        return node, lambda a, b: raw(node.op, a, b)
    if node.op in ("multiply_add", "accumulate") and exists("scalar_multiply_add"):
        scalar, vector = sorted(node.args[:2], key=lambda factor: factor.lanes)
        if scalar.lanes == 1:
            operands = (scalar, vector, node.args[2])
            by_scalar = Apply("scalar_multiply_add", operands, FLOAT32, node.lanes)
            return by_scalar, lambda a, b, c: a * b + c
    return None
