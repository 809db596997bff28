"""Attention as one kernel that never stores the score matrix.

Vectors run across queries, so the softmax needs no sums across lanes, and keys are broadcast.
They come in chunks. Each query keeps a running maximum and a running sum, and what
it has accumulated is scaled down whenever the maximum grows.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from tensorkiln import te
from tensorkiln.codegen.schedules import pairs, vectors
from tensorkiln.codegen.schedules.access import activations
from tensorkiln.codegen.schedules.attention import MIXED, PEAK, TOTAL, Attention
from tensorkiln.codegen.schedules.constants import packed
from tensorkiln.codegen.schedules.machine import Machine
from tensorkiln.codegen.schedules.parallel import in_order
from tensorkiln.codegen.schedules.tiling import Tile
from tensorkiln.codegen.targets import MultiplyAdd
from tensorkiln.dtypes import FLOAT32, INT32, DType
from tensorkiln.loops import Builder, steps, tiles
from tensorkiln.loops.buffers import Scratch
from tensorkiln.loops.statements import Nest, Schedule
from tensorkiln.loops.vectorize import vectorize
from tensorkiln.te import Axis, Dim, Expr, fixed
from tensorkiln.te.expr import Load, Reduce, is_op
from tensorkiln.te.functions import masked, multiply_add
from tensorkiln.te.reductions import reduce
from tensorkiln.te.scalar import binary, unary
from tensorkiln.te.tensor import points
from tensorkiln.te.traverse import replace, substitute

_KEYS_IN_A_CHUNK = 96
# In vectors of queries.
_FEWEST_STAGED, _IN_A_BLOCK = 20, 24
_MOST_QUERIES, _MOST_SUMS_GATHERING = 768, 18
_VECTORS, _POWERS_AT_ONCE = (2, 3, 4), 8
# With fewer, converting the keys and the values to integers takes what the products save.
_FEWEST_HALVED, _SHORTEST_HALVED = 12, 32


def emit(code: Builder, attention: Attention, machine: Machine) -> Schedule:
    half = machine.half and _gains_from_pairs(attention, machine)
    (_HalfWriter if half else _Writer)(code, attention, machine).write()
    return Schedule("attention", "half" * half)


def _gains_from_pairs(attention: Attention, machine: Machine) -> bool:
    depth, queries = attention.product.count, te.upper(attention.query.extent)
    fits = isinstance(depth, int) and depth % 2 == 0 and depth <= pairs.LONGEST_BLOCK
    is_long = min(te.upper(depth), te.upper(attention.key.extent)) >= _SHORTEST_HALVED
    is_wide = queries >= _FEWEST_HALVED * machine.lanes
    return fits and is_long and is_wide and bool(machine.target.multiplies(INT32))


def _tile_for(attention: Attention, instruction: MultiplyAdd) -> Tile:
    """Wider tiles load less, but leave more lanes idle at the end and along a causal mask."""
    queries = attention.query.extent

    def cost(tile: Tile) -> float:
        width = tile.vectors * instruction.lanes
        if isinstance(queries, int) and attention.mask is None:
            computed = -(-queries // width) * width
        else:
            computed = (te.lower(queries) + te.upper(queries) + width) // 2
        return computed * (1 + 1 / tile.rows + 1 / tile.vectors)

    # Beside a mask that is gathered lane by lane, gcc would spill the sums of a full tile.
    gathers = sum(attention.query in load.free for load in activations(attention.score)) > 1
    shapes = ((rows, n) for rows, most in instruction.tiles for n in _VECTORS if n <= most)
    most_sums = _MOST_SUMS_GATHERING if gathers else math.inf
    return min((Tile(rows, n) for rows, n in shapes if rows * n <= most_sums), key=cost)


def _most_queries(attention: Attention, machine: Machine) -> int:
    """Each block of queries stages all the keys and values, which is slow if they are far off."""
    row = (points(attention.product.axes) + points(attention.result.axes)) * FLOAT32.size
    in_cache, usual = machine.target.level2_bytes * 3 // 4 // row, _IN_A_BLOCK * machine.lanes
    are_far = 2 * te.upper(attention.key.extent) > in_cache and not machine.frugal
    return max(min(in_cache, _MOST_QUERIES) * are_far, usual)


def _exp(x: Expr) -> Expr:
    return unary("exp_of_nonpositive", x)


class _Writer:
    operand, trims_chunks = FLOAT32, True

    def __init__(self, code: Builder, attention: Attention, machine: Machine) -> None:
        self.code, self.attention, self.machine = code, attention, machine
        instruction = machine.target.multiplies(self.operand)
        assert instruction is not None
        tile = _tile_for(attention, instruction)
        self.height, self.width = tile.rows, tile.vectors * machine.lanes
        self.lane = Axis("lane", self.width)
        self.spans = tiles.spans(self.lane, 0, self.width, machine.lanes)
        self.depth = attention.product.axes
        (self.feature,) = attention.result.axes
        features = points([self.feature])
        needed = -(-te.upper(attention.query.extent) // self.width)
        most = _most_queries(attention, machine) // self.width
        (_, self.panels), *_ = tiles.even_strips(needed, most)
        self.queries = self._scratch("queries", self.panels, points(self.depth), self.width)
        self.values = self._scratch("values", _KEYS_IN_A_CHUNK, features)
        self.keys = self._scratch("keys", _KEYS_IN_A_CHUNK, points(self.depth))
        self.scores = self._scratch("scores", _KEYS_IN_A_CHUNK, self.width)
        self.mixed = self._scratch("mixed", self.panels, features, self.width)
        self.largest = self._scratch("largest", self.panels, self.width)
        self.total = self._scratch("total", self.panels, self.width)
        self.decay = self._scratch("decay", self.width)
        self.scale = self._scratch("scale", self.width)

    @staticmethod
    def _scratch(name: str, *shape: int, dtype: DType = FLOAT32) -> Callable[..., Load]:
        buffer = Scratch(math.prod(shape), dtype, name)
        return lambda *position: Load(buffer, [te.ravel(position, shape)])

    def write(self) -> None:
        code, attention = self.code, self.attention
        queries, block = attention.query.extent, self.panels * self.width
        with (
            code.over(attention.head, parallel=True),
            code.over(Axis("block", te.ceildiv(queries, block)), parallel=True) as number,
            in_order(code),
        ):
            count = te.minimum(queries - number * block, block)
            panel = Axis("panel", te.ceildiv(count, self.width))
            query = number * block + panel * self.width + self.lane
            with code.over(panel):
                self._begin(panel, self._held(query))
            keys = te.maximum(packed(attention.keys_seen(number * block + count - 1)), 0)
            if attention.mask is not None:
                keys = code.let("keys", keys)
            with code.over(Axis("chunk", te.ceildiv(keys, _KEYS_IN_A_CHUNK))) as chunk:
                first = chunk * _KEYS_IN_A_CHUNK
                length = code.let("keys", te.clamp(keys - first, 1, _KEYS_IN_A_CHUNK))
                self._stage(key := Axis("key", length), first)
                with code.over(panel), self._keys_seen(key, first, query) as seen:
                    self._score(seen, first, query, panel)
                    self._exponentiate(seen, panel)
                    self._mix(seen, panel)
            with code.over(panel):
                self._finish(query, panel, te.clamp(count - panel * self.width, 0, self.width))

    def _held(self, query: Expr) -> Expr:
        """Lanes past the last query read its data."""
        return te.minimum(query, self.attention.query.extent - 1)

    @contextmanager
    def _keys_seen(self, key: Axis, first: Expr, query: Expr) -> Iterator[Axis]:
        """The keys of a chunk, less the last ones if they are hidden from a whole panel."""
        if self.attention.mask is None:
            yield key
            return
        last = substitute(query, {self.lane: self.width - 1})
        left = self.code.let("left", packed(self.attention.keys_seen(last)) - first)
        with self.code.if_(left > 0):
            seen = te.clamp(te.minimum(left, key.extent), 1, _KEYS_IN_A_CHUNK)
            yield Axis("key", self.code.let("keys", seen)) if self.trims_chunks else key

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
        """Where the keys are read instead, if they must be widened or are read often enough."""
        source = self._factor(self.attention.key)
        if self.panels * len(self.spans) < _FEWEST_STAGED and not is_op(source, "cast"):
            return {}
        return {source: self.keys(key, self._depth_position)}

    def _begin(self, panel: Expr, query: Expr) -> None:
        attention, lane = self.attention, self.lane
        source = packed(substitute(self._factor(attention.query), {attention.query: query}))
        copy = Nest((*self.depth, lane), self._query_place(panel), source)
        vectors.emit(self.code, copy, self.machine)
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
        value = replace(attention.score, self._first_product(key, panel))
        if attention.mask is not None:
            # It reads nothing of the query, whose number may therefore count on evenly.
            value = masked(substitute(attention.mask, {attention.query: query}), value.args[1])
        value = substitute(value, {attention.key: first + key, attention.query: self._held(query)})
        for start, count in tiles.balanced_strips(self.code, key.extent, self.height, "key"):
            self._across(place, value, *({key: start + number} for number in range(count)))

    def _first_product(self, key: Axis, panel: Expr) -> dict[Expr, Expr]:
        """What to replace in the score, for it to read the staged operands."""
        query = self._factor(self.attention.query)
        return {query: self._query_place(panel), **self._staged_keys(key)}

    def _exponentiate(self, key: Axis, panel: Expr) -> None:
        code, lane = self.code, self.lane
        score, largest, total = (
            self.scores(key, lane),
            self.largest(panel, lane),
            self.total(panel, lane),
        )
        top = reduce("larger", score, key)
        tops = tiles.expand_reductions(code, [vectorize(top, span) for span in self.spans])
        earlier = (vectorize(largest, span) for span in self.spans)
        peaks = tiles.named(code, [binary("larger", *x) for x in zip(tops, earlier, strict=True)])
        shifts, sums = [], []
        for span, peak in zip(self.spans, peaks, strict=True):
            # While all keys so far are masked out, -inf - -inf must not make a NaN.
            shifts.append(code.let("shift", te.where(te.equal(peak, -math.inf), 0, peak)))
            decay = code.let("decay", _exp(vectorize(largest, span) - shifts[-1]))
            sums.append(code.variable("total", 0, FLOAT32, span.lanes))
            code.store(vectorize(largest, span), peak)
            code.store(vectorize(self.decay(lane), span), decay)
        # An exponential is one long chain of dependent steps, so several must be under way.
        at_once = _POWERS_AT_ONCE // len(self.spans)
        for start, count in tiles.strips(code, key.extent, [at_once, 1], "key"):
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
        self._after_powers(key, [_exp(x - y) for x, y in zip(tops, shifts, strict=True)], sums)

    def _after_powers(self, key: Axis, largest: Sequence[Expr], sums: Sequence[Expr]) -> None:
        """For each vector of queries, the largest of a chunk's exponentials and their sum."""

    def _resumed(self, earlier: Expr, chunk: Expr) -> Expr:
        """Each chunk is summed from zero, so that rounding errors do not grow with the keys."""
        return multiply_add(earlier, self.decay(self.lane), chunk)

    def _mix(self, key: Axis, panel: Expr) -> None:
        feature, lane = self.feature, self.lane
        place = self.mixed(panel, feature, lane)
        value = self._resumed(place, self._second_product(key))
        for start, count in tiles.balanced_strips(self.code, feature.extent, self.height, "d"):
            self._across(place, value, *({feature: start + number} for number in range(count)))

    def _second_product(self, key: Axis) -> Expr:
        term = self.values(key, self.feature) * self.scores(key, self.lane)
        return Reduce("add", term, te.const(0, FLOAT32), [key])

    def _finish(self, query: Expr, panel: Expr, count: Dim) -> None:
        attention, lane = self.attention, self.lane
        known: dict[Expr, Expr] = {
            PEAK: self.largest(panel, lane),
            TOTAL: self.total(panel, lane),
        }
        # If every key was masked out, the softmax took -inf from -inf.
        scale = replace(attention.scale + (PEAK - PEAK), known)
        self._across(self.scale(lane), substitute(scale, {attention.query: self._held(query)}))
        known[MIXED] = self.mixed(panel, self.feature, lane) * self.scale(lane)
        result = attention.result.with_expressions(lambda expr: replace(expr, known))
        present = Axis("lane", count)
        result = steps.at(steps.at(result, {attention.query: query}), {lane: present})
        result = dataclasses.replace(result, axes=(present, self.feature))
        vectors.emit(self.code, result, self.machine)


class _HalfWriter(_Writer):
    """Both products run on pairs. A block is a query, a key, or a column of a chunk."""

    # A key shares its word with the one half a chunk further on.
    operand, trims_chunks = INT32, False

    def __init__(self, code: Builder, attention: Attention, machine: Machine) -> None:
        super().__init__(code, attention, machine)
        self.term, self.pair = Axis("k", points(self.depth)), Axis("j", points(self.depth) // 2)
        half, rows, features = points([self.pair]), _KEYS_IN_A_CHUNK // 2, points([self.feature])
        # Floats are needed only until they are converted.
        self.one_panel = self._scratch("queries", points(self.depth), self.width)
        self.query_words = self._scratch("query_words", self.panels, half, self.width, dtype=INT32)
        self.query_steps = self._scratch("query_steps", self.panels, self.width)
        self.key_words = self._scratch("key_words", _KEYS_IN_A_CHUNK, half, dtype=INT32)
        self.key_steps = self._scratch("key_steps", _KEYS_IN_A_CHUNK)
        self.value_words = self._scratch("value_words", rows, features, dtype=INT32)
        self.value_steps = self._scratch("value_steps", features)
        self.power_words = self._scratch("power_words", rows, self.width, dtype=INT32)
        self.power_steps = self._scratch("power_steps", self.width)

    def _convert(
        self, block: Axis, term: Axis, x: Expr, step: Load, word: Callable[[Expr], Load]
    ) -> None:
        def temporary(name: str) -> Load:
            return self._scratch(name, points([block]))(block)

        for nest in pairs.conversion([block], term, x, step, word, temporary):
            vectors.emit(self.code, nest, self.machine)

    def _query_place(self, panel: Expr) -> Load:
        return self.one_panel(self._depth_position, self.lane)

    def _begin(self, panel: Expr, query: Expr) -> None:
        super()._begin(panel, query)
        lane, step = self.lane, self.query_steps(panel, self.lane)
        x = self.one_panel(self.term, lane)
        self._convert(lane, self.term, x, step, lambda j: self.query_words(panel, j, lane))

    def _staged_keys(self, key: Axis) -> dict[Expr, Expr]:
        return {self._factor(self.attention.key): self.keys(key, self._depth_position)}

    def _stage(self, key: Axis, first: Expr) -> None:
        super()._stage(key, first)
        x, feature = self.keys(key, self.term), self.feature
        self._convert(key, self.term, x, self.key_steps(key), lambda j: self.key_words(key, j))
        with self.code.if_(te.as_index(key.extent) % 2 > 0):
            zero = te.const(0, FLOAT32)
            with self.code.over(feature):
                self.code.store(self.values(key.extent, feature), zero)
            self._across(self.scores(key.extent, self.lane), zero)
        even = Axis("key", 2 * self._pairs_of(key).extent)
        x, step = self.values(even, feature), self.value_steps(feature)
        self._convert(feature, even, x, step, lambda j: self.value_words(j, feature))

    def _pairs_of(self, key: Axis) -> Axis:
        return Axis("j", te.ceildiv(key.extent, 2))

    def _first_product(self, key: Axis, panel: Expr) -> dict[Expr, Expr]:
        j, lane, product = self.pair, self.lane, self.attention.product
        run = te.sum(fixed.pairs(self.key_words(key, j), self.query_words(panel, j, lane)), j)
        scaled = te.cast(run, FLOAT32) * self.query_steps(panel, lane) * self.key_steps(key)
        return {product: scaled + product.initial}

    def _after_powers(self, key: Axis, largest: Sequence[Expr], sums: Sequence[Expr]) -> None:
        code, j, inverses = self.code, self._pairs_of(key), []
        for span, top, total in zip(self.spans, tiles.named(code, largest), sums, strict=True):
            step = code.let("step", pairs.step_of_weights(top, top * total))
            code.store(vectorize(self.power_steps(self.lane), span), step)
            inverses.append(code.let("inverse", 1 / step))
        with code.over(j):
            for span, inverse in zip(self.spans, inverses, strict=True):
                low, high = (vectorize(self.scores(j + n, self.lane), span) for n in (0, j.extent))
                place = vectorize(self.power_words(j, self.lane), span)
                code.store(place, pairs.word(low * inverse, high * inverse))

    def _second_product(self, key: Axis) -> Expr:
        j, feature, lane = self._pairs_of(key), self.feature, self.lane
        run = te.sum(fixed.pairs(self.value_words(j, feature), self.power_words(j, lane)), j)
        return te.cast(run, FLOAT32) * self.power_steps(lane) * self.value_steps(feature)
