"""The primitives of quantized arithmetic. `semantics` says what each one means."""

from __future__ import annotations

from tensorkiln.dtypes import FLOAT32, INT32, DType
from tensorkiln.te.expr import Apply, Const, Expr, Operand, is_op
from tensorkiln.te.scalar import apply, cast, clamp


def decode(steps: Expr) -> Expr:
    """A count of quantization steps as a float. Lowering may keep its readers in integers."""
    return apply("decode", [cast(steps, INT32)], FLOAT32)


def encode(steps: Expr, zero: Operand) -> Expr:
    """The nearest whole number of steps, ties to even, plus a zero point. NaN counts as none."""
    return apply("encode", [cast(steps, FLOAT32), cast(zero, INT32)], INT32)


def rescale(x: Expr, multiplier: Expr, addend: Operand = 0) -> Expr:
    """`x * multiplier / 2**32`, ties upwards, plus `addend`. The multiplier must be even.

    It is one instruction on Arm: SMMLAR, VRMULH, or SQRDMULH with half the multiplier.
    """
    return apply("rescale", [x, multiplier, cast(addend, INT32)], INT32)


def round_shift(x: Expr, count: Expr, addend: Operand = 0) -> Expr:
    """`x / 2**count`, ties upwards, plus `addend`. The count is 1 to 32, and may vary by lane.

    Its operands are those of `((x >> a) + b) >> 1`, in which nothing is added that could overflow.
    """
    return apply("round_shift", [x, count - 1, 2 * cast(addend, INT32) + 1], INT32)


def scale_down(x: Expr, multiplier: Expr, addend: Expr, count: Expr) -> Expr:
    """`(((x * multiplier + 2**30) >> 32) + addend) >> count`: two roundings in one sum."""
    return apply("scale_down", [x, multiplier, addend, count], INT32)


def saturate(x: Expr, dtype: DType) -> Expr:
    """The value of `dtype` that is nearest to an int32."""
    if dtype.is_narrow:
        return cast(clamp(x, dtype.lowest, dtype.highest), dtype)
    if is_op(x, "cast") and x.args[0].dtype is dtype:
        return x.args[0]
    if is_op(x, "min") and isinstance(limit := x.args[1], Const) and limit.value >= dtype.highest:
        return saturate(x.args[0], dtype)
    if is_op(x, "max") and isinstance(limit := x.args[1], Const) and limit.value <= dtype.lowest:
        return saturate(x.args[0], dtype)
    return apply("saturate", [x], dtype)


def nibbles(packed: Expr, shift: Expr) -> Expr:
    """The 4 bits from `shift` on of each int8, which hold a weight plus 8."""
    return Apply("nibbles", [packed, shift], packed.dtype, packed.lanes)


def unsigned_nibbles(packed: Expr, shift: Expr) -> Expr:
    """The 4 bits from `shift` on of each byte."""
    return Apply("unsigned_nibbles", [packed, shift], packed.dtype, packed.lanes)


def dot(a: Expr, b: Expr) -> Expr:
    """Each lane is the dot product of the small integers `a` with as many of `b`.

    A third argument, which an addition fills in, is what the sums start from.
    """
    return Apply("dot", [a, b, Const(0, INT32)], INT32, b.lanes // a.lanes)


def short_dot(a: Expr, b: Expr) -> Expr:
    """A `dot` whose lanes each hold two int16: the sums of the first and the last two products."""
    return Apply("short_dot", [a, b], INT32, b.lanes // a.lanes)


def part(vector: Expr, number: Expr, lanes: int) -> Expr:
    """One of the runs of `lanes` lanes in a vector, as the first operand of a dot product."""
    return Apply("part", [vector, number], vector.dtype, lanes)


def pairs(a: Expr, b: Expr) -> Expr:
    """Each int32 holds two int16. The product of the low ones plus that of the high ones."""
    return apply("pairs", [a, b], INT32, max(a.lanes, b.lanes))
