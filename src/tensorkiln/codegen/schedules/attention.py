"""A product, a softmax and another product as one kernel that never stores the score matrix.

Vectors run across queries, so the softmax needs no sums across lanes, and keys are broadcast.
They come in chunks. Each query keeps a running maximum and a running sum, and what
it has accumulated is scaled down whenever the maximum grows.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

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
from tensorkiln.loops.statements import Nest
from tensorkiln.loops.vectorize import vectorize
from tensorkiln.te import Axis, Dim, Expr, Tensor
from tensorkiln.te.expr import Load, Reduce
from tensorkiln.te.reductions import reduce
from tensorkiln.te.scalar import binary
from tensorkiln.te.tensor import points
from tensorkiln.te.traverse import loads, replace, replace_loads, substitute

_KEYS_IN_A_CHUNK = 96
_FEWEST_PANELS_STAGED, _MOST_PANELS = 10, 12
_VECTORS = 2
_KEYS_AT_ONCE = 4


@dataclass(frozen=True)
class Attention:
    """All for one `head` and one `query`. Each stage has at most one axis left."""

    head: Axis
    query: Axis
    scores: Nest
    # Elementwise stages between the first product and the softmax, such as a mask.
    adjustments: tuple[Nest, ...]
    largest: Nest
    scale: Nest
    result: Nest

    @property
    def length(self) -> int:
        return len(self.adjustments) + 6


def recognize(nests: Sequence[Nest], machine: Machine) -> Attention | None:
    first = as_contraction(vectors.in_memory_order(nests[0]))
    if machine.exact or machine.lanes == 1 or first is None or first.is_integer:
        return None
    if len(first.nest.axes) < 2:
        return None
    *heads, queries, keys = first.nest.axes
    count = next((n for n, nest in enumerate(nests[1:]) if nest.reductions), len(nests))
    if len(nests) < count + 6 or te.upper(queries.extent) < machine.lanes // 2:
        return None
    head, query = Axis("head", te.product(x.extent for x in heads)), Axis("q", queries.extent)
    weights = nests[count + 4].target.tensor
    leads = [nest.target for nest in nests[: count + 5]]
    leads += [load for load in loads(nests[count + 5].value) if load.tensor is weights]
    if len(leads) != count + 6:
        return None
    stages = [_one_row(nest, lead, head, query) for nest, lead in zip(nests, leads, strict=False)]
    found = [stage for stage in stages if stage is not None]
    if len(found) != len(stages):
        return None
    scores, *adjustments, largest, powers, scale, weighted, result = found
    attention = Attention(head, query, scores, tuple(adjustments), largest, scale, result)
    return attention if _is_softmax(attention, powers, weighted, keys.extent) else None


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


def _is_softmax(found: Attention, powers: Nest, weighted: Nest, keys: Dim) -> bool:
    key = Axis("key", keys)
    chain = [found.scores, *found.adjustments, powers, weighted]
    if any([axis.extent for axis in stage.axes] != [keys] for stage in chain):
        return False
    *inputs, power, weight = (steps.at(stage, {stage.axes[0]: key}) for stage in chain)
    largest, scale, score = found.largest, found.scale, inputs[-1].target

    def term(stage: Nest, op: str) -> Expr | None:
        totals = [(each.op, [axis.extent for axis in each.axes]) for each in stage.reductions]
        if totals != [(op, [keys])]:
            return None
        return substitute(stage.reductions[0].body, {stage.reductions[0].axes[0]: key})

    inner = {stage.target.tensor for stage in (*chain, largest, scale)}

    def reads_only(expr: Expr, *allowed: Expr) -> bool:
        return all(load in allowed for load in loads(expr) if load.tensor in inner)

    mixed = term(found.result, "add")
    if mixed is None or as_contraction(found.result) is None or weight.target not in mixed.args:
        return False
    value = mixed.args[mixed.args[0] is weight.target]
    factors = inputs[0].reductions[0].body.args
    return (
        sorted((found.query in x.free, key in x.free) for x in factors) == [(0, 1), (1, 0)]
        and all(reads_only(b.value, a.target) for a, b in itertools.pairwise(inputs))
        and isinstance(largest.value, Reduce)
        and term(largest, "larger") is score
        and power.value is te.exp(score - largest.target)
        and term(scale, "add") is power.target
        and reads_only(replace(scale.value, {scale.reductions[0]: largest.target}), largest.target)
        and weight.value is power.target * scale.target
        and found.query not in value.free
        and reads_only(value)
        and reads_only(_epilogue(found.result, largest.target), largest.target, scale.target)
        and len(found.result.axes) == 1
        and found.result.axes[0] in value.free
    )


def _epilogue(stage: Nest, total: Expr) -> Expr:
    """The stage's value, given the sum of its terms."""
    (reduction,) = stage.reductions
    return replace(stage.value, {reduction: total + reduction.initial})


def emit(code: Builder, attention: Attention, machine: Machine) -> str:
    _Writer(code, attention, machine).write()
    return "attention"


class _Writer:
    def __init__(self, code: Builder, attention: Attention, machine: Machine) -> None:
        self.code, self.attention, self.machine = code, attention, machine
        self.width = _VECTORS * machine.lanes
        self.lane = Axis("lane", self.width)
        self.spans = tiles.spans(self.lane, 0, self.width, machine.lanes)
        self.height = min((machine.target.registers - 4) // _VECTORS, 8)
        self.panels = min(-(-te.upper(attention.query.extent) // self.width), _MOST_PANELS)
        self.depth = attention.scores.reductions[0].axes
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
        queries, keys = attention.query.extent, attention.scores.axes[0].extent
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

    def _factor(self, stage: Nest, having: Axis) -> Expr:
        return next(factor for factor in stage.reductions[0].body.args if having in factor.free)

    @property
    def _depth_position(self) -> Expr:
        return te.ravel(self.depth, [te.upper(axis.extent) for axis in self.depth])

    def _query_place(self, panel: Expr) -> Load:
        return self.queries(panel, self._depth_position, self.lane)

    def _staged_keys(self, key: Axis) -> dict[Expr, Expr]:
        """Where the keys are read instead, if enough panels pass over them to pay for a copy."""
        scores = self.attention.scores
        if self.panels < _FEWEST_PANELS_STAGED:
            return {}
        return {self._factor(scores, scores.axes[0]): self.keys(key, self._depth_position)}

    def _begin(self, panel: Expr, query: Expr) -> None:
        attention, lane = self.attention, self.lane
        source = self._factor(attention.scores, attention.query)
        with self.code.nested([lane, *self.depth]):
            self.code.store(
                self._query_place(panel), packed(substitute(source, {attention.query: query}))
            )
        self._across(self.largest(panel, lane), te.const(-math.inf, FLOAT32))
        self._across(self.total(panel, lane), te.const(0, FLOAT32))
        with self.code.over(self.feature) as feature:
            self._across(self.mixed(panel, feature, lane), te.const(0, FLOAT32))

    def _stage(self, key: Axis, first: Expr) -> None:
        """The rows of a head lie far apart, where they would compete for a few cache sets."""
        result = self.attention.result
        source = self._factor(result, self.feature)
        value = packed(substitute(source, {result.reductions[0].axes[0]: first + key}))
        copy = Nest((key, self.feature), self.values(key, self.feature), value)
        vectors.emit(self.code, copy, self.machine)
        for source, place in self._staged_keys(key).items():
            assert isinstance(place, Load)
            value = packed(substitute(source, {self.attention.scores.axes[0]: first + key}))
            vectors.emit(self.code, Nest((key, *self.depth), place, value), self.machine)

    def _score(self, key: Axis, first: Expr, query: Expr, panel: Expr) -> None:
        attention, place = self.attention, self.scores(key, self.lane)
        factor = self._factor(attention.scores, attention.query)
        staged = {factor: self._query_place(panel), **self._staged_keys(key)}
        previous: Tensor | None = None

        def in_chunk(load: Load) -> Expr | None:
            return place if load.tensor is previous else None

        for stage in (attention.scores, *attention.adjustments):
            value = replace(stage.value, staged if stage.reductions else {})
            here = {stage.axes[0]: first + key, attention.query: query}
            value = substitute(replace_loads(value, in_chunk), here)
            height = self.height if stage.reductions else 1
            for start, count in tiles.balanced_strips(self.code, key.extent, height, "key"):
                self._across(place, value, *({key: start + number} for number in range(count)))
            previous = stage.target.tensor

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
            decay = code.let("decay", te.exp(vectorize(largest, span) - shifts[-1]))
            sums.append(code.variable("total", vectorize(total, span) * decay))
            code.store(vectorize(largest, span), peak)
            code.store(vectorize(self.decay(lane), span), decay)
        # An exponential is one long chain of dependent steps, so several must be under way.
        for start, count in tiles.strips(code, key.extent, [_KEYS_AT_ONCE, 1], "key"):
            cells = [
                (vectorize(self.scores(start + number, lane), span), shift, running)
                for number in range(count)
                for span, shift, running in zip(self.spans, shifts, sums, strict=True)
            ]
            powers = tiles.named(code, [te.exp(place - shift) for place, shift, _ in cells])
            for (place, _, running), power in zip(cells, powers, strict=True):
                code.store(place, power)
                code.assign(running, running + power)
        for span, running in zip(self.spans, sums, strict=True):
            code.store(vectorize(total, span), running)

    def _mix(self, key: Axis, panel: Expr) -> None:
        feature, lane = self.feature, self.lane
        place = self.mixed(panel, feature, lane)
        term = self.values(key, feature) * self.scores(key, lane)
        value = Reduce("add", term, place * self.decay(lane), [key])
        for start, count in tiles.balanced_strips(self.code, feature.extent, self.height, "d"):
            self._across(place, value, *({feature: start + number} for number in range(count)))

    def _finish(self, query: Expr, panel: Expr, lane: Expr) -> None:
        attention = self.attention
        known: dict[Expr, Expr] = {attention.largest.target: self.largest(panel, lane)}
        scale = replace(_epilogue(attention.scale, self.total(panel, lane)), known)
        scale = self.code.let("scale", packed(substitute(scale, {attention.query: query})))
        known[attention.scale.target] = scale
        value = _epilogue(attention.result, self.mixed(panel, self.feature, lane) * scale)
        result = dataclasses.replace(attention.result, value=replace(value, known))
        vectors.emit(self.code, steps.at(result, {attention.query: query}), self.machine)
