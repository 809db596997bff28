"""How PyTorch is set while it traces for us. All is put back afterwards."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast
from unittest import mock

import torch
from torch._ops import OpOverload
from torch.export import _trace
from torch.fx.experimental import _config as symbolic_config
from torch.fx.proxy import TracerBase

from tensorkiln.importers.pytorch.failures import is_users_file, quietly

# The settings are the whole process's.
_TRACING = threading.RLock()


@contextmanager
def tracing(sizes_are_alike: bool = True) -> Iterator[None]:
    with _TRACING, quietly(), any_size(sizes_are_alike), torch.no_grad(), ExitStack() as stack:
        stack.enter_context(mock.patch.object(TracerBase, "_filter_traceback_frames", _users_frame))
        # A failed export prints all that it had traced.
        stack.enter_context(mock.patch.object(_trace, "print", lambda *_, **__: None, create=True))
        stack.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)
        for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
            stack.enter_context(_kernel(getattr(torch.ops.aten, name).input, _recurrent_shapes))
        stack.enter_context(_kernel(torch.ops.aten.dropout.default, _dropout))
        yield


def any_size(enabled: bool = True) -> Any:
    """Sizes 0 and 1 are like any other, as an empty cache or a batch of one needs."""
    return cast(Any, symbolic_config).patch(backed_size_oblivious=enabled)


@contextmanager
def _kernel(operator: OpOverload, function: Callable[..., Any]) -> Iterator[None]:
    keys = {torch._C.DispatchKey.CompositeImplicitAutograd, *operator.py_kernels}
    try:
        with mock.patch.dict(operator.py_kernels, dict.fromkeys(keys, function)):
            operator._dispatch_cache.clear()
            yield
    finally:
        operator._dispatch_cache.clear()


def _users_frame(_tracer: TracerBase, stack: traceback.StackSummary) -> traceback.StackSummary:
    """PyTorch keeps only the frames of `forward`, so not the line in a function that it calls."""
    frames = [frame for frame in stack if is_users_file(frame.filename)]
    return traceback.StackSummary.from_list(frames[-1:])


def _recurrent_shapes(x: torch.Tensor, hx: Any, *options: Any) -> tuple[torch.Tensor, ...]:
    """PyTorch finds a layer's shapes by running every step, which is slow and fixes the length."""
    states = hx if isinstance(hx, list | tuple) else [hx]
    *_, bidirectional, _batch_first = options
    y = x.new_empty(*x.shape[:2], states[0].shape[2] * (1 + bidirectional))
    return (y, *(x.new_empty(state.shape) for state in states))


def _dropout(x: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    """Tracing makes a copy where PyTorch itself gives `x`, and so loses later writes to it."""
    return x * (torch.rand_like(x) >= p) * (1 / (1 - p) if p < 1 else 0) if train and p else x
