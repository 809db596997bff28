"""Constant folding: results that are empty, or that PyTorch can compute during the export."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from tensorkiln.dtypes import Array
from tensorkiln.importers.pytorch import tensors
from tensorkiln.importers.pytorch.values import Dims, Type, Value, is_fixed, tensor

# A constant is computed if it is no larger than this, or than its operands.
_FOLDED_BYTES = 1 << 18


def known_results(target: OpOverload, given: Any, expected: Any) -> Any:
    """`given` is the positional and the keyword arguments. None means that they are not known."""
    results = pytree.tree_leaves(expected)
    if not results or not all(
        torch.is_tensor(x) and is_fixed(*tensors.dims_of(x)) for x in results
    ):
        return None
    if all(_is_empty(tensors.dims_of(x)) for x in results):
        return pytree.tree_map(
            lambda x: tensor(_empty(tensors.dims_of(x), tensors.type_of(x))), expected
        )
    values = [leaf for leaf in pytree.tree_leaves(given) if isinstance(leaf, Value)]
    if not _is_pure(target) or any(x.constant is None and not _is_empty(x.dims) for x in values):
        return None
    source_bytes = sum(x.constant.nbytes for x in values if x.constant is not None)
    if sum(int(x.numel()) * x.element_size() for x in results) > max(source_bytes, _FOLDED_BYTES):
        return None
    args, kwargs = pytree.tree_map(_real, given)
    try:
        computed = target(*args, **kwargs)
    except (RuntimeError, IndexError, ValueError):
        # The branch that holds it may never run.
        return None
    return pytree.tree_map_only(torch.Tensor, tensors.constant, computed)


def _is_pure(target: OpOverload) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in target.tags
    return target.namespace in ("aten", "prims") and not is_random and not target._schema.is_mutable


def _is_empty(dims: Dims) -> bool:
    return 0 in dims and is_fixed(*dims)


def _empty(dims: Any, dtype: Type) -> Array:
    return np.zeros(dims, dtype.numpy())


def _real(x: Any) -> Any:
    if isinstance(x, Value):
        return tensors.from_array(_empty(x.dims, x.dtype) if x.constant is None else x.constant)
    return torch.device("cpu") if isinstance(x, torch.device) else x
