"""What the estimators of `ai.onnx.ml` share: their samples, labels and last transform."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tensorkiln import te
from tensorkiln.dtypes import FLOAT32, FLOAT64, Array, DType
from tensorkiln.errors import ModelError
from tensorkiln.lower.ops.axes import require_choice
from tensorkiln.lower.ops.broadcasting import elementwise
from tensorkiln.lower.ops.casting import converted
from tensorkiln.lower.ops.reductions import reduced
from tensorkiln.lower.ops.shapes import unsqueezed
from tensorkiln.lower.ops.softmax import masked_softmax, softmax
from tensorkiln.te import Expr, Tensor


def samples(x: Tensor, dtype: DType) -> Tensor:
    """[sample, feature]"""
    te.require(x.rank in (1, 2), f"the input must have rank 1 or 2, and has shape {list(x.shape)}")
    return converted(x if x.rank == 2 else unsqueezed(x, [0]), dtype)


def one_of(attributes: Mapping[str, Any], prefix: str) -> Array:
    """The list that has an attribute for each element type."""
    for name, values in attributes.items():
        if name.startswith(prefix) and len(values):
            kinds: dict[str, Any] = {"floats": np.float32, "strings": object, "tensor": None}
            return np.asarray(values, kinds.get(name.rpartition("_")[2], np.int64))
    raise ModelError(f"it needs one of the attributes {prefix}*")


def both_classes(score: Tensor, total: int = 0) -> Tensor:
    """One score speaks for the second class, and leaves the first the rest of `total`."""
    return te.compute(
        (score.shape[0], 2), lambda n, c: te.where(c > 0, score[n, 0], total - score[n, 0])
    )


def best_labels(scores: Tensor, labels: Array) -> Tensor:
    """A tie goes to the first."""
    te.require_equal(scores.shape[1], len(labels), "the numbers of scores and of labels")
    table, best, k = te.constant(labels), reduced(te.max, scores, [1]), te.reduce_axis(len(labels))

    def first(n: Expr) -> Expr:
        wins = te.equal(scores[n, k], best[n, 0]) | te.isnan(scores[n, k])
        return te.min(te.where(wins, te.cast(k, "int32"), len(labels) - 1), k)

    chosen = te.compute(scores.shape[:1], first)
    return te.compute(chosen.shape, lambda n: table[chosen[n]])


def _probit(p: Expr) -> Expr:
    """sqrt(2) erfinv(2 p - 1), by Newton's method from Winitzki's estimate."""
    target = 2 * te.cast(p, FLOAT64) - 1
    log = te.log((1 - target) * (1 + target))
    middle = 2 / (math.pi * 0.147) + log / 2
    size = te.sqrt(te.maximum(te.sqrt(middle * middle - log / 0.147) - middle, 0))
    root = te.where(target < 0, -size, size)
    for _ in range(3):
        root -= (te.erf(root) - target) * te.exp(root * root) * (math.sqrt(math.pi) / 2)
    quantile = te.where(te.equal(abs(target), 1), target * math.inf, root * math.sqrt(2))
    return te.cast(quantile, p.dtype)


def _softmax_of_nonzero(x: Tensor) -> Tensor:
    return masked_softmax(elementwise(lambda v: te.where(te.equal(v, 0), -math.inf, v), x))


# In the order in which TreeEnsemble numbers them.
TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "NONE": lambda x: x,
    "SOFTMAX": softmax,
    "LOGISTIC": lambda x: elementwise(te.sigmoid, x),
    "SOFTMAX_ZERO": _softmax_of_nonzero,
    "PROBIT": lambda x: elementwise(_probit, x),
}


def transformed(scores: Tensor, name: str, dtype: DType = FLOAT32) -> Tensor:
    require_choice(name, TRANSFORMS, "post_transform")
    return converted(TRANSFORMS[name](scores), dtype)
