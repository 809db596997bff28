"""The table from PyTorch's operators to the functions that write them as ONNX nodes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from tensorkiln.errors import ModelError

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Entry:
    function: Callable[..., Any]
    # Whether PyTorch may compute the operator during the export if all its inputs are constant.
    folds: bool = True
    is_users: bool = False
    # Its shape function claims that its result has a row, since norms cannot be traced otherwise.
    may_be_empty: bool = False


_built_in: dict[str, Entry] = {}
_users: dict[str, Entry] = {}


def aten(
    *names: str, folds: bool = True, may_be_empty: bool = False
) -> Callable[[Function], Function]:
    """Enter a function for every overload of "name", or for just "name.overload".

    It takes the operator's first argument by position, and the others by their names in the
    schema. `calls.py` says what its annotations ask for.
    """

    def register(function: Function) -> Function:
        for name in names:
            entry = Entry(function, folds, may_be_empty=may_be_empty)
            _built_in[name if "::" in name else f"aten::{name}"] = entry
        return function

    return register


def translation(operator: object) -> Callable[[Function], Function]:
    """Say how a PyTorch operator is exported, in place of any built-in way.

    `operator` is "library::name", a member of `torch.ops`, or a `torch.library.custom_op`. The
    function gets a builder of ONNX nodes and then every argument of the operator, in order.
    """
    name = _name_of(operator)

    def register(function: Function) -> Function:
        _users[name] = Entry(function, folds=False, is_users=True)
        return function

    return register


def _name_of(operator: object) -> str:
    if (schema := getattr(operator, "_schema", None)) and hasattr(schema, "overload_name"):
        return f"{schema.name}.{schema.overload_name or 'default'}"
    name = getattr(operator, "_qualname", None) or getattr(operator, "_qualified_op_name", operator)
    if not isinstance(name, str) or "::" not in name:
        raise ModelError(
            f"{operator!r} is not a PyTorch operator",
            "Give 'library::name', a member of torch.ops, or a function made by "
            "torch.library.custom_op.",
        )
    return name


def lookup(name: str, overload: str) -> Entry | None:
    keys = (f"{name}.{overload or 'default'}", name)
    return next((table[key] for table in (_users, _built_in) for key in keys if key in table), None)


def built_in() -> dict[str, Entry]:
    return dict(_built_in)


def has_users_translations() -> bool:
    return bool(_users)
