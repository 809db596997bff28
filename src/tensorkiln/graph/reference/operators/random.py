"""Random operators. A seed fixes their draws, but no stream is the same as a runtime's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from tensorkiln.dtypes import Array
from tensorkiln.graph.reference.arithmetic import (
    numpy_type,
    softmax,
)
from tensorkiln.graph.reference.registry import operator


def _generator(seed: float | None) -> np.random.RandomState:
    return np.random.RandomState(None if seed is None else int(seed) % 2**32)


@operator("Dropout", since=7)
def dropout(
    x: Array,
    rate: Array | None = None,
    training: Array | None = None,
    *,
    ratio: float = 0.5,
    seed: int | None = None,
) -> Any:
    if training is None or not training.item():
        return x, np.ones(x.shape, bool)
    ratio = ratio if rate is None else rate.item()
    kept = _generator(seed).uniform(size=x.shape) >= ratio
    return x * kept / (1 - ratio), kept


@operator("RandomNormal")
def random_normal(
    *,
    shape: Sequence[int],
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Any:
    return _generator(seed).normal(mean, scale, shape).astype(numpy_type(dtype))


@operator("RandomUniform")
def random_uniform(
    *,
    shape: Sequence[int],
    dtype: int = 1,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Any:
    return _generator(seed).uniform(low, high, shape).astype(numpy_type(dtype))


def _like(draw: Callable[..., Any], x: Array, *, dtype: int = 0, **options: Any) -> Any:
    return draw(
        shape=x.shape, dtype=dtype or onnx.helper.np_dtype_to_tensor_dtype(x.dtype), **options
    )


operator("RandomNormalLike", widens=False)(functools.partial(_like, random_normal))
operator("RandomUniformLike", widens=False)(functools.partial(_like, random_uniform))


@operator("Multinomial")
def multinomial(
    logits: Array, *, sample_size: int = 1, dtype: int = 6, seed: float | None = None
) -> Any:
    generator, classes = _generator(seed), logits.shape[1]
    rows = [generator.choice(classes, sample_size, p=p) for p in softmax(logits.astype(np.float64))]
    return np.array(rows, numpy_type(dtype)).reshape(len(logits), sample_size)
