"""PyTorch's decomposition of an operator that has no translation of its own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from tensorkiln.importers.pytorch import patches, tensors
from tensorkiln.importers.pytorch.values import refuse


def decomposition_of(target: OpOverload) -> Callable[..., Any] | None:
    return target.decompose if target._can_decompose() else decomposition_table.get(target)


def decompose(target: OpOverload, args: Any, kwargs: Any) -> fx.GraphModule | None:
    """A graph without mutation, whose inputs are the tensors and symbols among the arguments."""
    function = decomposition_of(target)
    if function is None:
        return None
    leaves, structure = pytree.tree_flatten((args, kwargs))
    traced = [i for i, x in enumerate(leaves) if isinstance(x, (torch.Tensor, *tensors.SYMBOLIC))]

    def parts(*inputs: Any) -> Any:
        replaced = dict(zip(traced, inputs, strict=True))
        args, kwargs = pytree.tree_unflatten(
            [replaced.get(index, leaf) for index, leaf in enumerate(leaves)], structure
        )
        # FX's own lists cannot be changed, which some decompositions do.
        args = [list(x) if isinstance(x, list) else x for x in args]
        return pytree.tree_leaves(function(*args, **kwargs))

    mode = detect_fake_mode(leaves) or torch._subclasses.FakeTensorMode()
    sizes = mode.shape_env
    unbacked = sizes.ignore_fresh_unbacked_symbols() if sizes else contextlib.nullcontext()
    try:
        with patches.symbolic_sizes(), mode, unbacked, enable_python_dispatcher():
            # One tensor may be two of the arguments, which tracing would take for one input.
            inputs = pytree.tree_map_only(torch.Tensor, torch.detach, [leaves[i] for i in traced])
            graph = make_fx(dispatch_functionalize(parts, FunctionalTensorMode()))(*inputs)
    except Exception as error:
        refuse(f"PyTorch cannot decompose it: {str(error).strip().partition(chr(10))[0]}")
    graph.graph.eliminate_dead_code()
    return graph
