"""TensorFlow Lite's functions in fixed point, with every rounding where it has one.

"Qn" is an int32 with a sign, n bits before the point and the rest after it.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.importers.tflite.graph import Graph
from tensorkiln.importers.tflite.integers import ONE, Factor, Integers, nearest


def _q(bits: int, real: float) -> int:
    return round(real * (1 << 31 - bits))


def exp_of_negative(x: Integers, bits: int) -> Integers:
    """From Q`bits` to Q0: a series within a quarter, and a factor for each bit above that."""
    quarter = _q(bits, 1 / 4)
    part = (x & quarter - 1) - quarter
    t = (part << bits) + _q(0, 1 / 8)
    square = t.times(t)
    higher = square.times(square).shifted_to_nearest(2) + square.times(t)
    series = t + (higher.times(_q(0, 1 / 3)) + square).shifted_to_nearest(1)
    centre = _q(0, math.exp(-1 / 8))
    power = series.times(centre) + centre
    for bit in range(-2, bits):
        is_set = ((part - x) & _q(bits, 2.0**bit)) > 0
        power = power.unless(is_set, power.times(_q(0, math.exp(-(2.0**bit)))))
    return power.unless(x > -1, ONE)


def _two_over_one_plus(x: Integers) -> Integers:
    """From Q0 to Q2, by three steps of Newton's method from the best straight line."""
    half = (x >> 1) + _q(0, 1 / 2)
    guess = half.times(_q(2, -32 / 17)) + _q(2, 48 / 17)
    for _ in range(3):
        guess = guess + (guess.times(_q(2, 1) - half.times(guess)) << 2)
    return guess


def one_over_one_plus(x: Integers) -> Integers:
    """In Q0."""
    return _two_over_one_plus(x).shifted_up(1)


def reciprocal(x: Integers) -> tuple[Integers, Integers]:
    """Of a positive integer, as `fraction / 2**count` with the fraction in Q0."""
    count = x.bit_length() - 1
    after_leading_bit = (x.cast(np.int64) << 62 - count >> 31) & ONE
    return one_over_one_plus(after_leading_bit.cast(np.int32)), count


def inverse_root(x: Integers) -> Factor:
    """Of an int32, by five steps of Newton's method in Q3. For 0 it is 1."""
    pairs = (31 - x.bit_length()) >> 1
    half = ((x.cast(np.int64) << pairs * 2) >> 3).cast(np.int32).shifted_to_nearest(1)
    guess = Integers.of(x.g, _q(3, 1))
    for _ in range(5):
        cube = guess.times(guess).times(guess).shifted_up(6)
        guess = (guess.times(_q(3, 3 / 2)) - half.times(cube)).shifted_up(3)
    root, shift = guess.times(_q(0, math.sqrt(1 / 2))), pairs - 12
    multiplier = root << shift.maximum(0)
    return Factor(multiplier.unless(x < 2, ONE), shift.minimum(0).unless(x < 2, 0))


def logarithm(x: Integers) -> Integers:
    """From Q12, and at least 1, to Q5. A rational function covers half an octave."""
    root, fourth = _q(0, 2**-0.5), 2**0.25
    length, lower_length = x.bit_length(), x.times(root).bit_length()
    upper = (x << 31 - length).times(root).shifted_up(1)
    lower = (x.cast(np.int64) << 31 - lower_length).minimum(ONE).cast(np.int32)
    octaves = (((length - 20) << 25) + _q(6, 1 / 4)).maximum(
        ((lower_length - 19) << 25) - _q(6, 1 / 4)
    )
    rest, centre = upper.minimum(lower), _q(0, 1 / fourth)
    mean = ((rest.cast(np.int64) + centre + 1) >> 1).cast(np.int32)
    t = (rest - centre) * 2
    square = t.times(t)
    above = t.times(rest) + t.times(square).times(_q(0, fourth * 11 / 240))
    below = mean.times(t + square.times(_q(0, fourth / 20)) + _q(0, 2 / fourth - fourth))
    ratio = above.shifted_to_nearest(6).times(one_over_one_plus(below + t.times(_q(0, fourth / 4))))
    return (octaves.times(_q(0, math.log(2))) + ratio).shifted_up(1)


def logistic(x: Integers) -> Integers:
    """From Q4 to Q0."""
    y = one_over_one_plus(exp_of_negative(-abs(x), 4))
    return y.unless(x < 0, ONE - y).unless(abs(x) < 1, _q(0, 1 / 2))


def tanh(x: Integers) -> Integers:
    """From Q4 to Q0. The same bits in Q5 are twice as much."""
    y = (_two_over_one_plus(exp_of_negative(-abs(x), 5)) - _q(2, 1)).shifted_up(2)
    return y.unless(x < 0, -y).unless(abs(x) < 1, 0)


def _sigmoid_table(g: Graph) -> Integers:
    """In steps of 1/24. Each entry takes up half the error of the straight line after it."""
    start, middle, end = (65536 / (1 + np.exp(-(np.arange(256) + k) / 24)) for k in (0, 0.5, 1))
    entries = nearest(start + (middle - (start + end) / 2) / 2)
    return Integers.of(g, [*entries[:-1], 65535], np.uint16)


def sigmoid_16(x: Integers, scale: float, is_tanh: bool) -> Integers:
    """Of int32 steps of `scale`, in steps of 2^-15. tanh(x) = 2 * logistic(2x) - 1."""
    multiplier, count = scale * 3 * 4096, 0
    while multiplier <= 32767 / 2 and count <= 30:
        multiplier, count = multiplier * 2, count + 1
    whole = min(int(multiplier), ONE)
    if whole % (1 << count) == 0:
        whole, count = whole >> count, 0
    x = (x * whole + (1 << count >> 1)) >> count
    bits, table, distance = 8 if is_tanh else 9, _sigmoid_table(x.g), abs(x)
    start, end = ((distance >> bits).look_up(table, first=-n).centered() for n in (0, 1))
    y = (start << bits) + (distance & (1 << bits) - 1) * (end - start)
    y = y.unless(distance > (255 << bits) - 1, 0xFFFF << 8 if is_tanh else 0x7FFF << 10)
    # Both are odd about the middle, and round away from it.
    middle, count = 1 << 15 + bits, 8 if is_tanh else 10
    away = (y - middle + (1 << count - 1)) >> count
    return away.unless(x < 0, -away) + (0 if is_tanh else 1 << 14)


def interpolated(
    x: Integers, function: Callable[[Array], Array], low: float, span: float
) -> Integers:
    """A function of an int16 that covers `span` from `low` on, with results from -1 to 1.

    It has 512 straight pieces, which are worked out in float32.
    """
    f32 = np.float32
    unit, origin = f32(span) / f32(65535), -32768 - round(low / span * 65535)
    start, stop = unit * f32(-32768 - origin), unit * f32(32767 - origin)
    step, last = (stop - start) / f32(512), f32(2) / f32(65535)
    steps = f32(65536) / (last * f32(32767) - last * f32(-32768))
    points = start + np.arange(513, dtype=f32) * step
    values, middles = function(points) * steps, function(points[:-1] + step / 2) * steps
    ends = nearest(values[:-1]).astype(f32)
    errors = nearest((values[1:] + ends) / 2) - nearest(middles)
    entries = [*(ends - nearest(errors / 2)), nearest(function(np.array(stop)) * steps)]
    table = Integers.of(x.g, np.clip(entries, -32768, 32767), np.int16)
    before, after = ((x >> 7).look_up(table, first=-256 - n).centered() for n in (0, 1))
    return before + (((after - before) * (x & 127) + 64) >> 7)
