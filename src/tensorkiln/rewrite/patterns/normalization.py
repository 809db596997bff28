"""Normalization"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from tensorkiln.dtypes import Array
from tensorkiln.graph import symbolic
from tensorkiln.rewrite.builder import Builder, Operand
from tensorkiln.rewrite.patterns.common import (
    FUSE,
    constant_of,
    fixed_size,
    joined_shifts,
    number_of,
    per_channel,
    require_single_precision,
    reshaped,
    shape_of,
)
from tensorkiln.rewrite.rule import Example, pattern, require
from tensorkiln.rewrite.terms import Term, TermBuilder

_OVER_LAST_AXES = ("LayerNormalization", "RMSNormalization")
_BY_CHANNEL = ("GroupNormalization", "InstanceNormalization")


def _inverse_root(op: TermBuilder, term: Term) -> Term:
    return op.either(1 / op.Sqrt(term), term**-0.5, 1 / term**0.5)


def _normalized_shape(x: Operand, *axis_lists: Any) -> tuple[int, ...]:
    """The sizes of the last axes, which every one of the lists must name."""
    shape = shape_of(x)
    require(all(axis_lists), "a mean names no axes")
    last = list(range(len(shape) - len(axis_lists[0]), len(shape)))
    for axes in axis_lists:
        require(
            sorted(axis % len(shape) for axis in axes) == last, "a mean is not over the last axes"
        )
    return tuple(fixed_size(shape[axis], "the size of a normalized axis") for axis in last)


def _parameter(op: Builder, given: Operand, shape: symbolic.Shape) -> Operand:
    """A scale or a bias in exactly the normalized shape, as runtimes expect it."""
    if given.shape == shape:
        return given
    own = shape_of(given)
    fits = symbolic.broadcast_shapes(own, shape) == (1,) * (len(own) - len(shape)) + shape
    require(fits, f"{given.value.name!r} varies along other axes than the normalized ones")
    sizes = [fixed_size(size, "the size of a normalized axis") for size in shape]
    constant = constant_of(given)
    return op.constant(np.broadcast_to(constant.reshape(constant.shape[-len(sizes) :]), sizes))


def _layer_norm_match(
    op: TermBuilder, x: Term, axes: Term, spread_axes: Term, epsilon: Term, scale: Term, bias: Term
) -> Term:
    mean = op.ReduceMean(x, axes=axes)
    variance = op.either(
        op.ReduceMean((x - mean) ** 2, axes=spread_axes),
        op.ReduceMean(x**2, axes=spread_axes) - mean**2,
    )
    inverse = _inverse_root(op, variance + epsilon)
    factor = op.either(inverse, inverse * scale)
    return op.either((x - mean) * factor, x * factor + (bias - mean * factor))


def _layer_norm_example(
    op: Any, axes: Any = (-1,), spread_axes: Any = None, keepdims: int = 1, form: str = "torch"
) -> Any:
    x = op.input(4, 4, 4)
    mean = op.ReduceMean(x, axes=axes, keepdims=keepdims)
    centred = x - mean
    deviation = op.Sqrt(op.ReduceMean(centred**2.0, axes=spread_axes or axes) + 1e-5)
    if form == "keras":
        factor = op.Reciprocal(deviation) * op.weight(4)
        return x * factor + (op.weight(4) - mean * factor)
    return op.weight(4) * centred / deviation if form == "scale first" else centred / deviation


@pattern(
    _layer_norm_match,
    priority=FUSE,
    opset=17,
    changes_arithmetic=True,
    rescales=True,
    example=Example(
        _layer_norm_example,
        variants=[{"axes": (2, 1)}, {"form": "keras"}, {"form": "scale first"}, {"opset": 17}],
        near_misses=[{"axes": (1,)}, {"spread_axes": (1, 2)}, {"keepdims": 0}],
    ),
)
def layer_norm(
    op: Builder,
    x: Operand,
    axes: Any,
    spread_axes: Any,
    epsilon: Operand,
    scale: Operand | None,
    bias: Operand | None,
) -> Any:
    """LayerNormalization from `(x - mean) / sqrt(variance + epsilon)` over the last axes."""
    require_single_precision(x)
    shape = _normalized_shape(x, axes, spread_axes)
    return op.LayerNormalization(
        x,
        _parameter(op, scale, shape) if scale else np.ones(shape),
        bias and _parameter(op, bias, shape),
        axis=-len(shape),
        epsilon=number_of(epsilon),
    )


def _rms_norm_match(op: TermBuilder, x: Term, axes: Term, epsilon: Term, scale: Term) -> Term:
    inverse = _inverse_root(op, op.ReduceMean(x**2, axes=axes) + epsilon)
    return x * op.either(inverse, inverse * scale)


def _rms_norm_example(op: Any, axes: Any = (-1,), keepdims: int = 1, power: float = 2.0) -> Any:
    x = op.input(4, 4, 4)
    return x * (1 / op.Sqrt(op.ReduceMean(x**power, axes=axes, keepdims=keepdims) + 1e-6))


@pattern(
    _rms_norm_match,
    priority=FUSE,
    opset=23,
    changes_arithmetic=True,
    rescales=True,
    example=Example(
        _rms_norm_example,
        variants=[{"axes": (1, 2)}],
        near_misses=[{"axes": (0,)}, {"keepdims": 0}, {"power": 4.0}],
    ),
)
def rms_norm(op: Builder, x: Operand, axes: Any, epsilon: Operand, scale: Operand | None) -> Any:
    """RMSNormalization from `x / sqrt(mean(x * x) + epsilon)` over the last axes."""
    require_single_precision(x)
    shape = _normalized_shape(x, axes)
    factor = _parameter(op, scale, shape) if scale else op.constant(np.ones(shape), x.dtype)
    return op.RMSNormalization(x, factor, axis=-len(shape), epsilon=number_of(epsilon))


def _group_norm_match(
    op: TermBuilder, x: Term, groups: Term, scale: Term, bias: Term, epsilon: Term
) -> Term:
    grouped = op.bind(groups, reshaped(op, x))
    return reshaped(
        op,
        op.either(
            op.InstanceNormalization(grouped, scale, bias, epsilon=epsilon),
            op.LayerNormalization(grouped, 1, axis=2, epsilon=epsilon),
        ),
    )


def _group_norm_example(
    op: Any, groups: Any = (0, 2, -1), back: Any = None, layer: bool = False
) -> Any:
    x = op.input("n", 6, 2, 2)
    grouped, count = op.Reshape(x, groups), groups[1]
    if layer:
        normal = op.LayerNormalization(grouped, np.ones(12), axis=-1)
    else:
        normal = op.InstanceNormalization(grouped, op.weight(count), op.weight(count))
    return op.Reshape(normal, back or op.Shape(x))


@pattern(
    _group_norm_match,
    priority=FUSE,
    opset=21,
    changes_arithmetic=True,
    example=Example(
        _group_norm_example,
        variants=[{"layer": True, "groups": (0, 2, 12)}],
        near_misses=[{"groups": (0, 4, -1)}, {"groups": (1, 2, -1)}, {"back": (0, 4, 6)}],
    ),
)
def group_norm(
    op: Builder,
    x: Operand,
    groups: Operand,
    scale: Operand | None,
    bias: Operand | None,
    epsilon: float,
) -> Any:
    """GroupNormalization from the normalization of a tensor reshaped into its groups."""
    require_single_precision(x)
    shape, grouped = shape_of(x), shape_of(groups)
    require(min(len(shape), len(grouped)) > 2 and shape[0] == grouped[0], "the batch is regrouped")
    channels = fixed_size(shape[1], "the number of channels")
    count = fixed_size(grouped[1], "the number of groups")
    require(count and channels % count == 0, "a group ends inside a channel")

    def spread(per_group: Operand | None, otherwise: float) -> Array:
        values = constant_of(per_group) if per_group else np.full(count, otherwise)
        return np.repeat(values, channels // count)

    return op.GroupNormalization(
        x, spread(scale, 1), spread(bias, 0), num_groups=count, epsilon=epsilon
    )


def _any_norm(op: TermBuilder, y: Term, x: Term, scale: Term, bias: Term, settings: Term) -> Term:
    calls = (
        op.call(kind, x, scale, bias, attributes=settings)
        for kind in (*_OVER_LAST_AXES, *_BY_CHANNEL)
    )
    return op.bind(y, op.either(*calls))


def _like_scale(op: Builder, given: Operand, y: Operand, scale: Operand) -> Operand:
    """An operand that follows a normalization, in the shape of its scale."""
    shape = shape_of(y)
    if y.op_type in _OVER_LAST_AXES:
        require(scale.shape == shape[y.argument("axis") :], "the scale is broadcast")
        require(given.dtype == scale.dtype, "the scale has another type")
        return _parameter(op, given, shape_of(scale))
    require(scale.shape == shape[1:2], "the scale is not one number for each channel")
    channels = fixed_size(shape[1], "the number of channels")
    return op.constant(per_channel(given, len(shape), 1, channels), y.dtype)


def _affine_example(by: str) -> Example:
    def build(op: Any, kind: str = "LayerNormalization", shape: Any = (4,), **settings: Any) -> Any:
        bias = None if kind == "RMSNormalization" else op.weight(4)
        normal = op.call(kind, op.input(2, 4, 4, 4), op.weight(4), bias, **settings)
        return op.call(by, normal, op.weight(*shape))

    rms = [{"kind": "RMSNormalization"}]
    return Example(
        build,
        variants=[
            {"shape": (1, 1, 4)},
            {"shape": (), "epsilon": 0.1},
            {"kind": "GroupNormalization", "shape": (4, 1, 1), "num_groups": 2},
            {"kind": "InstanceNormalization", "shape": (4, 1, 1)},
            *(rms if by == "Mul" else []),
        ],
        near_misses=[
            {"shape": (4, 1)},
            {"shape": (1, 1, 1, 1, 4)},
            {"kind": "InstanceNormalization"},
            *(rms if by == "Add" else []),
        ],
    )


@pattern(
    lambda op, y, x, scale, settings, factor, bias=None: (
        _any_norm(op, y, x, scale, bias, settings) * factor
    ),
    priority=FUSE,
    changes_arithmetic=True,
    rescales=True,
    example=_affine_example("Mul"),
)
def norm_scale(
    op: Builder,
    y: Operand,
    x: Operand,
    scale: Operand,
    bias: Operand | None,
    settings: dict[str, Any],
    factor: Operand,
) -> Any:
    """Takes a following product into the scale of a normalization."""
    factor = _like_scale(op, factor, y, scale)
    if scale.number != 1 or bias is not None:
        parameters = (each for each in (scale, bias, factor) if each)
        require(all(each.is_constant for each in parameters), "a parameter is not a constant")
    scaled = factor if scale.number == 1 else scale * factor
    return op.call(y.op_type or "", x, scaled, bias and bias * factor, attributes=settings)


@pattern(
    lambda op, y, x, scale, settings, shift, bias=None: (
        _any_norm(op, y, x, scale, bias, settings) + shift
    ),
    priority=FUSE,
    rescales=True,
    example=_affine_example("Add"),
)
def norm_bias(
    op: Builder,
    y: Operand,
    x: Operand,
    scale: Operand,
    bias: Operand | None,
    settings: dict[str, Any],
    shift: Operand,
) -> Any:
    """Takes a following sum into the bias of a normalization."""
    require(y.op_type != "RMSNormalization", "RMSNormalization has no bias")
    shift = _like_scale(op, shift, y, scale)
    if bias is not None:
        require(bias.is_constant and shift.is_constant, "a bias is not a constant")
        shift = op.constant(joined_shifts(constant_of(bias), constant_of(shift)))
    return op.call(y.op_type or "", x, scale, shift, attributes=settings)


def _norm_casts_example(op: Any, narrow: Any = np.float16, scale: float = 1.0) -> Any:
    x = op.input(2, 8, dtype=narrow)
    normal = op.RMSNormalization(op.Cast(x, to=ir.DataType.FLOAT), np.full(8, scale, np.float32))
    return op.Cast(normal, to=ir.DataType.FLOAT16)


@pattern(
    lambda op, y, x, scale, settings, bias=None: op.Cast(
        _any_norm(op, y, op.Cast(x, to=ir.DataType.FLOAT), scale, bias, settings), to=op.any()
    ),
    priority=FUSE,
    changes_arithmetic=True,
    example=Example(_norm_casts_example, near_misses=[{"narrow": np.float64}, {"scale": 1.1}]),
)
def norm_casts(
    op: Builder,
    y: Operand,
    x: Operand,
    scale: Operand,
    bias: Operand | None,
    settings: dict[str, Any],
) -> Any:
    """Removes the casts to and from float32 around a normalization, which computes in it anyway."""
    require_single_precision(x)
    require(
        y.op_type in _OVER_LAST_AXES and y.argument("stash_type") == 1, "it would lose precision"
    )
    require(scale.number == 1 and bias is None, "its parameters would be rounded")
    return op.call(
        y.op_type or "", x, op.constant(constant_of(scale), x.dtype), attributes=settings
    )
