"""Operators that put elements in order. NaN counts as the largest value."""

from __future__ import annotations

from collections.abc import Callable

from tensorkiln import te
from tensorkiln.dtypes import FLOAT32, DType
from tensorkiln.graph.traits import Trait
from tensorkiln.loops import Procedure
from tensorkiln.lower.ops.axes import number, put, resolve
from tensorkiln.lower.ops.indexing import taken
from tensorkiln.lower.ops.registry import operator
from tensorkiln.lower.ops.selection import counted
from tensorkiln.lower.ops.shapes import reshaped
from tensorkiln.te import Dim, Expr, Tensor

_MAGNITUDE = 0x7FFFFFFF


class Queue:
    """A binary heap of numbers, which leave in the order that `precedes` gives.

    Taking the first k of n costs n + k log n comparisons, and there is no worst case.
    """

    def __init__(
        self, code: Procedure, capacity: Dim, precedes: Callable[[Expr, Expr], Expr]
    ) -> None:
        self._code, self._precedes = code, precedes
        self._items = code.tensor([capacity], "int64", "queue")
        self.count = code.variable("waiting", 0)

    def add(self, item: Expr) -> None:
        """`arrange` must come between this and `pop`."""
        self._code.store(self._items[self.count], item)
        self._code.assign(self.count, self.count + 1)

    def arrange(self) -> None:
        parents = self._code.let("parents", self.count // 2)
        with self._code.loop(parents) as k:
            self._sink(parents - 1 - k, self._item(parents - 1 - k))

    @property
    def first(self) -> Expr:
        return self._item(0)

    def replace_first(self, item: Expr) -> None:
        self._sink(0, item)

    def pop(self) -> Expr:
        first = self._code.let("first", self.first)
        self._code.assign(self.count, self.count - 1)
        self.replace_first(self._item(self.count))
        return first

    def _item(self, slot: Dim) -> Expr:
        return self._items[slot]

    def _sink(self, start: Dim, value: Expr) -> None:
        code = self._code
        item, slot = code.let("item", te.cast(value, "int64")), code.variable("slot", start)
        with code.while_(2 * slot + 1 < self.count):
            child = code.variable("child", 2 * slot + 1)
            with code.if_(child + 1 < self.count):
                second = self._precedes(self._item(child + 1), self._item(child))
                code.assign(child, child + te.as_index(te.cast(second, "uint8")))
            code.break_if(self._precedes(item, self._item(child)))
            code.store(self._items[slot], self._items[child])
            code.assign(slot, child)
        code.store(self._items[slot], item)


def below(a: Expr, b: Expr) -> Expr:
    return ~(b <= a) & ~te.isnan(a) if a.dtype.is_float else a < b


class Ranking:
    """The order of positions by their values, as items of a queue. Ties go to the lower position.

    An item holds a float32 as an integer of the same order, above its position, so that comparing
    two takes one instruction. For other types it is only the position.
    """

    def __init__(self, key: Callable[[Expr], Expr], dtype: DType, largest: bool) -> None:
        self._key, self._largest, self._is_packed = key, largest, dtype is FLOAT32

    def item(self, position: Expr) -> Expr:
        if not self._is_packed:
            return te.cast(position, "int64")
        value = self._key(position)
        bits = te.bitcast(value, "int32")
        ordered = te.where(bits < 0, -(bits & _MAGNITUDE), bits)
        rank = te.cast(te.where(te.isnan(value), _MAGNITUDE, ordered), "int64")
        return (-rank if self._largest else rank) << 32 | te.cast(position, "int64")

    def position(self, item: Expr) -> Expr:
        return te.as_index(item & _MAGNITUDE if self._is_packed else item)

    def precedes(self, a: Expr, b: Expr) -> Expr:
        if self._is_packed:
            return a < b
        low, high = (self._key(self.position(x)) for x in ((b, a) if self._largest else (a, b)))
        return below(low, high) | (~below(high, low) & (a < b))


@operator("TopK", traits=Trait.ABRUPT)
def top_k(
    x: Tensor, k: Tensor, *, axis: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    axis = resolve(axis, x.rank)
    length, wanted = x.shape[axis], number(k, "k")
    te.require(wanted <= length, f"k must be at most {length}", te.Status.VALUE)
    count = te.size(wanted, te.upper(length), "k")
    code = Procedure()
    places = code.tensor(put(x.shape, axis, count), "int64", "places")
    with code.if_(te.as_index(count) > 0), code.grid(put(x.shape, axis, 1)) as i:

        def key(j: Expr) -> Expr:
            return x[put(i, axis, j)]

        # Keep the best k in a heap with the worst on top, so most elements take one test.
        order = Ranking(key, x.dtype, largest)
        best = Queue(code, count, lambda a, b: order.precedes(b, a))
        with code.loop(count) as j:
            best.add(order.item(j))
        best.arrange()
        bar = code.variable("bar", key(order.position(best.first)))
        with code.loop(length - count) as j:
            value = key(count + j)
            with code.if_(below(bar, value) if largest else below(value, bar)):
                best.replace_first(order.item(count + j))
                code.assign(bar, key(order.position(best.first)))
        with code.loop(count) as j:
            code.store(places[put(i, axis, count - 1 - j)], order.position(best.pop()))
    return te.compute(places.shape, lambda *i: x[put(i, axis, places[i])]), places


def _define_extreme(name: str, extreme: Callable[..., Expr]) -> None:
    @operator(name, traits=Trait.ABRUPT)
    def place_of_extreme(
        x: Tensor, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False
    ) -> Tensor:
        axis = resolve(axis, x.rank)
        length, others = x.shape[axis], put(x.shape, axis)
        te.require(te.as_index(length) > 0, "the axis must not be empty")
        j, k = te.reduce_axis(length), te.reduce_axis(length)
        peak = te.compute(others, lambda *i: extreme(x[*i[:axis], j, *i[axis:]], j))

        def place(*i: Expr) -> Expr:
            value = x[*i[:axis], k, *i[axis:]]
            hit = te.equal(value, peak[i])
            hit = hit | te.isnan(value) if x.dtype.is_float else hit
            choose, miss = (te.max, 0) if select_last_index else (te.min, length - 1)
            candidate = te.where(hit, te.cast(k, "int32"), te.cast(miss, "int32"))
            return te.cast(choose(candidate, k), "int64")

        places = te.compute(others, place)
        return reshaped(places, put(x.shape, axis, 1)) if keepdims else places


_define_extreme("ArgMax", te.max)
_define_extreme("ArgMin", te.min)


def _compare_slices(code: Procedure, x: Tensor, axis: int, a: Expr, b: Expr) -> Expr:
    """Negative, zero or positive, by the first elements in which two slices differ."""
    others = put(x.shape, axis, 1)
    sign = code.variable("sign", 0)
    with code.loop(te.product(others)) as k:
        left, right = (x[put(te.unravel(k, others), axis, each)] for each in (a, b))
        code.assign(sign, te.where(below(left, right), -1, te.where(below(right, left), 1, 0)))
        code.break_if(~te.equal(sign, 0))
    return sign


@operator("Unique", traits=Trait.ABRUPT)
def unique(x: Tensor, *, axis: int | None = None, sorted: bool = True) -> tuple[Tensor, ...]:
    x = reshaped(x, [x.size]) if axis is None else x
    along = resolve(axis or 0, x.rank)
    length = x.shape[along]
    code = Procedure()
    order, leaders, firsts, inverse, counts = (
        code.tensor([length], "int64", name)
        for name in ("order", "leaders", "firsts", "inverse", "counts")
    )

    def precedes(a: Expr, b: Expr) -> Expr:
        sign = _compare_slices(code, x, along, te.as_index(a), te.as_index(b))
        return (sign < 0) | (te.equal(sign, 0) & (a < b))

    queue = Queue(code, length, precedes)
    with code.loop(length) as k:
        queue.add(k)
    queue.arrange()

    # Equal slices leave the queue together, led by the one that occurs first.
    leader = code.variable("leader", 0)
    with code.loop(length) as k:
        item = te.as_index(queue.pop())
        differs = ~te.equal(_compare_slices(code, x, along, leader, item), 0)
        code.assign(leader, te.where(differs | te.equal(k, 0), item, leader))
        code.store(order[k], item)
        code.store(leaders[item], leader)

    # In either order, a leader comes before its followers.
    count = code.variable("count", 0)
    with code.loop(length) as k:
        item = code.let("item", te.as_index(order[k]) if sorted else k)
        with code.if_(te.equal(leaders[item], item)):
            code.store(firsts[count], item)
            code.store(counts[count], 0)
            code.store(inverse[item], count)
            code.assign(count, count + 1)
        group = code.let("group", inverse[leaders[item]])
        code.store(inverse[item], group)
        code.store(counts[group], counts[group] + 1)

    shape = [counted(code, count, te.upper(length), "distinct")]
    places = te.compute(shape, lambda k: firsts[k])
    return taken(x, places, along), places, inverse, te.compute(shape, lambda k: counts[k])
