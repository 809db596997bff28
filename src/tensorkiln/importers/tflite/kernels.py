"""TensorFlow Lite Micro's integer kernels, other than those of layers.

A kernel gives None for tensors that it does not take, and they are then translated as real numbers.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable

import numpy as np
from onnx_ir import Value

from tensorkiln.dtypes import Array
from tensorkiln.importers.tflite import functions
from tensorkiln.importers.tflite.elementwise import COMPARISONS, reduced_axes
from tensorkiln.importers.tflite.file import Tensor
from tensorkiln.importers.tflite.graph import RELU, RELU6, Graph, ints
from tensorkiln.importers.tflite.integers import (
    DOMAIN,
    ONE,
    Factor,
    Integers,
    codes_of,
    encoded,
    nearest,
    scale_of,
    steps_of,
    zero_of,
)
from tensorkiln.importers.tflite.registry import kernel

_BYTES = np.arange(-128, 128)
# The bits that a sum's terms gain before they are scaled.
_SPARE_BITS = {"INT8": 20, "INT16": 15}


def _is_encoded(y: Tensor, scale: float, zero_point: int) -> bool:
    """Some kernels have one encoding for their result, whatever the file says."""
    return math.isclose(scale_of(y), scale, rel_tol=1e-3) and zero_of(y) == zero_point


def _tabulated(g: Graph, x: Tensor, function: Callable[[Integers], Integers]) -> Integers:
    """A function from steps to codes. For int8 it is a table."""
    if x.kind != "INT8":
        return function(steps_of(g, x))
    return codes_of(g, x).look_up(function(Integers.of(g, _BYTES - zero_of(x))), first=-128)


@kernel("QUANTIZE", types=None)
def quantize(g: Graph, x: Tensor) -> Integers | Value | None:
    y = g.result
    if y.quantization is None or len(y.quantization.scale) > 1:
        return None
    if x.kind == "FLOAT32" and y.kind in ("INT8", "UINT8", "INT16"):
        return g.op("Quantize", x, np.float32(scale_of(y)), y.code(zero_of(y)), domain=DOMAIN)
    if {x.kind, y.kind} <= {"INT8", "UINT8", "INT16", "INT32"} and x.is_per_tensor:
        return encoded(g, steps_of(g, x), Factor.of(scale_of(x) / scale_of(y)))
    return None


@kernel("RELU", "RELU6")
def relu(g: Graph, x: Tensor) -> Integers:
    """TensorFlow Lite Micro's RELU6 ignores a change of scale, which LiteRT's makes."""
    activation = RELU if g.operator.kind == "RELU" else RELU6
    return encoded(g, steps_of(g, x), Factor.of(scale_of(x) / scale_of(g.result)), activation)


@kernel("ABS")
def absolute(g: Graph, x: Tensor) -> Integers:
    return encoded(g, abs(steps_of(g, x)), Factor.of(scale_of(x) / scale_of(g.result)))


@kernel("LEAKY_RELU")
def leaky_relu(g: Graph, x: Tensor, *, alpha: float = 0.0) -> Integers:
    def curve(steps: Integers) -> Integers:
        above = steps.scaled(Factor.of(scale_of(x) / scale_of(g.result)))
        below = steps.scaled(Factor.of(scale_of(x) * abs(alpha) / scale_of(g.result)))
        return encoded(g, above.unless(steps < 0, -below if alpha < 0 else below))

    return _tabulated(g, x, curve)


@kernel("PRELU", others=("INT8", "INT16"))
def prelu(g: Graph, x: Tensor, slope: Tensor) -> Integers:
    steps, scale, unit = steps_of(g, x), scale_of(x), scale_of(g.result)
    below = (steps * steps_of(g, slope)).scaled(Factor.of(scale * scale_of(slope) / unit))
    return encoded(g, steps.scaled(Factor.of(scale / unit)).unless(steps < 0, below))


@kernel("ELU", types=("INT8",))
def elu(g: Graph, x: Tensor) -> Integers:
    def curve(steps: Integers) -> Integers:
        real = scale_of(x) * steps.array.astype(np.float32)
        result = np.where(real < 0, _exp(np.minimum(real, 0)) - 1, real) * (
            1 / np.float32(scale_of(g.result))
        )
        return encoded(g, Integers.of(g, nearest(result).clip(-256, 256)))

    return _tabulated(g, x, curve)


def _exp(x: Array) -> Array:
    """NumPy's own in float32 depends on the processor."""
    return np.asarray(np.exp(x.astype(np.float64)), np.float32)


@kernel("HARD_SWISH", types=("INT8",))
def hard_swish(g: Graph, x: Tensor) -> Integers | None:
    """In 16 bits: x times a ramp that goes from 0 to 1."""

    def short(real: float) -> tuple[int, int]:
        multiplier, shift = Factor.of(real).numbers
        return min((multiplier + 2**15) >> 16, 2**15 - 1), shift

    def times(value: Integers, fraction: int) -> Integers:
        return (value * fraction + 2**14) >> 15

    def up(value: Integers, count: int) -> Integers:
        return (value << min(count, 16)).clamped(-(2**15), 2**15 - 1)

    fine = scale_of(x) / 128
    gain, gain_shift = short(fine / scale_of(g.result))
    slope, slope_shift = short(fine / (3 / 2**15))

    def curve(steps: Integers) -> Integers:
        if slope_shift > 0:
            ramp = up(times(up(steps << 7, slope_shift - 1), slope), 1)
        else:
            ramp = times(steps << 7, slope).shifted_to_nearest(-slope_shift)
        product = ((ramp + 2**15) >> 1) * times(steps << 7, gain) / 2**15
        return encoded(g, product.shifted_to_nearest(-gain_shift))

    return _tabulated(g, x, curve) if gain_shift <= 0 else None


@kernel("RSQRT", types=("INT8",))
def rsqrt(g: Graph, x: Tensor) -> Integers:
    def curve(steps: Integers) -> Integers:
        root = functions.inverse_root(steps.maximum(0))
        assert isinstance(root.shift, Integers)
        fine = Integers.of(g, 1).scaled(Factor(root.multiplier, root.shift + 20))
        factor = Factor.of(2**-20 / (math.sqrt(scale_of(x)) * scale_of(g.result)))
        return encoded(g, fine.scaled(factor).unless(steps < 1, 256))

    return _tabulated(g, x, curve)


@kernel("LOGISTIC", "TANH")
def sigmoid(g: Graph, x: Tensor) -> Integers | None:
    is_tanh, scale = g.operator.kind == "TANH", scale_of(x)
    if x.kind == "INT16":
        if zero_of(x) or not _is_encoded(g.result, 2**-15, 0):
            return None
        powers = (-12, -11) if is_tanh else (-12,)
        scale = next((2.0**n for n in powers if abs(math.log2(scale) - n) < 1e-3), scale)
        return encoded(g, functions.sigmoid_16(steps_of(g, x), scale, is_tanh))

    def curve(steps: Integers) -> Integers:
        factor = Factor.of(scale * 2**27)
        radius = math.floor(15 * 2.0 ** (27 - factor.numbers[1]))
        y = (functions.tanh if is_tanh else functions.logistic)(steps.scaled(factor))
        y = y.shifted_to_nearest(24 if is_tanh else 23)
        return encoded(g, y.unless(steps > radius - 1, 256).unless(steps < 1 - radius, -256))

    fits = _is_encoded(g.result, 2**-7, 0) if is_tanh else _is_encoded(g.result, 2**-8, -128)
    return _tabulated(g, x, curve) if fits and scale > 2**-26 else None


def _in_common_steps(g: Graph, x: Tensor, steps: Integers, bits: int) -> Integers:
    """In steps of twice the larger scale of the operands, with `bits` after the point."""
    larger = max(scale_of(each) for each in g.operator.inputs if each)
    ratio = scale_of(x) / (2 * larger)
    if ratio == 1 / 2 and bits and not g.shared.replaceable:
        return steps << bits - 1
    return (steps << bits).scaled(Factor.of(ratio))


@kernel("ADD", "SUB")
def add(g: Graph, a: Tensor, b: Tensor) -> Integers:
    bits, sign = _SPARE_BITS[a.kind], 1 if g.operator.kind == "ADD" else -1
    unit = 2 * max(scale_of(a), scale_of(b))
    factor = Factor.of(unit / (2**bits * scale_of(g.result)))

    def total(first: Integers, second: Integers) -> Integers:
        left = _in_common_steps(g, a, first.centered(zero_of(a)), bits)
        right = _in_common_steps(g, b, second.centered(zero_of(b)), bits)
        return encoded(g, left + right if sign > 0 else left - right, factor)

    if a.kind == "INT8" and not g.shared.replaceable:
        wanted = total(Integers.of(g, _BYTES[:, None]), Integers.of(g, _BYTES)).array
        slopes = np.array([scale_of(a), sign * scale_of(b)]) / scale_of(g.result)
        if plane := _plane(wanted, slopes):
            first, second, offset, count = plane
            line = codes_of(g, a).centered() * first + codes_of(g, b).centered() * second
            limits = int(wanted.min()), int(wanted.max())
            return ((line + offset) >> count).requantized(None, np.zeros((), np.int8), *limits)
    return total(codes_of(g, a), codes_of(g, b))


def _plane(wanted: Array, slopes: Array) -> tuple[int, int, int, int] | None:
    """Numbers with which `(a * first + b * second + offset) >> count`, clamped, gives the table.

    That takes a third of the instructions, and there mostly are such numbers.
    """
    count = 31 - int(256 * np.abs(slopes).sum() + 130).bit_length()
    if count < 1:
        return None
    raised = wanted.astype(np.int64) << count
    not_lowest, not_highest = wanted > wanted.min(), wanted < wanted.max()
    for change in itertools.product((0, -1, 1), repeat=2) if not_lowest.any() else ():
        first, second = (round(x * 2**count) + k for x, k in zip(slopes, change, strict=True))
        line = _BYTES[:, None] * first + _BYTES * second
        offset = int((raised - line)[not_lowest].max())
        fits = offset < (raised - line)[not_highest].min() + 2**count
        if fits and np.abs(line + offset).max() <= ONE and abs(offset) <= ONE:
            return first, second, offset, count
    return None


@kernel("SQUARED_DIFFERENCE")
def squared_difference(g: Graph, a: Tensor, b: Tensor) -> Integers:
    bits = 7 if a.kind == "INT8" else 0
    left, right = (_in_common_steps(g, x, steps_of(g, x), bits) for x in (a, b))
    unit, difference = 2 * max(scale_of(a), scale_of(b)), left - right
    factor = Factor.of(unit * unit / (4**bits * scale_of(g.result)))
    return encoded(g, difference * difference, factor)


def _accumulated(g: Graph, x: Tensor, total: Integers) -> Integers:
    """TensorFlow Lite Micro, which alone has these in int8, starts its sum from the code 0."""
    factor = Factor.of(2 * scale_of(x) / (2**20 * scale_of(g.result)))
    return encoded(g, (total - zero_of(x)) << 19, factor)


@kernel("ADD_N", types=("INT8",))
def add_n(g: Graph, *terms: Tensor) -> Integers | None:
    if len({x.quantization for x in terms}) > 1:
        return None
    return _accumulated(
        g, terms[0], functools.reduce(operator.add, (steps_of(g, x) for x in terms))
    )


@kernel("CUMSUM", types=("INT8",), operands=1)
def cumsum(
    g: Graph, x: Tensor, axis: Tensor, *, exclusive: bool = False, reverse: bool = False
) -> Integers:
    along = np.array(g.known(axis).item(), np.int64)
    return _accumulated(
        g, x, steps_of(g, x).op("CumSum", along, exclusive=exclusive, reverse=reverse)
    )


@kernel("MUL")
def multiply(g: Graph, a: Tensor, b: Tensor) -> Integers:
    factor = Factor.of(scale_of(a) * scale_of(b) / scale_of(g.result))
    return encoded(g, steps_of(g, a) * steps_of(g, b), factor)


@kernel("DIV", types=("INT8",))
def divide(g: Graph, a: Tensor, b: Tensor) -> Integers:
    fractions, counts = functions.reciprocal(abs(Integers.of(g, _BYTES - zero_of(b))).maximum(1))
    fraction, count = (codes_of(g, b).look_up(x, first=-128) for x in (fractions, counts))
    steps, divisor = steps_of(g, a), steps_of(g, b)
    steps = steps.unless(divisor < 0, -steps)
    headroom = 31 - steps.unless(steps < 0, -1 - steps).bit_length()
    factor = Factor.of(scale_of(a) / (scale_of(b) * scale_of(g.result)))
    shift = factor.numbers[1] - count - headroom
    quotient = (steps << headroom).times(fraction).scaled(Factor(factor.multiplier, shift))
    return encoded(g, quotient.unless(abs(divisor) < 1, steps * 256))


@kernel(*COMPARISONS, "NOT_EQUAL", types=("INT8",), result=("BOOL",))
def compare(g: Graph, a: Tensor, b: Tensor) -> Integers | None:
    """It sees 8 bits after the point. That keeps apart all codes of a coarser scale."""
    if a.quantization == b.quantization and scale_of(a) > 2**-7:
        return None
    left, right = ((steps_of(g, x) << 8).scaled(Factor.of(scale_of(x))) for x in (a, b))
    if g.operator.kind == "NOT_EQUAL":
        return left.op("Equal", right, to=bool).op("Not")
    return left.op(COMPARISONS[g.operator.kind], right, to=bool)


@kernel("MEAN", "SUM", operands=1)
def mean(g: Graph, x: Tensor, axes: Tensor, *, keep_dims: bool = False) -> Integers:
    listed = reduced_axes(g, x, axes)
    total = steps_of(g, x).op("ReduceSum", listed, keepdims=keep_dims, noop_with_empty_axes=1)
    factor = Factor.of(scale_of(x) / scale_of(g.result))
    if g.operator.kind == "MEAN" and listed.size:
        sizes = codes_of(g, x).op("Shape", to=np.int64).op("Gather", listed)
        count, (multiplier, shift) = sizes.op("ReduceProd", keepdims=0).maximum(1), factor.numbers
        bits = (count.bit_length() - 1).minimum(min(32, 31 + shift))
        divided = (Integers.of(g, multiplier, np.int64) << bits) / count
        factor = Factor(divided.cast(np.int32), shift - bits)
    return encoded(g, total, factor)


@kernel("L2_NORMALIZATION", types=("INT8",))
def l2_normalization(g: Graph, x: Tensor) -> Integers | None:
    if not _is_encoded(g.result, 2**-7, 0):
        return None
    steps = steps_of(g, x)
    root = functions.inverse_root((steps * steps).row_sums())
    assert isinstance(root.shift, Integers)
    return encoded(g, steps, Factor(root.multiplier, root.shift + 7))


class _Scores:
    """The int8 rows of a softmax. What depends on a code's distance from the peak is a table."""

    def __init__(self, g: Graph, x: Tensor, scale: float) -> None:
        self._codes = codes_of(g, x)
        self._peaks = self._codes.op("ReduceMax", ints(-1))
        factor = Factor.of(min(scale * 2**26, ONE))
        distances = Integers.of(g, np.arange(-255, 1))
        exponents = distances.scaled(factor)
        # Codes that lie further below the peak count for nothing.
        is_far = distances < -(31 * 2**26 >> factor.numbers[1])
        self.powers = functions.exp_of_negative(exponents, 5).unless(is_far, 0)
        # In Q5. From -16 down, a logarithm saturates.
        self.exponents = exponents.unless(is_far, -ONE).maximum(-(2**30))

    def each(self, table: Integers) -> Integers:
        return self._codes.look_up(table, self._peaks, first=-255)

    @property
    def totals(self) -> Integers:
        """With 19 bits after the point, and in 64 bits so that long rows are right too."""
        return self.each(self.powers.shifted_to_nearest(12)).cast(np.int64).row_sums()


@kernel("SOFTMAX", result=("INT8", "INT16"))
def softmax(g: Graph, x: Tensor, *, beta: float = 0.0) -> Integers | None:
    scale, bits = scale_of(x) * beta, 8 * g.result.dtype.itemsize
    if x.kind == "INT16":
        fits = scale > 0 and _is_encoded(g.result, 2**-15, 0)
        return _softmax_16(g, x, scale) if fits else None
    if scale <= 2**-26 or not _is_encoded(g.result, 2.0**-bits, -(2 ** (bits - 1))):
        return None
    scores = _Scores(g, x, scale)
    fraction, count = functions.reciprocal(scores.totals)
    return encoded(g, scores.each(scores.powers), Factor(fraction, bits - 12 - count))


def _softmax_16(g: Graph, x: Tensor, scale: float) -> Integers:
    steps = steps_of(g, x)
    below = (steps - steps.op("ReduceMax", ints(-1))).scaled(Factor.of(scale / (10 / 65535)))
    powers = functions.interpolated(below.maximum(-65535) + 32767, _exp, -10, 10)
    total = powers.cast(np.int64).row_sums()
    count = total.bit_length() - 1
    fraction = (((total << 47 - count >> 30) + 1) >> 1).cast(np.int32) - 3 * 2**15
    inverse = functions.interpolated(fraction.minimum(32767), lambda x: 1 / (1 + x), 0, 1)
    return encoded(g, (powers * inverse).shifted_to_nearest(count))


@kernel("LOG_SOFTMAX", types=("INT8",))
def log_softmax(g: Graph, x: Tensor) -> Integers | None:
    if scale_of(x) <= 2**-26 or not _is_encoded(g.result, 1 / 16, 127):
        return None
    scores = _Scores(g, x, scale_of(x))
    totals = scores.totals
    excess = (totals.bit_length() - 31).maximum(0)
    logarithm = functions.logarithm((totals >> excess).cast(np.int32))
    logarithm = logarithm + excess * round(math.log(2) * 2**26)
    return encoded(g, (scores.each(scores.exponents) - logarithm).shifted_to_nearest(22))
