"""Sample data as the arguments of a module's `forward`, and running it without side effects."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.nn import Module
from torch.utils import _pytree as pytree

from tensorkiln.errors import InputError


def arguments_of(module: Module, batch: Any) -> inspect.BoundArguments:
    """A batch is a tensor, a dict of keywords, or a tuple of arguments that may end with labels."""
    signature = inspect.signature(module.forward)
    batch = pytree.tree_map_only(
        np.ndarray, _tensor, dict(batch) if isinstance(batch, Mapping) else batch
    )
    kinds = [parameter.kind for parameter in signature.parameters.values()]
    room = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
    try:
        if isinstance(batch, dict):
            return signature.bind(**batch)
        arguments = batch if isinstance(batch, tuple | list) else [batch]
        return signature.bind(
            *arguments[: None if inspect.Parameter.VAR_POSITIONAL in kinds else room]
        )
    except TypeError as error:
        names = ", ".join(signature.parameters)
        raise InputError(f"a batch does not fit forward({names}): {error}") from None


def _tensor(array: np.ndarray[Any, Any]) -> torch.Tensor:
    return torch.tensor(array, dtype=torch.float32 if array.dtype == np.float64 else None)


def copied_arguments(batch: inspect.BoundArguments) -> tuple[Any, Any]:
    """Positional and keyword arguments that a call may change."""
    args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, (batch.args, batch.kwargs))
    return args, kwargs


def inference_copy(module: Module) -> Module:
    """A copy to run samples through, which shares the parameters but has states of its own."""
    copied = copy.deepcopy(module, {id(each): each for each in module.parameters()})
    for each in copied.modules():
        each.training = False
    return copied
