"""A product, a softmax and another product as one kernel that never stores the score matrix.

Vectors run across queries, so the softmax needs no sums across lanes, and keys are broadcast.
They come in chunks. Each query keeps a running maximum and a running sum, and what
it has accumulated is scaled down whenever the maximum grows.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tensorkiln import te
from tensorkiln.codegen.schedules import vectors
from tensorkiln.codegen.schedules.access import step
from tensorkiln.codegen.schedules.constants import packed
from tensorkiln.codegen.schedules.machine import Machine
from tensorkiln.codegen.schedules.parallel import in_order
from tensorkiln.codegen.schedules.products import as_contraction
from tensorkiln.dtypes import FLOAT32
from tensorkiln.loops import Builder, steps, tiles
from tensorkiln.loops.buffers import Scratch
from tensorkiln.loops.statements import Nest, Schedule
from tensorkiln.loops.vectorize import vectorize
from tensorkiln.te import Axis, Dim, Expr, Tensor
from tensorkiln.te.expr import Const, Load, Reduce, Var, is_op
from tensorkiln.te.functions import multiply_add
from tensorkiln.te.reductions import reduce
from tensorkiln.te.scalar import binary, unary
from tensorkiln.te.tensor import points
from tensorkiln.te.traverse import find, loads, replace, substitute

_KEYS_IN_A_CHUNK = 96
_FEWEST_PANELS_STAGED, _MOST_PANELS = 10, 12
_VECTORS = 2
_KEYS_AT_ONCE = 4


# What the kernel keeps for each query: the largest score, the sum of the exponentials, and the sum
# of the values, each times its exponential.
_PEAK, _TOTAL, _MIXED = (Var(name, FLOAT32) for name in ("peak", "total", "mixed"))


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
    # Over the features, in terms of `_MIXED` times `scale`, `_TOTAL` and `_PEAK`.
    result: Nest
    scale: Expr

    @property
    def product(self) -> Reduce:
        return find(Reduce, self.score)[0]


def chain_length(nests: Sequence[Nest]) -> int | None:
    """How many nests there are from a first product up to the next."""
    products = (count for count, nest in enumerate(nests, 1) if as_contraction(nest))
    return next(products, None) if as_contraction(nests[0]) and next(products) else None


def recognize(nests: Sequence[Nest], machine: Machine) -> Attention | None:
    """Write each stage into its readers, and see whether the last is then softmax(scores) @ values.

    So it does not matter how the softmax is spelled or cut into stages.
    """
    first = as_contraction(vectors.in_memory_order(nests[0]))
    if machine.exact or machine.lanes == 1 or first is None or first.is_integer or first.blocks:
        return None
    if len(first.nest.axes) < 2 or len(nests) < 3:
        return None
    *heads, queries, keys = first.nest.axes
    if te.upper(queries.extent) < machine.lanes // 2:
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
            self.largest, self.known[reduction] = self.largest or largest, _PEAK
            return self.largest is largest
        self.known[reduction] = _TOTAL + replace(reduction.initial, self.known)
        return reduction.op == "add" and term is self._power

    def _term(self, reduction: Reduce) -> Expr | None:
        extents = [axis.extent for axis in reduction.axes]
        if reduction.dtype is not FLOAT32 or extents != [self.key.extent]:
            return None
        return replace(substitute(reduction.body, {reduction.axes[0]: self.key}), self.known)

    @property
    def _power(self) -> Expr | None:
        return None if self.largest is None else te.exp(self.largest.body - _PEAK)

    def finish(self, nest: Nest) -> Attention | None:
        read = [load for load in loads(nest.reductions[0].body) if load.tensor in self.inner]
        lead = max(read, key=lambda load: len(load.free), default=None)
        stage = None if lead is None else _one_row(nest, lead, self.head, self.query)
        if stage is None or self.largest is None or len(stage.reductions) != 1 or not stage.axes:
            return None
        (total,), power = stage.reductions, self._power
        if power is None or (term := self._term(total)) is None or not is_op(term, "mul"):
            return None
        value, weight = sorted(term.args, key=lambda factor: _PEAK in factor.free)
        scale = replace(weight, {power: te.const(1, FLOAT32)})
        is_scaled = is_op(weight, "mul") or (is_op(weight, "div") and weight.args[0] is power)
        if not (weight is power or (is_scaled and weight.args.count(power) == 1)):
            return None
        epilogue = replace(replace(stage.value, {total: _MIXED + total.initial}), self.known)
        result, (feature,) = dataclasses.replace(stage, value=epilogue), stage.axes
        score, floor = self.largest.args
        found = Attention(self.head, self.query, self.key, score, value, floor, result, scale)
        if len(find(Reduce, score, value, scale, epilogue)) != 1 or not find(Reduce, score):
            return None
        factors = found.product.body.args
        is_attention = (
            sorted((self.query in x.free, self.key in x.free) for x in factors) == [(0, 1), (1, 0)]
            and self.inner.isdisjoint(x.tensor for x in loads(score, value, scale, epilogue))
            and value.free.isdisjoint([self.query, _PEAK, _TOTAL])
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


def emit(code: Builder, attention: Attention, machine: Machine) -> Schedule:
    _Writer(code, attention, machine).write()
    return Schedule("attention")


def _exp(x: Expr) -> Expr:
    return unary("exp_of_nonpositive", x)


class _Writer:
    def __init__(self, code: Builder, attention: Attention, machine: Machine) -> None:
        self.code, self.attention, self.machine = code, attention, machine
        self.width = _VECTORS * machine.lanes
        self.lane = Axis("lane", self.width)
        self.spans = tiles.spans(self.lane, 0, self.width, machine.lanes)
        self.height = min((machine.target.registers - 4) // _VECTORS, 8)
        self.panels = min(-(-te.upper(attention.query.extent) // self.width), _MOST_PANELS)
        self.depth = attention.product.axes
        (self.feature,) = attention.result.axes
        features = points([self.feature])
        self.queries = self._scratch("queries", self.panels, points(self.depth), self.width)
        self.values = self._scratch("values", _KEYS_IN_A_CHUNK, features)
        self.keys = self._scratch("keys", _KEYS_IN_A_CHUNK, points(self.depth))
        self.scores = self._scratch("scores", _KEYS_IN_A_CHUNK, self.width)
        self.mixed = self._scratch("mixed", self.panels, features, self.width)
        self.largest = self._scratch("largest", self.panels, self.width)
        self.total = self._scratch("total", self.panels, self.width)
        self.decay = self._scratch("decay", self.width)

    @staticmethod
    def _scratch(name: str, *shape: int) -> Callable[..., Load]:
        buffer = Scratch(math.prod(shape), FLOAT32, name)
        return lambda *position: Load(buffer, [te.ravel(position, shape)])

    def write(self) -> None:
        code, attention = self.code, self.attention
        queries, keys = attention.query.extent, attention.key.extent
        block = self.panels * self.width
        with (
            code.over(attention.head, parallel=True),
            code.over(Axis("block", te.ceildiv(queries, block)), parallel=True) as number,
            in_order(code),
        ):
            count = te.minimum(queries - number * block, block)
            panel = Axis("panel", te.ceildiv(count, self.width))
            # Lanes past the last query repeat it.
            query = te.minimum(number * block + panel * self.width + self.lane, queries - 1)
            with code.over(panel):
                self._begin(panel, query)
            with code.over(Axis("chunk", te.ceildiv(keys, _KEYS_IN_A_CHUNK))) as chunk:
                first = chunk * _KEYS_IN_A_CHUNK
                length = code.let("keys", te.clamp(keys - first, 1, _KEYS_IN_A_CHUNK))
                key = Axis("key", length)
                self._stage(key, first)
                with code.over(panel):
                    self._score(key, first, query, panel)
                    self._exponentiate(key, panel)
                    self._mix(key, panel)
            with code.over(panel):
                left = te.minimum(count - panel * self.width, self.width)
                with code.over(Axis("lane", left)) as lane:
                    self._finish(number * block + panel * self.width + lane, panel, lane)

    def _across(self, target: Load, value: Expr, *rows: Mapping[Axis, Dim]) -> None:
        """Compute a value for all the queries of a panel."""
        nest = Nest((), target, packed(value))
        tiles.register_tile(self.code, nest, rows or [{}], self.spans)

    def _factor(self, having: Axis) -> Expr:
        return next(x for x in self.attention.product.body.args if having in x.free)

    @property
    def _depth_position(self) -> Expr:
        return te.ravel(self.depth, [te.upper(axis.extent) for axis in self.depth])

    def _query_place(self, panel: Expr) -> Load:
        return self.queries(panel, self._depth_position, self.lane)

    def _staged_keys(self, key: Axis) -> dict[Expr, Expr]:
        """Where the keys are read instead, if enough panels pass over them to pay for a copy."""
        if self.panels < _FEWEST_PANELS_STAGED:
            return {}
        return {self._factor(self.attention.key): self.keys(key, self._depth_position)}

    def _begin(self, panel: Expr, query: Expr) -> None:
        attention, lane = self.attention, self.lane
        source = self._factor(attention.query)
        with self.code.nested([lane, *self.depth]):
            self.code.store(
                self._query_place(panel), packed(substitute(source, {attention.query: query}))
            )
        self._across(self.largest(panel, lane), attention.floor)
        self._across(self.total(panel, lane), te.const(0, FLOAT32))
        with self.code.over(self.feature) as feature:
            self._across(self.mixed(panel, feature, lane), te.const(0, FLOAT32))

    def _stage(self, key: Axis, first: Expr) -> None:
        """The rows of a head lie far apart, where they would compete for a few cache sets."""
        here = {self.attention.key: first + key}
        value = packed(substitute(self.attention.value, here))
        copy = Nest((key, self.feature), self.values(key, self.feature), value)
        vectors.emit(self.code, copy, self.machine)
        for source, place in self._staged_keys(key).items():
            assert isinstance(place, Load)
            value = packed(substitute(source, here))
            vectors.emit(self.code, Nest((key, *self.depth), place, value), self.machine)

    def _score(self, key: Axis, first: Expr, query: Expr, panel: Expr) -> None:
        attention, place = self.attention, self.scores(key, self.lane)
        staged = {self._factor(attention.query): self._query_place(panel), **self._staged_keys(key)}
        here = {attention.key: first + key, attention.query: query}
        value = substitute(replace(attention.score, staged), here)
        for start, count in tiles.balanced_strips(self.code, key.extent, self.height, "key"):
            self._across(place, value, *({key: start + number} for number in range(count)))

    def _exponentiate(self, key: Axis, panel: Expr) -> None:
        code, lane = self.code, self.lane
        score, largest, total = (
            self.scores(key, lane),
            self.largest(panel, lane),
            self.total(panel, lane),
        )
        grown = binary("larger", reduce("larger", score, key), largest)
        peaks = tiles.named(
            code, tiles.expand_reductions(code, [vectorize(grown, x) for x in self.spans])
        )
        shifts, sums = [], []
        for span, peak in zip(self.spans, peaks, strict=True):
            # While all keys so far are masked out, -inf - -inf must not make a NaN.
            shifts.append(code.let("shift", te.where(te.equal(peak, -math.inf), 0, peak)))
            decay = code.let("decay", _exp(vectorize(largest, span) - shifts[-1]))
            sums.append(code.variable("total", 0, FLOAT32, span.lanes))
            code.store(vectorize(largest, span), peak)
            code.store(vectorize(self.decay(lane), span), decay)
        # An exponential is one long chain of dependent steps, so several must be under way.
        for start, count in tiles.strips(code, key.extent, [_KEYS_AT_ONCE, 1], "key"):
            cells = [
                (vectorize(self.scores(start + number, lane), span), shift, running)
                for number in range(count)
                for span, shift, running in zip(self.spans, shifts, sums, strict=True)
            ]
            powers = tiles.named(code, [_exp(place - shift) for place, shift, _ in cells])
            for (place, _, running), power in zip(cells, powers, strict=True):
                code.store(place, power)
                code.assign(running, running + power)
        for span, running in zip(self.spans, sums, strict=True):
            code.store(vectorize(total, span), vectorize(self._resumed(total, running), span))

    def _resumed(self, earlier: Expr, chunk: Expr) -> Expr:
        """Each chunk is summed from zero, so that rounding errors do not grow with the keys."""
        return multiply_add(earlier, self.decay(self.lane), chunk)

    def _mix(self, key: Axis, panel: Expr) -> None:
        feature, lane = self.feature, self.lane
        place = self.mixed(panel, feature, lane)
        term = self.values(key, feature) * self.scores(key, lane)
        value = self._resumed(place, Reduce("add", term, te.const(0, FLOAT32), [key]))
        for start, count in tiles.balanced_strips(self.code, feature.extent, self.height, "d"):
            self._across(place, value, *({feature: start + number} for number in range(count)))

    def _finish(self, query: Expr, panel: Expr, lane: Expr) -> None:
        attention = self.attention
        known: dict[Expr, Expr] = {
            _PEAK: self.largest(panel, lane),
            _TOTAL: self.total(panel, lane),
        }
        # If every key was masked out, the softmax took -inf from -inf.
        scale = replace(attention.scale + (_PEAK - _PEAK), known)
        scale = self.code.let("scale", packed(substitute(scale, {attention.query: query})))
        known[_MIXED] = self.mixed(panel, self.feature, lane) * scale
        result = attention.result.with_expressions(lambda expr: replace(expr, known))
        vectors.emit(self.code, steps.at(result, {attention.query: query}), self.machine)
