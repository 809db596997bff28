"""Recognising attention: a product, a softmax and another product."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

from tensorkiln import te
from tensorkiln.codegen.schedules import vectors
from tensorkiln.codegen.schedules.access import step
from tensorkiln.codegen.schedules.machine import Machine
from tensorkiln.codegen.schedules.products import as_contraction
from tensorkiln.dtypes import FLOAT32, INDEX
from tensorkiln.loops import steps
from tensorkiln.loops.statements import Nest
from tensorkiln.te import Axis, Dim, Expr, Tensor, index
from tensorkiln.te.expr import Const, Load, Reduce, Var, is_op
from tensorkiln.te.tensor import points
from tensorkiln.te.traverse import find, loads, replace, substitute

_DEEPEST = 256

# What the kernel keeps for each query: the largest score, the sum of the exponentials, and the sum
# of the values, each times its exponential.
PEAK, TOTAL, MIXED = (Var(name, FLOAT32) for name in ("peak", "total", "mixed"))


@dataclass(frozen=True)
class Attention:
    """Formulas for one `head` and one `query`."""

    head: Axis
    query: Axis
    key: Axis
    # For one key: a formula around the first product, and the row of values.
    score: Expr
    value: Expr
    # What the running maximum starts from.
    floor: Expr
    # Over the features, in terms of `MIXED` times `scale`, `TOTAL` and `PEAK`.
    result: Nest
    scale: Expr

    @property
    def product(self) -> Reduce:
        return find(Reduce, self.score)[0]

    @property
    def mask(self) -> Expr | None:
        """Whether the query sees the key, if that follows from their numbers alone."""
        if not is_op(self.score, "masked"):
            return None
        visible = self.score.args[0]
        return None if any(self.query in x.free for x in loads(visible)) else visible

    def keys_seen(self, query: Dim) -> Expr:
        """A bound on the keys that the queries up to this one see. It may be negative."""
        count, conditions = te.as_index(self.key.extent), [] if self.mask is None else [self.mask]
        while conditions:
            condition = conditions.pop()
            if is_op(condition, "and"):
                conditions += condition.args
            elif is_op(condition, "le", "lt") and condition.args[0].dtype is INDEX:
                room = condition.args[1] - condition.args[0] + int(is_op(condition, "le"))
                if index.stride(room, self.key) == -1 and index.stride(room, self.query) in (0, 1):
                    count = te.minimum(count, substitute(room, {self.key: 0, self.query: query}))
        return count


def chain_length(nests: Sequence[Nest]) -> int | None:
    """How many nests there are from a first product up to the next."""
    products = (count for count, nest in enumerate(nests, 1) if as_contraction(nest))
    return next(products, None) if as_contraction(nests[0]) and next(products) else None


def recognize(nests: Sequence[Nest], machine: Machine) -> Attention | None:
    """Write each stage into its readers, and see whether the last is then softmax(scores) @ values.

    So it does not matter how the softmax is spelled or cut into stages.
    """
    first = as_contraction(vectors.in_memory_order(nests[0]))
    if machine.exact or machine.lanes == 1 or first is None or first.blocks:
        return None
    if first.sum.dtype is not FLOAT32 or len(first.nest.axes) < 2 or len(nests) < 3:
        return None
    *heads, queries, keys = first.nest.axes
    if te.upper(queries.extent) < machine.lanes // 2:
        return None
    # The kernel's scratch memory grows with the depth, and all that it saves is a row of scores.
    if points(first.terms) > max(_DEEPEST, te.upper(keys.extent)):
        return None
    head, query = Axis("head", te.product(x.extent for x in heads)), Axis("q", queries.extent)
    flow = _DataFlow(head, query, Axis("key", keys.extent), {x.target.tensor for x in nests})
    if all(flow.add(nest) for nest in nests[:-1]):
        return flow.finish(nests[-1])
    return None


@dataclass
class _DataFlow:
    head: Axis
    query: Axis
    key: Axis
    inner: set[Tensor]
    # The formula of each element that the stages so far have made, for one query and one key.
    known: dict[Expr, Expr] = field(default_factory=dict)
    largest: Reduce | None = None

    def add(self, nest: Nest) -> bool:
        stage = _one_row(nest, nest.target, self.head, self.query)
        if stage is None or any(axis.extent != self.key.extent for axis in stage.axes):
            return False
        stage = steps.at(stage, dict.fromkeys(stage.axes, self.key))
        if self.known and not all(map(self._add_reduction, stage.reductions)):
            return False
        self.known[stage.target] = replace(stage.value, self.known)
        return True

    def _add_reduction(self, reduction: Reduce) -> bool:
        if self.key in reduction.free or (term := self._term(reduction)) is None:
            return False
        if reduction.op in ("max", "larger") and isinstance(reduction.initial, Const):
            largest = Reduce("larger", term, reduction.initial, [self.key])
            self.largest = largest if self.largest is None else self.largest
            self.known[reduction] = PEAK
            return self.largest is largest
        self.known[reduction] = TOTAL + replace(reduction.initial, self.known)
        return reduction.op == "add" and term is self._power

    def _term(self, reduction: Reduce) -> Expr | None:
        extents = [axis.extent for axis in reduction.axes]
        if reduction.dtype is not FLOAT32 or extents != [self.key.extent]:
            return None
        return replace(substitute(reduction.body, {reduction.axes[0]: self.key}), self.known)

    @property
    def _power(self) -> Expr | None:
        return None if self.largest is None else te.exp(self.largest.body - PEAK)

    def finish(self, nest: Nest) -> Attention | None:
        read = [load for load in loads(nest.reductions[0].body) if load.tensor in self.inner]
        lead = max(read, key=lambda load: len(load.free), default=None)
        stage = None if lead is None else _one_row(nest, lead, self.head, self.query)
        if stage is None or self.largest is None or len(stage.reductions) != 1 or not stage.axes:
            return None
        (total,), power = stage.reductions, self._power
        if power is None or (term := self._term(total)) is None or not is_op(term, "mul"):
            return None
        value, weight = sorted(term.args, key=lambda factor: PEAK in factor.free)
        scale = replace(weight, {power: te.const(1, FLOAT32)})
        is_scaled = is_op(weight, "mul") or (is_op(weight, "div") and weight.args[0] is power)
        if not (weight is power or (is_scaled and weight.args.count(power) == 1)):
            return None
        epilogue = replace(replace(stage.value, {total: MIXED + total.initial}), self.known)
        result, (feature,) = dataclasses.replace(stage, value=epilogue), stage.axes
        score, floor = self.largest.args
        found = Attention(self.head, self.query, self.key, score, value, floor, result, scale)
        if len(find(Reduce, score, value, scale, epilogue)) != 1 or not find(Reduce, score):
            return None
        factors = found.product.body.args
        is_attention = (
            sorted((self.query in x.free, self.key in x.free) for x in factors) == [(0, 1), (1, 0)]
            and self.inner.isdisjoint(x.tensor for x in loads(score, value, scale, epilogue))
            and value.free.isdisjoint([self.query, PEAK, TOTAL])
            and feature in value.free
            and scale.free.isdisjoint([self.key, feature])
        )
        return found if is_attention else None


def _one_row(nest: Nest, lead: Load, head: Axis, query: Axis) -> Nest | None:
    """The nest for one row of the matrix that `lead` accesses."""
    outer = sorted((x for x in nest.axes if x in lead.free), key=lambda axis: -step(lead, axis))
    for axes in (outer[:-1], outer):
        extents = [axis.extent for axis in axes]
        if extents[-1:] == [query.extent] and te.product(extents[:-1]) == head.extent:
            row = (*te.unravel(head, extents[:-1]), query)
            stage = steps.at(nest, dict(zip(axes, row, strict=True)))
            return stage if len(stage.axes) <= 1 else None
    return None
