"""Folding into Conv, ConvTranspose and Gemm"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.graph.folding import LARGE
from tensorkiln.graph.shape_rules import selected
from tensorkiln.rewrite.builder import Builder, Operand
from tensorkiln.rewrite.patterns.common import (
    FOLD,
    constant_of,
    fixed_size,
    joined_shifts,
    per_channel,
    require_float,
    shape_of,
    slice_bounds,
    sliced,
)
from tensorkiln.rewrite.rule import Example, pattern, require
from tensorkiln.rewrite.terms import Term, TermBuilder

_CONVOLUTIONS = ("Conv", "ConvTranspose")


def _layer(op: TermBuilder, y: Term, settings: Term, *kinds: str) -> Term:
    calls = (
        op.call(kind, op.any(), op.any(), op.any(), attributes=settings)
        for kind in kinds or (*_CONVOLUTIONS, "Gemm", "MatMul")
    )
    return op.bind(y, op.either(*calls))


@dataclass(frozen=True)
class _Layer:
    """A linear layer with constant weights, seen from its result."""

    y: Operand
    settings: dict[str, Any]

    def __post_init__(self) -> None:
        require_float(self.y)
        require(all(each.is_constant for each in self.y.inputs[1:]), "its weights are not constant")
        if self.y.op_type == "MatMul":
            shape_of(self.y.inputs[1], 2)

    @property
    def axis(self) -> int:
        return 1 if self.y.op_type in _CONVOLUTIONS else len(shape_of(self.y)) - 1

    def per_channel(self, operand: Operand) -> Array:
        shape = shape_of(self.y)
        channels = fixed_size(shape[self.axis], "the number of channels")
        return per_channel(operand, len(shape), self.axis, channels)

    def followed_by(self, op: Builder, scale: Array | None, shift: Array | None) -> Any:
        """The layer that computes `y * scale + shift`."""
        x, weights, *given = self.y.inputs
        settings, kind = dict(self.settings), self.y.op_type or ""
        bias = (
            settings.pop("beta", 1.0) * constant_of(given[0]).astype(np.float64) if given else None
        )
        if scale is not None:
            is_large = weights.facts.tensor is not None and weights.facts.tensor.size > LARGE
            require(not (is_large and weights.is_shared), "other layers use the same weights")
            factors = op.constant(self._along_weights(scale), weights.dtype)
            require(np.isfinite(constant_of(factors)).all(), "the scale is not finite")
            weights = weights * factors
            bias = None if bias is None else bias * scale
        if shift is not None:
            bias = shift if bias is None else joined_shifts(bias, shift)
        if kind == "MatMul" and bias is not None:
            kind = "Gemm"
            shape_of(x, 2)
        settings.pop("beta", None)
        return op.call(kind, x, weights, bias, attributes=settings)

    def _along_weights(self, scale: Array) -> Array:
        shape = shape_of(self.y.inputs[1])
        if self.y.op_type == "ConvTranspose":
            # Its weights are [inputs, outputs of one group, ...].
            groups = self.settings.get("group", 1)
            rows = np.repeat(scale.reshape(groups, -1), fixed_size(shape[0], "a size") // groups, 0)
            return rows.reshape(*rows.shape, *[1] * (len(shape) - 2))
        if self.y.op_type == "Conv" or self.settings.get("transB"):
            return scale.reshape(-1, *[1] * (len(shape) - 1))
        return scale


def _example_layer(op: Any, kind: str = "Conv", bias: bool = True, **settings: Any) -> Any:
    """Each kind has four output channels."""
    groups = settings.get("group", 1)
    shapes = {"Conv": (4, 4 // groups, 2, 2), "ConvTranspose": (4, 4 // groups, 2, 2)}
    size = {"Conv": (5, 5), "ConvTranspose": (3, 3)}.get(kind, ())
    x, weights = op.input("n", 4, *size), op.weight(*shapes.get(kind, (4, 4)))
    return op.call(
        kind, x, weights, op.weight(4) if bias and kind != "MatMul" else None, **settings
    )


_KINDS: list[dict[str, Any]] = [
    {"bias": False, "group": 2},
    {"kind": "ConvTranspose", "group": 2},
    {"kind": "Gemm", "transB": 1, "alpha": 0.5, "beta": 2.0},
    {"kind": "Gemm", "bias": False, "beta": 2.0},
]


def _batch_norm_example(op: Any, learned: bool = True, **layer: Any) -> Any:
    scale = op.weight(4) if learned else op.input(4)
    statistics = op.weight(4), op.weight(4, low=0.5, high=2)
    y = _example_layer(op, **layer)
    return op.BatchNormalization(y, scale, op.weight(4), *statistics, epsilon=0.01)


@pattern(
    lambda op, y, settings, scale, shift, mean, variance, epsilon: op.BatchNormalization(
        _layer(op, y, settings), scale, shift, mean, variance, epsilon=epsilon, momentum=op.any()
    ),
    priority=FOLD,
    changes_arithmetic=True,
    when_compiling=False,
    rescales=True,
    example=Example(
        _batch_norm_example,
        variants=[*_KINDS, {"kind": "MatMul"}, {"opset": 9}],
        near_misses=[{"learned": False}],
    ),
)
def fold_batch_norm(
    op: Builder,
    y: Operand,
    settings: dict[str, Any],
    scale: Operand,
    shift: Operand,
    mean: Operand,
    variance: Operand,
    epsilon: float,
) -> Any:
    """Takes BatchNormalization into the weights and the bias of the layer before it."""
    layer = _Layer(y, settings)
    require(layer.axis == 1, "the layer's channels are not the normalized axis")
    gamma, beta, mu, sigma_squared = (
        constant_of(each).astype(np.float64) for each in (scale, shift, mean, variance)
    )
    require((sigma_squared + epsilon > 0).all(), "a variance is not positive")
    factor = gamma / np.sqrt(sigma_squared + epsilon)
    return layer.followed_by(op, factor, beta - mu * factor)


def _channelwise_example(by: str, *variants: dict[str, Any]) -> Example:
    def build(op: Any, shape: Any = None, by: str = by, **layer: Any) -> Any:
        y = _example_layer(op, **layer)
        shape = (4, 1, 1)[: len(y.shape) - 1] if shape is None else shape
        return op.call(by, y, op.weight(*shape, low=0.5))

    return Example(
        build,
        variants=[*_KINDS, {"shape": ()}, *variants],
        near_misses=[{"shape": (4,)}, {"shape": (1, 1, 4, 1, 1)}, {"shape": (4, 4, 4)}],
    )


@pattern(
    lambda op, y, settings, scale: _layer(op, y, settings) * scale,
    priority=FOLD,
    changes_arithmetic=True,
    when_compiling=False,
    rescales=True,
    example=_channelwise_example("Mul", {"by": "Div"}, {"kind": "MatMul"}),
)
def fold_scale(op: Builder, y: Operand, settings: dict[str, Any], scale: Operand) -> Any:
    """Takes a product with one constant for each channel into the layer before it."""
    layer = _Layer(y, settings)
    return layer.followed_by(op, layer.per_channel(scale), None)


def _bias_match(op: TermBuilder, y: Term, settings: Term, added: Term, subtracted: Term) -> Term:
    layer = _layer(op, y, settings, *_CONVOLUTIONS, "Gemm")
    return op.either(layer + added, layer - subtracted)


@pattern(
    _bias_match,
    priority=FOLD,
    when_compiling=False,
    example=_channelwise_example("Add", {"by": "Sub"}),
    rescales=True,
)
def fold_bias(
    op: Builder, y: Operand, settings: dict[str, Any], added: Operand | None, subtracted: Operand
) -> Any:
    """Takes a sum with one constant for each channel into the bias of the layer before it."""
    layer = _Layer(y, settings)
    shift = layer.per_channel(added) if added else -layer.per_channel(subtracted)
    return layer.followed_by(op, None, shift)


def _own_padding(y: Operand, settings: dict[str, Any]) -> Array:
    """A convolution's padding as [before or after, spatial axis]. Takes it out of the settings."""
    is_explicit = settings.pop("auto_pad", "NOTSET") in ("NOTSET", "VALID")
    require(is_explicit and "output_shape" not in settings, "its padding is automatic")
    spatial = len(shape_of(y)) - 2
    return np.array(settings.pop("pads", (0,) * 2 * spatial)).reshape(2, spatial)


def _padding_example(
    op: Any,
    amounts: Any = (0, 0, 1, 0, 0, 0, 1, 1),
    value: Any = None,
    mode: Any = None,
    kind: str = "Conv",
    **settings: Any,
) -> Any:
    padded = op.Pad(op.input(1, 2, "height", 5), amounts, value, mode=mode)
    return op.call(kind, padded, op.weight(2, 2, 3, 3), **settings)


@pattern(
    lambda op, x, pads, value, axes, weights, y, settings, bias=None: op.bind(
        y,
        op.either(
            *(
                op.call(
                    kind,
                    op.Pad(x, pads=pads, constant_value=value, axes=axes),
                    weights,
                    bias,
                    attributes=settings,
                )
                for kind in _CONVOLUTIONS
            )
        ),
    ),
    priority=FOLD,
    when_compiling=False,
    example=Example(
        _padding_example,
        variants=[
            {"pads": (1, 0, 0, 1), "strides": (2, 1), "value": 0.0},
            {"auto_pad": "VALID", "opset": 10},
            {"kind": "ConvTranspose", "pads": (2, 1, 2, 1), "strides": (2, 1)},
        ],
        near_misses=[
            {"value": 1.0},
            {"mode": "reflect"},
            {"amounts": (1, 0, 0, 0, 0, 0, 0, 0)},
            {"amounts": (0, 0, 0, -1, 0, 0, 0, 0)},
            {"auto_pad": "SAME_UPPER"},
            {"kind": "ConvTranspose"},
        ],
    ),
)
def fold_padding(
    op: Builder,
    x: Operand,
    pads: Any,
    value: Any,
    axes: Any,
    weights: Operand,
    bias: Operand | None,
    y: Operand,
    settings: dict[str, Any],
) -> Any:
    """Takes a Pad with zeros into the padding of the Conv or ConvTranspose after it."""
    require(not np.any(value), "the padding is not zero")
    extra = np.zeros((2, len(shape_of(y))), np.int64)
    extra[:, list(axes or range(extra.shape[1]))] = np.reshape(pads, (2, -1))
    require(not extra[:, :2].any() and extra.min() >= 0, "it crops, or pads the batch or channels")
    settings = dict(settings)
    # Zeros around a transposed convolution's input add a border, of which its padding crops less.
    strides = np.array(settings.get("strides", 1))
    total = _own_padding(y, settings) + extra[:, 2:] * (1 if y.op_type == "Conv" else -strides)
    require(total.min() >= 0, "the padding of ConvTranspose cannot be negative")
    return op.call(y.op_type or "", x, weights, bias, attributes=settings, pads=total.ravel())


@pattern(
    lambda op, y, settings, kept: op.bind(
        kept, sliced(op, _layer(op, y, settings, "ConvTranspose"))
    ),
    priority=FOLD,
    when_compiling=False,
    example=Example(
        lambda op, axis=2, step=1: op.Slice(
            _example_layer(op, "ConvTranspose", strides=(2, 2)), [1], [-2], [axis], [step]
        ),
        variants=[{"axis": -1}],
        near_misses=[{"axis": 1}, {"step": 2}],
    ),
)
def fold_cropping(op: Builder, y: Operand, settings: dict[str, Any], kept: Operand) -> Any:
    """Takes a Slice that trims the border of a ConvTranspose into its padding."""
    settings = dict(settings)
    pads = _own_padding(y, settings)
    for axis, (start, end, step) in slice_bounds(kept).items():
        size = fixed_size(shape_of(y)[axis], "the size of a trimmed axis")
        positions = selected(size, start, end, step)
        require(axis >= 2 and step == 1 and positions, "it does more than trim the border")
        pads[:, axis - 2] += positions.start, size - positions.stop
    return op.ConvTranspose(*y.inputs, attributes=settings, pads=pads.ravel())


@pattern(
    lambda op, a, b, bias: op.MatMul(a, b) + bias,
    priority=FOLD,
    when_compiling=False,
    example=Example(
        lambda op, rows=("n",), bias=(4,): (
            op.weight(*bias) + op.MatMul(op.input(*rows, 3), op.weight(3, 4))
        ),
        variants=[{"bias": ()}, {"rows": (2,), "bias": (2, 1)}],
        near_misses=[{"rows": (2, 2)}, {"rows": (1,), "bias": (2, 4)}, {"bias": (1, 1, 4)}],
    ),
)
def matmul_add(op: Builder, a: Operand, b: Operand, bias: Operand) -> Any:
    """Gemm from the product of two matrices plus a bias."""
    require_float(a)
    require(len(shape_of(a)) == len(shape_of(b)) == 2, "an operand is not a matrix")
    require(bias.is_constant or len(shape_of(bias)) < 2, "the addend is not a bias")
    return op.Gemm(a, b, bias)


@pattern(
    lambda op, a, b, first, settings, bias=None: op.either(
        op.Gemm(op.bind(first, op.Transpose(a, perm=(1, 0))), b, bias, attributes=settings),
        op.Gemm(a, op.Transpose(b, perm=(1, 0)), bias, attributes=settings),
    ),
    priority=FOLD,
    shares=True,
    example=Example(
        lambda op, perm=(1, 0), order=1, transA=0: op.Gemm(
            *(op.Transpose(op.input(3, 3), perm=perm), op.input(3, 3))[::order], transA=transA
        ),
        variants=[{"order": -1}, {"transA": 1}],
        near_misses=[{"perm": (0, 1)}],
    ),
)
def gemm_transpose(
    op: Builder,
    a: Operand,
    b: Operand,
    bias: Operand | None,
    first: Operand | None,
    settings: dict[str, Any],
) -> Any:
    """Takes the Transpose of an operand into Gemm."""
    flag = "transA" if first else "transB"
    return op.Gemm(a, b, bias, attributes={**settings, flag: int(not settings.get(flag))})
