"""Loss functions"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from tensorkiln.rewrite.builder import Builder, Operand
from tensorkiln.rewrite.patterns.common import FUSE, constant_of, number_of, shape_of
from tensorkiln.rewrite.rule import Example, pattern, require
from tensorkiln.rewrite.terms import Term, TermBuilder

_TYPES = ir.DataType


def _match(
    op: TermBuilder, scores: Term, labels: Term, ignored: Term, total: Term, count: Term
) -> Any:
    is_ignored = op.Equal(labels, ignored)

    def zero_where_ignored(term: Term) -> Term:
        return op.either(op.Where(op.Not(is_ignored), term, 0), op.Where(is_ignored, 0, term))

    def maybe_cast(term: Term) -> Term:
        return op.either(op.Cast(term, to=op.any()), term)

    indices = op.Unsqueeze(zero_where_ignored(labels), axes=[1])
    picked = op.GatherElements(op.LogSoftmax(scores, axis=1), indices, axis=1)
    losses = op.either(-op.Squeeze(picked, axes=[1]), op.Squeeze(-picked, axes=[1]))
    summed = op.ReduceSum(maybe_cast(zero_where_ignored(losses)), keepdims=0)
    counted = op.ReduceSum(op.Cast(op.Not(is_ignored), to=op.any()), keepdims=0)
    return maybe_cast(op.bind(total, summed)) / maybe_cast(op.bind(count, counted))


def _example(
    op: Any,
    ignored: int = -100,
    axis: int = 1,
    fill: float = 0.0,
    summed_as: ir.DataType = _TYPES.FLOAT,
    keepdims: int = 0,
    rows: int | str = 6,
) -> Any:
    scores, labels = op.input(6, 5), op.input(rows, dtype=np.int64)

    def total(values: Any) -> Any:
        if values.facts.dtype != summed_as:
            values = op.Cast(values, to=summed_as)
        result = op.ReduceSum(values, keepdims=keepdims)
        return result if scores.facts.dtype == summed_as else op.Cast(result, to=scores.facts.dtype)

    counts = op.Not(op.Equal(labels, ignored))
    indices = op.Unsqueeze(op.Where(counts, labels, 0), axes=[1])
    picked = op.GatherElements(op.LogSoftmax(scores, axis=axis), indices, axis=1)
    return total(op.Where(counts, -op.Squeeze(picked, axes=[1]), fill)) / total(counts)


@pattern(
    _match,
    priority=FUSE,
    opset=12,
    changes_arithmetic=True,
    when_compiling=False,
    example=Example(
        _example,
        variants=[{"ignored": 1}, {"dtype": np.float16}, {"rows": 4}, {"rows": "n"}, {"opset": 12}],
        near_misses=[
            {"axis": 0},
            {"fill": 1.0},
            {"keepdims": 1},
            {"summed_as": _TYPES.FLOAT16},
            {"summed_as": _TYPES.INT32},
        ],
    ),
)
def softmax_cross_entropy(
    op: Builder, scores: Operand, labels: Operand, ignored: Operand, total: Operand, count: Operand
) -> Any:
    """SoftmaxCrossEntropyLoss from the mean of the negated log-probabilities of the labels that
    are not ignored. Other labels are taken to be classes, and so not negative."""
    number_of(ignored)
    wide_enough = (scores.facts.dtype, _TYPES.FLOAT, _TYPES.DOUBLE)
    require(scores.facts.dtype and total.facts.dtype in wide_enough, "a cast rounds the losses")
    require(
        count.facts.dtype in (*wide_enough, _TYPES.INT32, _TYPES.INT64), "a cast rounds the count"
    )
    shape = shape_of(scores, len(shape_of(labels)) + 1)
    require(len(shape) == 2 or op.opset >= 13, "LogSoftmax joined the inner axes before opset 13")
    if (shape[0], *shape[2:]) != labels.shape:
        # GatherElements ignores the scores for which there are no labels.
        axes = [0, *range(2, len(shape))]
        scores = op.Slice(scores, [0] * len(axes), op.Shape(labels), axes)
    return op.SoftmaxCrossEntropyLoss(scores, labels, ignore_index=constant_of(ignored).item())
