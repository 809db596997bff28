"""Attention.

`onnx.reference` lays the causal mask over a broadcast one as if it had one query, and lets the
unused rows of a cache reach the result.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.graph.reference.registry import operator


@operator("Attention", since=23, widens=False)
def attention(
    q: Array, k: Array, v: Array, mask: Array | None = None, *caches: Any, **options: Any
) -> Any:
    from onnx.reference.ops.op_attention import _compute_attention  # slow to import

    if mask is not None and mask.ndim:
        mask = np.broadcast_to(mask, (*mask.shape[:-2], q.shape[-2], mask.shape[-1]))
    options["_validate_attention25"] = False
    y, keys, values, scores = _compute_attention(q, k, v, mask, *caches, **options)
    if len(caches) == 3 and caches[2] is not None:
        used = np.arange(k.shape[-2])[:, None] < caches[2].reshape(-1, *[1] * (k.ndim - 1))
        k, v = (np.where(used, x, np.zeros((), x.dtype)) for x in (k, v))
        y, _, _, masked = _compute_attention(q, k, v, mask, *caches, **options)
        scores = masked if options.get("qk_matmul_output_mode", 0) >= 2 else scores
    return y, keys, values, scores
