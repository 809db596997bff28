"""Expressions as Python-like text, for dumps and messages."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from tensorkiln.te.expr import Apply, Const, Expr, Load, Monomial, Reduce, Sum, Var

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%",
    "lt": "<", "le": "<=", "eq": "==", "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>",
}  # fmt: skip


def show(expr: Expr, name: Callable[[Var], str] = lambda variable: variable.name) -> str:
    def nested(node: Expr) -> str:
        compound = isinstance(node, Sum) or (isinstance(node, Apply) and node.op in _INFIX)
        return f"({show(node, name)})" if compound else show(node, name)

    def listed(nodes: Iterable[Expr]) -> str:
        return ", ".join(show(node, name) for node in nodes)

    match expr:
        case Const():
            return f"{expr.value:.9g}" if expr.dtype.is_float else repr(expr.value)
        case Var():
            return name(expr)
        case Sum():
            return polynomial_text(expr.terms, nested)
        case Load():
            return f"{expr.tensor.name}[{listed(expr.args)}]"
        case Reduce():
            ranges = ", ".join(f"{name(axis)} < {axis.extent}" for axis in expr.axes)
            return f"reduce_{expr.op}({listed(expr.args)}, for {ranges})"
        case Apply(op=op) if op in _INFIX:
            return f" {_INFIX[op]} ".join(map(nested, expr.args))
        case Apply(op="cast"):
            return f"{expr.dtype}({listed(expr.args)})"
        case Apply():
            return f"{expr.op}({listed(expr.args)})"
    raise TypeError(type(expr))


def polynomial_text(terms: Iterable[tuple[Monomial, int]], atom: Callable[[Expr], str]) -> str:
    text = ""
    for monomial, factor in sorted(terms, key=lambda term: term[1] < 0):
        factors = [str(abs(factor))] if abs(factor) != 1 or not monomial else []
        sign = (" - " if text else "-") if factor < 0 else (" + " if text else "")
        text += sign + " * ".join([*factors, *map(atom, monomial)])
    return text
