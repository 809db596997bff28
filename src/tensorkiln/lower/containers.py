"""Sequences and optionals as inputs and outputs: a struct of a count, shapes and elements.

Item n is dense at its own size, and starts at element n * room. An optional tensor has a count of
0 or 1, and an absent sequence has -1.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from tensorkiln import te
from tensorkiln.dtypes import FLOAT32, INT64, DType
from tensorkiln.errors import UnsupportedError
from tensorkiln.loops.program import Container, Port
from tensorkiln.lower.flow import Optional, Region, TensorList, Value
from tensorkiln.lower.flow.values import Extent, Items, room_for, span_of
from tensorkiln.te import Dim, Expr, Status, Tensor


def unwrapped(declared: ir.TypeProtocol | None) -> tuple[bool, bool, ir.TypeProtocol | None]:
    """Whether a type is optional, whether it is a sequence, and the type of what it holds."""
    if optional := isinstance(declared, ir.OptionalType):
        declared = declared.elem_type
    if sequence := isinstance(declared, ir.SequenceType):
        declared = declared.elem_type
    return optional, sequence, declared


def receive(region: Region, item: Tensor, *, optional: bool, sequence: bool) -> tuple[Port, Value]:
    """The port for an input whose tensors are like `item`, each with sizes of its own."""
    extents: list[Extent] = [n if isinstance(n, int) else span_of(n) for n in item.shape]
    items, most = Items(tuple(extents)), region.max_sequence if sequence else 1
    port = _port(item.name, item.dtype, items, most, optional, sequence)
    assert port.container is not None
    members, least = port.container.members, -1 if optional and sequence else 0
    stated = members["count"][()]
    with region.on_behalf_of(f"the input {item.name!r}"):
        message = f"its count must lie in {least}..{most}"
        te.require((stated >= least) & (stated <= most), message, Status.DIMS)
        count = te.size(te.maximum(stated, 0), most)
        # An optional tensor is read even if it is absent. That is safe, as its sizes are clamped.
        rows = count if sequence else 1
        if items.ragged:
            _require_in_range(members["shapes"], count, items)
            tensors = _ragged(port.tensor, members["shapes"], rows, items)
        else:
            shape = room_for(extents)
            data = te.compute([rows, *shape], lambda n, *i: port.tensor[n, te.ravel(i, shape)])
            tensors = TensorList.of_rows(data)
        if sequence:
            return port, Optional(stated >= 0, tensors) if optional else tensors
        return port, Optional(stated > 0, tensors.at(0))


def _require_in_range(stated: Tensor, count: Dim, items: Items) -> None:
    spans = list(enumerate(map(span_of, items.extents)))
    te.require_all(
        [count],
        lambda n: te.all_of([(stated[n, a] >= s.lo) & (stated[n, a] <= s.hi) for a, s in spans]),
        "the sizes of its tensors must lie in their ranges",
        Status.DIMS,
    )


def _ragged(data: Tensor, stated: Tensor, count: Dim, items: Items) -> TensorList:
    rank = len(items.extents)
    shapes = te.compute(
        [count, 1 + rank], lambda n, k: te.where(k > 0, stated[n, te.maximum(k - 1, 0)], rank)
    )
    sized = TensorList(data, shapes, items)

    def element(n: Expr, *i: Expr) -> Expr:
        sizes = [sized.size(n, axis) for axis in range(rank)]
        return te.where(te.is_inside(i, sizes), data[n, te.ravel(i, sizes)], 0)

    return TensorList(te.compute([count, *room_for(items.extents)], element), shapes, items)


def send(region: Region, name: str, value: TensorList | Optional) -> Port:
    optional = Optional.of(value)
    content = te.full([], 0, FLOAT32) if optional.content is None else optional.content
    sequence = isinstance(content, TensorList)
    tensors = (
        content if isinstance(content, TensorList) else TensorList.of([content], content.dtype)
    )
    items = tensors.items or Items(())
    tensors = tensors.fitted(items, tensors.dtype)
    rank, most = len(items.extents), te.upper(tensors.count)
    count = te.as_dim(te.where(optional.present, tensors.count, 0))
    count = count if isinstance(count, int) else region.define("count", count, 0, most)
    port = _port(name, tensors.dtype, items, most, value is optional, sequence)
    assert port.container is not None

    def element(n: Expr, position: Expr) -> Expr:
        sizes = [tensors.size(n, axis) for axis in range(rank)]
        place = te.unravel(position, [te.as_dim(te.maximum(size, 1)) for size in sizes])
        return te.where(position < te.product(sizes), tensors.data[n, *place], 0)

    contents = {
        "count": te.full([], te.where(optional.present, count, -1 if sequence else 0), INT64),
        "ranks": te.compute([count], lambda n: tensors.shapes[n, 0]),
        "shapes": te.compute([count, rank], lambda n, axis: tensors.shapes[n, axis + 1]),
    }
    for member, destination in port.container.members.items():
        region.write(destination, contents[member])
    region.write(port.tensor, te.compute([count, math.prod(_largest(items.extents))], element))
    return port


def _largest(extents: Sequence[Extent]) -> tuple[int, ...]:
    return tuple(span_of(extent).hi for extent in extents)


def _port(name: str, dtype: DType, items: Items, most: int, optional: bool, sequence: bool) -> Port:
    if dtype.is_string or dtype.is_packed:
        raise UnsupportedError(
            f"{name!r} is a sequence or an optional of {dtype}, which only a tensor can pass "
            "in or out of a model."
        )
    largest, smallest = _largest(items.extents), tuple(span_of(x).lo for x in items.extents)
    # C has no empty arrays.
    rows, room = max(most, 1), max(math.prod(largest), 1)
    members = {"count": te.placeholder([], INT64, name)}
    if items.ranks_differ:
        members["ranks"] = te.placeholder([rows], INT64, name)
    if largest != smallest or items.ranks_differ:
        members["shapes"] = te.placeholder([rows, len(largest)], INT64, name)
    container = Container(optional, sequence, rows, smallest, members)
    return Port(name, te.placeholder([rows, room], dtype, name), largest, container=container)
