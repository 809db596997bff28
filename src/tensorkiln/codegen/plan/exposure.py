"""Finding the values whose last bits a later operation would show.

`floor(41 * (1 / 41))` is 0, and the logarithm of a flushed denormal is -inf. Ahead of such an
operation no scale is folded and no denormal flushed, and directly ahead of it Winograd is not used.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict

from tensorkiln.codegen.plan.fusion import constant_tensors
from tensorkiln.loops.program import Program
from tensorkiln.loops.statements import (
    Assign,
    Block,
    Exposure,
    Let,
    Nest,
    Statement,
    Store,
    element_of,
    statements,
)
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.expr import Apply, Const, Load, Reduce, Var, is_op
from tensorkiln.te.tensor import Compute
from tensorkiln.te.traverse import loads

_STEPS = {"floor", "ceil", "rint", "encode", "lt", "le", "eq", "rem", "bitcast"}
_POLES = {"log", "log1p", "sqrt", "pow", "tan", "asin", "acos", "acosh", "atanh"}
# A factor this large brings denormals back among the ordinary numbers.
_HUGE = 2.0**40


def mark_exposure(program: Program) -> Program:
    """For a program that is not fused yet, so that each nest is one tensor's own formula."""
    analysis = _Analysis(program.body)

    def marked(block: Block) -> Block:
        return tuple(
            dataclasses.replace(each, exposure=analysis.of_work[each])
            if isinstance(each, Nest)
            else each.with_blocks(marked)
            for each in block
        )

    return dataclasses.replace(program, body=marked(program.body))


def _magnifies(node: Apply, number: int) -> bool:
    """Whether a small change in this argument can make a large one in the result."""
    operand, other = node.args[number], node.args[number - 1]
    if not operand.dtype.is_float:
        return False
    match node.op:
        case "cast":
            return not node.dtype.is_float
        case "div" if number == 1:
            return not _is_logistic_denominator(operand)
        case "div" | "mul" if isinstance(other, Const):
            size = abs(float(other.value))
            return size > _HUGE if node.op == "mul" else size < 1 / _HUGE
    return node.op in _STEPS or node.op in _POLES


def _is_logistic_denominator(x: Expr) -> bool:
    """c + exp(y), with a positive c."""
    constants = [term.value for term in x.args if isinstance(term, Const)]
    has_power = is_op(x, "add") and any(is_op(term, "exp") for term in x.args)
    return has_power and min(constants, default=0) > 0


class _Analysis:
    """Goes backwards until nothing changes, since loops and states carry values round."""

    def __init__(self, body: Block) -> None:
        self._of_value: dict[Tensor | Var, Exposure] = defaultdict(lambda: Exposure.NONE)
        self._constant = constant_tensors(body)
        self.of_work: dict[Statement, Exposure] = {}
        visited: dict[Statement, Exposure] = {}
        backwards = list(statements(body))[::-1]
        while any(visited.get(each) != self._of_result(each) for each in backwards):
            for statement in backwards:
                if visited.get(statement) != (level := self._of_result(statement)):
                    visited[statement] = level
                    self._visit(statement, level)

    def _of_result(self, statement: Statement) -> Exposure:
        match statement:
            case Nest() | Store():
                return self._of_value[element_of(statement.target).tensor]
            case Let() | Assign():
                return self._of_value[statement.variable]
        return Exposure.NONE

    def _visit(self, statement: Statement, result: Exposure) -> None:
        made = statement.target.tensor if isinstance(statement, Nest) else None
        is_smooth = isinstance(made, Compute) and made.is_smooth
        roots = statement.expressions
        if isinstance(statement, Nest | Store):
            roots = [*element_of(statement.target).args, statement.value]
        work, stack, seen = result, [(root, result) for root in roots], set()
        while stack:
            node, level = item = stack.pop()
            if item in seen:
                continue
            seen.add(item)
            if isinstance(node, Load | Var) and node.dtype.is_float:
                source = node.tensor if isinstance(node, Load) else node
                self._of_value[source] = max(self._of_value[source], level)
            if isinstance(node, Reduce):
                work = max(work, level)
                if node.op == "add" and is_op(node.body, "mul") and len(set(node.body.args)) == 2:
                    level = min(level, Exposure.INDIRECT)
            for number, arg in enumerate(node.args):
                if isinstance(node, Apply) and not is_smooth and _magnifies(node, number):
                    # It may be fused into a kernel that would flush what it reads.
                    work = max(work, Exposure.INDIRECT) if self._varies(arg) else work
                    stack.append((arg, Exposure.DIRECT))
                else:
                    stack.append((arg, level))
        self.of_work[statement] = work

    def _varies(self, expr: Expr) -> bool:
        return any(load.tensor not in self._constant for load in loads(expr))
