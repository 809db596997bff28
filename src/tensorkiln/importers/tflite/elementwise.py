"""Arithmetic, activations, comparisons, conversions and reductions."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np
from onnx_ir import Value

from tensorkiln.dtypes import Array
from tensorkiln.importers.tflite.file import Tensor
from tensorkiln.importers.tflite.graph import Graph, ints
from tensorkiln.importers.tflite.registry import Channels, Numbers, translates

_SAME_IN_ONNX = {
    "ABS": "Abs",
    "ADD": "Add",
    "CEIL": "Ceil",
    "COS": "Cos",
    "DIV": "Div",
    "ELU": "Elu",
    "EXP": "Exp",
    "FLOOR": "Floor",
    "HARD_SWISH": "HardSwish",
    "LOG": "Log",
    "LOGICAL_AND": "And",
    "LOGICAL_NOT": "Not",
    "LOGICAL_OR": "Or",
    "LOGISTIC": "Sigmoid",
    "MUL": "Mul",
    "NEG": "Neg",
    "POW": "Pow",
    "PRELU": "PRelu",
    "RELU": "Relu",
    "ROUND": "Round",
    "SIGN": "Sign",
    "SIN": "Sin",
    "SQRT": "Sqrt",
    "SUB": "Sub",
    "TANH": "Tanh",
}
COMPARISONS = {
    "EQUAL": "Equal",
    "GREATER": "Greater",
    "GREATER_EQUAL": "GreaterOrEqual",
    "LESS": "Less",
    "LESS_EQUAL": "LessOrEqual",
}
# These only compare and choose, which tensors that are quantized alike can do as integers.
_CHOICES = COMPARISONS | {"MAXIMUM": "Max", "MINIMUM": "Min", "SELECT_V2": "Where"}
_CLAMPS = {"RELU6": (0.0, 6.0), "RELU_N1_TO_1": (-1.0, 1.0), "RELU_0_TO_1": (0.0, 1.0)}
_REDUCTIONS = {
    "MEAN": "ReduceMean",
    "SUM": "ReduceSum",
    "REDUCE_PROD": "ReduceProd",
    "REDUCE_MAX": "ReduceMax",
    "REDUCE_MIN": "ReduceMin",
    "REDUCE_ANY": "ReduceMax",
    "REDUCE_ALL": "ReduceMin",
}
_LEAST_NORM = 1e-6

elementwise = functools.partial(translates, channels=Channels.EITHER)


@elementwise(*_SAME_IN_ONNX)
def same(g: Graph, *inputs: Tensor) -> Value:
    return g.op(_SAME_IN_ONNX[g.operator.kind], *inputs)


@elementwise(*_CHOICES, numbers=Numbers.MOVED)
def choose(g: Graph, *inputs: Tensor) -> Value:
    return g.op(_CHOICES[g.operator.kind], *inputs)


@elementwise(*_CLAMPS)
def clamp(g: Graph, x: Tensor) -> Value:
    return g.op("Clip", x, *_CLAMPS[g.operator.kind])


@elementwise("LEAKY_RELU")
def leaky_relu(g: Graph, x: Tensor, *, alpha: float = 0.0) -> Value:
    return g.op("LeakyRelu", x, alpha=alpha)


@elementwise("GELU")
def gelu(g: Graph, x: Tensor, *, approximate: bool = False) -> Value:
    return g.op("Gelu", x, approximate="tanh" if approximate else "none")


@elementwise("RSQRT")
def rsqrt(g: Graph, x: Tensor) -> Value:
    return g.op("Reciprocal", g.op("Sqrt", x))


@elementwise("SQUARE", "SQUARED_DIFFERENCE")
def square(g: Graph, x: Tensor, other: Tensor | None = None) -> Value:
    base = g.value_of(x) if other is None else g.op("Sub", x, other)
    return g.op("Mul", base, base)


@elementwise("ADD_N")
def add_n(g: Graph, *terms: Tensor) -> Value:
    return functools.reduce(functools.partial(g.op, "Add"), map(g.value_of, terms))


@elementwise("NOT_EQUAL", numbers=Numbers.MOVED)
def not_equal(g: Graph, a: Tensor, b: Tensor) -> Value:
    return g.op("Not", g.op("Equal", a, b))


@elementwise("FLOOR_DIV")
def floor_div(g: Graph, a: Tensor, b: Tensor) -> Value:
    if a.dtype.kind == "f" or a.quantization:
        return g.op("Floor", g.op("Div", a, b))
    return g.op("Div", g.op("Sub", a, g.op("Mod", a, b)), b)


@elementwise("FLOOR_MOD")
def floor_mod(g: Graph, a: Tensor, b: Tensor) -> Value:
    if a.dtype.kind != "f" and not a.quantization:
        return g.op("Mod", a, b)
    rest = g.op("Mod", a, b, fmod=1)
    opposed = g.op("Less", g.op("Mul", rest, g.op("Sign", b)), 0.0)
    return g.op("Where", opposed, g.op("Add", rest, b), rest)


@translates("SELECT", numbers=Numbers.MOVED)
def select(g: Graph, condition: Tensor, yes: Tensor, no: Tensor) -> Value:
    """A condition of one axis chooses along the first."""
    if condition.rank == 1 < yes.rank:
        return g.op("Where", g.op("Unsqueeze", condition, ints(*range(1, yes.rank))), yes, no)
    if any(x.may_lack_rank for x in (condition, yes)):
        # With the axes reversed, broadcasting aligns the first ones whatever the ranks are.
        return g.op(
            "Transpose", g.op("Where", *(g.op("Transpose", x) for x in (condition, yes, no)))
        )
    return g.op("Where", condition, yes, no)


@elementwise("CAST", numbers=Numbers.STORED)
def cast(g: Graph, x: Tensor) -> Value:
    return g.as_result(g.value_of(x))


@elementwise("QUANTIZE")
def quantize(g: Graph, x: Tensor) -> Value:
    return g.value_of(x)


@elementwise("DEQUANTIZE")
def dequantize(g: Graph, x: Tensor) -> Value | list[Value]:
    if x.data is None:
        return g.value_of(x) if x.quantization else g.as_result(g.value_of(x))
    # Weights stay constants, so that their readers can put their axes in order.
    if x.quantization or x.blocks:
        g.aliases[g.result] = dataclasses.replace(g.result, shape=x.shape, codes=x)
    else:
        widened = x.data.astype(g.result.dtype)
        g.aliases[g.result] = dataclasses.replace(g.result, shape=x.shape, data=widened)
    return []


@translates("DENSIFY", numbers=Numbers.STORED)
def densify(g: Graph, x: Tensor) -> list[Value]:
    """The reader has done it."""
    g.aliases[g.result] = x
    return []


@translates("SOFTMAX")
def softmax(g: Graph, x: Tensor, *, beta: float = 0.0) -> Value:
    return g.op("Softmax", x if beta == 1 else g.op("Mul", x, beta))


@translates("LOG_SOFTMAX")
def log_softmax(g: Graph, x: Tensor) -> Value:
    return g.op("LogSoftmax", x)


@translates("L2_NORMALIZATION")
def l2_normalization(g: Graph, x: Tensor) -> Value:
    return g.op("Div", x, g.op("Max", g.op("ReduceL2", x, ints(-1)), _LEAST_NORM))


def reduced_axes(g: Graph, x: Tensor, axes: Tensor) -> Array:
    return ints(*sorted({g.axis(axis, x.rank) for axis in g.known(axes).ravel().tolist()}))


@translates(*_REDUCTIONS)
def reduce(g: Graph, x: Tensor, axes: Tensor, *, keep_dims: bool = False) -> Value:
    kind = _REDUCTIONS[g.operator.kind]
    return g.op(kind, x, reduced_axes(g, x, axes), keepdims=keep_dims, noop_with_empty_axes=1)


@translates("ARG_MAX", "ARG_MIN", numbers=Numbers.STORED)
def arg_extreme(g: Graph, x: Tensor, axis: Tensor) -> Value:
    kind = "ArgMax" if g.operator.kind == "ARG_MAX" else "ArgMin"
    return g.as_result(g.op(kind, x, axis=g.known(axis).item(), keepdims=0))


@translates("TOPK_V2", numbers=Numbers.MOVED)
def top_k(g: Graph, x: Tensor, k: Tensor) -> list[Value]:
    values, positions = g.ops("TopK", 2, x, g.op("Reshape", g.int64(k), ints(1)))
    return [values, g.as_result(positions, 1)]


@translates("CUMSUM")
def cumsum(
    g: Graph, x: Tensor, axis: Tensor, *, exclusive: bool = False, reverse: bool = False
) -> Value:
    along = np.int64(g.known(axis).item())
    return g.op("CumSum", x, along, exclusive=exclusive, reverse=reverse)
