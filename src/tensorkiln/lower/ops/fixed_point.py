"""The fixed-point operators that a quantized TensorFlow Lite file is written in.

They hold no scales. Multipliers, shifts, tables and the rule of rounding are their operands.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tensorkiln import te
from tensorkiln.dtypes import INT32, INT64
from tensorkiln.graph.traits import Trait
from tensorkiln.lower.ops.axes import require_rank, scalar
from tensorkiln.lower.ops.broadcasting import elementwise
from tensorkiln.lower.ops.convolution import conv
from tensorkiln.lower.ops.pooling import max_pool
from tensorkiln.lower.ops.products import matmul
from tensorkiln.lower.ops.quantization import rounded
from tensorkiln.lower.ops.registry import operator
from tensorkiln.lower.ops.transposed_convolution import conv_transpose
from tensorkiln.lower.ops.windows import Window
from tensorkiln.te import Dim, Expr, Operand, Tensor, fixed
from tensorkiln.te.expr import Const
from tensorkiln.te.interpret import tabulate
from tensorkiln.te.learned import Learned
from tensorkiln.te.tensor import Compute, Constant

fixed_point = functools.partial(operator, "tensorkiln", traits=Trait.QUANTIZED | Trait.FIXED_POINT)

fixed_point("IntegerConv")(conv)
fixed_point("IntegerConvTranspose")(conv_transpose)
fixed_point("IntegerMatMul")(matmul)
fixed_point("IntegerMaxPool")(max_pool)


@fixed_point("Center", widens=False)
def center(codes: Tensor, zero: Tensor) -> Tensor:
    """The steps from the zero point, as int32."""
    return elementwise(lambda x, z: te.cast(x, INT32) - te.cast(z, INT32), codes, zero)


@fixed_point("Quantize", traits=Trait.QUANTIZES | Trait.FIXED_POINT)
def quantize(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """QuantizeLinear with ties away from zero."""

    def element(real: Expr, step: Expr, origin: Expr) -> Expr:
        steps = real / step
        is_tie = te.equal(abs(steps - fixed.decode(fixed.encode(steps, 0))), 0.5)
        outwards = steps + te.where(steps < 0, -0.5, 0.5)
        return rounded(te.where(is_tie, outwards, steps), origin, zero.dtype)

    return elementwise(element, x, scale, zero)


@fixed_point("Requantize")
def requantize(
    x: Tensor,
    zero: Tensor,
    multiplier: Tensor | None = None,
    shift: Tensor | None = None,
    low: Tensor | None = None,
    high: Tensor | None = None,
    *,
    roundings: int = 2,
) -> Tensor:
    """`zero + x * multiplier * 2**(shift - 31)`, clamped, and saturated to the type of `zero`."""
    te.require(roundings in (1, 2), "it rounds once or twice")
    te.require((multiplier is None) == (shift is None), "a multiplier needs a shift")
    origin = _derived(lambda z: te.cast(z, INT32), zero)
    if multiplier is None or shift is None:
        moved = elementwise(Expr.__add__, x, origin)
    elif roundings == 1:
        moved = _rounded_once(x, multiplier, shift, origin)
    else:
        floor = low or te.constant(zero.dtype.lowest, INT32)
        is_rectified = _within(_derived(Expr.__le__, origin, floor), True, True)
        moved = _rounded_twice(x, multiplier, shift, origin, is_rectified)

    def element(*i: Expr) -> Expr:
        y = moved.at(i) if isinstance(moved, Compute) else moved[i]
        y = y if low is None else te.maximum(y, scalar(low, "the lower limit"))
        y = y if high is None else te.minimum(y, scalar(high, "the upper limit"))
        return y if zero.dtype is INT32 else fixed.saturate(y, zero.dtype)

    return te.compute(moved.shape, element)


def _rounded_twice(
    x: Tensor, multiplier: Tensor, shift: Tensor, zero: Tensor, is_rectified: bool
) -> Tensor:
    """The product is rounded to 31 bits less, ties upwards, and then shifted, ties outwards."""
    power = _derived(lambda n: te.const(1, INT32) << te.maximum(n, 0), shift, usually=1)
    count = _derived(lambda n: te.clamp(-n, 1, 32), shift)
    is_shifted = _derived(lambda n: n < 0, shift, usually=True)
    # 2m may not fit an int32: it is `doubled + carry * 2**32`.
    doubled = _derived(lambda m: m * 2, multiplier)
    carry = _derived(lambda m: ((m >> 30) + 1) >> 1, multiplier, usually=1)

    def element(
        x: Expr, power: Expr, doubled: Expr, carry: Expr, count: Expr, is_shifted: Expr, zero: Expr
    ) -> Expr:
        product = fixed.rescale(x * power, doubled, x * power * carry)
        # One less turns a negative tie downwards. A rectifier hides all that is negative.
        nudged = product if is_rectified else product + (product >> 31)
        return _either(is_shifted, fixed.round_shift(nudged, count, zero), product + zero)

    return elementwise(element, x, power, doubled, carry, count, is_shifted, zero)


def _either(condition: Expr, yes: Expr, no: Expr) -> Expr:
    """A `where` that computes both sides, so that they can share a sum or a long formula."""
    if isinstance(condition, Const):
        return yes if condition.value else no
    return no ^ (yes ^ no) & te.where(condition, te.const(-1, INT32), 0)


def _rounded_once(x: Tensor, multiplier: Tensor, shift: Tensor, zero: Tensor) -> Tensor:
    """The multiplier's upper half is used, and the product is rounded once, ties upwards."""
    short = _derived(lambda m: te.minimum(((m >> 15) + 1) >> 1, 0x7FFF), multiplier)
    if x.dtype is INT32 and _within(shift, -16, -1):
        return elementwise(fixed.rescale, x, _derived(lambda m, n: m << n + 17, short, shift), zero)

    def element(x: Expr, short: Expr, count: Expr, zero: Expr) -> Expr:
        halves = te.cast(x, INT64) * te.cast(short, INT64) >> te.cast(count, INT64)
        return te.cast((halves + 1) >> 1, INT32) + zero

    return elementwise(element, x, short, _derived(lambda n: 14 - n, shift), zero)


def _derived(
    function: Callable[..., Operand], *operands: Tensor, usually: int | None = None
) -> Tensor:
    """Of constants it is a constant. It becomes a literal if all of it is what it `usually` is."""
    result = elementwise(function, *operands)
    if not isinstance(result, Compute) or not all(isinstance(x, Constant) for x in operands):
        return result
    values = tabulate(result.body, result.axes)
    kind = Learned if any(isinstance(x, Learned) for x in operands) else Constant
    # A tensor's one factor is often near 1, where the next calibration may tip it over.
    may_change = kind is Learned and values.size == 1
    if usually is not None and not may_change and (values == usually).all():
        return te.constant(usually, result.dtype)
    return kind(values.copy(), "factor")


def _within(values: Tensor, lowest: float, highest: float) -> bool:
    return isinstance(values, Constant) and bool(
        ((values.array >= lowest) & (values.array <= highest)).all()
    )


@fixed_point("Shift", traits=Trait.FIXED_POINT)
def shift_bits(x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    """BitShift of signed integers. NEAREST is to the right, and rounds an int32 ties outwards."""

    def nearest(x: Expr, n: Expr) -> Expr:
        return _either(n > 0, fixed.round_shift(x + (x >> 31), te.clamp(n, 1, 32)), x)

    ways = {"LEFT": Expr.__lshift__, "RIGHT": Expr.__rshift__, "NEAREST": nearest}
    te.require(direction in ways, f"direction must be one of {', '.join(ways)}")
    return elementwise(ways[direction], x, count)


@fixed_point("BitLength")
def bit_length(x: Tensor) -> Tensor:
    """Of a number that is not negative, as int32."""

    def element(rest: Expr) -> Expr:
        length: Expr = te.const(0, INT32)
        for power in reversed(range(x.dtype.bits.bit_length() - 1)):
            count = te.cast(rest >> (1 << power) > 0, INT32) << power
            length, rest = length + count, rest >> te.cast(count, x.dtype)
        return length + te.cast(rest, INT32)

    return elementwise(element, x)


@fixed_point("Lookup")
def lookup(table: Tensor, key: Tensor, origin: Tensor | None = None, *, first: int = 0) -> Tensor:
    """The entry for `key - origin`, or the nearest one. The table starts with that for `first`."""
    require_rank(table, 1, "the table")
    te.require(table.size > 0, "the table is empty")

    def element(key: Expr, origin: Dim = 0) -> Expr:
        return table[te.clamp(te.as_index(key) - te.as_index(origin) - first, 0, table.size - 1)]

    return elementwise(element, key, *filter(None, [origin]))


@fixed_point("IntegerAveragePool")
def average_pool(x: Tensor, *, kernel_shape: Sequence[int], bits: int, **geometry: Any) -> Tensor:
    """The mean of int32 that hold codes of so many bits, with ties away from zero."""
    window = Window(x, kernel_shape, **geometry)
    source, shape = window.pad(x, 0), (*x.shape[:2], *window.shape)
    totals = te.compute(
        shape, lambda n, c, *i: te.sum(source[n, c, *window.source(i)], window.taps)
    )

    def element(*i: Expr) -> Expr:
        counts = (
            slide.taps_between(k, slide.before, slide.before + slide.size)
            for slide, k in zip(window.slides, i[2:], strict=True)
        )
        total, count = totals[i], te.cast(math.prod(counts), INT32)
        # A reciprocal that is just too large moves ties outwards, and moves nothing else.
        if math.prod(kernel_shape) ** 2 << bits < 1 << 29:
            return fixed.rescale(total * 4, ((1 << 29) / count + 1) * 2)
        return (total + te.where(total > 0, count / 2, -(count / 2))) / count

    return te.compute(shape, element)
