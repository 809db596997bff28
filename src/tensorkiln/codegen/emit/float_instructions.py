"""Operations on float vectors that C has, but that a target's table does better."""

from __future__ import annotations

from tensorkiln.codegen.emit.expansions import Expansion
from tensorkiln.codegen.targets import Target
from tensorkiln.dtypes import BOOL, FLOAT32
from tensorkiln.te.expr import Apply, Expr, is_op


def _in_plain_c(op: str) -> Expansion:
    return lambda a, b: Apply(f"raw_{op}", (a, b), BOOL, a.lanes)


def selected(node: Apply, target: Target) -> tuple[Apply, Expansion] | None:
    """The row's operation that stands for the node, and what it means where the row is no use."""
    if node.lanes == 1 or node.lanes != target.lanes or node.args[0].dtype is not FLOAT32:
        return None
    if node.op in ("lt", "le", "eq") and node.op in target.instructions:
        return node, _in_plain_c(node.op)
    if node.op == "add" and "multiply_add" in target.instructions:
        for product, addend in (node.args, node.args[::-1]):
            if is_op(product, "mul") and product.lanes > 1:
                a, b = sorted(product.args, key=lambda factor: factor.lanes)
                op = "scalar_multiply_add" if a.lanes == 1 else "multiply_add"
                return Apply(op, (a, b, addend), FLOAT32, node.lanes), _multiply_add
    return None


def _multiply_add(a: Expr, b: Expr, c: Expr) -> Expr:
    return Apply("raw_add", (a * b, c), FLOAT32, c.lanes)
