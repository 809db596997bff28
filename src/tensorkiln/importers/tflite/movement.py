"""Operators that rearrange elements, or make tensors from shapes."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from onnx_ir import Value

from tensorkiln.errors import UnsupportedError
from tensorkiln.importers.tflite.file import Tensor
from tensorkiln.importers.tflite.graph import FAR, Graph, Operand, ints
from tensorkiln.importers.tflite.registry import Channels, Numbers, translates

moves = functools.partial(translates, numbers=Numbers.MOVED)


@moves("RESHAPE")
def reshape(
    g: Graph, x: Tensor, shape: Tensor | None = None, *, new_shape: Sequence[int] = ()
) -> Value:
    if shape is not None and (shape.rank == 1 or (shape.may_lack_rank and not new_shape)):
        # A size of 0 means 0, and not the input's size.
        may_be_empty = shape.data is None or not shape.data.all()
        return g.op("Reshape", x, g.int64(shape), allowzero=may_be_empty or None)
    # Old files write a scalar's shape as [0].
    return g.op("Reshape", x, ints() if tuple(new_shape) == (0,) else ints(*new_shape))


@moves("SQUEEZE")
def squeeze(g: Graph, x: Tensor, *, squeeze_dims: Sequence[int] = ()) -> Value:
    return g.op("Squeeze", x, ints(*squeeze_dims) if squeeze_dims else None)


@moves("EXPAND_DIMS")
def expand_dims(g: Graph, x: Tensor, axis: Tensor) -> Value:
    return g.op("Unsqueeze", x, ints(g.known(axis).item()))


@moves("TRANSPOSE")
def transpose(g: Graph, x: Tensor, order: Tensor) -> Value:
    return g.op("Transpose", x, perm=[g.axis(axis, x.rank) for axis in g.known(order).tolist()])


@moves("CONCATENATION", channels=Channels.EITHER)
def concatenation(g: Graph, *parts: Tensor, axis: int = 0) -> Value:
    return g.op("Concat", *parts, axis=g.axis(axis, parts[0].rank))


@moves("PACK")
def pack(g: Graph, *parts: Tensor, axis: int = 0) -> Value:
    return g.op("Concat", *(g.op("Unsqueeze", part, ints(axis)) for part in parts), axis=axis)


@moves("UNPACK")
def unpack(g: Graph, x: Tensor, *, axis: int = 0) -> list[Value]:
    count = len(g.operator.outputs)
    parts = g.ops("Split", count, x, ints(*[1] * count), axis=axis)
    return [g.op("Squeeze", part, ints(axis)) for part in parts]


@moves("SPLIT", channels=Channels.EITHER)
def split(g: Graph, axis: Tensor, x: Tensor) -> list[Value]:
    count = len(g.operator.outputs)
    return g.ops("Split", count, x, axis=g.axis(g.known(axis).item(), x.rank), num_outputs=count)


@moves("SPLIT_V", channels=Channels.EITHER)
def split_v(g: Graph, x: Tensor, sizes: Tensor, axis: Tensor) -> list[Value]:
    along, given = g.axis(g.known(axis).item(), x.rank), g.known(sizes).astype(np.int64)
    value, lengths = g.value_of(x), g.value_of(given)
    if (is_rest := given < 0).any():
        rest = g.op("Sub", g.size(value, along), ints(given[~is_rest].sum()))
        lengths = g.op("Where", is_rest, rest, lengths)
    return g.ops("Split", len(given), value, lengths, axis=along)


@moves("SLICE")
def slice_(g: Graph, x: Tensor, begin: Tensor, size: Tensor) -> Value:
    starts, sizes = g.int64(begin), g.int64(size)
    to_the_end = g.op("Less", sizes, np.int64(0))
    return g.op(
        "Slice", x, starts, g.op("Where", to_the_end, ints(FAR), g.op("Add", starts, sizes))
    )


@moves("STRIDED_SLICE")
def strided_slice(
    g: Graph,
    x: Tensor,
    begin: Tensor,
    end: Tensor,
    strides: Tensor,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    offset: bool = False,
) -> Value:
    """NumPy's indexing, an entry at a time. Those after an ellipsis count from the last axis."""
    steps = g.known(strides).tolist()
    entries = range(len(steps))
    ellipsis = next((n for n in entries if ellipsis_mask >> n & 1), len(steps))
    starts = g.int64(begin)
    ends = g.op("Add", starts, g.int64(end)) if offset else g.int64(end)
    value = g.value_of(x)
    # From the middle outwards, so that no entry shifts the axis of one that is still to come.
    for n in (*reversed(range(ellipsis)), *range(ellipsis + 1, len(steps))):
        ahead = range(n) if n < ellipsis else range(n + 1, len(steps))
        axis = sum(not new_axis_mask >> other & 1 for other in ahead)
        axis = axis if n < ellipsis else -1 - axis
        if new_axis_mask >> n & 1:
            value = g.op("Unsqueeze", value, ints(axis))
        elif shrink_axis_mask >> n & 1:
            position = np.int64(0) if begin_mask >> n & 1 else g.op("Gather", starts, np.int64(n))
            value = g.op("Gather", value, position, axis=axis)
        elif not (begin_mask & end_mask) >> n & 1 or steps[n] != 1:
            widest = (0, FAR) if steps[n] > 0 else (-1, -FAR)
            first = ints(widest[0]) if begin_mask >> n & 1 else g.op("Gather", starts, ints(n))
            last = ints(widest[1]) if end_mask >> n & 1 else g.op("Gather", ends, ints(n))
            if steps[n] < 0 and not begin_mask >> n & 1:
                # Going back from before the first element gives nothing, where ONNX gives that one.
                place = g.op("Add", first, g.size(value, axis))
                last = g.op("Where", g.op("Less", place, ints(0)), ints(FAR), last)
            value = g.op("Slice", value, first, last, ints(axis), ints(steps[n]))
    return value


@moves("REVERSE_V2")
def reverse(g: Graph, x: Tensor, axes: Tensor) -> Value:
    listed = ints(*g.known(axes).ravel())
    backwards = np.full_like(listed, -1)
    return g.op("Slice", x, backwards, backwards * FAR, listed, backwards)


def _zero(g: Graph, x: Tensor) -> Operand:
    """What stands for zero among the tensor's elements, in the form that they are moved in."""
    if x.quantization is None:
        return np.zeros((), x.dtype)
    return np.array(x.quantization.zero_point[0], x.dtype) if g.raw else 0.0


def _pads(g: Graph, paddings: Tensor) -> Operand:
    """From a pair for each axis to all starts and then all ends."""
    if paddings.data is None:
        return g.op("Reshape", g.op("Transpose", g.int64(paddings)), ints(-1))
    return ints(*paddings.data[list(g.order or range(paddings.shape[0]))].T.ravel())


@moves("PAD", "PADV2", channels=Channels.EITHER)
def pad(g: Graph, x: Tensor, paddings: Tensor, value: Tensor | None = None) -> Value:
    fill = _zero(g, x) if value is None else g.op("Reshape", value, ints())
    return g.op("Pad", x, _pads(g, paddings), fill)


@moves("MIRROR_PAD", channels=Channels.EITHER)
def mirror_pad(g: Graph, x: Tensor, paddings: Tensor, *, mode: int = 0) -> Value:
    if not mode:
        return g.op("Pad", x, _pads(g, paddings), mode="reflect")
    # This mirror repeats the edge.
    value = g.value_of(x)
    for number, (before, after) in enumerate(g.known(paddings).tolist()):
        axis, back = g.axis(number, x.rank), ints(-1)
        parts = [value]
        if before:
            parts.insert(0, g.op("Slice", value, ints(before - 1), ints(-FAR), ints(axis), back))
        if after:
            parts.append(g.op("Slice", value, back, ints(-1 - after), ints(axis), back))
        value = g.op("Concat", *parts, axis=axis)
    return value


@moves("GATHER")
def gather(g: Graph, x: Tensor, indices: Tensor, *, axis: int = 0, batch_dims: int = 0) -> Value:
    if not batch_dims:
        return g.op("Gather", x, g.indices(indices), axis=axis)
    batch_dims += indices.rank * (batch_dims < 0)
    if g.axis(axis, x.rank) != batch_dims:
        raise UnsupportedError("its axis does not follow its batch dimensions")
    return g.op(
        "GatherND", x, g.op("Unsqueeze", g.indices(indices), ints(-1)), batch_dims=batch_dims
    )


@moves("GATHER_ND")
def gather_nd(g: Graph, x: Tensor, indices: Tensor) -> Value:
    return g.op("GatherND", x, g.indices(indices))


@translates("EMBEDDING_LOOKUP")
def embedding_lookup(g: Graph, indices: Tensor, table: Tensor) -> list[Value]:
    """A quantized table gives real numbers unless the result is of the table's own type."""
    rows = g.stored(table) if g.result.kind == table.kind else g.real(table)
    g.define(g.result, g.op("Gather", rows, g.indices(indices)))
    return []


@moves("TILE")
def tile(g: Graph, x: Tensor, repeats: Tensor) -> Value:
    return g.op("Tile", x, g.int64(repeats))


@moves("BROADCAST_TO")
def broadcast_to(g: Graph, x: Tensor, shape: Tensor) -> Value:
    return g.op("Expand", x, g.int64(shape))


@moves("FILL")
def fill(g: Graph, shape: Tensor, value: Tensor) -> Value:
    return g.op("Expand", value, g.int64(shape))


@moves("ZEROS_LIKE")
def zeros_like(g: Graph, x: Tensor) -> Value:
    return g.op("Expand", _zero(g, x), g.op("Shape", x))


@translates("SHAPE", numbers=Numbers.STORED)
def shape_of(g: Graph, x: Tensor) -> Value:
    return g.as_result(g.op("Shape", x))


@translates("RANK", numbers=Numbers.STORED)
def rank_of(g: Graph, x: Tensor) -> Value:
    return g.as_result(g.op("Size", g.op("Shape", x)))


@translates("BROADCAST_ARGS")
def broadcast_args(g: Graph, a: Tensor, b: Tensor) -> Value:
    both = g.op("Expand", g.op("Expand", 0.0, g.int64(a)), g.int64(b))
    return g.as_result(g.op("Shape", both))


@translates("RANGE")
def range_(g: Graph, start: Tensor, limit: Tensor, delta: Tensor) -> Value:
    return g.op("Range", start, limit, delta)


@translates("ONE_HOT")
def one_hot(
    g: Graph, indices: Tensor, depth: Tensor, on: Tensor, off: Tensor, *, axis: int = 0
) -> Value:
    """Unlike in ONNX, a negative index selects nothing."""
    # Counted from the end, the last axis needs no rank.
    axis = axis if axis == -1 else g.axis(axis, indices.rank + 1) - indices.rank - 1
    classes = np.arange(g.known(depth).item()).reshape(-1, *[1] * (-1 - axis))
    chosen = g.op("Equal", g.op("Unsqueeze", g.int64(indices), ints(axis)), classes)
    return g.op("Where", chosen, on, off)


@moves("SPACE_TO_DEPTH", "DEPTH_TO_SPACE", channels=Channels.FIRST)
def between_space_and_depth(g: Graph, x: Tensor, *, block_size: int) -> Value:
    kind = "SpaceToDepth" if g.operator.kind == "SPACE_TO_DEPTH" else "DepthToSpace"
    return g.op(kind, x, blocksize=block_size)


def _reshaped(g: Graph, value: Value, *sizes: Operand) -> Value:
    return g.op("Reshape", value, g.op("Concat", *sizes, axis=0))


@moves("SPACE_TO_BATCH_ND")
def space_to_batch(g: Graph, x: Tensor, block: Tensor, paddings: Tensor) -> Value:
    blocks, pads = g.known(block).tolist(), g.known(paddings)
    count, spatial = len(blocks), range(1, len(blocks) + 1)
    padded = g.op("Pad", x, ints(*pads.T.ravel()), _zero(g, x), ints(*spatial))
    tiles = [g.op("Div", g.size(padded, n), ints(blocks[n - 1])) for n in spatial]
    pairs = [size for n in spatial for size in (tiles[n - 1], ints(blocks[n - 1]))]
    rest = g.op("Shape", padded, start=count + 1)
    cut = _reshaped(g, padded, g.size(padded, 0), *pairs, rest)
    order = [*(2 * n for n in spatial), 0, *(2 * n - 1 for n in spatial)]
    moved = g.op("Transpose", cut, perm=[*order, *range(len(order), x.rank + count)])
    return _reshaped(g, moved, ints(-1), *tiles, rest)


@moves("BATCH_TO_SPACE_ND")
def batch_to_space(g: Graph, x: Tensor, block: Tensor, crops: Tensor) -> Value:
    blocks, cropped, value = g.known(block).tolist(), g.known(crops), g.value_of(x)
    count = len(blocks)
    cut = _reshaped(g, value, ints(*blocks, -1), g.op("Shape", value, start=1))
    order = [count, *(axis for n in range(count) for axis in (count + 1 + n, n))]
    moved = g.op("Transpose", cut, perm=[*order, *range(len(order), x.rank + count)])
    whole = g.op("Mul", g.op("Shape", value, start=1, end=count + 1), ints(*blocks))
    joined = _reshaped(g, moved, ints(-1), whole, g.op("Shape", value, start=count + 1))
    starts, ends = ints(*cropped[:, 0]), g.op("Sub", whole, ints(*cropped[:, 1]))
    return g.op("Slice", joined, starts, ends, ints(*range(1, count + 1)))
