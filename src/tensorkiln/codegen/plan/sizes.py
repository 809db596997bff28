"""Naming each derived size once, so that no kernel spells out its formula at every use."""

from __future__ import annotations

import dataclasses

from tensorkiln import te
from tensorkiln.dtypes import INDEX
from tensorkiln.loops.program import Program
from tensorkiln.loops.statements import Assign, Block, Kernel, Let, Nest, Statement, statements
from tensorkiln.te import Axis, Expr, Size
from tensorkiln.te.expr import Apply, Reduce, Var
from tensorkiln.te.traverse import rewrite


def name_sizes(program: Program) -> Program:
    changing = {each.variable for each in statements(program.body) if isinstance(each, Assign)}
    return dataclasses.replace(program, body=_Names(changing).visit(program.body))


class _Names:
    """For one block. A name is defined as early as it can be, so that it parts no two nests."""

    def __init__(self, changing: set[Var]) -> None:
        self._changing = changing
        self._names: dict[Expr, Size] = {}
        self._axes: dict[Axis, Axis] = {}

    def visit(self, block: Block) -> Block:
        body = [self._statement(each) for each in block]
        defined = {each.variable: n + 1 for n, each in enumerate(block) if isinstance(each, Let)}
        lets: list[list[Statement]] = [[] for _ in range(len(body) + 1)]
        for formula, size in self._names.items():
            defined[size] = max(defined.get(variable, 0) for variable in formula.free)
            lets[defined[size]].append(Let(size, formula))
        return (*lets[0], *(x for n, each in enumerate(body) for x in (each, *lets[n + 1])))

    def _statement(self, statement: Statement) -> Statement:
        if isinstance(statement, Kernel):
            return statement
        if not isinstance(statement, Nest):
            return statement.with_blocks(lambda inner: _Names(self._changing).visit(inner))
        nest = dataclasses.replace(statement, axes=tuple(map(self._axis, statement.axes)))
        return nest.with_expressions(self._named)

    def _axis(self, axis: Axis) -> Axis:
        extent = te.as_index(axis.extent)
        if axis not in self._axes and (named := self._named(extent)) is not extent:
            self._axes[axis] = Axis(axis.name, named)
        return self._axes.get(axis, axis)

    def _named(self, root: Expr) -> Expr:
        def visit(node: Expr) -> Expr | None:
            if isinstance(node, Axis):
                return self._axes.get(node, node)
            if isinstance(node, Reduce):
                axes = list(map(self._axis, node.axes))
                return Reduce(node.op, self._named(node.body), self._named(node.initial), axes)
            if not self._is_derived_size(node):
                return None
            formula = node.rebuild([self._named(arg) for arg in node.args])
            if not isinstance(formula, Apply):
                return formula
            return self._names.setdefault(formula, Size("derived", node.lo, node.hi, formula))

        return rewrite(root, visit)

    def _is_derived_size(self, node: Expr) -> bool:
        if not isinstance(node, Apply) or node.dtype is not INDEX or node.reads_memory:
            return False
        are_sizes = all(isinstance(variable, Size) for variable in node.free)
        return bool(node.free) and are_sizes and self._changing.isdisjoint(node.free)
