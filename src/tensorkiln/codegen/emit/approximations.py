"""Float32 functions as polynomials, so that they vectorize and need no C library.

The coefficients are minimax fits of the relative error. Each function is within 5e-7 of the true
value, relatively, and is exact at infinities and NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tensorkiln import te
from tensorkiln.te import Expr
from tensorkiln.te.expr import Apply
from tensorkiln.te.functions import horner, multiply_add

# Adding this rounds to a whole number, which is then in the low bits.
ROUNDER = 1.5 * 2**23
# The first part has so few bits that its product with an exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH

_EXP_IS_ZERO, _EXP_IS_INFINITE = -104.5, 89.0
_EXP = (1.0, 0.999999707, 0.49999149, 0.166676366, 0.041897998, 0.00829032005)
_ERF = (
    (1.12837915, 0.189667612, 0.0526681894, 0.00373838058, 0.000285063099, 2.06646884e-06),
    (1.0, 0.501421326, 0.113819286, 0.014914346, 0.00115738477, 3.82700221e-05),
)
_TANH = (
    (1.0, 0.133810265, 0.00349558912, 2.06090977e-05, 1.33546809e-08),
    (1.0, 0.467143421, 0.025876986, 0.00032856364, 7.77656667e-07),
)
# The last is raised a little, so that the peak reaches 1 however it is rounded.
_SINE = (1.0, -0.166666592, 0.00833305655, -0.000198088475, 2.606e-06)
# Up to this angle, each part of pi but the last has an exact product with the count of half turns.
LARGEST_ANGLE = 2.0**14
_PI_PARTS = (3.140625, 0.0009670257568359375, 6.277114152908325e-07, 1.2154201256553421e-10)


def exp(x: Expr) -> Expr:
    """exp(x) = exp(r) * 2^n, with n whole and r near 0."""
    vanishes, x = x < _EXP_IS_ZERO, te.clamp(x, _EXP_IS_ZERO, _EXP_IS_INFINITE)
    n = multiply_add(x, math.log2(math.e), ROUNDER) - ROUNDER
    # Many x86 cores are slow to underflow, which every masked score of a softmax would.
    near_one = te.where(vanishes, 0, horner(_reduced(x, n), _EXP))
    return Apply("ldexp", (near_one, n), x.dtype, x.lanes)


def exp_of_nonpositive(x: Expr) -> Expr:
    """With n <= 0, 2^(n + 64) is a normal number, and the coefficients can take the 2^-64."""
    x, bias = te.maximum(x, _EXP_IS_ZERO), ROUNDER + 127 + 64
    biased = multiply_add(x, math.log2(math.e), bias)
    small = [coefficient * 2.0**-64 for coefficient in _EXP]
    return horner(_reduced(x, biased - bias), small) * _as_exponent(te.bitcast(biased, "uint32"))


def _reduced(x: Expr, n: Expr) -> Expr:
    return multiply_add(n, -_LN2_LOW, multiply_add(n, -_LN2_HIGH, x))


def ldexp(x: Expr, n: Expr) -> Expr:
    """x * 2^n in two halves, since 2^n alone may be out of range. |n| is at most 252."""
    half = te.bitcast(multiply_add(n, 0.5, ROUNDER + 127), "uint32")
    whole = te.bitcast(n + (ROUNDER + 254), "uint32")
    return x * _as_exponent(half) * _as_exponent(whole - half)


def _as_exponent(bits: Expr) -> Expr:
    return te.bitcast(bits << 23, "float32")


def log(x: Expr) -> Expr:
    """log(m * 2^e) = 2 atanh(s) + e log 2, with s = (m - 1) / (m + 1) and m near 1."""
    tiny = x < 2.0**-126
    root_half = 0x3F3504F3
    bits = te.bitcast(te.where(tiny, x * 2.0**23, x), "int32") - root_half
    m = te.bitcast((bits & 0x7FFFFF) + root_half, "float32")
    e = te.cast(bits >> 23, "float32") - te.where(tiny, 23.0, 0.0)
    s = (m - 1) / (m + 1)
    series = horner(s * s, [2 / k for k in (1, 3, 5, 7, 9)])
    result = multiply_add(e, _LN2_HIGH, multiply_add(s, series, e * _LN2_LOW))
    special = te.where(te.equal(x, 0), -math.inf, te.where(x < 0, math.nan, x))
    return te.where((x > 0) & (x < math.inf), result, special)


def _sigmoidal(x: Expr, limit: float, ratio: tuple[Sequence[float], Sequence[float]]) -> Expr:
    """An odd function that rounds to 1 from `limit` on. A little past it, the fit is above 1."""
    x = te.clamp(x, -limit, limit)
    return te.clamp(x * horner(x * x, ratio[0]) / horner(x * x, ratio[1]), -1, 1)


def wave(op: str, x: Expr) -> Expr:
    """sin(r + n pi) = (-1)^n sin r, and cos(r + (n - 1/2) pi) is the same."""
    phase = {"sin": 0.0, "cos": 0.5}[op]
    biased = multiply_add(x, 1 / math.pi, phase) + ROUNDER
    turns, r = biased - ROUNDER - phase, x
    for part in _PI_PARTS:
        r = multiply_add(turns, -part, r)
    sine = te.clamp(r * horner(r * r, _SINE), -1, 1)
    sign = te.bitcast(biased, "uint32") << 31
    return te.bitcast(te.bitcast(sine, "uint32") ^ sign, "float32")


APPROXIMATIONS: dict[str, Callable[..., Expr]] = {
    "exp": exp,
    "exp_of_nonpositive": exp_of_nonpositive,
    "ldexp": ldexp,
    "log": log,
    "erf": lambda x: _sigmoidal(x, 4.5, _ERF),
    "tanh": lambda x: _sigmoidal(x, 12.0, _TANH),
}
