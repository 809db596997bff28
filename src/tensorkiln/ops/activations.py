"""Activation functions. Each is a formula of one element, with its attributes as keywords."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from tensorkiln import te
from tensorkiln.ops.broadcasting import elementwise, require_broadcast
from tensorkiln.ops.registry import Function, operator
from tensorkiln.te import Expr, Tensor

FORMULAS: dict[str, Callable[..., Expr]] = {}


def activation(name: str) -> Callable[[Function], Function]:
    def register(formula: Function) -> Function:
        @functools.wraps(formula)
        def apply(x: Tensor, **attributes: Any) -> Tensor:
            return elementwise(functools.partial(formula, **attributes), x)

        FORMULAS[name] = formula
        operator(name)(apply)
        return formula

    return register


activation("Sigmoid")(te.sigmoid)


@activation("Relu")
def relu(x: Expr) -> Expr:
    return te.maximum(x, 0)


@activation("LeakyRelu")
def leaky_relu(x: Expr, *, alpha: float = 0.01) -> Expr:
    return te.where(x < 0, x * alpha, x)


@activation("HardSigmoid")
def hard_sigmoid(x: Expr, *, alpha: float = 0.2, beta: float = 0.5) -> Expr:
    return te.clamp(x * alpha + beta, 0, 1)


@activation("HardSwish")
def hard_swish(x: Expr) -> Expr:
    return x * hard_sigmoid(x, alpha=1 / 6)


@activation("Gelu")
def gelu(x: Expr, *, approximate: str = "none") -> Expr:
    te.require(approximate in ("none", "tanh"), f"approximate={approximate!r} is not known")
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 = sigmoid(2 u)
        scale = 2 * math.sqrt(2 / math.pi)
        return x / (1 + te.exp(x * (x * x * (-0.044715 * scale) - scale)))
    return x * (te.erf(x * math.sqrt(0.5)) * 0.5 + 0.5)


@operator("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    require_broadcast(slope, x.shape, "the slope")
    return elementwise(lambda value, factor: te.where(value < 0, value * factor, value), x, slope)
