"""The trees, linear models, support vectors and encoders of `ai.onnx.ml`."""

from __future__ import annotations

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.graph.reference.arithmetic import (
    OutOfRangeError,
    check_range,
    convert,
    is_integer,
    sigmoid,
    softmax,
)
from tensorkiln.graph.reference.registry import ML, operator

_COMPARISONS: dict[str, np.ufunc] = {
    "BRANCH_LEQ": np.less_equal,
    "BRANCH_LT": np.less,
    "BRANCH_GTE": np.greater_equal,
    "BRANCH_GT": np.greater,
    "BRANCH_EQ": np.equal,
    "BRANCH_NEQ": np.not_equal,
}


def _probit(p: float) -> float:
    if 0 < p < 1:
        return statistics.NormalDist().inv_cdf(p)
    return {0.0: -math.inf, 1.0: math.inf}.get(p, math.nan)


def _transformed(scores: Array, post_transform: str, dtype: Any = np.float32) -> Array:
    transforms: dict[str, Callable[[Array], Any]] = {
        "NONE": lambda x: x,
        "LOGISTIC": sigmoid,
        "SOFTMAX": softmax,
        "SOFTMAX_ZERO": lambda x: np.nan_to_num(softmax(np.where(x == 0, -np.inf, x))),
        "PROBIT": np.vectorize(_probit, otypes=[float]),
    }
    return np.asarray(transforms[post_transform](scores), dtype)


def _table(values: Any) -> Array:
    """A list from an attribute in the element type that ONNX gives it."""
    if isinstance(values, np.ndarray):
        return values
    return np.array(values, {str: object, float: np.float32, int: np.int64}[type(values[0])])


def _one_of(attributes: dict[str, Any], prefix: str) -> Array:
    """The attribute that comes under several names, one for each element type."""
    for name, values in attributes.items():
        if name.startswith(prefix) and len(values):
            return _table(values)
    raise ValueError(f"it needs one of the attributes {prefix}*")


def _numbers(attributes: dict[str, Any], name: str) -> Array:
    return np.asarray(attributes.get(f"{name}_as_tensor", attributes.get(name, ())), np.float64)


def _leaves(x: Array, attributes: dict[str, Any], rows: dict[tuple[int, int], int]) -> Array:
    """The row of the node at which each sample ends in each tree. All descend together."""
    trees, modes = attributes["nodes_treeids"], np.array(attributes["nodes_modes"])
    is_leaf = modes == "LEAF"

    def children(name: str) -> Array:
        nodes = zip(is_leaf, trees, attributes[name], strict=True)
        return np.array([0 if leaf else rows[tree, child] for leaf, tree, child in nodes])

    if_true, if_false = children("nodes_truenodeids"), children("nodes_falsenodeids")
    features = np.array(attributes["nodes_featureids"])
    thresholds = _numbers(attributes, "nodes_values")
    missing_is_true = np.array(
        attributes.get("nodes_missing_value_tracks_true") or [0] * len(trees), bool
    )
    kinds = {mode: modes == mode for mode in set(attributes["nodes_modes"]) - {"LEAF"}}

    at = np.tile(np.unique(trees, return_index=True)[1], (len(x), 1))
    for _ in range(len(trees) + 1):
        samples, columns = np.nonzero(~is_leaf[at])
        if not samples.size:
            return at
        nodes = at[samples, columns]
        values = x[samples, features[nodes]].astype(np.float64)
        holds = np.isnan(values) & missing_is_true[nodes]
        for mode, applies in kinds.items():
            holds |= applies[nodes] & _COMPARISONS[mode](values, thresholds[nodes])
        at[samples, columns] = np.where(holds, if_true[nodes], if_false[nodes])
    raise ValueError("one of its trees has a cycle")


def _forest(x: Array, attributes: dict[str, Any], prefix: str, width: int) -> Array:
    """`[sample, target]`: the aggregate of the weights at the leaves that a sample reaches."""

    def keys(group: str) -> Any:
        return zip(attributes[f"{group}_treeids"], attributes[f"{group}_nodeids"], strict=True)

    rows = {key: row for row, key in enumerate(keys("nodes"))}
    aggregate = attributes.get("aggregate_function", "SUM")
    extremes = {"MIN": (np.fmin, np.nan), "MAX": (np.fmax, np.nan)}
    combine, blank = extremes.get(aggregate, (np.add, 0))
    weights = np.full((len(rows), width), blank, np.float64)
    places: Any = [rows[key] for key in keys(prefix)], attributes[f"{prefix}_ids"]
    combine.at(weights, places, _numbers(attributes, f"{prefix}_weights"))
    leaves = _leaves(np.atleast_2d(x), attributes, rows).T
    total = np.nan_to_num(functools.reduce(combine, (weights[column] for column in leaves)))
    return np.asarray(total / len(leaves) if aggregate == "AVERAGE" else total)


@operator("TreeEnsembleRegressor", domain=ML, widens=False)
def tree_regressor(x: Array, *, n_targets: int, post_transform: str = "NONE", **tree: Any) -> Any:
    scores, base = _forest(x, tree, "target", n_targets), _numbers(tree, "base_values")
    return _transformed(scores + base if base.size else scores, post_transform)


@operator("TreeEnsembleClassifier", domain=ML, widens=False)
def tree_classifier(x: Array, *, post_transform: str = "NONE", **tree: Any) -> Any:
    labels, base = _one_of(tree, "classlabels_"), _numbers(tree, "base_values")
    scores = _forest(x, tree, "class", len(labels))
    if len(labels) == 2 and len(set(tree["class_ids"])) == 1:
        # One score speaks for the second class: a probability if it can be one, else a margin.
        score = scores.sum(1) + base[-1:].sum()
        is_probability = post_transform == "NONE" and (_numbers(tree, "class_weights") >= 0).all()
        scores = np.stack([int(is_probability) - score, score], 1)
    elif base.size:
        scores = scores + base
    return labels[scores.argmax(1)], _transformed(scores, post_transform)


@operator("TreeEnsemble", domain=ML, since=5, widens=False)
def tree_ensemble(
    x: Array,
    *,
    n_targets: int = 1,
    aggregate_function: int = 1,
    post_transform: int = 0,
    **tree: Any,
) -> Any:
    modes, splits = tree["nodes_modes"].tolist(), tree["nodes_splits"]
    tests = list(_COMPARISONS.values())
    missing_is_true = tree.get("nodes_missing_value_tracks_true") or [0] * len(modes)
    # The sets are in the order of their nodes, and each ends at a NaN.
    members = tree.get("membership_values", np.zeros(0))
    sets = np.split(members, np.flatnonzero(np.isnan(members)))
    set_of = dict(
        zip((n for n, mode in enumerate(modes) if mode == len(tests)), sets, strict=False)
    )

    def leaf(sample: Array, node: int) -> int:
        for _ in modes:
            value = sample[tree["nodes_featureids"][node]]
            holds = (
                value in set_of[node] if node in set_of else tests[modes[node]](value, splits[node])
            )
            side = "true" if holds or (np.isnan(value) and missing_is_true[node]) else "false"
            node, is_leaf = tree[f"nodes_{side}nodeids"][node], tree[f"nodes_{side}leafs"][node]
            if is_leaf:
                return int(node)
        raise ValueError("one of its trees has a cycle")

    roots, scores = tree["tree_roots"], np.zeros((len(x), n_targets))
    aggregate = (lambda weights: sum(weights) / len(roots), sum, min, max)[aggregate_function]
    for row, sample in zip(scores, x, strict=True):
        reached = defaultdict(list)
        for number in (leaf(sample, root) for root in roots):
            reached[tree["leaf_targetids"][number]].append(float(tree["leaf_weights"][number]))
        row[list(reached)] = list(map(aggregate, reached.values()))
    transform = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")[post_transform]
    return _transformed(scores, transform, x.dtype)


@operator("LinearRegressor", domain=ML, widens=False)
def linear_regressor(
    x: Array,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Array:
    scores = np.atleast_2d(x) @ np.reshape(coefficients, (-1, x.shape[-1])).T + (intercepts or 0)
    return _transformed(scores, post_transform)


@operator("LinearClassifier", domain=ML, widens=False)
def linear_classifier(
    x: Array,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
    **attributes: Any,
) -> Any:
    labels = _one_of(attributes, "classlabels_")
    scores = linear_regressor(x, coefficients=coefficients, intercepts=intercepts)
    if scores.shape[1] == 1 and len(labels) == 2:
        scores = np.concatenate([-scores, scores], 1)
    return labels[scores.argmax(1)], _transformed(scores, post_transform)


@operator("SVMClassifier", domain=ML, widens=False)
def svm_classifier(
    x: Array,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (0, 0, 0),
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    post_transform: str = "NONE",
    **attributes: Any,
) -> Any:
    if not support_vectors:
        return linear_classifier(
            x,
            coefficients=coefficients,
            intercepts=rho[:1],
            post_transform=post_transform,
            **attributes,
        )
    labels, x = _one_of(attributes, "classlabels_"), np.atleast_2d(x).astype(np.float64)
    vectors = np.reshape(support_vectors, (-1, x.shape[1]))
    (gamma, shift, degree), dots = kernel_params, x @ vectors.T
    kernel = {
        "LINEAR": dots,
        "POLY": (gamma * dots + shift) ** degree,
        "SIGMOID": np.tanh(gamma * dots + shift),
        "RBF": np.exp(gamma * (2 * dots - (x * x).sum(1)[:, None] - (vectors * vectors).sum(1))),
    }[kernel_type]

    # Each pair of classes has a classifier, which weighs the vectors of those two.
    first, second = np.triu_indices(len(labels), 1)
    owner = np.repeat(np.arange(len(labels)), vectors_per_class)
    duals = np.reshape(coefficients, (-1, len(vectors)))
    of_first, of_second = owner == first[:, None], owner == second[:, None]
    weights = duals[second - 1] * of_first + duals[first] * of_second
    scores = kernel @ weights.T + rho
    votes = np.eye(len(labels))[np.where(scores > 0, first, second)].sum(1)
    if prob_a:
        wins = np.zeros((len(x), len(labels), len(labels)))
        wins[:, first, second] = sigmoid(-(scores * prob_a + prob_b)).clip(1e-7, 1 - 1e-7)
        wins[:, second, first] = 1 - wins[:, first, second]
        scores = np.reshape([_coupled(each) for each in wins], votes.shape)
    elif len(labels) == 2:
        scores = np.concatenate([-scores, scores], 1)
    return labels[votes.argmax(1)], _transformed(scores, post_transform)


def _coupled(wins: Array) -> Array:
    """Class probabilities from pairwise ones, by the iteration and the stopping rule of LIBSVM."""
    q = np.diag(np.square(wins).sum(0)) - wins * wins.T
    p = np.full(len(q), 1 / len(q))
    for _ in range(100):
        if np.abs(q @ p - p @ q @ p).max() < 0.005 / len(q):
            break
        for label in range(len(q)):
            p[label] += (p @ q @ p - q[label] @ p) / q[label, label]
            p /= p.sum()
    return p


@operator("Scaler", domain=ML, widens=False)
def scaler(x: Array, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Any:
    return ((x - np.array(offset, np.float32)) * np.array(scale, np.float32)).astype(np.float32)


@operator("Normalizer", domain=ML, widens=False)
def normalizer(x: Array, *, norm: str = "MAX") -> Any:
    x = x.astype(np.float32)
    if norm == "MAX":
        size = x.max(-1, keepdims=True)
    else:
        size = np.linalg.norm(x, {"L1": 1, "L2": 2}[norm], -1, keepdims=True)
    return x / np.where(size == 0, 1, size)


@operator("Imputer", domain=ML, widens=False)
def imputer(
    x: Array, *, replaced_value_float: float = 0.0, replaced_value_int64: int = 0, **attributes: Any
) -> Any:
    replaced = replaced_value_int64 if is_integer(x.dtype) else replaced_value_float
    missing = np.isnan(x) if math.isnan(replaced) else x == replaced
    return np.where(missing, _one_of(attributes, "imputed_value_"), x)


@operator("ArrayFeatureExtractor", domain=ML, widens=False)
def array_feature_extractor(x: Array, indices: Array) -> Any:
    check_range(indices, 0, x.shape[-1] - 1)
    return np.atleast_2d(x).take(indices.ravel(), -1)


def _positions(x: Array, keys: Array) -> Array:
    """Where each element is among the keys, or -1. NaN is a key like any other."""

    def hashable(values: Array) -> list[Any]:
        return [value if value == value else None for value in values.ravel().tolist()]

    table = {key: position for position, key in enumerate(hashable(keys))}
    return np.array([table.get(key, -1) for key in hashable(x)], int).reshape(x.shape)


def _mapped(x: Array, keys: Array, values: Array, attributes: dict[str, Any]) -> Any:
    by_kind = {"O": ("string", "_Unused"), "f": ("float", -0.0)}
    name, usual = by_kind.get(values.dtype.kind, ("int64", -1))
    default = attributes.get("default_tensor", attributes.get(f"default_{name}", usual))
    return np.append(values, np.array(default, values.dtype))[_positions(x, keys)]


@operator("LabelEncoder", domain=ML, since=2, widens=False)
def label_encoder(x: Array, **attributes: Any) -> Any:
    return _mapped(x, _one_of(attributes, "keys_"), _one_of(attributes, "values_"), attributes)


@operator("LabelEncoder", domain=ML, widens=False)
def numbering_encoder(x: Array, *, classes_strings: list[str], **defaults: Any) -> Any:
    numbers = list(range(len(classes_strings)))
    return category_mapper(x, cats_strings=classes_strings, cats_int64s=numbers, **defaults)


@operator("CategoryMapper", domain=ML, widens=False)
def category_mapper(
    x: Array, *, cats_strings: list[str], cats_int64s: list[int], **defaults: Any
) -> Any:
    names, numbers = _table(cats_strings), _table(cats_int64s)
    keys, values = (names, numbers) if x.dtype.kind == "O" else (numbers, names)
    return _mapped(x, keys, values, defaults)


@operator("OneHotEncoder", domain=ML, widens=False)
def one_hot_encoder(x: Array, *, zeros: int = 1, **attributes: Any) -> Any:
    categories = _one_of(attributes, "cats_")
    positions = _positions(x if x.dtype.kind == "O" else convert(x, categories.dtype), categories)
    if not zeros and (positions < 0).any():
        raise OutOfRangeError(f"the unknown category {x[positions < 0].tolist()[0]!r}")
    return (positions[..., None] == np.arange(len(categories))).astype(np.float32)


@operator("ZipMap", domain=ML, widens=False)
def zip_map(x: Array, **attributes: Any) -> Any:
    labels = _one_of(attributes, "classlabels_").tolist()
    return [dict(zip(labels, row, strict=True)) for row in np.atleast_2d(x).tolist()]


@operator("CastMap", domain=ML, widens=False)
def cast_map(
    x: dict[int, Any], *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> Any:
    keys = sorted(x) if map_form == "DENSE" else range(max_map)
    row = [[x.get(key, 0) for key in keys]]
    if cast_to == "TO_STRING":
        return np.array(row, str)
    return convert(
        np.array(row, np.float64), np.dtype(np.int64 if cast_to == "TO_INT64" else np.float32)
    )
