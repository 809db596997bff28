"""The table of operators, and how a node's inputs and attributes reach a definition."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from tensorkiln import te
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.graph.traits import Trait, declare

Function = TypeVar("Function", bound=Callable[..., Any])

OLDEST_OPSET = 7
MICROSOFT, ML = "com.microsoft", "ai.onnx.ml"


@dataclass(frozen=True)
class Definition:
    domain: str
    name: str
    since: int
    function: Callable[..., Any]
    widens: bool = True

    @property
    def is_users(self) -> bool:
        return not (self.function.__module__ or "").startswith("tensorkiln.")

    @property
    def takes_region(self) -> bool:
        """Whether it writes statements itself. For a user's operator, `region` is an attribute."""
        return "region" in self._signature.parameters and not self.is_users

    @cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def __call__(
        self, inputs: Sequence[Any], attributes: Mapping[str, Any], context: Mapping[str, Any]
    ) -> list[Any]:
        """Inputs go in by position and attributes by keyword.

        An attribute that has the name of a positional parameter arrives as a constant tensor,
        so one definition also serves the opsets from before it became an input. An item of
        `context` is passed only to a function that has a keyword of its name.
        """
        parameters = self._signature.parameters
        keywords = {name: value for name, value in context.items() if name in parameters}
        for name, value in attributes.items():
            if name in parameters:
                positional = parameters[name].kind is inspect.Parameter.POSITIONAL_OR_KEYWORD
                keywords[name] = _as_tensor(value) if positional else value
            elif any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
                keywords[name] = value
            else:
                raise UnsupportedError(f"its attribute {name!r} is not supported")
        given = list(inputs)
        while given and given[-1] is None:
            given.pop()
        try:
            bound = self._signature.bind(*given, **keywords)
        except TypeError as error:
            raise ModelError(f"its inputs or attributes do not fit: {error}") from None
        for name, value in bound.arguments.items():
            if value is None and parameters[name].default is inspect.Parameter.empty:
                raise ModelError(f"its input {name!r} is missing")
        results = self.function(*given, **keywords)
        return list(results) if isinstance(results, tuple | list) else [results]


def _as_tensor(value: Any) -> te.Tensor:
    floats = np.asarray(value).dtype.kind == "f" and np.size(value) > 0
    return te.constant(value, "float32" if floats else "int64")


_table: dict[tuple[str, str], dict[int, Definition]] = {}


def operator(
    *path: str, since: int = 1, widens: bool = True, traits: Trait = Trait.NONE
) -> Callable[[Function], Function]:
    """Define `operator("Name")` or `operator("domain", "Name")`, from the opset `since` on.

    The function may ask for two keywords that are no attributes: `opset`, and `outputs`, the
    number of outputs that the node has. It sees narrow element types as wide ones, unless
    `widens` is false. `traits` tell the passes over graphs how to treat it.
    """
    domain, name = ("", *path)[-2:]

    def register(function: Function) -> Function:
        definition = Definition(domain, name, since, function, widens)
        _table.setdefault((domain, name), {})[since] = definition
        declare(domain, name, traits)
        return function

    return register


def lookup(domain: str, name: str, opset: int) -> Definition | None:
    versions = _table.get((domain, name), {})
    return versions.get(max((since for since in versions if since <= opset), default=0))


def definitions() -> Iterator[Definition]:
    for key in sorted(_table):
        yield from (_table[key][since] for since in sorted(_table[key]))


def known_to(function: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    """The attributes to hand on to a function, for a domain that has no schema to check them."""
    for name in attributes:
        if name not in function.__kwdefaults__:
            raise UnsupportedError(f"its attribute {name!r} is not supported")
    return attributes


def refuse_features(**features: Any) -> None:
    """Refuse the node if it uses any of these."""
    if used := [name for name, value in features.items() if value]:
        raise UnsupportedError(f"its use of {', '.join(used)} is not supported")
