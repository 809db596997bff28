"""The operators that are defined here or by a user, rather than taken from `onnx.reference`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

MICROSOFT = "com.microsoft"
ML = "ai.onnx.ml"

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    widens: bool = False
    context: frozenset[str] = frozenset()


_OPERATORS: dict[tuple[str, str], dict[int, Operator]] = {}


def operator(
    op_type: str, *, domain: str = "", since: int = 1, widens: bool = True
) -> Callable[[Function], Function]:
    """Define an operator from the opset `since` until its next definition.

    With `widens`, 16-bit floats arrive as float32 and the results are rounded once. A function
    that names the keyword `opset` or `output_count` is told these as well as the attributes.
    """

    def define(function: Function) -> Function:
        context = frozenset({"opset", "output_count"} & set(inspect.signature(function).parameters))
        _OPERATORS.setdefault((domain, op_type), {})[since] = Operator(function, widens, context)
        return function

    return define


def register(domain: str, op_type: str, function: Callable[..., Any]) -> None:
    """Evaluate an operator with `function`, in place of any earlier definition.

    It takes the inputs positionally (None for an omitted one) and the attributes as keywords, and
    returns an array, or a tuple of them. It must not change its inputs.
    """
    _OPERATORS[canonical(domain), op_type] = {0: Operator(function)}


def find_operator(domain: str, op_type: str, opset: int) -> Operator | None:
    versions = _OPERATORS.get((domain, op_type), {})
    since = max((since for since in versions if since <= opset), default=None)
    return None if since is None else versions[since]


def canonical(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain
