"""Naming values that would otherwise be computed more than once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence

from tensorkiln.dtypes import INDEX
from tensorkiln.loops.statements import (
    Assign,
    Block,
    For,
    Kernel,
    Let,
    Statement,
    Store,
    element_of,
    expressions,
    map_expressions,
    statements,
    variables_defined,
)
from tensorkiln.loops.vectorize import VECTOR_TYPES
from tensorkiln.te import Expr, index
from tensorkiln.te.expr import Apply, Load, Var, is_op
from tensorkiln.te.traverse import rewrite, unguarded, walk


def share(run: Sequence[Statement]) -> list[Statement]:
    """Bind each repeated value of straight-line statements just before its first use.

    No statement of the run may store to what a later one has in common with an earlier one.
    """
    roots = [_values_of(statement) for statement in run]
    uses = Counter(root for group in roots for root in group)
    for node in walk(*uses, where=_may_be_shared):
        uses.update(() if is_op(node, "load") else node.args)
    repeated = {node for node, count in uses.items() if count > 1 and _worth_naming(node)}
    changing = {statement.variable for statement in run[:-1] if isinstance(statement, Assign)}
    repeated = {node for node in repeated if node.free.isdisjoint(changing)}
    if not repeated:
        return list(run)
    names: dict[Expr, Expr] = {}
    result: list[Statement] = []
    for statement, group in zip(run, roots, strict=True):
        safe = unguarded(*group)
        for node in walk(*group, where=_may_be_shared):
            if node in repeated and node not in names and (node in safe or not node.reads_memory):
                variable = Var("t", node.dtype, lo=node.lo, hi=node.hi, lanes=node.lanes)
                result.append(Let(variable, _named(node, names)))
                names[node] = variable
        if isinstance(statement, Store):
            result.append(Store(statement.target, _named(statement.value, names)))
        else:
            result.append(statement.with_expressions(lambda expr: _named(expr, names)))
    return result


def _may_be_shared(node: Expr) -> bool:
    return node.reads_memory or not (node.dtype is INDEX and node.is_linear)


def _values_of(statement: Statement) -> list[Expr]:
    return [statement.value] if isinstance(statement, Store) else statement.expressions


def _named(root: Expr, names: dict[Expr, Expr]) -> Expr:
    def visit(node: Expr) -> Expr | None:
        if not _may_be_shared(node):
            return node
        if node in names or not is_op(node, "load"):
            return names.get(node)
        # The element under a vector load is an address, not a value.
        first, count = element_of(node), node.args[1]
        address = Load(first.tensor, [rewrite(offset, visit) for offset in first.args])
        return Apply("load", (address, count), node.dtype, node.lanes)

    return rewrite(root, visit)


def _worth_naming(node: Expr) -> bool:
    if node.dtype is INDEX or is_op(node, "raw_div", "raw_rem", "raw_shl", "raw_shr"):
        return False
    if is_op(node, "pack") and node.dtype not in VECTOR_TYPES:
        return False
    if is_op(node, "saturate", "part") and node.lanes > 1:
        return False
    return isinstance(node, Apply | Load)


def share_each(block: Block) -> Block:
    """Share values within each statement."""
    inner = (each if isinstance(each, Kernel) else each.with_blocks(share_each) for each in block)
    return tuple(new for old in inner for new in share([old]))


def hoist_indices(block: Block) -> Block:
    """Compute the costly parts of indices before the outermost loop that they do not vary in."""
    changing = {s.variable for s in statements(block) if isinstance(s, Assign)}

    def visit(inner: Block) -> Block:
        result: list[Statement] = []
        for statement in inner:
            if isinstance(statement, For):
                result += _hoist_from(statement, changing)
            else:
                result.append(statement)
            result[-1] = result[-1].with_blocks(visit)
        return tuple(result)

    return visit(block)


def _hoist_from(loop: For, changing: set[Var]) -> list[Statement]:
    if all(expr.is_linear for expr in expressions([loop])):
        return [loop]
    varying = changing.union(*map(variables_defined, statements([loop])))
    names: dict[Expr, Var] = {}

    def invariant(atom: Expr) -> bool:
        return not atom.reads_memory and atom.free.isdisjoint(varying)

    def hoisted(node: Expr) -> Expr | None:
        if node.is_linear:
            return node
        if node.dtype is not INDEX:
            return None
        terms = index.terms(node)
        fixed = {atoms: k for atoms, k in terms.items() if atoms and all(map(invariant, atoms))}
        if not any(len(atoms) > 1 or atoms[0].args for atoms in fixed):
            return None
        part = index.from_terms(fixed)
        name = names.setdefault(part, Var("at", lo=part.lo, hi=part.hi))
        rest = index.from_terms({atoms: k for atoms, k in terms.items() if atoms not in fixed})
        return name + rewrite(rest, hoisted)

    done: dict[Expr, Expr] = {}
    changed = map_expressions([loop], lambda expr: rewrite(expr, hoisted, done))
    return [*(Let(name, part) for part, name in names.items()), *changed]


def without_division(block: Block) -> Block:
    """Divide small indices by constants with a multiplication that stays within 32 bits."""

    def visit(node: Expr) -> Expr | None:
        if not is_op(node, "floordiv", "mod") or node.dtype is not INDEX:
            return None
        x, divisor = rewrite(node.args[0], visit), node.args[1].lo
        if x.lo < 0 or divisor != node.args[1].hi or divisor.bit_count() < 2 or divisor < 0:
            return None
        # x * ceil(2^n / d) / 2^n exceeds x / d by less than 1 / d.
        power = 1 << (x.hi * (divisor - 1)).bit_length()
        if x.hi * (multiplier := -(-power // divisor)) >= 1 << 31:
            return None
        quotient = x * multiplier // power
        return quotient if is_op(node, "floordiv") else x - quotient * divisor

    return map_expressions(block, lambda expr: rewrite(expr, visit))


def without_dead_code(block: Block, wanted: Collection[Var] = ()) -> Block:
    """Drop the variables that nothing reads, which C compilers warn about."""
    read = set(wanted).union(*[expr.free for expr in expressions(block)])
    loops = (each for each in statements(block) if isinstance(each, For))
    read.update(*[index.as_index(loop.axis.extent).free for loop in loops])

    def is_dead(statement: Statement) -> bool:
        return isinstance(statement, Let | Assign) and statement.variable not in read

    def prune(inner: Block) -> Block:
        return tuple(each.with_blocks(prune) for each in inner if not is_dead(each))

    dirty = any(map(is_dead, statements(block)))
    return without_dead_code(prune(block), wanted) if dirty else block
