"""Activation functions"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensorkiln.rewrite.builder import Builder, Operand
from tensorkiln.rewrite.patterns.common import (
    FUSE,
    number_of,
    require_float,
    require_single_precision,
    shape_of,
)
from tensorkiln.rewrite.rule import Example, pattern, require
from tensorkiln.rewrite.terms import Term, TermBuilder

_CUBIC = 0.044715
_SLOPE = math.sqrt(2 / math.pi)


def _gated(op: TermBuilder, x: Term, odd: Term) -> Term:
    """x times a function that runs from -1 to 1, moved to run from 0 to 1."""
    return op.either(0.5 * x * (1 + odd), x * (0.5 + 0.5 * odd))


def _gelu_erf_example(
    op: Any, root: float = math.sqrt(2), one: Any = 1.0, early: bool = False
) -> Any:
    x = op.input(2, 8)
    if early:
        return (x * 0.5) * (one + op.Erf(x * (1 / root)))
    return x * (op.Erf(x / root) + one) * 0.5


@pattern(
    lambda op, x: _gated(op, x, op.Erf(x * math.sqrt(0.5))),
    priority=FUSE,
    opset=20,
    changes_arithmetic=True,
    example=Example(
        _gelu_erf_example,
        variants=[{"early": True}, {"dtype": np.float16}],
        near_misses=[{"root": 1.41}, {"one": np.ones((3, 1, 1))}],
    ),
)
def gelu_erf(op: Builder, x: Operand) -> Any:
    """Gelu from `x * (1 + erf(x / sqrt(2))) / 2`."""
    return op.Gelu(x)


def _gelu_tanh_match(op: TermBuilder, x: Term) -> Term:
    argument = op.either(
        _SLOPE * (x + _CUBIC * x**3),
        _SLOPE * x * (1 + _CUBIC * x**2),
        _SLOPE * x + _SLOPE * _CUBIC * x**3,
    )
    return _gated(op, x, op.Tanh(argument))


@pattern(
    _gelu_tanh_match,
    priority=FUSE,
    opset=20,
    changes_arithmetic=True,
    example=Example(
        lambda op, inner=lambda x: _SLOPE * (x + _CUBIC * x**3.0): (
            0.5 * (x := op.input(2, 8)) * (1 + op.Tanh(inner(x)))
        ),
        variants=[
            {"inner": lambda x: (x * (x * x) * _CUBIC + x) * _SLOPE},
            {"inner": lambda x: (x + _CUBIC * x * x * x) * _SLOPE},
            {"inner": lambda x: x * _SLOPE * (1 + _CUBIC * x * x)},
            {"dtype": np.float16},
        ],
        near_misses=[
            {"inner": lambda x: _SLOPE * (x + 0.0447 * x**3.0)},
            {"inner": lambda x: _SLOPE * (x + _CUBIC * x**2.0)},
        ],
    ),
)
def gelu_tanh(op: Builder, x: Operand) -> Any:
    """Gelu from its approximation by tanh, with the cube as a power or as products."""
    return op.Gelu(x, approximate="tanh")


def _leaky_relu_match(op: TermBuilder, x: Term, slope: Term) -> Term:
    above = [op.Greater(x, 0), op.GreaterOrEqual(x, 0), op.Less(0, x), op.LessOrEqual(0, x)]
    below = [op.Less(x, 0), op.LessOrEqual(x, 0), op.Greater(0, x), op.GreaterOrEqual(0, x)]
    return op.either(
        op.Where(op.either(*above), x, x * slope), op.Where(op.either(*below), x * slope, x)
    )


def _leaky_relu_example(
    op: Any, test: str = "Greater", edge: float = 0.0, slope: Any = 0.1, order: int = 1
) -> Any:
    x = op.input(2, 3)
    return op.Where(op.call(test, x, edge), *(x, x * slope)[::order])


@pattern(
    _leaky_relu_match,
    priority=FUSE,
    rescales=True,
    example=Example(
        _leaky_relu_example,
        variants=[{"test": "Less", "order": -1}, {"slope": -2.0}, {"dtype": np.float16}],
        near_misses=[{"edge": 0.5}, {"test": "Less"}, {"slope": [0.1, 0.2, 0.3]}],
    ),
)
def leaky_relu(op: Builder, x: Operand, slope: Operand) -> Any:
    """LeakyRelu from `Where(x > 0, x, x * slope)`."""
    require_single_precision(x)
    return op.LeakyRelu(x, alpha=number_of(slope))


@pattern(
    lambda op, x, slope: op.Max(x, x * slope),
    priority=FUSE,
    rescales=True,
    example=Example(
        lambda op, slope=0.2: op.Max((x := op.input(2, 3)) * slope, x),
        near_misses=[{"slope": 1.5}],
    ),
)
def leaky_relu_max(op: Builder, x: Operand, slope: Operand) -> Any:
    """LeakyRelu from `Max(x, x * slope)`."""
    require_single_precision(x)
    require(0 < number_of(slope) <= 1, "the slope is not between 0 and 1")
    return op.LeakyRelu(x, alpha=number_of(slope))


def _silu_example(op: Any, gate: Any = lambda op, x: op.Sigmoid(x)) -> Any:
    x = op.input(2, 3)
    return x * gate(op, x)


@pattern(
    lambda op, x, alpha: op.either(x * op.Sigmoid(op.either(x, x * alpha)), x / (1 + op.Exp(-x))),
    priority=FUSE,
    opset=24,
    changes_arithmetic=True,
    example=Example(
        _silu_example,
        variants=[
            {"gate": lambda op, x: op.Sigmoid(1.702 * x)},
            {"gate": lambda op, x: op.Reciprocal(op.Exp(-x) + 1)},
        ],
        near_misses=[
            {"gate": lambda op, x: op.Sigmoid(op.input(2, 3))},
            {"gate": lambda op, x: op.Sigmoid(x * [1.0, 2.0, 3.0])},
        ],
    ),
)
def silu(op: Builder, x: Operand, alpha: Operand | None) -> Any:
    """Swish from `x * sigmoid(x)` or `x * sigmoid(alpha * x)`."""
    if alpha is None:
        return op.Swish(x)
    require_single_precision(x)
    return op.Swish(x, alpha=number_of(alpha))


def _clipped(op: TermBuilder, x: Term, top: float) -> Term:
    return op.either(
        op.Clip(x, 0, top),
        op.Min(op.either(op.Relu(x), op.Max(x, 0)), top),
        op.Max(op.Min(x, top), 0),
        op.Relu(op.Min(x, top)),
    )


@pattern(
    lambda op, x: op.either(
        x * op.HardSigmoid(x, alpha=1 / 6, beta=0.5), x * _clipped(op, x + 3, 6) / 6
    ),
    priority=FUSE,
    opset=14,
    changes_arithmetic=True,
    rescales=True,
    example=Example(
        lambda op, form=lambda op, x: x * op.Clip(x + 3, 0, 6) / 6: form(op, op.input(2, 8)),
        variants=[
            {"form": lambda op, x: op.HardSigmoid(x, alpha=1 / 6) * x},
            {"form": lambda op, x: x * (op.Min(op.Relu(x + 3), 6) * (1 / 6))},
        ],
        near_misses=[
            {"form": lambda op, x: op.HardSigmoid(x) * x},
            {"form": lambda op, x: x * op.Clip(x + 3, 0, 5) / 6},
        ],
    ),
)
def hard_swish(op: Builder, x: Operand) -> Any:
    """HardSwish from `x * clip(x + 3, 0, 6) / 6`, or from x times its HardSigmoid."""
    require_single_precision(x)
    return op.HardSwish(x)


@pattern(
    lambda op, x, alpha, beta: op.either(
        _clipped(op, x + 3, 6) / 6, _clipped(op, x * alpha + beta, 1)
    ),
    priority=FUSE,
    changes_arithmetic=True,
    rescales=True,
    example=Example(
        lambda op, form=lambda op, x: op.Clip(x + 3, 0, 6) / 6: form(op, op.input(2, 8)),
        variants=[
            {"form": lambda op, x: op.Clip(0.5 + 0.2 * x, 0, 1)},
            {"form": lambda op, x: op.Max(op.Min(x / 4 + 0.5, 1), 0)},
            {"opset": 10},
        ],
        near_misses=[
            {"form": lambda op, x: op.Clip(x + 3, None, 6) / 6},
            {"form": lambda op, x: op.Clip(0.2 * x + 0.5, 0, 2)},
        ],
    ),
)
def hard_sigmoid(op: Builder, x: Operand, alpha: Operand | None, beta: Operand | None) -> Any:
    """HardSigmoid from `clip(x + 3, 0, 6) / 6` or `clip(alpha * x + beta, 0, 1)`."""
    require_single_precision(x)
    if alpha is None or beta is None:
        return op.HardSigmoid(x, alpha=1 / 6, beta=0.5)
    return op.HardSigmoid(x, alpha=number_of(alpha), beta=number_of(beta))


@pattern(
    lambda op, x: x * op.Tanh(op.either(op.Softplus(x), op.Log(1 + op.Exp(x)))),
    priority=FUSE,
    opset=18,
    changes_arithmetic=True,
    example=Example(
        lambda op, soft=lambda op, x: op.Softplus(x): op.Tanh(soft(op, x := op.input(2, 3))) * x,
        variants=[{"soft": lambda op, x: op.Log(op.Exp(x) + 1)}],
        near_misses=[{"soft": lambda op, x: op.Log(op.Exp(x) + 2)}],
    ),
)
def mish(op: Builder, x: Operand) -> Any:
    """Mish from `x * tanh(softplus(x))`."""
    return op.Mish(x)


def _softmax_match(op: TermBuilder, x: Term, axes: Term, peak_axes: Term) -> Any:
    exponentials = op.Exp(op.either(x - op.ReduceMax(x, axes=peak_axes), x))
    return exponentials / op.ReduceSum(exponentials, axes=axes)


def _softmax_example(op: Any, axes: Any = (1,), keepdims: int = 1, shift: bool = True) -> Any:
    x = op.input(3, 3, 3)
    exponentials = op.Exp(x - op.ReduceMax(x, axes=axes) if shift else x)
    return exponentials / op.ReduceSum(exponentials, axes=axes, keepdims=keepdims)


@pattern(
    _softmax_match,
    priority=FUSE,
    changes_arithmetic=True,
    example=Example(
        _softmax_example,
        variants=[{"shift": False}, {"axes": (-1,), "opset": 11}],
        near_misses=[{"keepdims": 0}, {"axes": (1, 2)}, {"axes": None}, {"opset": 11}],
    ),
)
def softmax(op: Builder, x: Operand, axes: Any, peak_axes: Any) -> Any:
    """Softmax from `exp(x) / sum(exp(x))`, with or without the maximum subtracted first."""
    require_float(x)
    require(axes is not None and len(axes) == 1, "the sum is not along one axis")
    rank = len(shape_of(x))
    axis = axes[0] % rank
    # No axes mean all of them, and the maximum of all is as good a shift as any.
    is_shift = not peak_axes or axis in [each % rank for each in peak_axes]
    require(is_shift, "the maximum is along another axis")
    is_last = axis == rank - 1
    require(is_last or op.opset >= 13, "Softmax along an inner axis needs opset 13")
    return op.Softmax(x, axis=axis)
