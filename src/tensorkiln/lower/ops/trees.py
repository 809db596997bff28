"""The tree ensembles of `ai.onnx.ml`: each reads its attributes into a `Forest`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln import te
from tensorkiln.dtypes import FLOAT32, FLOAT64
from tensorkiln.errors import ModelError
from tensorkiln.lower.ops.broadcasting import plus
from tensorkiln.lower.ops.forest import AGGREGATES, COMPARISONS, Branch, Forest, scores_of
from tensorkiln.lower.ops.predictions import (
    TRANSFORMS,
    best_labels,
    both_classes,
    one_of,
    samples,
    transformed,
)
from tensorkiln.lower.ops.registry import ML, operator
from tensorkiln.te import Tensor


def _list(attributes: Mapping[str, Any], name: str) -> list[Any]:
    values = attributes.get(f"{name}_as_tensor", attributes.get(name, []))
    return list(values.ravel().tolist() if isinstance(values, np.ndarray) else values)


def _rows(attributes: Mapping[str, Any], prefix: str, names: str) -> list[tuple[Any, ...]]:
    """Lists that run side by side."""
    columns = [_list(attributes, f"{prefix}_{name}") for name in names.split()]
    if names.endswith("tracks_true"):
        columns[-1] = columns[-1] or [0] * len(columns[0])
    equal = len(set(map(len, columns))) == 1
    te.require(equal, f"the attributes {prefix}_* must be there, and be equally long")
    return list(zip(*columns, strict=True))


def _keyed_forest(attributes: Mapping[str, Any], prefix: str) -> Forest:
    """The older form, in which a node is known by its tree's number and its own."""
    nodes = _rows(
        attributes,
        "nodes",
        "treeids nodeids modes featureids values truenodeids falsenodeids "
        "missing_value_tracks_true",
    )
    branches, leaves = itertools.count(), itertools.count(-1, -1)
    numbers = {(t, n): next(leaves if mode == "LEAF" else branches) for t, n, mode, *_ in nodes}
    forest = Forest(leaves=[[] for _ in range(~next(leaves))])
    roots: dict[int, int] = {}
    try:
        for tree, node, mode, feature, value, if_true, if_false, missing in nodes:
            roots.setdefault(tree, numbers[tree, node])
            if mode != "LEAF":
                test = feature, mode.removeprefix("BRANCH_"), value, missing
                forest.branches.append(
                    Branch(*test, numbers[tree, if_true], numbers[tree, if_false])
                )
        for tree, node, target, weight in _rows(attributes, prefix, "treeids nodeids ids weights"):
            if numbers[tree, node] < 0:
                forest.leaves[~numbers[tree, node]].append((target, weight))
    except KeyError as error:
        raise ModelError("tree {} has no node {}".format(*error.args[0])) from None
    forest.roots = list(roots.values())
    return forest


def _features(x: Tensor) -> Tensor:
    return samples(x, FLOAT32 if x.dtype is FLOAT32 else FLOAT64)


def _based(scores: Tensor, base: Sequence[float]) -> Tensor:
    return plus(scores, te.constant(base, scores.dtype)) if base else scores


@operator(ML, "TreeEnsembleRegressor")
def tree_regressor(
    x: Tensor,
    *,
    n_targets: int = 1,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **attributes: Any,
) -> Tensor:
    forest = _keyed_forest(attributes, "target")
    scores = scores_of(forest, _features(x), n_targets, aggregate_function)
    return transformed(_based(scores, _list(attributes, "base_values")), post_transform)


@operator(ML, "TreeEnsembleClassifier")
def tree_classifier(
    x: Tensor, *, post_transform: str = "NONE", **attributes: Any
) -> tuple[Tensor, Tensor]:
    forest, labels = _keyed_forest(attributes, "class"), one_of(attributes, "classlabels_")
    base = _list(attributes, "base_values")
    if len(labels) == 2 and len(set(_list(attributes, "class_ids"))) == 1:
        # The one score is a probability if it can be, and else a margin.
        forest.leaves = [[(0, weight) for _, weight in leaf] for leaf in forest.leaves]
        probability = post_transform == "NONE" and min(_list(attributes, "class_weights")) >= 0
        score = _based(scores_of(forest, _features(x), 1, "SUM"), base[-1:])
        scores = both_classes(score, int(probability))
    else:
        scores = _based(scores_of(forest, _features(x), len(labels), "SUM"), base)
    return best_labels(scores, labels), transformed(scores, post_transform)


def _numbered(names: Sequence[str], number: int, what: str) -> str:
    te.require(number in range(len(names)), f"{what} must be from 0 to {len(names) - 1}")
    return names[number]


@operator(ML, "TreeEnsemble")
def tree_ensemble(
    x: Tensor,
    *,
    n_targets: int = 1,
    aggregate_function: int = 1,
    post_transform: int = 0,
    **attributes: Any,
) -> Tensor:
    nodes = _rows(
        attributes,
        "nodes",
        "modes featureids splits truenodeids trueleafs falsenodeids falseleafs "
        "missing_value_tracks_true",
    )
    members = iter(_list(attributes, "membership_values"))
    branches: list[Branch] = []
    chained: list[Branch] = []
    for mode, feature, split, true, true_is_leaf, false, false_is_leaf, missing in nodes:
        if_true, if_false = ~true if true_is_leaf else true, ~false if false_is_leaf else false
        comparison = _numbered([*COMPARISONS, "MEMBER"], mode, "a mode")
        if comparison == "MEMBER":
            # A set ends at a NaN, and becomes a chain of tests for equality.
            values = [*itertools.takewhile(lambda value: not math.isnan(value), members)]
            comparison, (split, *others) = "EQ", values or [math.nan]
            for value in others:
                chained.append(Branch(feature, "EQ", value, False, if_true, if_false))
                if_false = len(nodes) + len(chained) - 1
        branches.append(Branch(feature, comparison, split, missing, if_true, if_false))
    leaves = [
        [(target, weight)] for target, weight in _rows(attributes, "leaf", "targetids weights")
    ]
    forest = Forest(_list(attributes, "tree_roots"), branches + chained, leaves)
    aggregate = _numbered(list(AGGREGATES), aggregate_function, "aggregate_function")
    transform = _numbered(list(TRANSFORMS), post_transform, "post_transform")
    return transformed(scores_of(forest, _features(x), n_targets, aggregate), transform, x.dtype)
