"""Functions that run as plain PyTorch, gradients included, and export as one operator."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch.overrides import handle_torch_function, has_torch_function

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Operator(Generic[Arguments, Result]):
    """`function` must have annotations that `torch.library` can read, and return new tensors."""

    def __init__(self, function: Callable[Arguments, Result], shapes: Callable[..., Any]) -> None:
        self.name = f"tensorkiln::{function.__name__}"
        self.__name__, self._function = function.__name__, function
        self._whole = torch.library.custom_op(self.name, function, mutates_args=())
        self._whole.register_fake(shapes)

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        # A `TorchFunctionMode` sees one call, whether or not this is an export.
        tensors = tuple(each for each in args if isinstance(each, torch.Tensor))
        if has_torch_function(tensors):
            return handle_torch_function(self, tensors, *args, **kwargs)
        call: Callable[..., Result] = (
            self._whole if torch.compiler.is_exporting() else self._function
        )
        return call(*args, **kwargs)


def operator(
    shapes: Callable[..., Any],
) -> Callable[[Callable[Arguments, Result]], Operator[Arguments, Result]]:
    """`shapes` takes the same arguments, and gives empty tensors like the results."""
    return functools.partial(Operator, shapes=shapes)
