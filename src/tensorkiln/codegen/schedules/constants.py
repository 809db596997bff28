"""Working out at compile time whatever depends on constants alone, in the order it is read.

Quantized and 16-bit weights are the exception: they keep their size, and kernels decode them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from tensorkiln import te
from tensorkiln.dtypes import BOOL, INDEX, INT32, Array
from tensorkiln.loops.buffers import Weights
from tensorkiln.loops.statements import Nest
from tensorkiln.te import Axis, Dim, Expr
from tensorkiln.te.expr import Load, is_op
from tensorkiln.te.interpret import tabulate_in_pieces
from tensorkiln.te.known import is_known
from tensorkiln.te.tensor import Constant, points
from tensorkiln.te.traverse import loads, rewrite, walk

_FREE_ELEMENTS = 1024


def is_constant(expr: Expr) -> bool:
    """Whether it reads constants, and nothing else that only a run can know."""
    return expr.reads_memory and is_known(expr)


def fits_a_table(expr: Expr, axes: Sequence[Axis]) -> bool:
    """Whether it is constant, and has hardly more elements than the constants that it reads."""
    if not expr.free.issubset(axes) or not is_constant(expr):
        return False
    size = points(axis for axis in axes if axis in expr.free)
    return size <= 2 * sum(load.tensor.capacity for load in loads(expr)) + _FREE_ELEMENTS


def is_worth_a_table(expr: Expr, axes: Sequence[Axis]) -> bool:
    return fits_a_table(expr, axes) and code_bits(expr) is None


def code_bits(expr: Expr) -> int | None:
    """If it widens the codes of a large constant: how many bits they have."""
    codes = (node.args[0] for node in walk(expr) if is_op(node, "cast"))
    stored = (x for x in codes if x.dtype.is_integer or x.dtype.bits == 16)
    narrower = (x for x in stored if x.dtype.bits < min(expr.dtype.bits, 32))
    # Decoding a few floats ahead saves more time than it takes room.
    few = _FREE_ELEMENTS * expr.dtype.is_float
    large = (x for x in narrower if any(y.tensor.capacity > few for y in loads(x)))
    return min((x.dtype.bits for x in large), default=None)


def table(expr: Expr, axes: Sequence[Axis], position: Sequence[Dim] | None = None) -> Load:
    """The read, at `position`, of the expression's values laid out along `axes`."""
    shape = [te.upper(axis.extent) for axis in axes]
    weights = Weights(math.prod(shape), expr.dtype, expr, lambda x: tabulate_in_pieces(x, axes))
    return Load(weights, [te.ravel(axes if position is None else position, shape)])


def pack_constants(nest: Nest, innermost: Axis | None = None) -> Nest:
    reduced = [axis for reduction in reversed(nest.reductions) for axis in reduction.axes]
    order = sorted(dict.fromkeys([*nest.axes, *reduced]), key=lambda axis: axis is innermost)
    return nest.with_expressions(lambda expr: packed(expr, order))


def packed(
    root: Expr,
    order: Sequence[Axis] = (),
    layout: Callable[[Expr], Load] | None = None,
    lanes: int = 1,
) -> Expr:
    """Replace each largest constant part by a table over those axes of `order` that it uses.

    `layout` may make the tables instead, for vectors of `lanes` lanes to read.
    """
    whole: dict[Constant, Weights] = {}

    def visit(node: Expr) -> Expr | None:
        if not node.reads_memory:
            return node
        storable = node.dtype not in (INDEX, BOOL) or isinstance(node, Load)
        if storable and is_worth_a_table(node, order):
            return layout(node) if layout else table(node, [x for x in order if x in node.free])
        if isinstance(node, Load) and isinstance(source := node.tensor, Constant):
            weights = Weights(source.capacity, source.dtype, Load(source, ()), _as_it_is)
            position = te.ravel([rewrite(i, visit) for i in node.args], source.shape)
            return Load(whole.setdefault(source, weights), [position])
        if is_op(node, "cast") and node.dtype is INT32 and is_op(widened := node.args[0], "cast"):
            code = widened.args[0]
            if code.dtype.is_packed and code.dtype.is_integer:
                read = rewrite(code, visit)
                if isinstance(read, Load) and isinstance(read.tensor, Weights):
                    return _sharing_bytes(read.tensor, read.args[0], lanes)
        return None

    return rewrite(root, visit)


def _as_it_is(source: Expr) -> Array:
    assert isinstance(source, Load) and isinstance(source.tensor, Constant)
    return source.tensor.array


def _sharing_bytes(codes: Weights, position: Expr, distance: int) -> Expr:
    """Read a code of less than a byte as an int32. Those in one byte are `distance` apart."""
    bits, stored = codes.dtype.bits, codes.dtype.wide
    fields, mask = 8 // bits, (1 << bits) - 1
    group = fields * distance
    size = -(-codes.capacity // group) * group

    def pack(source: Expr) -> Array:
        values = np.zeros(size, np.uint8)
        values[: codes.capacity] = (
            codes.of(source).make().astype(stored.numpy).ravel().view(np.uint8)
        )
        starts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
        shifted = (values.reshape(-1, fields, distance) & mask) << starts
        return np.asarray(np.bitwise_or.reduce(shifted, axis=1)).view(stored.numpy)

    weights = Weights(size // fields, stored, codes.source, pack)
    byte = te.cast(Load(weights, [position // group * distance + position % distance]), INT32)
    start = position // distance % fields * bits
    if codes.dtype.lowest:
        return (byte << te.cast(32 - bits - start, INT32)) >> (32 - bits)
    return (byte >> te.cast(start, INT32)) & mask
