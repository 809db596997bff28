"""Random numbers. They follow PyTorch's distributions, not its sequence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorkiln.importers.pytorch.registry import aten
from tensorkiln.importers.pytorch.values import (
    DOUBLE,
    FLOAT,
    INT64,
    Number,
    Operand,
    Size,
    Value,
    full,
    op,
    reshape,
    squeeze,
)

_SELU_SATURATION = 1.7580993408473766


def _uniform(sizes: Sequence[Size]) -> Value:
    return op.RandomUniformLike(full(sizes, 0, FLOAT))


@aten("rand")
def rand(size: list[Size]) -> Value:
    return _uniform(size)


@aten("rand_like")
def rand_like(x: Value) -> Value:
    return _uniform(x.shape)


@aten("randn")
def randn(size: list[Size]) -> Value:
    return op.RandomNormalLike(full(size, 0, FLOAT))


@aten("randn_like")
def randn_like(x: Value) -> Value:
    return randn(x.shape)


@aten("normal_functional")
def normal(x: Value, mean: float, std: float) -> Value:
    return randn(x.shape) * std + mean


@aten("prims::normal")
def primitive_normal(shape: list[Size], mean: float, std: float) -> Value:
    return randn(shape) * std + mean


@aten("prims::uniform")
def primitive_uniform(shape: list[Size], low: float, high: float, stride: Any) -> Value:
    return _uniform(shape) * (high - low) + low


@aten("randint_like")
def randint_like(x: Value, high: Size, low: Size = 0) -> Value:
    return randint(low, high, x.shape)


@aten("randint.default", "randint.generator")
def randint_below(high: Size, size: list[Size]) -> Value:
    return randint(0, high, size)


@aten("randint.low", "randint.low_generator")
def randint(low: Size, high: Size, size: list[Size]) -> Value:
    return (_uniform(size).to(DOUBLE) * (high - low)).to(INT64) + low


@aten("bernoulli")
def bernoulli(x: Value, p: Number | None = None) -> Value:
    return _uniform(x.shape) < (x if p is None else p)


@aten("multinomial")
def multinomial(x: Value, num_samples: Size, replacement: bool) -> Value:
    if not replacement:
        # The first to arrive, of exponential waits at these rates.
        speeds = x.to(FLOAT) / -op.Log(op.Max(_uniform(x.shape), 1e-30))
        return op.several("TopK", 2, speeds, [num_samples], axis=-1)[1]
    logits = op.Log(reshape(x, [-1, x.size(-1)]).to(FLOAT))
    drawn = op.Multinomial(logits, sample_size=int(num_samples), dtype=INT64)
    return drawn if x.rank == 2 else squeeze(drawn, 0)


def _define_dropout(name: str, by_channel: bool, keeps_moments: bool) -> None:
    @aten(name)
    def dropout(x: Value, p: float, train: bool) -> Value:
        if not train or p == 0:
            return x
        if p == 1:
            return x * 0
        kept = _uniform([*x.shape[:2], *[1] * (x.rank - 2)] if by_channel else x.shape) >= p
        if not keeps_moments:
            return x * kept / (1 - p)
        gain: float = ((_SELU_SATURATION**2 * p + 1) * (1 - p)) ** -0.5
        return (op.Where(kept, x, -_SELU_SATURATION) + _SELU_SATURATION * p) * gain


_define_dropout("dropout", by_channel=False, keeps_moments=False)
_define_dropout("feature_dropout", by_channel=True, keeps_moments=False)
_define_dropout("alpha_dropout", by_channel=False, keeps_moments=True)
_define_dropout("feature_alpha_dropout", by_channel=True, keeps_moments=True)


@aten("rrelu")
def rrelu(x: Operand, lower: float, upper: float, training: bool) -> Value:
    if not training:
        return op.LeakyRelu(x, alpha=(lower + upper) / 2)
    return op.Where(x < 0, x * (_uniform(x.shape) * (upper - lower) + lower), x)
