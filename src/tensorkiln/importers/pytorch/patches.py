"""Every change that is made to PyTorch's private functions. Each is undone after the trace.

They are written for the releases in `SUPPORTED_RELEASES`, and any other is refused: a patch that
missed its target could lose a condition that a trace relies on.
"""

from __future__ import annotations

import logging
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, cast
from unittest import mock

import torch
from torch import _meta_registrations
from torch._guards import ShapeGuard, SLoc
from torch._ops import OpOverload
from torch._subclasses import FakeTensorMode
from torch.export import ExportedProgram, _trace
from torch.fx.experimental import _config as symbolic_config
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.proxy import TracerBase
from torch.utils import _pytree as pytree

from tensorkiln.importers.pytorch.failures import Line, current_line, is_users_file

aten = torch.ops.aten

# The patches are the whole process's.
_LOCK = threading.RLock()


@contextmanager
def tracing() -> Iterator[None]:
    """PyTorch as it must be to capture, load or functionalize a program."""
    with symbolic_sizes(), ExitStack() as stack:
        stack.enter_context(mock.patch.object(TracerBase, "_filter_traceback_frames", _users_frame))
        # A failed export prints all that it had traced.
        stack.enter_context(mock.patch.object(_trace, "print", lambda *_, **__: None, create=True))
        stack.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)
        for operator, kernel in _KERNELS.items():
            stack.enter_context(_replaced(operator, kernel))
        yield


@contextmanager
def symbolic_sizes() -> Iterator[None]:
    """Sizes 0 and 1 are like any other, and whatever depends on a size leaves a guard."""
    with (
        _LOCK,
        quietly(),
        torch.no_grad(),
        cast(Any, symbolic_config).patch(backed_size_oblivious=True),
        _wrapped(FakeTensorMode, "dispatch", _dispatch),
        mock.patch.object(_meta_registrations, "pooling_output_shape_pad_lr", _pooled_size),
        mock.patch.object(ShapeEnv, "_get_sloc", lambda *_, **__: _Location()),
    ):
        yield


def export(
    module: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    dynamic_shapes: Any,
    *,
    on_inputs: Callable[[ShapeEnv, Sequence[Any]], None],
    around_call: Callable[[], AbstractContextManager[None]],
) -> ExportedProgram:
    """`torch.export.export`, which leaves guards and assigned attributes to its caller.

    `on_inputs` sees the flat symbolic inputs first, so the guards of a failed trace are known too.
    """

    def make_inputs(original: Callable[..., Any], *given: Any, **options: Any) -> Any:
        with _wrapped(ShapeEnv, "create_symbol", _symbol_that_may_be_zero):
            made = original(*given, **options)
        on_inputs(made[0].shape_env, pytree.tree_leaves(made[1:3]))
        return made

    with (
        tracing(),
        _wrapped(_trace, "make_fake_inputs", make_inputs),
        mock.patch.multiple(
            _trace,
            produce_guards_and_solve_constraints=lambda **_: None,
            _detect_attribute_assignment=lambda _: around_call(),
            register_buffer_assignment_hook=lambda *_: None,
        ),
    ):
        return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)


class _Location(SLoc):
    """Where a guard was made. PyTorch's own knows the user's line only under Dynamo."""

    def __init__(self) -> None:
        super().__init__(None, None)
        self.line = current_line()


def line_of(guard: ShapeGuard) -> Line | None:
    return guard.sloc.line if isinstance(guard.sloc, _Location) else None


def _wrapped(owner: object, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[Any]:
    """`wrapper` gets the original function, and then the arguments."""
    original = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **kw: wrapper(original, *args, **kw))


@contextmanager
def _replaced(operator: OpOverload, kernel: Callable[..., Any]) -> Iterator[None]:
    keys = {torch._C.DispatchKey.CompositeImplicitAutograd, *operator.py_kernels}
    try:
        with mock.patch.dict(operator.py_kernels, dict.fromkeys(keys, kernel)):
            operator._dispatch_cache.clear()
            yield
    finally:
        operator._dispatch_cache.clear()


@contextmanager
def quietly() -> Iterator[None]:
    """PyTorch logs a traceback before it raises, and warns of its own internals."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _users_frame(_tracer: TracerBase, stack: traceback.StackSummary) -> traceback.StackSummary:
    """PyTorch keeps only the frames of `forward`, so not the line in a function that it calls."""
    frames = [frame for frame in stack if is_users_file(frame.filename)]
    return traceback.StackSummary.from_list(frames[-1:])


def _symbol_that_may_be_zero(
    create: Callable[..., Any],
    shape_env: ShapeEnv,
    value: Any,
    source: Any,
    dynamic_dim: Any,
    constraint_dim: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """PyTorch declares sizes positive, so SymPy would decide `n > 0` without a guard."""

    def make(original: Callable[..., Any], *name: Any, **facts: Any) -> Any:
        return original(*name, nonnegative=facts.pop("positive"), **facts)

    is_positive = hasattr(constraint_dim, "vr") and constraint_dim.vr.lower > 0
    with nullcontext() if is_positive else _wrapped(symbolic_shapes, "make_symbol", make):
        return create(shape_env, value, source, dynamic_dim, constraint_dim, *args, **kwargs)


def squeezed_sizes(operator: object, args: Sequence[Any]) -> list[Any]:
    """The sizes that this call drops if they are 1."""
    if getattr(operator, "overloadpacket", None) not in _SQUEEZES or not args[0].ndim:
        return []
    axes = pytree.tree_leaves(args[1]) if len(args) > 1 else range(args[0].ndim)
    return [args[0].shape[axis] for axis in axes]


_SQUEEZES = (aten.squeeze, aten.squeeze_, aten.squeeze_copy)


def _dispatch(
    dispatch: Callable[..., Any],
    mode: FakeTensorMode,
    operator: OpOverload,
    types: Any,
    args: Sequence[Any] = (),
    kwargs: Any = None,
) -> Any:
    if operator in _KERNELS:
        with mode:
            return _KERNELS[operator](*args, **kwargs or {})
    # PyTorch would take a varying size not to be 1, and record nothing.
    for size in squeezed_sizes(operator, args):
        if symbolic_shapes.has_free_unbacked_symbols(size):
            symbolic_shapes.expect_true(size != 1)
        else:
            symbolic_shapes.guard_bool(size == 1)
    return dispatch(mode, operator, types, args, kwargs or {})


def _pooled_size(
    size: Any, kernel: int, before: int, after: int, stride: int, dilation: int, ceil_mode: bool
) -> Any:
    """PyTorch's formula without its branch: no window starts in the padding at the end."""
    span = dilation * (kernel - 1) + 1
    reach = min(after - span + stride - 1, -1) if ceil_mode else after - span
    return (size + before + reach) // stride + 1


def _max_pool1d(x: torch.Tensor, *options: Any, **named: Any) -> torch.Tensor:
    """PyTorch's own kernel fixes the length."""
    return cast(torch.Tensor, aten.max_pool1d_with_indices(x, *options, **named)[0])


def _recurrent_shapes(x: torch.Tensor, hx: Any, *options: Any) -> tuple[torch.Tensor, ...]:
    """PyTorch finds a layer's shapes by running every step, which is slow and fixes the length."""
    states = hx if isinstance(hx, list | tuple) else [hx]
    *_, bidirectional, _batch_first = options
    y = x.new_empty(*x.shape[:2], states[0].shape[2] * (1 + bidirectional))
    return (y, *(x.new_empty(state.shape) for state in states))


def _dropout(x: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    """Tracing makes a copy where PyTorch itself gives `x`, and so loses later writes to it."""
    return x * (torch.rand_like(x) >= p) * (1 / (1 - p) if p < 1 else 0) if train and p else x


_KERNELS: dict[OpOverload, Callable[..., Any]] = {
    aten.dropout.default: _dropout,
    aten.max_pool1d.default: _max_pool1d,
    **{x.input: _recurrent_shapes for x in (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu)},
}
