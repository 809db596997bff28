"""Random operators, on SplitMix64: element i is a hash of a key and i, so any order gives the same.

Each draw of a tensor takes its key from the seed and the counter in the context, and counts on.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence

from tensorkiln import dtypes, te
from tensorkiln.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT64, DType
from tensorkiln.graph.traits import Trait
from tensorkiln.loops import Procedure
from tensorkiln.lower.flow import Region
from tensorkiln.lower.ops.axes import require_rank, scalar
from tensorkiln.lower.ops.registry import operator
from tensorkiln.te import Dim, Expr, Status, Tensor
from tensorkiln.te.expr import Const
from tensorkiln.te.tensor import Mutable

_GOLDEN_RATIO = 0x9E3779B97F4A7C15


def _word(value: int) -> Expr:
    return Const(value, UINT64)


def _hashed(key: Expr, position: Dim) -> Expr:
    z = key + (te.cast(position, UINT64) + 1) * _word(_GOLDEN_RATIO)
    z = (z ^ (z >> 30)) * _word(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * _word(0x94D049BB133111EB)
    return z ^ (z >> 31)


def _uniform_stream(region: Region, seed: float | None, dtype: DType) -> Callable[[Dim], Expr]:
    """A fresh stream of numbers in [0, 1), by position. A node's own seed selects another."""
    region.flush()
    caller_seed, counter = (
        region.context.setdefault(field, Mutable([], UINT64, field))
        for field in ("seed", "counter")
    )
    (own_seed,) = struct.unpack("<Q", struct.pack("<d", seed or 0))
    family = _hashed(_hashed(caller_seed[()], 0), _word(own_seed))
    key = region.snapshot(te.full([], _hashed(family, counter[()]), UINT64))
    region.write(counter, te.full([], counter[()] + 1, UINT64))
    bits, real, whole = (53, FLOAT64, INT64) if dtype is FLOAT64 else (24, FLOAT32, INT32)

    def draw(position: Dim) -> Expr:
        return te.cast(te.cast(_hashed(key[()], position) >> (64 - bits), whole), real) * 2.0**-bits

    return draw


def _float_type(code: int | None, like: DType = FLOAT32) -> DType:
    dtype = like if code is None else dtypes.from_onnx(code)
    te.require(dtype.is_float, f"it draws floating-point numbers, not {dtype}")
    return dtype


def _uniform(
    region: Region, shape: Sequence[Dim], dtype: DType, low: float, high: float, seed: float | None
) -> Tensor:
    draw = _uniform_stream(region, seed, dtype)
    return te.compute(
        shape, lambda *i: te.cast(draw(te.ravel(i, shape)) * (high - low) + low, dtype), "uniform"
    )


def _normal(
    region: Region,
    shape: Sequence[Dim],
    dtype: DType,
    mean: float,
    scale: float,
    seed: float | None,
) -> Tensor:
    radii, angles = _uniform_stream(region, seed, dtype), _uniform_stream(region, seed, dtype)

    def element(*i: Expr) -> Expr:
        # The Box-Muller transform.
        position = te.ravel(i, shape)
        radius = te.sqrt(te.log(1 - radii(position)) * -2)
        return te.cast(radius * te.cos(angles(position) * math.tau) * scale + mean, dtype)

    return te.compute(shape, element, "normal")


@operator("RandomUniform", traits=Trait.RANDOM)
def random_uniform(
    *,
    shape: Sequence[int],
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    region: Region,
) -> Tensor:
    return _uniform(region, [te.size(size) for size in shape], _float_type(dtype), low, high, seed)


@operator("RandomUniformLike", widens=False, traits=Trait.RANDOM)
def random_uniform_like(
    x: Tensor,
    *,
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    region: Region,
) -> Tensor:
    return _uniform(region, x.shape, _float_type(dtype, x.dtype), low, high, seed)


@operator("RandomNormal", traits=Trait.RANDOM)
def random_normal(
    *,
    shape: Sequence[int],
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    region: Region,
) -> Tensor:
    return _normal(region, [te.size(size) for size in shape], _float_type(dtype), mean, scale, seed)


@operator("RandomNormalLike", widens=False, traits=Trait.RANDOM)
def random_normal_like(
    x: Tensor,
    *,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    region: Region,
) -> Tensor:
    return _normal(region, x.shape, _float_type(dtype, x.dtype), mean, scale, seed)


@operator("Bernoulli", traits=Trait.RANDOM)
def bernoulli(
    p: Tensor, *, dtype: int | None = None, seed: float | None = None, region: Region
) -> Tensor:
    draw = _uniform_stream(region, seed, p.dtype)
    result = p.dtype if dtype is None else dtypes.from_onnx(dtype)
    return te.compute(p.shape, lambda *i: te.cast(draw(te.ravel(i, p.shape)) < p[i], result))


@operator("Multinomial", traits=Trait.RANDOM)
def multinomial(
    logits: Tensor,
    *,
    sample_size: int = 1,
    dtype: int = INT32.onnx,
    seed: float | None = None,
    region: Region,
) -> Tensor:
    require_rank(logits, 2, "the input")
    batch, classes = logits.shape
    result = dtypes.from_onnx(dtype)
    te.require(result in (INT32, INT64), f"dtype must be int32 or int64, not {result}")
    te.require(te.as_index(classes) > 0, "there must be at least one class")
    k = te.reduce_axis(classes)
    top = te.compute([batch], lambda n: te.max(logits[n, k], k))
    message = "the largest log-probability of each row must be finite"
    te.require_all([batch], lambda n: abs(top[n]) < math.inf, message, Status.VALUE)
    weights = te.compute(logits.shape, lambda n, c: te.exp(logits[n, c] - top[n]))
    code = Procedure()
    sums = code.tensor(logits.shape, FLOAT64, "sums")
    with code.loop(batch) as row:
        total = code.variable("total", 0.0, FLOAT64)
        with code.loop(classes) as column:
            code.assign(total, total + te.cast(weights[row, column], FLOAT64))
            code.store(sums[row, column], total)
    shape, draw = (batch, te.size(sample_size)), _uniform_stream(region, seed, FLOAT64)
    cuts = te.compute(shape, lambda n, s: draw(te.ravel((n, s), shape)) * sums[n, classes - 1])
    return te.compute(shape, lambda n, s: te.sum(te.cast(sums[n, k] <= cuts[n, s], result), k))


@operator("Dropout", traits=Trait.RANDOM)
def dropout(
    x: Tensor,
    ratio: Tensor | None = None,
    training: Tensor | None = None,
    *,
    seed: int | None = None,
    opset: int,
    region: Region,
) -> tuple[Tensor, Tensor]:
    rate = te.cast(0.5 if ratio is None else scalar(ratio, "the ratio"), x.dtype)
    rate = te.where(False if training is None else scalar(training, "training_mode"), rate, 0)
    if isinstance(rate, Const) and rate.value == 0:
        return x, te.full(x.shape, 1, BOOL if opset >= 10 else x.dtype)
    te.require((rate >= 0) & (rate < 1), "the ratio must lie in [0, 1)", Status.VALUE)
    draw = _uniform_stream(region, seed, x.dtype)
    kept = te.compute(x.shape, lambda *i: draw(te.ravel(i, x.shape)) >= rate, "kept")
    return te.compute(x.shape, lambda *i: x[i] * te.cast(kept[i], x.dtype) / (1 - rate)), kept
