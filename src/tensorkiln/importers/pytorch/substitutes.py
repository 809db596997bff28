"""Operators that older opsets lack or define otherwise, written with those that they have.

If a substitute returns None, the operator's own older version is used.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorkiln.importers.pytorch.registry import Function
from tensorkiln.importers.pytorch.values import (
    BOOL,
    END,
    FLOAT,
    INT64,
    Value,
    along,
    building,
    concat,
    expand,
    is_fixed,
    move_axis,
    op,
    permute,
    positions,
    product,
    refuse,
    reshape,
    squeeze,
    tensor,
    unsqueeze,
)

SUBSTITUTES: dict[str, tuple[float, Callable[..., Value | Sequence[Value] | None]]] = {}


def before(opset: float, name: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        SUBSTITUTES[name] = (opset, function)
        return function

    return register


def _exactly(name: str, x: Value, *others: Value, **attributes: Any) -> Value:
    return building.get().node(name, [x, *others], attributes, [x.dtype])[0]


@before(math.inf, "Where")
def where(condition: Value, a: Value, b: Value) -> Value | None:
    """Few runtimes select among booleans."""
    return (condition & a) | (~condition & b) if a.dtype == BOOL else None


@before(11, "Equal")
def equal(a: Value, b: Value) -> Value | None:
    return ~((a < b) | (a > b) | op.IsNaN(a) | op.IsNaN(b)) if a.is_float else None


@before(12, "LessOrEqual")
def less_or_equal(a: Value, b: Value) -> Value:
    return (a < b) | op.Equal(a, b)


@before(12, "GreaterOrEqual")
def greater_or_equal(a: Value, b: Value) -> Value:
    return b <= a


@before(12, "Max")
def maximum(a: Value, b: Value) -> Value | None:
    return None if a.is_float else op.Where(a > b, a, b)


@before(12, "Min")
def minimum(a: Value, b: Value) -> Value | None:
    return None if a.is_float else op.Where(a < b, a, b)


@before(12, "Clip")
def clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value | None:
    if x.is_float and all(end is not None and end.constant is not None for end in (low, high)):
        return None
    x = x if low is None else op.Max(x, low)
    return x if high is None else op.Min(x, high)


@before(10, "IsInf")
def is_infinite(x: Value) -> Value:
    return op.Equal(op.Abs(x), math.inf)


@before(11, "Round")
def round_to_even(x: Value) -> Value:
    low = op.Floor(x)
    is_odd = low > op.Floor(low * 0.5) * 2
    return op.Where((x - low > 0.5) | (op.Equal(x - low, 0.5) & is_odd), low + 1, low)


@before(10, "Mod")
def mod(a: Value, b: Value, fmod: int = 0) -> Value:
    if a.is_float:
        return a - op.Floor(op.Abs(a / b)) * op.Sign(a / b) * b
    rest = a - a / b * b
    return rest if fmod else op.Where(~op.Equal(rest, 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


@before(14, "HardSwish")
def hard_swish(x: Value) -> Value:
    return x * op.HardSigmoid(x, alpha=1 / 6, beta=0.5)


@before(18, "Mish")
def mish(x: Value) -> Value:
    return x * op.Tanh(op.Softplus(x))


@before(12, "Celu")
def celu(x: Value, alpha: float) -> Value:
    return op.Elu(x / alpha) * alpha


@before(20, "Gelu")
def gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return x * 0.5 * (op.Tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * (op.Erf(x / math.sqrt(2)) + 1) * 0.5


def _along_last_axis(name: str, x: Value, axis: int = -1) -> Value:
    """Before opset 13 these take all the axes from `axis` on as one."""
    moved = move_axis(x, axis, -1)
    return move_axis(_exactly(name, moved, axis=x.rank - 1).known_as(moved.dims), -1, axis)


for _name in ("Softmax", "LogSoftmax"):
    before(13, _name)(functools.partial(_along_last_axis, _name))


@before(17, "LayerNormalization")
def layer_norm(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int, epsilon: float
) -> Value:
    axes = list(range(axis % x.rank, x.rank))
    wide = x if x.dtype.bitwidth > 16 else x.to(FLOAT)
    centred = wide - op.ReduceMean(wide, axes)
    y = (centred / op.Sqrt(op.ReduceMean(op.Pow(centred, 2.0), axes) + epsilon)).to(x.dtype) * scale
    return y if bias is None else y + bias


@before(23, "RMSNormalization")
def rms_norm(x: Value, scale: Value, *, axis: int, epsilon: float) -> Value:
    axes = list(range(axis % x.rank, x.rank))
    wide = x if x.dtype.bitwidth > 16 else x.to(FLOAT)
    return (wide / op.Sqrt(op.ReduceMean(wide * wide, axes) + epsilon)).to(x.dtype) * scale


@before(21, "GroupNormalization")
def group_norm(x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float) -> Value:
    groups = reshape(x, [x.size(0), num_groups, product(x.shape[1:]) // num_groups])
    ones, zeros = np.ones(num_groups), np.zeros(num_groups)
    y = reshape(op.InstanceNormalization(groups, ones, zeros, epsilon=epsilon), x.shape)
    return y * along(scale, 1, x.rank) + along(bias, 1, x.rank)


@before(14, "Reshape")
def reshape_without_allowzero(x: Value, shape: Value, allowzero: int = 0) -> Value | None:
    return op.Reshape(x, shape) if allowzero else None


@before(11, "Range")
def count(start: Value, limit: Value, delta: Value) -> Value:
    length = op.Relu(op.Ceil((limit - start).to(FLOAT) / delta)).to(INT64)
    ones = op.ConstantOfShape([length], value=np.ones(1, np.float32))
    return op.Squeeze(op.NonZero(ones), [0]).to(start.dtype) * delta + start


@before(14, "Trilu")
def triangle(x: Value, k: Value, *, upper: bool) -> Value:
    above = positions(x.size(-1)) - unsqueeze(positions(x.size(-2)), 1)
    return op.Where(above >= k if upper else above <= k, x, 0)


@before(11, "CumSum")
def running_sum(x: Value, axis: Value) -> Value | None:
    if axis.constant is None:
        return None
    index = int(axis.constant)
    steps = positions(x.size(index))
    terms = op.Where(unsqueeze(steps, 1) >= steps, unsqueeze(move_axis(x, index, -1), -2), 0)
    return move_axis(op.ReduceSum(terms, [-1], keepdims=0), -1, index)


@before(10, "Slice")
def slice_by_gathering(
    x: Value, starts: Value, ends: Value, axes: Value, steps: Value | None = None
) -> Value | None:
    is_plain = steps is None and starts.constant is not None and ends.constant is not None
    if is_plain or axes.constant is None or axes.constant.size != 1:
        return None
    axis, step = axes.constant.item(), 1 if steps is None else steps.constant
    if step is None:
        return None
    size, step = x.size(axis), int(np.ravel(step)[0])
    if isinstance(size, int) and starts.constant is not None and ends.constant is not None:
        chosen = np.arange(size)[starts.constant.item() : ends.constant.item() : step]
        return op.Gather(x, chosen, axis=axis)

    def clamped(end: Value) -> Value:
        end = op.Clip(squeeze(end, 0), -END // 2, END // 2)
        low, high = (0, size) if step > 0 else (-1, size - 1)
        return op.Clip(op.Where(end < 0, end + size, end), low, high)

    return op.Gather(x, op.Range(clamped(starts), clamped(ends), step), axis=axis)


@before(11, "TopK")
def smallest(x: Value, k: Value, *, axis: int, largest: bool = True) -> list[Value] | None:
    if largest:
        return None
    values, indices = op.several("TopK", 2, -x, k, axis=axis)
    return [-values, indices]


@before(11, "Gemm")
def gemm_without_bias(a: Value, b: Value, c: Value | None = None, **rest: Any) -> Value | None:
    return op.Gemm(a, b, [0.0], **rest) if c is None else None


@before(11, "DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value | None:
    if mode == "DCR":
        return None
    batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    blocks = reshape(x, [batch, depth, blocksize, blocksize, height, width])
    mixed = permute(blocks, [0, 1, 4, 2, 5, 3])
    return reshape(mixed, [batch, depth, height * blocksize, width * blocksize])


@before(11, "GatherElements")
def gather_elements(x: Value, index: Value, *, axis: int) -> Value:
    terms = [
        (index.to(INT64) if each == axis % x.rank else along(positions(size), each, x.rank))
        * product(x.shape[each + 1 :])
        for each, size in enumerate(index.shape)
    ]
    return op.Gather(reshape(x, [-1]), functools.reduce(op.Add, terms))


@before(11, "ScatterElements")
def scatter_elements(x: Value, index: Value, updates: Value, **attributes: Any) -> Value | None:
    if "reduction" in attributes:
        return None
    return _exactly("Scatter", x, index, updates, axis=attributes["axis"] % x.rank)


def _rows(x: Value, index: Value) -> tuple[Value, Value]:
    """The axes that `index` points into as one, and the index into that."""
    depth = index.size(-1)
    if not is_fixed(depth):
        refuse("it needs GatherND or ScatterND, which came in opset 11")
    sizes = x.shape[:depth]
    index = op.Where(index < 0, index + tensor(sizes), index)
    strides = tensor([product(sizes[axis + 1 :]) for axis in range(depth)])
    rows = op.ReduceSum(index * strides, [-1], keepdims=0)
    return reshape(x, [product(sizes), *x.shape[depth:]]), rows


@before(11, "GatherND")
def gather_rows(x: Value, index: Value) -> Value:
    return op.Gather(*_rows(x, index))


@before(11, "ScatterND")
def scatter_rows(x: Value, index: Value, updates: Value, **attributes: Any) -> Value | None:
    if attributes:
        return None
    flat, rows = _rows(x, index)
    updates = reshape(updates, [product(rows.shape), *flat.shape[1:]])
    rows = expand(along(reshape(rows, [-1]), 0, flat.rank), updates.shape)
    return reshape(op.ScatterElements(flat, rows, updates, axis=0), x.shape)


@before(19, "Pad")
def wrap(x: Value, pads: Value, *value: Value, mode: str = "constant") -> Value | None:
    if mode != "wrap" or pads.constant is None:
        return None
    for axis, (first, last) in enumerate(pads.constant.reshape(2, -1).T.tolist()):
        head = [op.Slice(x, [-first], [END], [axis])] if first else []
        tail = [op.Slice(x, [0], [last], [axis])] if last else []
        x = concat([*head, x, *tail], axis)
    return x


@before(20, "DFT")
def fourier_transform(x: Value, _length: None, axis: Value, *, inverse: bool) -> Value | None:
    if op.opset < 17 or axis.constant is None:
        return None
    return _exactly("DFT", x, axis=int(axis.constant), inverse=inverse)
