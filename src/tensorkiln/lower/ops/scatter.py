"""Operators that write updates into a copy of a tensor."""

from __future__ import annotations

import operator as python
from collections.abc import Callable, Sequence

from tensorkiln import te
from tensorkiln.dtypes import BOOL
from tensorkiln.loops import Procedure
from tensorkiln.lower.ops.axes import put, require_choice, require_rank, require_shape, resolve
from tensorkiln.lower.ops.indexing import coordinates_in, element_positions, require_between
from tensorkiln.lower.ops.registry import operator
from tensorkiln.te import Dim, Expr, Tensor

Place = Callable[[tuple[Expr, ...]], Sequence[Dim]]

_COMBINERS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "none": lambda old, new: new,
    "add": lambda old, new: old | new if old.dtype is BOOL else old + new,
    "mul": lambda old, new: old & new if old.dtype is BOOL else old * new,
    "max": te.maximum,
    "min": te.minimum,
}


def scattered(x: Tensor, updates: Tensor, place: Place, reduction: str = "none") -> Tensor:
    """`x` with each update combined into the element that `place` gives for it, in order."""
    require_choice(reduction, (*_COMBINERS, "mean"), "reduction")
    if reduction == "mean":
        return _mean(x, updates, place)
    code = Procedure()
    y = code.copy(x)
    with code.grid(updates.shape) as i:
        target = y[place(i)]
        code.store(target, _COMBINERS[reduction](target, updates[i]))
    return y


def _mean(x: Tensor, updates: Tensor, place: Place) -> Tensor:
    te.require(x.dtype.is_float or x.dtype.is_integer, f"{x.dtype} has no mean")
    wide = "float64" if x.dtype.is_float else "uint64" if x.dtype.kind == "uint" else "int64"
    counts = scattered(te.full(x.shape, 1, wide), te.full(updates.shape, 1, wide), place, "add")

    def total(part: Callable[[Expr, Expr], Expr]) -> Tensor:
        """The sums of a function of each contribution and of their number."""
        first = te.compute(x.shape, lambda *i: part(te.cast(x[i], wide), counts[i]))
        others = te.compute(
            updates.shape, lambda *i: part(te.cast(updates[i], wide), counts[place(i)])
        )
        return scattered(first, others, place, "add")

    if x.dtype.is_float:
        sums = total(lambda value, _: value)
        return te.compute(x.shape, lambda *i: te.cast(sums[i] / counts[i], x.dtype))

    # Quotients and remainders are summed apart, so that nothing overflows.
    quotients, remainders = total(python.truediv), total(te.remainder)

    def floored(*i: Expr) -> Expr:
        mean = quotients[i] + remainders[i] / counts[i]
        if x.dtype.kind == "int":
            mean -= te.cast(te.remainder(remainders[i], counts[i]) < 0, wide)
        return te.cast(mean, x.dtype)

    return te.compute(x.shape, floored)


@operator("Scatter")
@operator("ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    axis = resolve(axis, x.rank)
    require_shape(updates, indices.shape, "the updates")
    chosen = element_positions(x, indices, axis)
    return scattered(x, updates, lambda i: put(i, axis, chosen[i]), reduction)


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    coordinates = coordinates_in(indices, x.shape)
    outer, inner = indices.rank - 1, x.shape[te.upper(indices.shape[-1]) :]
    require_shape(updates, (*indices.shape[:outer], *inner), "the updates")
    return scattered(x, updates, lambda i: [*coordinates(*i[:outer]), *i[outer:]], reduction)


@operator("TensorScatter")
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    write_indices: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    require_choice(mode, ("linear", "circular"), "mode")
    axis = resolve(axis, cache.rank)
    te.require(axis > 0, "the axis must not be that of the batch")
    require_rank(update, cache.rank, "the update")
    room, length = cache.shape[axis], update.shape[axis]
    require_shape(update, put(cache.shape, axis, length), "the update")
    te.require(te.as_index(length) <= room, "the update must not be longer than the cache")
    starts = te.full(cache.shape[:1], 0, "int64") if write_indices is None else write_indices
    require_shape(starts, cache.shape[:1], "the write indices")
    if mode == "linear":
        require_between(starts, 0, room - length, "every write index")

    def place(i: tuple[Expr, ...]) -> Sequence[Dim]:
        if mode == "linear":
            return put(i, axis, te.as_index(starts[i[0]]) + i[axis])
        start = te.as_index(te.remainder(starts[i[0]], te.cast(room, "int64")))
        return put(i, axis, (start + i[axis]) % te.maximum(room, 1))

    return scattered(cache, update, place)
