"""A rewrite rule, and the example with which it proves itself."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

from tensorkiln.errors import ModelError
from tensorkiln.rewrite.terms import Term, TermBuilder, Variable


class Mismatch(Exception):
    """Raised by a condition or a replacement to decline a match. `--explain` shows the text."""


def require(condition: object, reason: str) -> None:
    """Decline the match unless the condition holds. The reason says what is wrong if not."""
    if not condition:
        raise Mismatch(reason)


@dataclass(frozen=True)
class Example:
    """A function that builds a small graph, and other arguments to call it with."""

    build: Callable[..., Any]
    variants: Sequence[Mapping[str, Any]] = ()
    """Arguments with which the pattern must still fire."""
    near_misses: Sequence[Mapping[str, Any]] = ()
    """Arguments with which it must not."""


@dataclass(frozen=True, eq=False)
class Pattern:
    """Wherever the graph that `match` builds is found, the one that `replace` builds goes.

    The parameters of `match` after `op` are the pattern's variables. `replace` and `when` name
    those that they need. docs/rewriting.md describes the notation.
    """

    name: str
    match: Callable[..., Any]
    replace: Callable[..., Any]
    when: Callable[..., Any] | None = None
    _: KW_ONLY
    priority: int = 0
    """Higher goes first. The built-in patterns are all below 0."""
    opset: int = 7
    """The oldest opset in which the replacement means what it should."""
    changes_arithmetic: bool = False
    """Whether results may differ by more than the order of a sum."""
    rescales: bool = False
    """Whether it moves a scale or a shift, so that results which were exact may no longer be."""
    shares: bool = False
    """Fire even if inner values are used elsewhere, and so have to stay."""
    when_compiling: bool = True
    """False if only `optimize` needs it, since the planner gets the same from the parts."""
    summary: str = ""
    example: Example | None = None
    outputs: tuple[Term, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        variables = [
            Variable(parameter.name, optional=parameter.default is None)
            for parameter in list(inspect.signature(self.match).parameters.values())[1:]
        ]
        built = self.match(TermBuilder(), *variables)
        outputs = tuple(built) if isinstance(built, tuple | list) else (built,)
        if not outputs or not all(isinstance(term, Term) and term.roots for term in outputs):
            raise ModelError(f"the match of the pattern {self.name!r} must return an operator")
        object.__setattr__(self, "outputs", outputs)
        for name in (*self.replace_parameters, *self.when_parameters):
            if name not in self.variables:
                raise ModelError(
                    f"the pattern {self.name!r} asks for {name!r}, which its match does not have",
                    f"Use some of: {', '.join(self.variables)}.",
                )

    @cached_property
    def variables(self) -> tuple[str, ...]:
        return tuple(inspect.signature(self.match).parameters)[1:]

    @cached_property
    def replace_parameters(self) -> tuple[str, ...]:
        return self._wanted(self.replace, skip=1)

    @cached_property
    def when_parameters(self) -> tuple[str, ...]:
        return self._wanted(self.when, skip=0) if self.when else ()

    def _wanted(self, function: Callable[..., Any], skip: int) -> tuple[str, ...]:
        parameters = list(inspect.signature(function).parameters.values())[skip:]
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            return self.variables
        return tuple(
            parameter.name
            for parameter in parameters
            if parameter.name in self.variables or parameter.default is parameter.empty
        )


def pattern(match: Callable[..., Any], **options: Any) -> Callable[[Callable[..., Any]], Pattern]:
    """Make a pattern of its replacement function, whose name and docstring it takes."""

    def define(replace: Callable[..., Any]) -> Pattern:
        summary = " ".join((replace.__doc__ or "").split())
        return Pattern(replace.__name__, match, replace, summary=summary, **options)

    return define
