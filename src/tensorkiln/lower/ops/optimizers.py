"""One step of training: the optimizers of `ai.onnx.preview.training`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from tensorkiln import te
from tensorkiln.dtypes import FLOAT64
from tensorkiln.lower.ops.axes import require_choice, scalar
from tensorkiln.lower.ops.broadcasting import elementwise
from tensorkiln.lower.ops.registry import operator
from tensorkiln.te import Expr, Tensor

_TRAINING = "ai.onnx.preview.training"


def _stepped(
    update: Callable[..., Sequence[Expr]], rate: Expr, tensors: Sequence[Tensor], kinds: int
) -> list[Tensor]:
    """The inputs are all variables, all gradients, and so on. The outputs have no gradients."""
    te.require(len(tensors) % kinds == 0, f"each variable must bring {kinds} inputs")
    count = len(tensors) // kinds
    step = te.compute((), lambda: rate)

    def element(which: int, rate: Expr, *values: Expr) -> Expr:
        return update(te.cast(rate, values[0].dtype), *values)[which]

    return [
        elementwise(functools.partial(element, which), step, *tensors[variable::count])
        for which in range(kinds - 1)
        for variable in range(count)
    ]


def _real(x: Tensor, what: str) -> Expr:
    return te.cast(scalar(x, what), FLOAT64)


@operator(_TRAINING, "Adagrad")
def adagrad(
    r: Tensor,
    t: Tensor,
    *tensors: Tensor,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> list[Tensor]:
    def update(rate: Expr, x: Expr, g: Expr, h: Expr) -> Sequence[Expr]:
        g += x * norm_coefficient
        h += g * g
        return x - rate * g / (te.sqrt(h) + epsilon), h

    return _stepped(update, _real(r, "R") / (1 + _real(t, "T") * decay_factor), tensors, 3)


@operator(_TRAINING, "Adam")
def adam(
    r: Tensor,
    t: Tensor,
    *tensors: Tensor,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> list[Tensor]:
    def update(rate: Expr, x: Expr, g: Expr, v: Expr, h: Expr) -> Sequence[Expr]:
        g += x * norm_coefficient
        v = v * alpha + g * (1 - alpha)
        h = h * beta + g * g * (1 - beta)
        return (x - rate * v / (te.sqrt(h) + epsilon)) * (1 - norm_coefficient_post), v, h

    time = _real(t, "T")
    correction = te.sqrt(1 - te.power(beta, time)) / (1 - te.power(alpha, time))
    return _stepped(update, _real(r, "R") * te.where(time > 0, correction, 1), tensors, 4)


@operator(_TRAINING, "Momentum")
def momentum(
    r: Tensor,
    t: Tensor,
    *tensors: Tensor,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> list[Tensor]:
    require_choice(mode, ("standard", "nesterov"), "mode")

    def update(rate: Expr, x: Expr, g: Expr, v: Expr) -> Sequence[Expr]:
        g += x * norm_coefficient
        v = v * alpha + g * te.where(scalar(t, "T") > 0, te.const(beta, x.dtype), 1)
        return x - rate * (g + v * alpha if mode == "nesterov" else v), v

    return _stepped(update, _real(r, "R"), tensors, 3)
