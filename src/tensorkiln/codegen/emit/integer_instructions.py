"""What quantized arithmetic is in plain C, for wherever the target has no instruction for it."""

from __future__ import annotations

import functools
import operator

from tensorkiln import te
from tensorkiln.codegen.emit.approximations import ROUNDER
from tensorkiln.codegen.emit.c_types import short_name
from tensorkiln.codegen.emit.expansions import Expansion, raw
from tensorkiln.dtypes import INT8, INT32, INT64, UINT8, DType
from tensorkiln.loops.promotion import SMALL_INTEGERS
from tensorkiln.loops.vectorize import lane, pack
from tensorkiln.te import Expr
from tensorkiln.te.expr import Apply, is_op
from tensorkiln.te.semantics import MOST_STEPS

_NO_TERM, _NOTHING = te.const(0, INT8), te.const(0, INT32)


def selected(node: Apply) -> tuple[str, Expansion] | None:
    """The name and the body of the C function that performs the operation."""
    name = f"{node.op}_{short_name(node.dtype, node.lanes)}"
    match node.op:
        case "dot":
            row, weights = node.args[:2]
            kinds = short_name(row.dtype, row.lanes) + "_u8" * (weights.dtype is UINT8)
            return name.replace("_", f"_{kinds}_"), _dot
        case "short_dot" | "accumulate_short_dot":
            return name, _short_dot
        case "unsigned_nibbles":
            return name, _unsigned_nibbles
        case "saturate":
            return name, functools.partial(_saturate, node.dtype)
        case "nibbles":
            return name, _nibbles
        case "rescale":
            return name, _rescale
        case "round_shift":
            return name, lambda x, count, addend: (raw("shr", x, count) + addend) >> 1
        case "scale_down":
            return name, _scale_down
        case "encode":
            return name, _encode
    return None


def dot_by_lane(node: Apply) -> tuple[Apply, str, Expansion] | None:
    """A dot product with a part of a vector, as a function of the whole vector."""
    if node.op != "dot" or not is_op(part := node.args[0], "part"):
        return None
    (whole, number), depth = part.args, part.lanes

    def body(a: Expr, b: Expr, start: Expr) -> Expr:
        return _dot(pack([lane(a, number.lo * depth + k) for k in range(depth)]), b, start)

    name = f"dot_{short_name(part.dtype, depth)}_lane{number.lo}"
    return Apply("dot", (whole, *node.args[1:]), node.dtype, node.lanes), name, body


def is_widening_load(node: Expr) -> bool:
    source = node.args[0] if is_op(node, "cast") and node.dtype is INT32 else node
    return source is not node and is_op(source, "load") and source.dtype in SMALL_INTEGERS


def _dot(a: Expr, b: Expr, start: Expr) -> Expr:
    def product(column: int, k: int) -> Expr:
        return te.cast(lane(a, k), INT32) * te.cast(lane(b, column * a.lanes + k), INT32)

    columns = ([product(n, k) for k in range(a.lanes)] for n in range(start.lanes))
    return pack([functools.reduce(operator.add, terms) for terms in columns]) + start


def _short_dot(a: Expr, b: Expr, start: Expr = _NOTHING) -> Expr:
    first, last = (
        [lane(a, k) if k // 2 == half else _NO_TERM for k in range(4)] for half in (0, 1)
    )
    zeros = Apply("pack", [_NOTHING] * (b.lanes // a.lanes), INT32, b.lanes // a.lanes)
    low, high = (_dot(pack(terms), b, zeros) for terms in (first, last))
    return (start + low) & 0xFFFF | ((start >> 16) + high) << 16


def _unsigned_nibbles(packed: Expr, shift: Expr) -> Expr:
    shifted = raw("shr", te.bitcast(packed, UINT8), te.cast(shift, UINT8))
    return te.bitcast(shifted & 15, packed.dtype)


def _nibbles(packed: Expr, shift: Expr) -> Expr:
    return _unsigned_nibbles(packed, shift) - 8


def _saturate(dtype: DType, x: Expr) -> Expr:
    return te.cast(te.clamp(x, dtype.lowest, dtype.highest), dtype)


def _rescale(x: Expr, multiplier: Expr, addend: Expr, rounder: int = 1 << 31) -> Expr:
    def one(number: int) -> Expr:
        product = te.cast(lane(x, number), INT64) * te.cast(lane(multiplier, number), INT64)
        return te.cast((product + rounder) >> 32, INT32)

    return pack([one(number) for number in range(x.lanes)]) + addend


def _scale_down(x: Expr, multiplier: Expr, addend: Expr, count: Expr) -> Expr:
    return raw("shr", _rescale(x, multiplier, addend, 1 << 30), count)


def _encode(steps: Expr, zero: Expr) -> Expr:
    bounded = te.clamp(te.where(te.equal(steps, steps), steps, 0), -MOST_STEPS, MOST_STEPS)
    rounder = te.const(ROUNDER, steps.dtype)
    return te.bitcast(bounded + rounder, INT32) + (zero - te.bitcast(rounder, INT32))
