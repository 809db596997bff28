"""Changes of element type."""

from __future__ import annotations

from tensorkiln import dtypes, te
from tensorkiln.dtypes import (
    BOOL,
    FLOAT8E8M0,
    FLOAT32,
    FLOAT64,
    UINT8,
    UINT32,
    DType,
    dtype_of,
    type_info,
)
from tensorkiln.errors import Bound
from tensorkiln.graph.traits import Trait
from tensorkiln.lower.ops.axes import require_choice
from tensorkiln.lower.ops.broadcasting import elementwise
from tensorkiln.lower.ops.registry import operator
from tensorkiln.te import Expr, Operand, Status, Tensor, strings

# The longest text of a float, and of an integer.
_FLOAT_BYTES, _INTEGER_BYTES = len("-1.2345678e-308"), len(str(-(1 << 63)))


def real(value: Operand) -> Expr:
    return te.cast(value, FLOAT32)


def converted(x: Tensor, dtype: DType | str) -> Tensor:
    return x if x.dtype is dtype_of(dtype) else elementwise(lambda v: te.cast(v, dtype), x)


def convert(x: Expr, dtype: DType, saturate: bool = True, round_mode: str = "up") -> Expr:
    """`te.cast`, with the rules that ONNX has for the types of 8 bits and fewer."""
    if dtype is FLOAT8E8M0:
        return _power_of_two(te.cast(x, FLOAT32), saturate, round_mode)
    if dtype.is_float and dtype.bits == 8 and saturate:
        largest = float(type_info(dtype.numpy).max)
        x = te.clamp(x if x.dtype is FLOAT64 else te.cast(x, FLOAT32), -largest, largest)
    elif dtype.is_integer and dtype.is_narrow and x.dtype.is_float:
        # The specification leaves this open, but its own cases want 0 for what does not fit.
        x = te.cast(x, x.dtype.wide)
        x = te.where((x > dtype.lowest - 1) & (x < dtype.highest + 1), x, 0)
    return te.cast(x, dtype)


def _power_of_two(x: Expr, saturate: bool, round_mode: str) -> Expr:
    """The exponent field, after adding what carries into it when the mantissa rounds up."""
    carries = {"down": 0, "nearest": 1 << 22, "up": (1 << 23) - 1}
    require_choice(round_mode, carries, "round_mode")
    bits = te.bitcast(abs(x), UINT32)
    # A subnormal's leading bit is one place lower; the smallest power, 2 ** -127, is among them.
    bits = te.where(bits < 1 << 23, 2 * te.maximum(bits, 1 << 22) - (1 << 23), bits)
    exponent = te.minimum((bits + carries[round_mode]) >> 23, 254 if saturate else 255)
    # Infinity gives NaN even when saturating, as it does in onnx's own conversion.
    exponent = te.where(abs(x) < float("inf"), exponent, 255)
    return te.bitcast(te.cast(exponent, UINT8), FLOAT8E8M0)


@operator("Cast", widens=False, traits=Trait.EXACT)
def cast(x: Tensor, *, to: int, saturate: bool = True, round_mode: str = "up") -> Tensor:
    dtype = dtypes.from_onnx(to)
    if x.dtype is dtype and not (dtype.is_float and dtype.bits == 8):
        return x
    if x.dtype.is_string:
        message = "each string must be a number"
        te.require_all(x.shape, lambda *i: strings.is_number(x[i]), message, Status.VALUE)
    if dtype.is_string:
        needed = _FLOAT_BYTES if x.dtype.is_float else _INTEGER_BYTES
        te.require(
            dtype.max_string >= needed,
            f"a number as text needs --max-string {needed}",
            bound=Bound.STRING,
        )
    return elementwise(lambda value: convert(value, dtype, saturate, round_mode), x)


@operator("CastLike", widens=False)
def cast_like(x: Tensor, like: Tensor, *, saturate: bool = True, round_mode: str = "up") -> Tensor:
    return cast(x, to=like.dtype.onnx, saturate=saturate, round_mode=round_mode)


@operator("BitCast", widens=False)
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = dtypes.from_onnx(to)
    fits = dtype.bits == x.dtype.bits and not dtype.is_string
    te.require(fits, f"{x.dtype} and {dtype} must have the same number of bits")

    def element(value: Expr) -> Expr:
        # C allows only two bit patterns in a truth value.
        if dtype is BOOL:
            return te.cast(te.bitcast(value, UINT8), BOOL)
        return te.bitcast(te.cast(value, UINT8) if x.dtype is BOOL else value, dtype)

    return elementwise(element, x)
