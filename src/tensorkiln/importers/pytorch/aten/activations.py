"""Activation functions."""

from __future__ import annotations

from tensorkiln.importers.pytorch.aten.arithmetic import log1p, unary
from tensorkiln.importers.pytorch.registry import aten
from tensorkiln.importers.pytorch.values import (
    Axis,
    Number,
    Operand,
    Value,
    along,
    cut,
    op,
    reshape,
    scaled,
    tensor,
)

for _name in ("Sigmoid", "HardSwish", "Mish", "Selu"):
    aten(_name.lower())(unary(_name))


@aten("relu")
def relu(x: Operand) -> Value:
    return op.Relu(x) if x.is_float else op.Max(x, 0)


@aten("hardtanh", "relu6")
def hardtanh(x: Operand, min_val: Number = 0, max_val: Number = 6) -> Value:
    return op.Clip(x, tensor(min_val, x.dtype), tensor(max_val, x.dtype))


@aten("leaky_relu")
def leaky_relu(x: Operand, negative_slope: float) -> Value:
    return op.LeakyRelu(x, alpha=float(negative_slope))


@aten("prelu")
def prelu(x: Operand, weight: Operand) -> Value:
    slopes = along(reshape(weight, [-1]), 1, x.rank) if x.rank > 1 else reshape(weight, [])
    return op.PRelu(x, slopes)


@aten("_prelu_kernel")
def prelu_kernel(x: Operand, weight: Operand) -> Value:
    return op.PRelu(x, weight)


@aten("elu")
def elu(x: Operand, alpha: float, scale: float, input_scale: float) -> Value:
    if input_scale == 1:
        return scaled(op.Elu(x, alpha=float(alpha)), scale)
    return scaled(op.Where(x > 0, x, (op.Exp(x * input_scale) - 1) * alpha), scale)


@aten("celu")
def celu(x: Operand, alpha: float) -> Value:
    return op.Celu(x, alpha=float(alpha)) if alpha > 0 else elu(x, alpha, 1, 1 / alpha)


@aten("gelu")
def gelu(x: Operand, approximate: str) -> Value:
    return op.Gelu(x, approximate=approximate)


@aten("silu")
def silu(x: Operand) -> Value:
    return x * op.Sigmoid(x)


@aten("glu")
def glu(x: Operand, dim: Axis) -> Value:
    half = x.size(dim) // 2
    return cut(x, dim, 0, half) * op.Sigmoid(cut(x, dim, half))


@aten("hardsigmoid")
def hardsigmoid(x: Operand) -> Value:
    return op.HardSigmoid(x, alpha=1 / 6, beta=0.5)


@aten("hardshrink")
def hardshrink(x: Operand, lambd: float) -> Value:
    return op.Where(op.Abs(x) <= lambd, 0, x)


@aten("softshrink")
def softshrink(x: Operand, lambd: float) -> Value:
    return x - op.Clip(x, -lambd, lambd)


@aten("threshold")
def threshold(x: Operand, threshold: Operand, value: Operand) -> Value:
    return op.Where(x <= threshold, value, x)


@aten("softplus")
def softplus(x: Operand, beta: float, threshold: float) -> Value:
    steep = scaled(x, beta)
    return op.Where(steep > threshold, x, scaled(op.Softplus(steep), 1 / beta))


@aten("log_sigmoid")
def log_sigmoid(x: Operand) -> Value:
    return op.Min(x, 0) - log1p(op.Exp(-op.Abs(x)))


@aten("softmax", "_softmax", "special_softmax")
def softmax(x: Operand, dim: Axis) -> Value:
    return op.Softmax(x, axis=dim)


@aten("log_softmax", "_log_softmax", "special_log_softmax")
def log_softmax(x: Operand, dim: Axis) -> Value:
    return op.LogSoftmax(x, axis=dim)
