"""Sequences of tensors, and optional values."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from tensorkiln import dtypes, te
from tensorkiln.dtypes import BOOL, FLOAT32, INT64
from tensorkiln.graph.traits import Trait
from tensorkiln.loops import Procedure
from tensorkiln.lower import flow
from tensorkiln.lower.flow import Optional, Region, Span, Step, TensorList, Value
from tensorkiln.lower.flow.values import Items, content_of, zeros
from tensorkiln.lower.ops.axes import put, require_rank, resolve, scalar
from tensorkiln.lower.ops.control import Body
from tensorkiln.lower.ops.movement import concat, sliced
from tensorkiln.lower.ops.registry import operator
from tensorkiln.lower.ops.shapes import unsqueezed
from tensorkiln.te import Dim, Expr, Status, Tensor
from tensorkiln.te.known import symbolic_values
from tensorkiln.te.tensor import SMALL


@operator("SequenceEmpty")
def sequence_empty(*, dtype: int = FLOAT32.onnx) -> TensorList:
    return TensorList.empty(dtypes.from_onnx(dtype))


@operator("SequenceConstruct")
def sequence_construct(*tensors: Tensor) -> TensorList:
    return TensorList.of(tensors, tensors[0].dtype)


@operator("SequenceLength")
def sequence_length(sequence: TensorList) -> Tensor:
    return te.from_values([sequence.count], [], INT64)


@operator("SequenceAt")
def sequence_at(sequence: TensorList, position: Tensor) -> Tensor:
    return sequence.at(_position(position, sequence.count, sequence.count - 1))


@operator("SequenceInsert")
def sequence_insert(sequence: TensorList, x: Tensor, position: Tensor | None = None) -> TensorList:
    count, known = sequence.count, sequence.known
    place = count if position is None else _position(position, count, count)
    if known is not None and isinstance(place, int):
        return TensorList.of([*known[:place], x, *known[place:]], x.dtype)
    longer = TensorList.chained([sequence, TensorList.of([x], x.dtype)])
    if place == count:
        return longer
    return _picked(
        longer, count + 1, lambda n: te.where(n < place, n, te.where(n > place, n - 1, count))
    )


@operator("SequenceErase")
def sequence_erase(sequence: TensorList, position: Tensor | None = None) -> TensorList:
    count, known = sequence.count, sequence.known
    place = _position(te.constant(-1) if position is None else position, count, count - 1)
    if known is not None and isinstance(place, int):
        return TensorList.of([*known[:place], *known[place + 1 :]], sequence.dtype)
    return _picked(sequence, te.maximum(count - 1, 0), lambda n: te.where(n < place, n, n + 1))


def _position(position: Tensor, count: Dim, last: Dim) -> Dim:
    asked = te.cast(scalar(position, "the position"), INT64)
    message = "the position must lie within the sequence"
    te.require((asked >= -count) & (asked <= last) & (last >= 0), message, Status.INDEX)
    return te.size(te.where(asked < 0, asked + count, asked), te.upper(last))


def _picked(sequence: TensorList, count: Dim, source: Callable[[Expr], Expr]) -> TensorList:
    def rows(x: Tensor) -> Tensor:
        return te.compute([count, *x.shape[1:]], lambda n, *i: x[source(n), *i])

    return TensorList(rows(sequence.data), rows(sequence.shapes), sequence.items)


@operator("SplitToSequence")
def split_to_sequence(
    x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: bool = True
) -> TensorList:
    axis = resolve(axis, x.rank)
    total = x.shape[axis]
    if split is None:
        rest = put(x.shape, axis)
        rows = te.compute([total, *rest], lambda n, *i: x[*i[:axis], n, *i[axis:]])
        return TensorList.of_rows(unsqueezed(rows, [axis + 1]) if keepdims else rows)
    if split.rank == 0:
        te.require(split[()] > 0, "the split must be positive", Status.VALUE)
        most = max(te.upper(total), 1)
        chunk = te.as_dim(te.maximum(te.size(te.minimum(te.cast(split[()], INT64), most), most), 1))
        count = te.as_dim(te.minimum(te.ceildiv(total, chunk), total))
        starts = te.compute([count], lambda n: n * chunk)
        sizes = te.compute([count], lambda n: te.minimum(total - n * chunk, chunk))
        return _pieces(x, axis, starts, sizes, te.upper(chunk))
    require_rank(split, 1, "the split")
    sizes = te.compute(split.shape, lambda n: te.cast(split[n], INT64))
    fit = "each part must lie within the axis"
    if symbolic_values(sizes) is None:
        te.require_all(
            sizes.shape, lambda n: (sizes[n] >= 0) & (sizes[n] <= total), fit, Status.SHAPE
        )
    starts = _running_sums(sizes)
    te.require(te.equal(starts[sizes.shape[0]], total), "the parts must add up to the axis")
    return _pieces(x, axis, starts, sizes, te.upper(total))


def _running_sums(sizes: Tensor) -> Tensor:
    """Where each part starts, and where the last one ends."""
    if (known := symbolic_values(sizes)) is not None:
        return te.from_values([0, *itertools.accumulate(known)], [len(known) + 1], INT64)
    code = Procedure()
    sums = code.tensor([sizes.shape[0] + 1], INT64, "starts")
    code.store(sums[0], 0)
    with code.loop(sizes.shape[0]) as n:
        code.store(sums[n + 1], sums[n] + sizes[n])
    return sums


def _pieces(x: Tensor, axis: int, starts: Tensor, sizes: Tensor, widest: int) -> TensorList:
    if (known := symbolic_values(sizes)) is not None:
        lengths = [te.size(size, widest) for size in known]
        firsts = itertools.accumulate(lengths, initial=0)
        parts = [sliced(x, axis, *pair) for pair in zip(firsts, lengths, strict=False)]
        return TensorList.of(parts, x.dtype)
    count, filler = sizes.shape[0], zeros([], x.dtype)[()]
    common = te.from_values([x.rank, *x.shape], [x.rank + 1], INT64)

    def element(n: Expr, *i: Expr) -> Expr:
        return te.where(i[axis] < sizes[n], x[put(i, axis, starts[n] + i[axis])], filler)

    def size(n: Expr, k: Expr) -> Expr:
        return te.where(te.equal(k, axis + 1), sizes[n], common[k])

    data = te.compute([count, *put(x.shape, axis, widest)], element)
    items = Items(put(x.shape, axis, Span(0, widest)))
    return TensorList(data, te.compute([count, x.rank + 1], size), items)


@operator("ConcatFromSequence")
def concat_from_sequence(sequence: TensorList, *, axis: int, new_axis: bool = False) -> Tensor:
    te.require(te.as_index(sequence.count) > 0, "the sequence must not be empty")
    items = sequence.items
    assert items is not None
    te.require(not items.ranks_differ, "the tensors must have the same rank")
    axis = resolve(axis, len(items.extents) + new_axis)
    if sequence.known is not None and len(sequence.known) <= SMALL:
        parts = (unsqueezed(x, [axis]) if new_axis else x for x in sequence.known)
        return concat(*parts, axis=axis)
    count, data = sequence.count, sequence.data
    shape = [
        _common_size(sequence, each) if new_axis or each != axis else 0
        for each in range(len(items.extents))
    ]
    if new_axis:
        shape.insert(axis, count)
        return te.compute(shape, lambda *i: data[i[axis], *put(i, axis)])
    if isinstance(width := items.extents[axis], Span):
        return _concat_ragged(sequence, axis, shape)
    step = te.maximum(width, 1)
    return te.compute(
        put(shape, axis, count * width),
        lambda *i: data[i[axis] // step, *put(i, axis, i[axis] % step)],
    )


def _common_size(sequence: TensorList, axis: int) -> Dim:
    first = sequence.size(0, axis)
    if not first.reads_memory:
        return te.as_dim(first)
    te.require_all(
        [sequence.count],
        lambda n: te.equal(sequence.size(n, axis), first),
        "the sizes off the axis must be equal",
        Status.SHAPE,
    )
    return te.size(first, first.hi)


def _concat_ragged(sequence: TensorList, axis: int, shape: list[Dim]) -> Tensor:
    count, data = sequence.count, sequence.data
    starts = _running_sums(te.compute([count], lambda n: sequence.size(n, axis)))
    total = te.size(starts[count], te.upper(count) * te.upper(data.shape[1 + axis]))
    code = Procedure()
    result = code.tensor(put(shape, axis, total), sequence.dtype, "concat")
    with code.loop(count) as n, code.grid(put(shape, axis, sequence.size(n, axis))) as i:
        code.store(result[put(i, axis, starts[n] + i[axis])], data[n, *i])
    return result


@operator("SequenceMap", traits=Trait.LOOP)
def sequence_map(
    first: TensorList, *others: Value, body: Body, outputs: int, region: Region
) -> list[TensorList]:
    given = [first, *others]
    for each in others:
        if isinstance(each, TensorList):
            te.require_equal(each.count, first.count, "the lengths of the sequences")

    def step(position: Expr, mapped: list[TensorList]) -> Step:
        results = body(*(x.at(position) if isinstance(x, TensorList) else x for x in given))
        fits = len(results) == outputs and all(isinstance(y, Tensor) for y in results)
        te.require(fits, f"its body must give {outputs} tensors")
        return Step(list(map(sequence_insert, mapped, results)))

    empty = [TensorList.empty(first.dtype)] * outputs
    if any(isinstance(x, TensorList) and x.items is None for x in given):
        body.discard()
        return empty
    return flow.repeat(region, first.count, empty, step)[0]


@operator("Optional")
def optional(x: Value | None = None, *, type: Any = None) -> Optional:
    return Optional.of(x)


@operator("OptionalHasElement")
def optional_has_element(x: Value | None = None) -> Tensor:
    return te.full([], Optional.of(x).present, BOOL)


@operator("OptionalGetElement")
def optional_get_element(x: Value) -> Value:
    return content_of(x)
