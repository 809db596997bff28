"""The graph that a pattern looks for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from tensorkiln.errors import ModelError
from tensorkiln.rewrite.notation import Arithmetic, Operators

ASSOCIATIVE = frozenset({"Add", "And", "Or", "Xor", "Max", "Min"})
PRODUCTS = frozenset({"Mul", "Div", "Reciprocal", "Pow"})
COMMUTATIVE = ASSOCIATIVE | {"Mul", "Equal", "Sum", "Mean", "BitwiseAnd", "BitwiseOr"}
# The powers that count as repeated products.
POWERS = (2, 3)

# An operand of a chain, with -1 for a divisor and 1 for all others.
Link: TypeAlias = tuple["Term", int]


class Term(Arithmetic):
    def _apply(self, op_type: str, *inputs: Any) -> Any:
        return TermBuilder().call(op_type, *inputs)

    @property
    def roots(self) -> frozenset[str]:
        """The operators at which a match of this term can end."""
        return frozenset()

    @property
    def needs(self) -> frozenset[str]:
        """Operators that every match holds."""
        return frozenset()


@dataclass(frozen=True, eq=False)
class Variable(Term):
    """As an input it stands for any value, as a keyword for any setting."""

    name: str
    optional: bool = False


@dataclass(frozen=True, eq=False)
class Literal(Term):
    value: Any


@dataclass(frozen=True, eq=False)
class Call(Term):
    domain: str
    op_type: str
    inputs: tuple[Term | None, ...]
    keywords: Mapping[str, Any]
    other_attributes: Variable | None
    all_inputs: Variable | None

    @cached_property
    def family(self) -> str | None:
        """The operator of the chain that this call is part of, in any order and grouping."""
        if self.domain or self.keywords or self.all_inputs:
            return None
        if self.op_type == "Pow":
            exponent = self.inputs[-1]
            return "Mul" if isinstance(exponent, Literal) and exponent.value in POWERS else None
        if self.op_type in PRODUCTS:
            return "Mul"
        return self.op_type if self.op_type in ASSOCIATIVE else None

    @cached_property
    def chains(self) -> list[list[Link]]:
        """The chain's operands, for each choice among alternatives; the most selective first."""
        return [
            sorted(chain, key=lambda link: (isinstance(link[0], Variable), bool(link[0].roots)))
            for chain in _flatten(self, self.family, 1)
        ]

    @cached_property
    def roots(self) -> frozenset[str]:
        return PRODUCTS if self.family == "Mul" else frozenset({self.op_type})

    @cached_property
    def needs(self) -> frozenset[str]:
        own = frozenset(() if self.family == "Mul" else (self.op_type,))
        return own.union(*(term.needs for term in self.inputs if term))


@dataclass(frozen=True, eq=False)
class Output(Term):
    """One output of a call that has several."""

    call: Call
    index: int
    count: int

    @property
    def roots(self) -> frozenset[str]:
        return self.call.roots

    @property
    def needs(self) -> frozenset[str]:
        return self.call.needs


@dataclass(frozen=True, eq=False)
class Either(Term):
    options: tuple[Term, ...]

    @cached_property
    def roots(self) -> frozenset[str]:
        return frozenset().union(*(option.roots for option in self.options))

    @cached_property
    def needs(self) -> frozenset[str]:
        return frozenset.intersection(*(option.needs for option in self.options))


@dataclass(frozen=True, eq=False)
class Bound(Term):
    variable: Variable
    term: Term

    @property
    def roots(self) -> frozenset[str]:
        return self.term.roots

    @property
    def needs(self) -> frozenset[str]:
        return self.term.needs


class TermBuilder(Operators):
    """The `op` that a pattern's `match` gets."""

    def call(self, op_type: str, /, *inputs: Any, **keywords: Any) -> Any:
        domain, count = keywords.pop("domain", ""), keywords.pop("outputs", None)
        other_attributes = keywords.pop("attributes", None)
        all_inputs = keywords.pop("inputs", None)
        terms = tuple(None if operand is None else _term(operand) for operand in inputs)
        call = Call(domain, op_type, terms, keywords, other_attributes, all_inputs)
        return call if count is None else tuple(Output(call, i, count) for i in range(count))

    def either(self, *options: Any) -> Term:
        """The first option that matches. Variables of the other options are None."""
        return Either(tuple(map(_term, options)))

    def any(self) -> Term:
        """Whatever is there, even an input that is left out."""
        return Variable("", optional=True)

    def bind(self, variable: Term, term: Term) -> Term:
        """The term, whose value the variable then holds."""
        if not isinstance(variable, Variable):
            raise ModelError("op.bind takes one of the pattern's variables, and then a term")
        return Bound(variable, term)


def _term(operand: Any) -> Term:
    if isinstance(operand, Term):
        return operand
    return Literal(tuple(operand) if isinstance(operand, list) else operand)


def _flatten(term: Term, family: str | None, sign: int) -> list[list[Link]]:
    if isinstance(term, Either):
        return [chain for option in term.options for chain in _flatten(option, family, sign)]
    if not isinstance(term, Call) or term.family != family:
        return [[(term, sign)]]
    links = [(operand, sign) for operand in term.inputs if operand]
    match term.op_type, term.inputs:
        case ("Reciprocal", (Term() as divisor,)) | ("Div", (Literal(1), Term() as divisor)):
            links = [(divisor, -sign)]
        case "Div", (Term() as dividend, Term() as divisor):
            links = [(dividend, sign), (divisor, -sign)]
        case "Pow", (Term() as base, Literal(exponent)):
            links = [(base, sign)] * int(exponent)
    chains: list[list[Link]] = [[]]
    for operand, operand_sign in links:
        chains = [
            head + tail for head in chains for tail in _flatten(operand, family, operand_sign)
        ]
    return chains
