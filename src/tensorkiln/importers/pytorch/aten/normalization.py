"""Normalization layers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorkiln.importers.pytorch.aten.reductions import reduce, var_mean
from tensorkiln.importers.pytorch.registry import aten
from tensorkiln.importers.pytorch.values import (
    DOUBLE,
    Operand,
    Size,
    Value,
    full,
    is_fixed,
    op,
    reshape,
    tensor,
    unsqueeze,
)


def _or(given: Value | None, default: float, sizes: Sequence[Size], like: Value) -> Value:
    if given is not None:
        return given
    if is_fixed(*sizes):
        return tensor(np.full([int(size) for size in sizes], default), like.dtype)
    return full(sizes, default, like.dtype)


def _affine(x: Value, weight: Value | None, bias: Value | None) -> tuple[Value, Value]:
    return _or(weight, 1, [x.size(1)], x), _or(bias, 0, [x.size(1)], x)


@aten("batch_norm")
def batch_norm(
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    running_mean: Operand | None,
    running_var: Operand | None,
    eps: float,
    training: bool = False,
) -> Value:
    if training:
        running_var, running_mean = var_mean(x, [0, *range(2, x.rank)], unbiased=False)
    scale, shift = _affine(x, weight, bias)
    return op.BatchNormalization(x, scale, shift, running_mean, running_var, epsilon=float(eps))


@aten("_native_batch_norm_legit_no_training")
def batch_norm_for_inference(
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    running_mean: Operand,
    running_var: Operand,
    eps: float,
) -> list[Value]:
    nothing = tensor([], x.dtype)
    return [batch_norm(x, weight, bias, running_mean, running_var, eps), nothing, nothing]


@aten("instance_norm")
def instance_norm(
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    running_mean: Operand | None,
    running_var: Operand | None,
    use_input_stats: bool,
    eps: float,
) -> Value:
    if not use_input_stats:
        return batch_norm(x, weight, bias, running_mean, running_var, eps)
    return op.InstanceNormalization(x, *_affine(x, weight, bias), epsilon=float(eps))


@aten("group_norm")
def group_norm(
    x: Operand, num_groups: int, weight: Operand | None, bias: Operand | None, eps: float
) -> Value:
    planes = x if x.rank > 2 else unsqueeze(x, 2)
    scale, shift = _affine(x, weight, bias)
    y = op.GroupNormalization(planes, scale, shift, num_groups=num_groups, epsilon=float(eps))
    return y if x.rank > 2 else op.Squeeze(y, [2])


@aten("native_group_norm")
def native_group_norm(
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    N: Size,
    C: Size,
    HxW: Size,
    group: int,
    eps: float,
) -> list[Value]:
    variance, mean = var_mean(reshape(x, [N, group, C // group * HxW]), [2], unbiased=False)
    return [group_norm(x, group, weight, bias, eps), mean, 1 / op.Sqrt(variance + eps)]


@aten("layer_norm")
def layer_norm(
    x: Operand,
    normalized_shape: list[Size],
    weight: Operand | None,
    bias: Operand | None,
    eps: float,
) -> Value:
    scale = _or(weight, 1, normalized_shape, x)
    return op.LayerNormalization(x, scale, bias, axis=-len(normalized_shape), epsilon=float(eps))


@aten("native_layer_norm")
def native_layer_norm(
    x: Operand,
    normalized_shape: list[Size],
    weight: Operand | None,
    bias: Operand | None,
    eps: float,
) -> list[Value]:
    axes = list(range(x.rank - len(normalized_shape), x.rank))
    variance, mean = var_mean(x, axes, keepdim=True, unbiased=False)
    return [layer_norm(x, normalized_shape, weight, bias, eps), mean, 1 / op.Sqrt(variance + eps)]


@aten("rms_norm")
def rms_norm(
    x: Operand, normalized_shape: list[Size], weight: Operand | None, eps: float | None
) -> Value:
    default = np.finfo(np.float64 if x.dtype == DOUBLE else np.float32).eps
    scale, epsilon = _or(weight, 1, normalized_shape, x), float(default if eps is None else eps)
    return op.RMSNormalization(x, scale, axis=-len(normalized_shape), epsilon=epsilon)


@aten("_weight_norm")
def weight_norm(v: Operand, g: Operand, dim: int) -> Value:
    """A `dim` of -1 asks for the norm of the whole."""
    axes = [axis for axis in range(v.rank) if dim == -1 or axis != dim % v.rank]
    return v * (g / (reduce("ReduceL2", v, axes, True) if axes else op.Abs(v)))
