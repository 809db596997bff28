"""Replacing a module's functional calls by modules, which hooks and quantizers can see."""

from __future__ import annotations

import copy
import functools
import operator
import warnings
from collections.abc import Callable
from inspect import BoundArguments
from typing import Any, TypeAlias

import torch
from torch import Tensor, fx, nn
from torch.nn import Module
from torch.nn import functional as F
from torch.utils import _pytree as pytree

from tensorkiln.errors import ModelError
from tensorkiln.nn import arithmetic, movement, tracing
from tensorkiln.nn.batches import arguments_of, copied_arguments, inference_copy
from tensorkiln.nn.tracing import attach
from tensorkiln.nn.wrappers import FUNCTIONS, WRAPPERS

# From a call's arguments to a module and its own. TypeError means that the call must stay.
Replacement: TypeAlias = Callable[..., tuple[Module, tuple[Any, ...], dict[str, Any]]]


def prepare(module: Module, example: Any = None) -> Module:
    """A copy of the module in which each operation is a call of a module of its own.

    Arguments of `forward` that have defaults keep them, unless `example` (a tensor, a tuple of
    arguments or a dict of keywords) gives them tensors or other values.
    """
    module = copy_of(module)
    batch = None if example is None else arguments_of(module, example)
    if tracing.is_primitive(module):
        return module
    try:
        traced, failures = tracing.trace(module, batch.arguments if batch else None)
    except tracing.UntraceableError as error:
        raise ModelError(
            str(error), "Give an example, or move that step into a child module, which stays whole."
        ) from None
    for failure in failures:
        warnings.warn(f"{failure}. It keeps its functional calls.", stacklevel=2)
    _replace_calls(traced)
    if batch is not None:
        _require_same_results(traced, module, batch)
    return traced


def copy_of(module: Module) -> Module:
    if not isinstance(module, Module):
        raise ModelError(f"a torch.nn.Module is needed, not {type(module).__name__}")
    return copy.deepcopy(module)


def _replace_calls(traced: fx.GraphModule) -> None:
    called: set[Any] = set()
    numbers: set[fx.Node] = set()
    for node in traced.graph.nodes:
        if _is_number(node, numbers):
            numbers.add(node)
            node.target = tracing.AUGMENTED.get(node.target, node.target)
        elif node.op == "call_module":
            own = traced.get_submodule(node.target)
            if own in called and not own.state_dict():
                node.target = attach(traced, node.name, copy.deepcopy(own))
            called.add(own)
        elif node.op in ("call_function", "call_method"):
            _replace(traced, node, numbers)
    traced.recompile()


def _require_same_results(traced: Module, module: Module, example: BoundArguments) -> None:
    """Python can tell a traced value from a tensor in ways that tracing does not notice."""
    results = []
    for each in map(inference_copy, (traced, module)):
        tensors: list[Tensor] = []
        # A second call shows whether the first left a state behind.
        for _ in range(2):
            args, kwargs = copied_arguments(example)
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                tensors += filter(torch.is_tensor, pytree.tree_leaves(each(*args, **kwargs)))
        results.append(tensors)
    try:
        torch.testing.assert_close(*results, rtol=1e-2, atol=_tolerance(results[1]), equal_nan=True)
    except AssertionError:
        raise ModelError(
            "traced, the module no longer computes what it did",
            "Look in its code for a test of a tensor's type(), or for a state that it keeps "
            "outside its attributes.",
        ) from None


def _tolerance(tensors: list[Tensor]) -> float:
    """Replacements such as x * sigmoid(x) for `silu` round differently."""
    floats = [x for x in tensors if x.is_floating_point() and x.numel()]
    peaks = (torch.finfo(x.dtype).eps ** 0.5 * x.nan_to_num(0, 0, 0).abs().max() for x in floats)
    return float(max(peaks, default=0))


def _is_number(node: fx.Node, numbers: set[fx.Node]) -> bool:
    """Whether it is a size, or computed from sizes alone, and so no operation of the network."""
    if node.target is getattr:
        return node.args[1] in ("shape", "ndim", "dtype", "device")
    if node.op == "call_method":
        return node.target in ("size", "dim", "numel", "item")
    plain = getattr(node.target, "__module__", "") in ("_operator", "math")
    return plain and numbers.issuperset(node.all_input_nodes)


def _replace(traced: fx.GraphModule, node: fx.Node, numbers: set[fx.Node]) -> None:
    replacement = _REPLACEMENTS.get(node.target)
    # PyTorch's comparisons take a number only as the second operand.
    if replacement is None or (node.target in _COMPARISONS and node.args[0] in numbers):
        return
    try:
        module, node.args, node.kwargs = replacement(*node.args, **node.kwargs)
    except TypeError:
        return
    node.op, node.target = "call_module", attach(traced, node.name, module)


def _passing(kind: Callable[[], Module]) -> Replacement:
    """For a module whose `forward` takes all the call's arguments."""
    return lambda *args, **kwargs: (kind(), args, kwargs)


def _binary(kind: Callable[[], Module]) -> Replacement:
    return lambda input, other: (kind(), (input, other), {})


def _packing(kind: Callable[[], Module]) -> Replacement:
    """For a method that takes one by one the sizes that its function takes as a tuple."""

    def replace(x: fx.Node, *sizes: Any) -> Any:
        if len(sizes) == 1 and isinstance(sizes[0], torch.dtype | fx.Node):
            raise TypeError
        is_packed = len(sizes) == 1 and not isinstance(sizes[0], int)
        return kind(), (x, sizes[0] if is_packed else sizes), {}

    return replace


def _configured(kind: Callable[..., Module]) -> Replacement:
    """For a module that takes the first argument in `forward`, and the others when it is made."""
    return lambda input, *args, **kwargs: (_made(kind, *args, **kwargs), (input,), {})


def _made(kind: Callable[..., Module], *args: Any, **kwargs: Any) -> Module:
    def refuse(node: fx.Node) -> Any:
        raise TypeError

    fx.map_arg((args, kwargs), refuse)
    return kind(*args, **kwargs)


def _add(input: Any, other: Any, **alpha: Any) -> Any:
    if set(alpha) - {"alpha"}:
        raise TypeError
    return arithmetic.Add(), (input, other), alpha


def _concat(tensors: Any, dim: int = 0, *, axis: int | None = None) -> Any:
    if isinstance(tensors, fx.Node):
        raise TypeError
    return _made(movement.Concat, dim if axis is None else axis), tuple(tensors), {}


def _conv2d(input: Any, weight: Any, bias: Any = None, *args: Any, **kwargs: Any) -> Any:
    return _made(arithmetic.DynamicConv2d, *args, **kwargs), (input, weight, bias), {}


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    return arithmetic.DynamicLinear(), (input, weight, bias), {}


def _cast(dtype: Any) -> Module:
    if not isinstance(dtype, torch.dtype):
        raise TypeError
    return arithmetic.Cast(dtype)


def _silu(inplace: bool = False) -> Module:
    return nn.SiLU(True) if inplace else arithmetic.CustomSiLU()


def _along(kind: Callable[[int], Module]) -> Replacement:
    def make(dim: int, dtype: None = None, *, _stacklevel: int = 0) -> Module:
        if dtype is not None:
            raise TypeError
        return kind(dim)

    return _configured(make)


def _spellings(*names: str) -> list[Any]:
    """The functions and the method that have each name."""
    homes = (torch, F)
    functions = [getattr(home, name) for name in names for home in homes if hasattr(home, name)]
    return [*filter(callable, functions), *(name for name in names if hasattr(Tensor, name))]


_COMPARISONS = {
    operator.gt: "Greater",
    operator.ge: "GreaterEqual",
    operator.eq: "Equal",
    operator.lt: "Less",
    operator.le: "LessEqual",
    operator.ne: "NotEqual",
}
_OPERATORS: dict[Any, str] = {
    operator.sub: "Subtract",
    operator.truediv: "Divide",
    operator.floordiv: "FloorDivide",
    operator.mod: "Remainder",
    operator.matmul: "MatMul",
    operator.neg: "Neg",
    operator.abs: "Abs",
    torch.subtract: "Subtract",
    torch.divide: "Divide",
    torch.mm: "MatMul",
    **_COMPARISONS,
}
# These methods do not take their function's arguments.
_OTHER_METHODS = ("where", "split", "size")
_CONFIGURED: dict[str, Any] = {
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "leaky_relu": nn.LeakyReLU,
    "hardtanh": nn.Hardtanh,
    "elu": nn.ELU,
    "selu": nn.SELU,
    "celu": nn.CELU,
    "gelu": nn.GELU,
    "mish": nn.Mish,
    "sigmoid": nn.Sigmoid,
    "hardsigmoid": nn.Hardsigmoid,
    "hardswish": nn.Hardswish,
    "tanh": nn.Tanh,
    "softplus": nn.Softplus,
    "softsign": nn.Softsign,
    "silu": _silu,
    "flatten": lambda start_dim=0, end_dim=-1: nn.Flatten(start_dim, end_dim),
}


def _replacements() -> dict[Any, Replacement]:
    table = {call: _passing(WRAPPERS[name]) for call, name in _OPERATORS.items()}
    for call in tracing.AUGMENTED:
        table[call] = _binary(functools.partial(arithmetic.AugmentedAssignment, call))
    for name, function in FUNCTIONS.items():
        table[function] = _passing(WRAPPERS[name])
        if hasattr(Tensor, method := function.__name__) and method not in _OTHER_METHODS:
            table[method] = table[function]
    spelled: list[tuple[list[Any], Replacement]] = [
        ([operator.add, *_spellings("add")], _add),
        ([operator.mul, *_spellings("mul", "multiply")], _binary(arithmetic.Multiply)),
        ([operator.pow, *_spellings("pow")], _binary(arithmetic.Pow)),
        ([operator.iadd], _binary(functools.partial(arithmetic.Add, inplace=True))),
        ([operator.imul], _binary(functools.partial(arithmetic.Multiply, inplace=True))),
        (_spellings("cat", "concat", "concatenate"), _concat),
        (_spellings("conv2d"), _conv2d),
        (_spellings("linear"), _linear),
        (_spellings("softmax"), _along(nn.Softmax)),
        (_spellings("log_softmax"), _along(nn.LogSoftmax)),
        (_spellings("channel_shuffle"), _configured(movement.ChannelShuffle)),
        (["to", "type"], _configured(_cast)),
        (["float"], _configured(lambda: _cast(torch.float32))),
        (["long"], _configured(lambda: _cast(torch.int64))),
        (["view", "reshape"], _packing(WRAPPERS["Reshape"])),
        (["permute"], _packing(WRAPPERS["Permute"])),
        (["tile"], _packing(WRAPPERS["Tile"])),
        (["expand"], lambda *args: (movement.Expand(), args, {})),
        (["split"], lambda x, split_size, dim=0: (WRAPPERS["Split"](), (x, split_size, dim), {})),
        (["where"], lambda x, condition, other: (WRAPPERS["Where"](), (condition, x, other), {})),
        *((_spellings(name), _configured(kind)) for name, kind in _CONFIGURED.items()),
    ]
    return table | {call: replacement for calls, replacement in spelled for call in calls}


_REPLACEMENTS = _replacements()
