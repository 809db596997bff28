"""The linear models and support vector machines of `ai.onnx.ml`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln import te
from tensorkiln.dtypes import FLOAT32, FLOAT64, Array
from tensorkiln.loops import Procedure
from tensorkiln.lower.ops.axes import require_choice
from tensorkiln.lower.ops.broadcasting import elementwise, plus
from tensorkiln.lower.ops.casting import converted
from tensorkiln.lower.ops.predictions import best_labels, both_classes, one_of, samples, transformed
from tensorkiln.lower.ops.products import gemm
from tensorkiln.lower.ops.registry import ML, operator
from tensorkiln.te import Expr, Tensor

_KERNELS = ("LINEAR", "POLY", "RBF", "SIGMOID")


def _matrix(values: Sequence[float], rows: int, what: str) -> Array:
    te.require(rows > 0 and len(values) % rows == 0, f"{what} must make up {rows} equal rows")
    return np.reshape(np.array(values, np.float32), (rows, len(values) // rows))


def _affine(x: Tensor, weights: Array, shifts: Sequence[float] = ()) -> Tensor:
    y = gemm(samples(x, FLOAT32), te.constant(weights, FLOAT32, "coefficients"), transB=True)
    return plus(y, te.constant(shifts, FLOAT32) if shifts else None)


def _classified(scores: Tensor, labels: Array, post_transform: str) -> tuple[Tensor, Tensor]:
    scores = both_classes(scores) if scores.shape[1] == 1 and len(labels) == 2 else scores
    return best_labels(scores, labels), transformed(scores, post_transform)


@operator(ML, "LinearRegressor")
def linear_regressor(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Tensor:
    scores = _affine(x, _matrix(coefficients, targets, "the coefficients"), intercepts)
    return transformed(scores, post_transform)


@operator(ML, "LinearClassifier")
def linear_classifier(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    multi_class: bool = False,
    post_transform: str = "NONE",
    **attributes: Any,
) -> tuple[Tensor, Tensor]:
    rows = len(coefficients) // max(te.upper(samples(x, FLOAT32).shape[1]), 1)
    scores = _affine(x, _matrix(coefficients, rows, "the coefficients"), intercepts)
    return _classified(scores, one_of(attributes, "classlabels_"), post_transform)


def _similarities(x: Tensor, vectors: Array, kind: str, parameters: Sequence[float]) -> Tensor:
    """[sample, support vector]"""
    require_choice(kind, _KERNELS, "kernel_type")
    gamma, shift, degree = (*parameters, 0, 0, 0)[:3]
    if kind == "RBF":
        # Differences, since the expanded square would cancel for features that are not centred.
        rows, table = samples(x, FLOAT32), te.constant(vectors, name="support_vectors")
        te.require_equal(rows.shape[1], table.shape[1], "the features of the input and a vector")
        k = te.reduce_axis(table.shape[1])

        def element(n: Expr, vector: Expr) -> Expr:
            difference = rows[n, k] - table[vector, k]
            return te.exp(te.sum(te.power(difference, 2), k) * -gamma)

        return te.compute((rows.shape[0], len(vectors)), element)
    products = _affine(x, vectors)
    if kind == "POLY":
        return elementwise(lambda dot: te.power(dot * gamma + shift, degree), products)
    if kind == "SIGMOID":
        return elementwise(lambda dot: te.tanh(dot * gamma + shift), products)
    return products


@operator(ML, "SVMRegressor")
def svm_regressor(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    support_vectors: Sequence[float] = (),
    n_supports: int = 0,
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
    one_class: bool = False,
    post_transform: str = "NONE",
) -> Tensor:
    if n_supports:
        vectors = _matrix(support_vectors, n_supports, "the support vectors")
        x = _similarities(x, vectors, kernel_type, kernel_params)
    scores = _affine(x, _matrix(coefficients, 1, "the coefficients"), rho[:1])
    if one_class:
        scores = elementwise(lambda score: te.where(score > 0, 1.0, -1.0), scores)
    return transformed(scores, post_transform)


@operator(ML, "SVMClassifier")
def svm_classifier(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    post_transform: str = "NONE",
    **attributes: Any,
) -> tuple[Tensor, Tensor]:
    if not support_vectors:
        linear = {"coefficients": coefficients, "intercepts": rho[:1], **attributes}
        return linear_classifier(x, post_transform=post_transform, **linear)
    labels = one_of(attributes, "classlabels_")
    counted = len(vectors_per_class) == len(labels) and min(vectors_per_class) >= 0
    te.require(counted, "vectors_per_class must have a count for each class")
    owners = np.repeat(np.arange(len(labels)), vectors_per_class)
    duals = _matrix(coefficients, len(labels) - 1, "the coefficients")
    te.require_equal(duals.shape[1], len(owners), "the numbers of coefficients and of vectors")
    vectors = _matrix(support_vectors, len(owners), "the support vectors")

    # Each pair of classes has a classifier, which weighs the vectors of those two.
    pairs = list(itertools.combinations(range(len(labels)), 2))
    weights = np.array([duals[b - 1] * (owners == a) + duals[a] * (owners == b) for a, b in pairs])
    scores = _affine(_similarities(x, vectors, kernel_type, kernel_params), weights, rho)
    rivals, k = te.constant(pairs, "int32", "pairs"), te.reduce_axis(len(pairs))

    def votes(n: Expr, label: Expr) -> Expr:
        winner = te.where(scores[n, k] > 0, rivals[k, 0], rivals[k, 1])
        return te.sum(te.cast(te.equal(winner, label), "int32"), k)

    chosen = best_labels(te.compute((scores.shape[0], len(labels)), votes), labels)
    shown = both_classes(scores) if len(labels) == 2 else scores
    if prob_a:
        te.require(len(prob_a) == len(prob_b) == len(pairs), "each pair needs prob_a and prob_b")
        slopes, shifts = (te.constant(each, FLOAT32) for each in (prob_a, prob_b))
        wins = elementwise(lambda s, a, b: te.sigmoid(-(s * a + b)), scores, slopes, shifts)
        shown = _coupled(converted(wins, FLOAT64), rivals, len(labels))
    return chosen, transformed(shown, post_transform)


def _coupled(wins: Tensor, rivals: Tensor, classes: int) -> Tensor:
    """Class probabilities from pairwise ones: Wu, Lin and Weng's second method.

    It minimises p Q p one class at a time, and stops where LIBSVM does.
    """
    code = Procedure()
    p = code.copy(te.full((wins.shape[0], classes), 1 / classes, FLOAT64))
    q, qp = code.tensor((classes, classes), FLOAT64), code.tensor([classes], FLOAT64)
    k = te.reduce_axis(classes)
    with code.loop(wins.shape[0]) as n:
        with code.loop(classes) as c:
            code.store(q[c, c], 0)
        with code.loop(wins.shape[1]) as pair:
            a, b = rivals[pair, 0], rivals[pair, 1]
            win = code.let("win", te.clamp(wins[n, pair], 1e-7, 1 - 1e-7))
            code.store(q[a, a], q[a, a] + (1 - win) * (1 - win))
            code.store(q[b, b], q[b, b] + win * win)
            code.store(q[a, b], win * (win - 1))
            code.store(q[b, a], win * (win - 1))
        with code.loop(max(100, classes), "round"):
            with code.loop(classes) as c:
                code.store(qp[c], te.sum(q[c, k] * p[n, k], k))
            energy = code.variable("energy", te.sum(p[n, k] * qp[k], k))
            code.break_if(code.let("error", te.max(abs(qp[k] - energy), k)) < 0.005 / classes)
            with code.loop(classes) as c:
                gain = code.let("gain", (energy - qp[c]) / q[c, c])
                code.store(p[n, c], p[n, c] + gain)
                grown = energy + gain * (gain * q[c, c] + 2 * qp[c])
                code.assign(energy, grown / ((1 + gain) * (1 + gain)))
                with code.loop(classes) as other:
                    code.store(qp[other], (qp[other] + gain * q[c, other]) / (1 + gain))
                    code.store(p[n, other], p[n, other] / (1 + gain))
    return p
