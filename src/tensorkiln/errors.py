"""The exceptions. Code reads their fields, and only people read their messages."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import Any, Self


class Bound(enum.Enum):
    """An option that limits something whose size is known only at run time."""

    SIZE = "max_size"
    SEQUENCE = "max_sequence"
    STRING = "max_string"

    @property
    def flag(self) -> str:
        return "--" + self.value.replace("_", "-")


class Error(Exception):
    """The base of everything that Tensorkiln raises on purpose.

    `cause` says what is wrong, with no final period. `remedy` says what to do, in whole sentences.
    `node` is the name of the node at fault, and `bounds` are the options that may be too low.
    """

    def __init__(
        self,
        cause: str = "",
        remedy: str = "",
        *,
        node: str | None = None,
        bounds: Iterable[Bound] = (),
    ) -> None:
        self.cause, self.remedy, self.node, self.bounds = cause, remedy, node, tuple(bounds)
        separator = "\n" if remedy and "\n" in cause else ". "
        super().__init__(f"{cause}{separator}{remedy}" if remedy else cause)

    def locate(self, place: str, node: str | None = None) -> Self:
        """Start the message with where it happened. In nested graphs the innermost node is kept."""
        self.args = (f"{place}: {self}",)
        self.node = node if self.node is None else self.node
        return self

    @property
    def kind(self) -> type[Error]:
        """The documented class that this error belongs to."""
        return next(each for each in type(self).__mro__ if each.__module__ == __name__)

    def as_json(self) -> dict[str, str | None]:
        fields = {"node": self.node, "cause": self.cause, "remedy": self.remedy}
        return {"type": self.kind.__name__, "message": str(self), **fields}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the plain fields, since a subclass may hold a graph or a tensor."""
        fields = {name: getattr(self, name) for name in ("cause", "remedy", "node", "bounds")}
        return self.kind, self.args, fields


class ModelError(Error):
    """The model, or an option that describes it, is not valid."""


class UnsupportedError(Error):
    """The model is valid, but uses something that cannot be compiled."""


class InputError(Error):
    """The values given to a model do not fit it."""


class ToolchainError(Error):
    """No C compiler was found, it failed, or its result cannot run here."""


class BudgetError(Error):
    """The model cannot be made to fit its RAM or flash, or to meet its floor of accuracy."""
