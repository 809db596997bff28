"""Casts, arithmetic and activations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from tensorkiln.dtypes import Array
from tensorkiln.graph.reference.arithmetic import (
    OutOfRangeError,
    convert,
    erf,
    is_integer,
    limits,
    numpy_type,
    sigmoid,
)
from tensorkiln.graph.reference.registry import MICROSOFT, operator


@operator("Cast", since=6, widens=False)
def cast(x: Array, *, to: int, saturate: int = 1, round_mode: str = "up") -> Any:
    dtype = numpy_type(to)
    if dtype == x.dtype and not dtype.name.startswith("float8"):
        return x
    if dtype.kind == "O":
        return np.array([_spelled(item) for item in x.flat], object).reshape(x.shape)
    if x.dtype.kind == "O":
        return _parsed(x, dtype)
    if to == onnx.TensorProto.FLOAT8E8M0:
        return onnx.numpy_helper.to_float8e8m0(x.astype(np.float32), bool(saturate), round_mode)
    if x.dtype.kind == "V":  # the small types convert reliably only to NumPy's own
        x = x.astype(np.int8 if is_integer(x.dtype) else np.float32)
    if saturate and dtype.name.startswith("float8"):
        return onnx.numpy_helper.saturate_cast(x.astype(np.result_type(x, np.float32)), dtype)
    if is_integer(dtype) and dtype.kind == "V" and x.dtype.kind == "f":
        # The specification leaves it open, but its own cases want 0 for what does not fit.
        low, high = limits(dtype)
        x = np.where((x > low - 1) & (x < high + 1), x, 0)
    return convert(x, dtype)


@operator("CastLike", widens=False)
def cast_like(x: Array, like: Array, **options: Any) -> Any:
    return cast(x, to=onnx.helper.np_dtype_to_tensor_dtype(like.dtype), **options)


def _spelled(number: Any) -> str:
    if number.dtype.kind == "b" or is_integer(number.dtype):
        return str(int(number))
    text = f"{float(number):.8g}"
    return {"nan": "NaN", "inf": "INF", "-inf": "-INF"}.get(text, text)


def _parsed(x: Array, dtype: np.dtype[Any]) -> Array:
    def parse(text: str) -> Array:
        try:
            if is_integer(dtype) and text.strip().lstrip("+-").isdigit():
                low, high = limits(dtype)
                return np.array(min(max(int(text), low), high), dtype)  # exact beyond 2**53
            return convert(np.array(float(text)), dtype)
        except ValueError:
            raise OutOfRangeError(f"the string {text!r}, which is not a number") from None

    return np.array([parse(text) for text in x.flat], dtype).reshape(x.shape)


@operator("Pow", since=7, widens=False)
def power(x: Array, y: Array) -> Any:
    if not (is_integer(x.dtype) and is_integer(y.dtype)):
        # np.power takes a square root for 0.5, which is wrong at -inf.
        return convert(np.float_power(x.astype(np.float64), y.astype(np.float64)), x.dtype)
    # Unsigned arithmetic wraps. A negative power is a truncated 1 / x ** -y.
    magnitude = np.where(y < 0, -y, y).astype(np.uint64)
    wrapped = np.power(x.astype(np.uint64), magnitude).astype(x.dtype)
    return np.where((y < 0) & (np.abs(x) != 1), 0, wrapped)


@operator("Sum")
def sum_(*terms: Array) -> Any:
    return functools.reduce(np.add, terms)


@operator("Mean")
def mean(*terms: Array) -> Any:
    return sum_(*terms) / len(terms)


@operator("Clip", since=6)
def clip_by_attributes(x: Array, *, min: float = -3.4028235e38, max: float = 3.4028235e38) -> Any:
    return clip(x, np.asarray(min, x.dtype), np.asarray(max, x.dtype))


@operator("Clip", since=11)
def clip(x: Array, low: Array | None = None, high: Array | None = None) -> Any:
    """A zero that meets a limit of zero keeps its sign, as in ONNX Runtime and PyTorch."""
    for limit, bound in ((low, np.maximum), (high, np.minimum)):
        if limit is not None:
            x = np.where(x == limit.reshape(()), x, bound(x, limit.reshape(())))
    return x


@operator("Relu")
def relu(x: Array) -> Any:
    return clip(x, np.zeros((), x.dtype))


@operator("Erf")
def error_function(x: Array) -> Any:
    return convert(erf(x), x.dtype)


@operator("Gelu")
@operator("Gelu", domain=MICROSOFT)
def gelu(x: Array, *, approximate: str = "none") -> Any:
    wide = x.astype(np.float64)
    if approximate == "tanh":
        odd = np.tanh(math.sqrt(2 / math.pi) * (wide + 0.044715 * wide * wide * wide))
    else:
        odd = erf(wide / math.sqrt(2))
    return (wide * (1 + odd) / 2).astype(x.dtype)


@operator("Sigmoid")
def logistic(x: Array) -> Any:
    return sigmoid(x)


@operator("LeakyRelu")
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Any:
    return np.where(x < 0, x * alpha, x)


@operator("HardSigmoid")
def hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return np.clip(x * alpha + beta, 0, 1)


@operator("HardSwish")
def hard_swish(x: Array) -> Any:
    return x * hard_sigmoid(x, alpha=1 / 6)


@operator("Mish")
def mish(x: Array) -> Any:
    return x * np.tanh(np.logaddexp(0, x))


@operator("Softsign")
def softsign(x: Array) -> Any:
    return x / (1 + np.abs(x))


@operator("ThresholdedRelu")
def thresholded_relu(x: Array, *, alpha: float = 1.0) -> Any:
    return np.where(x > alpha, x, 0)


def activation(name: str, alpha: float | None = None, beta: float | None = None) -> Any:
    """An activation that a recurrent or a fused operator names, with its parameters."""
    defaults = {
        "affine": (1.0, 0.0),
        "hardsigmoid": (0.2, 0.5),
        "leakyrelu": (0.01, 0.0),
        "selu": (1.6732632, 1.050701),
    }.get(name.lower(), (1.0, 1.0))
    a = defaults[0] if alpha is None else alpha
    b = defaults[1] if beta is None else beta
    functions: dict[str, Callable[[Array], Any]] = {
        "": lambda x: x,
        "affine": lambda x: a * x + b,
        "clip": lambda x: np.clip(x, a, b),
        "elu": lambda x: np.where(x < 0, a * np.expm1(x), x),
        "hardsigmoid": lambda x: hard_sigmoid(x, alpha=a, beta=b),
        "hardswish": hard_swish,
        "leakyrelu": lambda x: leaky_relu(x, alpha=a),
        "parametricsoftplus": lambda x: a * np.logaddexp(0, b * x),
        "relu": lambda x: np.maximum(x, 0),
        "scaledtanh": lambda x: a * np.tanh(b * x),
        "selu": lambda x: b * np.where(x < 0, a * np.expm1(x), x),
        "sigmoid": sigmoid,
        "softplus": lambda x: np.logaddexp(0, x),
        "softsign": softsign,
        "tanh": np.tanh,
        "thresholdedrelu": lambda x: thresholded_relu(x, alpha=a),
    }
    if name.lower() not in functions:
        raise NotImplementedError(f"the activation {name!r} is not known")
    return functions[name.lower()]
