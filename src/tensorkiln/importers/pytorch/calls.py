"""Calling a translation, after the type promotion and axis handling that all operators share.

A parameter's annotation says how its argument is prepared:

- `Operand`: a tensor or a number, converted to the result's type. That is PyTorch's promotion.
- `Compared`: the same, converted to the type in which PyTorch compares such arguments.
- `Axis`: an axis of the first argument, never negative. `Axes`: several, where none means all.

A parameter named `result` gets the type and shape of the first result, and one named `example`
gets PyTorch's stand-in for the first argument.
"""

from __future__ import annotations

import functools
import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from tensorkiln.dtypes import type_info
from tensorkiln.importers.pytorch import tensors
from tensorkiln.importers.pytorch.registry import Entry
from tensorkiln.importers.pytorch.values import (
    FLOAT,
    Dims,
    Type,
    Value,
    op,
    refuse,
    reshape,
    tensor,
    unsqueeze,
)

# These concern devices, memory or gradients. A `dtype` shows in the result's type.
IRRELEVANT = frozenset(
    {"dtype", "out_dtype", "half_to_float", "out_int32", "layout", "device", "pin_memory"}
    | {"memory_format", "non_blocking", "copy", "implicit", "generator", "requires_grad"}
    | {"cudnn_enabled", "cudnn_enable", "benchmark", "deterministic", "allow_tf32"}
    | {"sparse", "sparse_grad", "scale_grad_by_freq", "momentum"}
)


@dataclass(frozen=True)
class Result:
    dtype: Type
    dims: Dims
    # How many results the operator has.
    count: int


def by_name(target: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument of the schema, in its order."""
    return {
        formal.name: args[index]
        if index < len(args)
        else kwargs.get(formal.name, formal.default_value)
        for index, formal in enumerate(target._schema.arguments)
    }


@functools.cache
def parameters(function: Callable[..., Any]) -> dict[str, str]:
    """The first word of each parameter's annotation, looking inside a list."""
    return {
        name: re.sub(r"^list\[|\W.*", "", str(parameter.annotation))
        for name, parameter in inspect.signature(function).parameters.items()
    }


def call(entry: Entry, given: dict[str, Any], examples: dict[str, Any], expected: Any) -> Any:
    """`examples` and `expected` are PyTorch's stand-ins for the arguments and the results."""
    if entry.is_users:
        return entry.function(op, *given.values())
    kinds = parameters(entry.function)
    first = next(iter(kinds))
    renamed = {next(iter(given)): first}
    given, examples = (
        {renamed.get(name, name): item for name, item in each.items()} for each in (given, examples)
    )
    for name in given.keys() - kinds.keys() - IRRELEVANT:
        refuse(f"its argument `{name}` has no translation")
    arguments = {name: item for name, item in given.items() if name in kinds}
    is_lifted = _lift_scalars(arguments, kinds)
    results = pytree.tree_leaves(expected)
    result = Result(tensors.type_of(results[0]), tensors.dims_of(results[0]), len(results))
    _promote(arguments, kinds, examples, result.dtype)
    _resolve_axes(arguments, kinds)
    extras = {"result": result, "example": examples[first]}
    made = entry.function(**arguments, **{name: x for name, x in extras.items() if name in kinds})
    return _lowered(made, expected) if is_lifted else made


def _lift_scalars(arguments: dict[str, Any], kinds: Mapping[str, str]) -> bool:
    """PyTorch lets a tensor of rank 0 have an axis 0, so translations get it as a vector."""
    first = next(iter(arguments.values()))
    if not isinstance(first, Value) or not {"Axis", "Axes"} & {*kinds.values()} or first.rank:
        return False
    for name, item in arguments.items():
        if isinstance(item, Value) and not item.rank:
            arguments[name] = unsqueeze(item, 0)
    return True


def _lowered(made: Any, expected: Any) -> Any:
    if isinstance(made, list | tuple):
        return [_lowered(*pair) for pair in zip(made, expected, strict=True)]
    return made if made.rank == expected.ndim else reshape(made, list(expected.shape))


def _promote(
    arguments: dict[str, Any], kinds: Mapping[str, str], examples: Mapping[str, Any], dtype: Type
) -> None:
    names = [name for name in arguments if kinds[name] in ("Operand", "Compared")]
    if "Compared" in kinds.values():
        dtype = _common_type([examples[name] for name in names])
    elif any(_is_beyond(arguments[name], dtype) for name in names):
        dtype = FLOAT
    for name in names:
        if isinstance(arguments[name], list | tuple):
            arguments[name] = [tensor(item, dtype) for item in arguments[name]]
        elif arguments[name] is not None:
            arguments[name] = tensor(arguments[name], dtype)


def _common_type(examples: Sequence[Any]) -> Type:
    numbers = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
    return tensors.onnx_type(torch.result_type(*(numbers.get(type(x), x) for x in examples)))


def _is_beyond(number: object, dtype: Type) -> bool:
    """PyTorch does not round a number to half precision before it computes with it."""
    if not isinstance(number, int | float) or not dtype.is_floating_point() or dtype.bitwidth > 16:
        return False
    limits = type_info(dtype.numpy())
    return 0 < abs(number) < float(limits.tiny) or float(limits.max) < abs(number) < math.inf


def _resolve_axes(arguments: dict[str, Any], kinds: Mapping[str, str]) -> None:
    first = next(iter(arguments.values()))
    for name, kind in kinds.items():
        given = arguments.get(name)
        if kind == "Axis" and given is not None:
            arguments[name] = given % first.rank
        elif kind == "Axes":
            axes = [given] if isinstance(given, int) else given or range(first.rank)
            arguments[name] = [axis % first.rank for axis in axes]
