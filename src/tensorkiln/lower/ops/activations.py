"""Activation functions. Each is a formula of one element, with its attributes as keywords."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

from tensorkiln import te
from tensorkiln.dtypes import FLOAT32
from tensorkiln.errors import UnsupportedError
from tensorkiln.graph.traits import Trait
from tensorkiln.lower.ops.axes import require_choice, require_shape
from tensorkiln.lower.ops.broadcasting import elementwise, require_broadcast
from tensorkiln.lower.ops.registry import Function, operator
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.functions import horner
from tensorkiln.te.tensor import smooth

FORMULAS: dict[str, Callable[..., Expr]] = {}

# The normal distribution has 0.5 / p(a)^16 of its mass above a. This p is a minimax fit.
_TAIL = (
    *(1.0, 0.0498685941, 0.0211292923, 0.0033125807),
    *(-7.79135751e-06, 7.78984562e-05, -3.27250548e-06, 9.68054999e-07),
)


def activation(name: str, traits: Trait = Trait.NONE) -> Callable[[Function], Function]:
    def register(formula: Function) -> Function:
        @functools.wraps(formula)
        def apply(x: Tensor, **attributes: Any) -> Tensor:
            y = elementwise(functools.partial(formula, **attributes), x)
            return y if Trait.ABRUPT in traits else smooth(y)

        FORMULAS[name] = formula
        operator(name, traits=traits)(apply)
        return formula

    return register


def log_one_plus(x: Expr) -> Expr:
    """log1p of a finite x through `log`, which vectorizes. The ratio undoes the sum's rounding."""
    total = 1 + x
    return te.where(te.equal(total, 1), x, te.log(total) * (x / (total - 1)))


def _exp_minus_one(x: Expr) -> Expr:
    """expm1 of x <= 0 through `tanh`, which vectorizes."""
    half = te.tanh(x * 0.5)
    return 2 * half / (1 - half)


activation("Sigmoid", Trait.TABLE)(te.sigmoid)


@activation("Relu", Trait.CLAMP | Trait.HOMOGENEOUS)
def relu(x: Expr) -> Expr:
    return te.maximum(x, 0)


@activation("LeakyRelu", Trait.TABLE | Trait.HOMOGENEOUS)
def leaky_relu(x: Expr, *, alpha: float = 0.01) -> Expr:
    return te.where(x < 0, x * alpha, x)


@activation("HardSigmoid", Trait.TABLE)
def hard_sigmoid(x: Expr, *, alpha: float = 0.2, beta: float = 0.5) -> Expr:
    return te.clamp(x * alpha + beta, 0, 1)


@activation("HardSwish", Trait.TABLE)
def hard_swish(x: Expr) -> Expr:
    return x * hard_sigmoid(x, alpha=1 / 6)


@activation("Gelu", Trait.TABLE)
def gelu(x: Expr, *, approximate: str = "none") -> Expr:
    require_choice(approximate, ("none", "tanh"), "approximate")
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 = sigmoid(2 u)
        scale = 2 * math.sqrt(2 / math.pi)
        return x / (1 + te.exp(x * horner(x * x, (-scale, -0.044715 * scale))))
    return x * _normal_distribution(x)


def _normal_distribution(x: Expr) -> Expr:
    """In float32, 1 + erf would cancel the lower tail away, so the tail is fitted by itself."""
    if x.dtype is not FLOAT32:
        return te.erf(x * math.sqrt(0.5)) * 0.5 + 0.5
    fit = horner(abs(x), _TAIL)
    for _ in range(4):
        fit = fit * fit
    tail = 0.5 / fit
    return te.where(x < 0, tail, 1 - tail)


@activation("Swish", Trait.TABLE)
def swish(x: Expr, *, alpha: float = 1.0) -> Expr:
    return x / (1 + te.exp(x * -alpha))


@activation("Softplus", Trait.TABLE)
def softplus(x: Expr) -> Expr:
    return te.maximum(x, 0) + log_one_plus(te.exp(-abs(x)))


@activation("Mish", Trait.TABLE)
def mish(x: Expr) -> Expr:
    # tanh(log(1 + e)) = n / (n + 2) with n = e (e + 2), which is 1 from x = 20 on.
    e = te.exp(te.minimum(x, 20))
    n = e * (e + 2)
    return x * (n / (n + 2))


@activation("Softsign", Trait.TABLE)
def softsign(x: Expr) -> Expr:
    return x / (1 + abs(x))


@activation("Elu", Trait.TABLE)
def elu(x: Expr, *, alpha: float = 1.0) -> Expr:
    return te.where(x < 0, _exp_minus_one(x) * alpha, x)


@activation("Selu", Trait.TABLE)
def selu(
    x: Expr, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875
) -> Expr:
    return elu(x, alpha=alpha) * gamma


@activation("Celu", Trait.TABLE)
def celu(x: Expr, *, alpha: float = 1.0) -> Expr:
    te.require(alpha != 0, "alpha must not be 0")
    curve = _exp_minus_one if alpha > 0 else te.expm1
    return te.where(x < 0, curve(x / alpha) * alpha, x)


@activation("ThresholdedRelu", Trait.ABRUPT)
def thresholded_relu(x: Expr, *, alpha: float = 1.0) -> Expr:
    return te.where(x > alpha, x, 0)


@activation("Shrink", Trait.ABRUPT)
def shrink(x: Expr, *, bias: float = 0.0, lambd: float = 0.5) -> Expr:
    real = x if x.dtype.is_float else te.cast(x, "float64")
    shrunk = te.where(real < -lambd, real + bias, te.where(real > lambd, real - bias, 0))
    return te.cast(shrunk, x.dtype)


# Those that only a recurrent or a fused operator can name.
FORMULAS["Tanh"] = te.tanh
FORMULAS["Affine"] = lambda x, alpha=1.0, beta=0.0: x * alpha + beta
FORMULAS["ScaledTanh"] = lambda x, alpha=1.0, beta=1.0: te.tanh(x * beta) * alpha
FORMULAS["ParametricSoftplus"] = lambda x, alpha=1.0, beta=1.0: softplus(x * beta) * alpha
FORMULAS["Clip"] = lambda x, alpha=-math.inf, beta=math.inf: te.clamp(x, alpha, beta)


def named(
    name: str, alphas: Iterator[float | None], betas: Iterator[float | None]
) -> Callable[[Expr], Expr]:
    """The activation of this name. It draws only the parameters that it has."""
    formula = {key.lower(): each for key, each in FORMULAS.items()}.get(name.lower())
    if formula is None:
        raise UnsupportedError(f"the activation {name!r} is not one of {', '.join(FORMULAS)}")
    parameters = list(inspect.signature(formula).parameters)[1:]
    drawn = {
        key: next(source, None) for key, source in zip(parameters, (alphas, betas), strict=False)
    }
    return functools.partial(formula, **{k: v for k, v in drawn.items() if v is not None})


def _gated(formula: Callable[[Expr], Expr], gate: Tensor, value: Tensor) -> Tensor:
    require_shape(value, gate.shape, "B")
    return smooth(te.compute(gate.shape, lambda *i: formula(gate[i]) * value[i]))


@operator("SwiGLU")
def swiglu(a: Tensor, b: Tensor, *, alpha: float = 1.0) -> Tensor:
    return _gated(functools.partial(swish, alpha=alpha), a, b)


@operator("GeGLU")
def geglu(a: Tensor, b: Tensor, *, approximate: str = "none") -> Tensor:
    return _gated(functools.partial(gelu, approximate=approximate), a, b)


@operator("PRelu", traits=Trait.HOMOGENEOUS)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    require_broadcast(slope, x.shape, "the slope")
    return smooth(elementwise(lambda v, factor: te.where(v < 0, v * factor, v), x, slope))
