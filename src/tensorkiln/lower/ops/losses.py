"""Losses of classifiers."""

from __future__ import annotations

import operator as python

from tensorkiln import te
from tensorkiln.lower.ops.axes import put, require_choice, require_rank, require_shape
from tensorkiln.lower.ops.broadcasting import elementwise
from tensorkiln.lower.ops.registry import operator
from tensorkiln.lower.ops.softmax import log_softmax
from tensorkiln.te import Expr, Tensor


def _total(x: Tensor) -> Tensor:
    ks = [te.reduce_axis(size) for size in x.shape]
    return te.compute((), lambda: te.sum(x[ks], ks))


@operator("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    require_choice(reduction, ("none", "sum", "mean"), "reduction")
    require_rank(x, 2, "the input", or_more=True)
    require_shape(target, put(x.shape, 1), "the target")
    classes = x.shape[1]
    if weight is not None:
        require_shape(weight, [classes], "the weights")

    def ignored(*i: Expr) -> Expr | bool:
        return ignore_index is not None and te.equal(te.cast(target[i], "int64"), ignore_index)

    def share(*i: Expr) -> Expr:
        return te.where(
            ignored(*i), 0, te.const(1, x.dtype) if weight is None else weight[target[i]]
        )

    def loss(*i: Expr) -> Expr:
        return te.where(ignored(*i), 0, -x[i[0], target[i], *i[1:]] * shares[i])

    te.require_all(
        target.shape,
        lambda *i: ((target[i] >= 0) & (target[i] < classes)) | ignored(*i),
        f"every target must be a class from 0 to below {classes}, or ignore_index",
    )
    shares = te.compute(target.shape, share)
    losses = te.compute(target.shape, loss)
    if reduction == "mean":
        return elementwise(python.truediv, _total(losses), _total(shares))
    return losses if reduction == "none" else _total(losses)


@operator("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Tensor, Tensor]:
    logs = log_softmax(scores, axis=1)
    loss = negative_log_likelihood(
        logs, labels, weights, ignore_index=ignore_index, reduction=reduction
    )
    return loss, logs
