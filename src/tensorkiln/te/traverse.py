"""Walking and rewriting expressions. Each shared node is visited once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from typing import TypeVar

from tensorkiln.te.expr import Axis, Dim, Expr, Load, Reduce, Var, is_op
from tensorkiln.te.index import as_index

Node = TypeVar("Node", bound=Expr)
Variable = TypeVar("Variable", bound=Var)

# Whether it is worth looking inside an expression for a kind of node.
_HOLDS: dict[type, Callable[[Expr], bool]] = {
    Load: attrgetter("reads_memory"),
    Reduce: attrgetter("reduces"),
}


def walk(*roots: Expr, where: Callable[[Expr], bool] | None = None) -> list[Expr]:
    """Every node, after its arguments. With `where`, what fails that test is not entered."""
    found: dict[Expr, None] = {}
    stack: list[tuple[Expr | None, Iterator[Expr]]] = [(None, iter(roots))]
    while stack:
        for node in stack[-1][1]:
            if node not in found and (where is None or where(node)):
                if node.args:
                    stack.append((node, iter(node.args)))
                    break
                found[node] = None
        else:
            if (finished := stack.pop()[0]) is not None:
                found[finished] = None
    return list(found)


def unguarded(*roots: Expr) -> set[Expr]:
    """The nodes that are evaluated whichever way each `where` goes."""
    reached, stack = set(), list(roots)
    while stack:
        if (node := stack.pop()) not in reached:
            reached.add(node)
            stack.extend(node.args[:1] if is_op(node, "where") else node.args)
    return reached


def find(kind: type[Node], *roots: Expr) -> list[Node]:
    return [node for node in walk(*roots, where=_HOLDS.get(kind)) if isinstance(node, kind)]


def loads(*roots: Expr) -> list[Load]:
    return find(Load, *roots)


def rewrite(
    root: Expr, rule: Callable[[Expr], Expr | None], done: dict[Expr, Expr] | None = None
) -> Expr:
    """Apply `rule` from the top down. What it returns is final; None means look inside.

    `done` keeps the results, for several roots to share.
    """
    done = {} if done is None else done
    if (result := done.get(root)) is None:
        if (result := rule(root)) is None:
            args = tuple([rewrite(arg, rule, done) for arg in root.args])
            result = root if args == root.args else root.rebuild(args)
        done[root] = result
    return result


def replace(root: Expr, replacements: Mapping[Node, Expr]) -> Expr:
    return rewrite(root, dict[Expr, Expr](replacements.items()).get)


def replace_loads(root: Expr, rule: Callable[[Load], Expr | None]) -> Expr:
    """Apply `rule` to each load, after the loads in its indices."""

    def visit(node: Expr) -> Expr | None:
        if not node.reads_memory:
            return node
        if not isinstance(node, Load):
            return None
        load = Load(node.tensor, [rewrite(position, visit) for position in node.args])
        result = rule(load)
        return load if result is None else result

    return rewrite(root, visit)


def substitute(root: Expr, values: Mapping[Variable, Dim]) -> Expr:
    """Put index expressions in the place of variables."""
    table: dict[Expr, Expr] = {
        variable: value if isinstance(value, Expr) else as_index(value)
        for variable, value in values.items()
    }

    def visit(node: Expr) -> Expr | None:
        if node.free.isdisjoint(table):
            return node
        if isinstance(node, Reduce):
            return _substitute_in_reduction(node, table)
        return table.get(node)

    return rewrite(root, visit)


def _substitute_in_reduction(node: Reduce, table: dict[Expr, Expr]) -> Expr:
    """Fresh axes keep the bound variables from capturing any in the new values."""
    outer = {variable: table[variable] for variable in node.free if variable in table}
    captured = frozenset().union(*[value.free for value in outer.values()])
    inner, axes = dict(outer), []
    for axis in node.axes:
        extent = substitute(as_index(axis.extent), outer)
        if axis in captured or extent is not as_index(axis.extent):
            axes.append(Axis(axis.name, extent))
            inner[axis] = axes[-1]
        else:
            axes.append(axis)
    return Reduce(node.op, substitute(node.body, inner), substitute(node.initial, outer), axes)
