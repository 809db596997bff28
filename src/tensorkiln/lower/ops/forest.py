"""Decision trees in one form, and the loops that walk them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

import numpy as np

from tensorkiln import te
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import ModelError
from tensorkiln.loops import Procedure
from tensorkiln.lower.ops.axes import require_choice
from tensorkiln.lower.ops.broadcasting import elementwise
from tensorkiln.te import Expr, Tensor

# Each step down a tree waits for two loads, so this many trees descend side by side.
_ABREAST = 8

# How two weights combine, and the weight that changes nothing.
AGGREGATES = {
    "AVERAGE": (Expr.__add__, 0.0),
    "SUM": (Expr.__add__, 0.0),
    "MIN": (te.minimum, math.inf),
    "MAX": (te.maximum, -math.inf),
}
COMPARISONS = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")


class Branch(NamedTuple):
    """A child is the number of a branch, or `~number` of a leaf."""

    feature: int
    comparison: str
    threshold: float
    missing_is_true: bool
    if_true: int
    if_false: int


@dataclass
class Forest:
    roots: list[int] = field(default_factory=list)
    branches: list[Branch] = field(default_factory=list)
    # For each leaf, its (target, weight) pairs.
    leaves: list[list[tuple[int, float]]] = field(default_factory=list)

    def check(self, features: te.Dim, targets: int) -> None:
        """Whatever passes cannot lead the loops out of bounds, or keep them from ending."""
        te.require(bool(self.roots) and targets > 0, "it must have a tree and a target")
        children = [each[-2:] for each in self.branches]
        linked = [*self.roots, *(child for pair in children for child in pair)]
        exist = -len(self.leaves) <= min(linked) and max(linked) < len(self.branches)
        te.require(exist, "every node that a tree leads to must exist")
        used = [each.feature for each in self.branches] or [0]
        te.require(min(used) >= 0, "a feature's number cannot be negative")
        te.require(max(used) < features, f"the input must have {max(used) + 1} features")
        aims = all(0 <= target < targets for leaf in self.leaves for target, _ in leaf)
        te.require(aims, f"every weight must be for one of the {targets} targets")
        known = all(each.comparison in COMPARISONS for each in self.branches)
        te.require(known, f"a branch must compare by one of {', '.join(COMPARISONS)}")
        try:
            TopologicalSorter(dict(enumerate(children))).prepare()
        except CycleError:
            raise ModelError("one of its trees has a cycle") from None


class _Tables:
    """The branches and then the leaves, which lead to themselves.

    Every test becomes `low <= x <= high` in the input's own type. The first child is for a value
    outside, as NaN is.
    """

    def __init__(self, forest: Forest, dtype: DType) -> None:
        self.first_leaf = len(forest.branches)
        leaves = self.first_leaf + np.arange(len(forest.leaves) + 1)

        def column(name: str, kind: type) -> Array:
            return np.array([getattr(each, name) for each in forest.branches], kind)

        def table(values: Array, kind: DType | str) -> Tensor:
            return te.constant(np.append(values, np.zeros(len(leaves))), kind, "nodes")

        comparison, threshold = column("comparison", str), column("threshold", float)
        low = np.where(comparison == "GT", -_below(-threshold, dtype), -_at_most(-threshold, dtype))
        high = np.where(comparison == "LT", _below(threshold, dtype), _at_most(threshold, dtype))
        low[np.isin(comparison, ("LEQ", "LT"))] = -np.inf
        high[np.isin(comparison, ("GTE", "GT"))] = np.inf
        inverted = comparison == "NEQ"
        nan_inside = column("missing_is_true", bool) & ~inverted
        pairs = self.numbers(np.stack([column("if_false", int), column("if_true", int)], 1))
        pairs[inverted] = pairs[inverted, ::-1]
        self.children = te.constant(np.vstack([pairs, np.stack([leaves] * 2, 1)]), "int32", "nodes")
        self.features = table(column("feature", int), "int32")
        self.low = None if (low == -np.inf).all() else table(low, dtype)
        self.high = table(high, dtype)
        self.nan_inside = table(nan_inside, "bool") if nan_inside.any() else None

    def numbers(self, children: Array) -> Array:
        return np.where(children < 0, self.first_leaf + ~children, children)

    def child(self, x: Tensor, sample: Expr, node: Expr) -> Expr:
        value = x[sample, self.features[node]]
        inside = value <= self.high[node]
        if self.low is not None:
            inside &= value >= self.low[node]
        if self.nan_inside is not None:
            inside |= te.isnan(value) & self.nan_inside[node]
        return self.children[node, te.cast(inside, "int32")]


def _at_most(limits: Array, dtype: DType) -> Array:
    """The largest values of the type that are no greater."""
    with np.errstate(over="ignore"):
        rounded = limits.astype(dtype.numpy)
        return np.where(rounded > limits, np.nextafter(rounded, -np.inf), rounded)


def _below(limits: Array, dtype: DType) -> Array:
    with np.errstate(over="ignore"):
        return np.where(limits > -np.inf, _at_most(np.nextafter(limits, -np.inf), dtype), np.nan)


def _weights(
    leaves: Sequence[Sequence[tuple[int, float]]], targets: int, blank: float
) -> tuple[Array | None, Array]:
    """A row of targets and one of weights for each leaf. Full rows need no targets."""
    width = max(1, *map(len, leaves))
    full = 2 * width >= targets and all(len(dict(leaf)) == len(leaf) for leaf in leaves)
    weights = np.full((len(leaves), targets if full else width), blank)
    aims = np.zeros(weights.shape, np.int32)
    for row, leaf in enumerate(leaves):
        for place, (target, weight) in enumerate(leaf):
            column = target if full else place
            aims[row, column], weights[row, column] = target, weight
    return None if full else aims, weights


def scores_of(forest: Forest, x: Tensor, targets: int, aggregate: str) -> Tensor:
    """[sample, target]: the weights at the leaves that a sample reaches, combined tree by tree."""
    require_choice(aggregate, AGGREGATES, "the aggregate")
    forest.check(x.shape[1], targets)
    combine, blank = AGGREGATES[aggregate]
    tables = _Tables(forest, x.dtype)
    # One more leaf, without weights, fills up the last group of trees.
    aims, values = _weights([*forest.leaves, []], targets, blank)
    weights = te.constant(values, x.dtype, "leaves")
    aim_table = None if aims is None else te.constant(aims, name="targets")
    groups = -(-len(forest.roots) // _ABREAST)
    abreast = -(-len(forest.roots) // groups)
    filled = np.array(forest.roots + [~len(forest.leaves)] * (groups * abreast - len(forest.roots)))
    roots = te.constant(tables.numbers(filled).reshape(groups, abreast), "int32", "roots")

    code = Procedure()
    scores = code.copy(te.full((x.shape[0], targets), blank, x.dtype))
    # All samples pass through a group while it is in cache.
    with code.grid((groups, x.shape[0])) as (group, sample):
        nodes = [code.variable("node", roots[group, number]) for number in range(abreast)]
        with code.while_(functools.reduce(te.minimum, list[Expr](nodes)) < tables.first_leaf):
            for node in nodes:
                code.assign(node, tables.child(x, sample, node))
        with code.loop(weights.shape[1]) as column:
            places = [(node - tables.first_leaf, column) for node in nodes]
            if aim_table is None:
                terms = [scores[sample, column], *(weights[place] for place in places)]
                code.store(terms[0], functools.reduce(combine, terms))
            else:
                for place in places:
                    score = scores[sample, aim_table[place]]
                    code.store(score, combine(score, weights[place]))
    count = len(forest.roots) if aggregate == "AVERAGE" else 1
    return elementwise(lambda total: te.where(te.equal(total, blank), 0, total) / count, scores)
