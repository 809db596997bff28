"""Running a module's own code, while each call of a PyTorch function passes through a handler."""

from __future__ import annotations

import functools
import os
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import FrameType, FunctionType
from typing import Any, NamedTuple, TypeAlias, cast

import torch
from torch import Tensor, fx
from torch._decomp import get_decompositions
from torch._ops import OpOverload
from torch.fx.experimental import _config as symbolic_config
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import Module
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils import _pytree as pytree

_LIBRARIES = (f"{Path(torch.__file__).parent}{os.sep}", __file__)
_PATH = "_simulated_path"


class Site(NamedTuple):
    """Names a call alike in every run: at any size, in training, and under `torch.export`."""

    module: str
    function: str
    # Counted from the start of the user's function. 0 within PyTorch's own modules.
    line: int = 0
    # How many such calls came before it in this run.
    repeat: int = 0
    # The opened call that it is a part of.
    within: Site | None = None

    @property
    def path(self) -> str:
        """The call as the user's code has it."""
        return self.within.path if self.within else f"{self.module}.{self.function}".lstrip(".")


# The module's results pass through the handler too, as the operands of this call.
RETURN = Site("", "return")


@dataclass(frozen=True)
class Invocation:
    """A function with its arguments, which are flattened into `operands`."""

    function: Callable[..., Any]
    operands: list[Any]
    structure: pytree.TreeSpec

    def __call__(self) -> Any:
        args, kwargs = self.structure.unflatten(self.operands)
        return self.function(*args, **kwargs)


# It may replace operands, and gives the call's result.
Handler: TypeAlias = Callable[[Site, Invocation], Any]
# Calls whose parts are intercepted: those of a graph, or with None of the function's own code.
Opened: TypeAlias = Mapping[Site, fx.GraphModule | None]


def label_modules(root: Module) -> None:
    """Tell each module its path, which copies and the stand-ins of `torch.export` then have too."""
    for path, module in root.named_modules():
        vars(module)[_PATH] = path


def intercept(
    module: Module, args: Any, kwargs: Mapping[str, Any], opened: Opened, handler: Handler
) -> Any:
    with _Interceptor(opened, handler):
        result = module(*args, **kwargs)
    return handler(RETURN, Invocation(lambda x: x, *pytree.tree_flatten(((result,), {}))))


class _Interceptor(TorchFunctionMode):
    def __init__(self, opened: Opened, handler: Handler, within: Site | None = None) -> None:
        self._opened, self._handler, self._within = opened, handler, within
        self._counts = Counter[tuple[str, str, int]]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            # `torch.cond` compiles its branches, in which `quantize` rounds nothing.
            return func(*args, **(kwargs or {}))
        module, line = (self._within.module, 0) if self._within else _place(sys._getframe(1))
        name = getattr(func, "__name__", type(func).__name__)
        key = module, func.__self__.__name__ if name == "__get__" else name, line
        site = Site(*key, self._counts[key], self._within)
        self._counts[key] += 1
        if site not in self._opened:
            return self._handler(site, Invocation(func, *pytree.tree_flatten((args, kwargs or {}))))
        with _Interceptor(self._opened, self._handler, site):
            if (parts := self._opened[site]) is None:
                return redispatch_function(func, types, args, kwargs or {})  # type: ignore[no-untyped-call]
            return parts.forward(*_tensors(pytree.tree_leaves((args, kwargs or {}))))


def _place(frame: FrameType | None) -> tuple[str, int]:
    """The innermost module that is running, and the innermost line of the user's within it."""
    line = 0
    while frame is not None and frame.f_code is not intercept.__code__:
        code = frame.f_code
        if not line and not code.co_filename.startswith(_LIBRARIES):
            line = frame.f_lineno - code.co_firstlineno
        if code.co_name == "forward" and hasattr(owner := frame.f_locals.get("self"), _PATH):
            return getattr(owner, _PATH), line
        frame = frame.f_back
    return "", line


def _tensors(operands: list[Any]) -> list[Tensor]:
    return [each for each in operands if isinstance(each, Tensor)]


def opening(site: Site, call: Invocation) -> Opened:
    """The entry that opens the call, or no entry if PyTorch cannot take it apart."""
    function = call.function
    if isinstance(function, FunctionType) and function.__module__ == "torch.nn.functional":
        return {site: None}
    operator = getattr(torch.ops.aten, site.function, None)
    if operator is None or isinstance(function, OpOverload):
        return {}
    # Where C++ composes the operator of others, tracing finds them without a table.
    is_composite = any(getattr(operator, each)._can_decompose() for each in operator.overloads())
    table: Any = {} if is_composite else get_decompositions([operator])
    trace = make_fx(torch.func.functionalize(functools.partial(_on, call)), table, "symbolic")
    try:
        with cast(Any, symbolic_config).patch(use_duck_shape=False, backed_size_oblivious=True):
            parts = trace(*(each.detach() for each in _tensors(call.operands)))
    except Exception:  # Each operator fails in a way of its own.
        return {}
    targets = [node.target for node in parts.graph.nodes if isinstance(node.target, OpOverload)]
    for node in parts.graph.nodes:
        # Fake tensors can be neither copied nor pickled.
        node.meta.clear()
    is_plain = len(targets) > 1 and all(each.namespace == "aten" for each in targets)
    return {site: parts} if is_plain else {}


def _on(call: Invocation, *tensors: Tensor) -> Any:
    given = iter(tensors)
    operands = [next(given) if isinstance(each, Tensor) else each for each in call.operands]
    return Invocation(call.function, operands, call.structure)()
