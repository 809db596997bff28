"""Tables of embeddings."""

from __future__ import annotations

from tensorkiln.importers.pytorch.aten.indexing import index_copy, index_reduce, non_negative
from tensorkiln.importers.pytorch.aten.movement import from_end
from tensorkiln.importers.pytorch.aten.reductions import vector_norm
from tensorkiln.importers.pytorch.registry import aten
from tensorkiln.importers.pytorch.values import (
    INT64,
    Value,
    cut,
    full,
    op,
    positions,
    reshape,
    tensor,
    unsqueeze,
)


@aten("embedding")
def embedding(weight: Value, indices: Value, padding_idx: int) -> Value:
    return op.Gather(weight, non_negative(indices))


@aten("embedding_renorm")
def embedding_renorm(x: Value, indices: Value, max_norm: float, norm_type: float) -> Value:
    indices = tensor(from_end(reshape(indices, [-1]), x.size(0)))
    rows = op.Gather(x, indices)
    norms = vector_norm(rows, norm_type, [1], True)
    return index_copy(
        x, 0, indices, op.Where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)
    )


@aten("embedding_bag", folds=False)
def embedding_bag(
    weight: Value,
    indices: Value,
    offsets: Value,
    mode: int,
    per_sample_weights: Value | None,
    include_last_offset: bool,
    padding_idx: int | None = None,
) -> list[Value | None]:
    """Its other results serve only the gradient."""
    starts = offsets.to(INT64)
    count = offsets.size(0) - int(include_last_offset)
    begun = starts <= unsqueeze(positions(indices.size(0)), 1)
    bags = op.ReduceSum(begun.to(INT64), [1], keepdims=0) - 1
    # Padding goes into a spare bag.
    if padding_idx is not None:
        bags = op.Where(
            op.Equal(indices.to(INT64), from_end(padding_idx, weight.size(0))), tensor(count), bags
        )
    rows = op.Gather(weight, non_negative(indices))
    if per_sample_weights is not None:
        rows = rows * unsqueeze(per_sample_weights, 1)
    empty = full([count + 1, weight.size(1)], 0, weight.dtype)
    pooled = index_reduce(empty, 0, bags, rows, ("sum", "mean", "amax")[mode], mode == 0)
    return [cut(pooled, 0, 0, count), None, None, None]


@aten("_embedding_bag", "_embedding_bag_forward_only", folds=False)
def decomposed_embedding_bag(
    weight: Value,
    indices: Value,
    offsets: Value,
    mode: int,
    per_sample_weights: Value | None,
    include_last_offset: bool,
    padding_idx: int,
) -> list[Value | None]:
    """Here a `padding_idx` of -1 means none."""
    padding = None if padding_idx < 0 else padding_idx
    return embedding_bag(
        weight, indices, offsets, mode, per_sample_weights, include_last_offset, padding
    )
