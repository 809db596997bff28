"""Float32 functions as polynomials, so that they vectorize and need no C library.

The coefficients are minimax fits of the relative error. Each function is within 1e-6 of the true
value, relatively, and is exact at infinities and NaN. For the six most used ones it is 5e-7.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tensorkiln import te
from tensorkiln.te import Expr
from tensorkiln.te.expr import Apply
from tensorkiln.te.functions import horner, multiply_add
from tensorkiln.te.scalar import unary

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
_ARCTANGENT = (
    1.0, -0.333331527, 0.199937728, -0.142110551, 0.106660037, -0.0755221232, 0.0432118376,
    -0.0163679137, 0.00292068867,
)  # fmt: skip
_ARCSINE = (1.0, 0.166667525, 0.0749529764, 0.0454703758, 0.0241795156, 0.0421663068)
# From here on, 1 is nothing beside a square.
_FAR_FROM_ONE = 2.0**20
# Up to this quotient, its product with half of a divisor's bits is exact.
LARGEST_QUOTIENT = 2.0**12 - 2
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
    """With n <= 0, 2^(n + 64) is a normal number, and the coefficients can take the 2^-64.

    At the lower limit its exponent is 0, so that a masked score gives zero without underflowing.
    """
    x, bias = te.maximum(x, -(127 + 64) * math.log(2)), ROUNDER + 127 + 64
    biased = multiply_add(x, math.log2(math.e), bias)
    small = [coefficient * 2.0**-64 for coefficient in _EXP]
    return horner(_reduced(x, biased - bias), small) * _as_exponent(te.bitcast(biased, "uint32"))


def one_plus_exp(x: Expr) -> Expr:
    """Beside 1, no small power matters. So 2^(n - 1) is a normal number."""
    x, bias = te.clamp(x, -32, _EXP_IS_INFINITE), ROUNDER + 127 - 1
    biased = multiply_add(x, math.log2(math.e), bias)
    doubled = horner(_reduced(x, biased - bias), [2 * coefficient for coefficient in _EXP])
    return multiply_add(doubled, _as_exponent(te.bitcast(biased, "uint32")), 1)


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
    if op == "tan":
        return wave("sin", x) / wave("cos", x)
    phase = {"sin": 0.0, "cos": 0.5}[op]
    biased = multiply_add(x, 1 / math.pi, phase) + ROUNDER
    turns, r = biased - ROUNDER - phase, x
    for part in _PI_PARTS:
        r = multiply_add(turns, -part, r)
    sine = te.clamp(r * horner(r * r, _SINE), -1, 1)
    sign = te.bitcast(biased, "uint32") << 31
    return te.bitcast(te.bitcast(sine, "uint32") ^ sign, "float32")


def _signed_like(x: Expr, magnitude: Expr) -> Expr:
    sign = te.bitcast(x, "uint32") & 1 << 31
    return te.bitcast(te.bitcast(magnitude, "uint32") ^ sign, "float32")


def _series(x: Expr, powers: range) -> Expr:
    """The sum of x^n / n! over powers that start at 1."""
    return x * horner(x if powers.step == 1 else x * x, [1 / math.factorial(n) for n in powers])


def expm1(x: Expr) -> Expr:
    return te.where(abs(x) < 1, _series(x, range(1, 12)), te.exp(x) - 1)


def log1p(x: Expr) -> Expr:
    """What rounding took from 1 + x comes back through the slope of the logarithm."""
    u = 1 + x
    lost = te.where((u > 0) & (u < _FAR_FROM_ONE), (x - (u - 1)) / u, 0)
    return te.where(te.equal(u, 1), x, te.log(u) + lost)


def _hyperbolic(x: Expr, sign: float) -> Expr:
    """(exp(x) + sign * exp(-x)) / 2, which is still finite a little beyond where exp(x) is."""
    is_large = x > 64
    power = te.exp(te.where(is_large, x * 0.5, x))
    return te.where(is_large, power * 0.5 * power, multiply_add(power, 0.5, sign * 0.5 / power))


def sinh(x: Expr) -> Expr:
    return te.where(
        abs(x) < 1, _series(x, range(1, 12, 2)), _signed_like(x, _hyperbolic(abs(x), -1))
    )


def _area(x: Expr, near: Expr) -> Expr:
    """log1p(near), which for a large x is log(2 x)."""
    is_large = x > _FAR_FROM_ONE
    return unary("log1p", te.where(is_large, x, near)) + te.where(is_large, math.log(2), 0)


def asinh(x: Expr) -> Expr:
    return _signed_like(x, _area(abs(x), abs(x) + x * x / (1 + te.sqrt(1 + x * x))))


def acosh(x: Expr) -> Expr:
    return te.where(x < 1, math.nan, _area(x, x - 1 + te.sqrt((x - 1) * (x + 1))))


def atanh(x: Expr) -> Expr:
    ratio = te.where(abs(x) > 1, math.nan, 2 * abs(x) / (1 - abs(x)))
    return _signed_like(x, 0.5 * unary("log1p", ratio))


def atan(x: Expr) -> Expr:
    """atan(x) = pi / 2 - atan(1 / x)"""
    is_steep = abs(x) > 1
    z = te.where(is_steep, 1 / abs(x), abs(x))
    angle = z * horner(z * z, _ARCTANGENT)
    return _signed_like(x, te.where(is_steep, math.pi / 2 - angle, angle))


def _small_arcsine(x: Expr) -> tuple[Expr, Expr]:
    """Whether |x| > 1/2, and then acos(|x|) / 2 = asin(sqrt((1 - |x|) / 2)), or else asin(|x|)."""
    is_steep = abs(x) > 0.5
    square = te.where(is_steep, (1 - abs(x)) * 0.5, x * x)
    return is_steep, te.where(is_steep, te.sqrt(square), abs(x)) * horner(square, _ARCSINE)


def asin(x: Expr) -> Expr:
    is_steep, angle = _small_arcsine(x)
    return _signed_like(x, te.where(is_steep, multiply_add(angle, -2, math.pi / 2), angle))


def acos(x: Expr) -> Expr:
    is_steep, angle = _small_arcsine(x)
    signed = _signed_like(x, angle)
    return te.where(is_steep, 2 * signed + te.where(x < 0, math.pi, 0), math.pi / 2 - signed)


def remainder(a: Expr, b: Expr) -> Expr:
    """Exact up to `LARGEST_QUOTIENT`. The rounded quotient may be one too large."""
    quotient, high = te.floor(abs(a) / abs(b)), te.bitcast(b, "uint32") & 0x7FFFF000
    part = te.bitcast(high, "float32")
    rest = abs(a) - quotient * part - quotient * (abs(b) - part)
    return _signed_like(a, te.where(rest < 0, rest + abs(b), rest))


APPROXIMATIONS: dict[str, Callable[..., Expr]] = {
    "exp": exp,
    "exp_of_nonpositive": exp_of_nonpositive,
    "one_plus_exp": one_plus_exp,
    "ldexp": ldexp,
    "log": log,
    "expm1": expm1,
    "log1p": log1p,
    "sinh": sinh,
    "cosh": lambda x: _hyperbolic(abs(x), 1),
    "asinh": asinh,
    "acosh": acosh,
    "atanh": atanh,
    "atan": atan,
    "asin": asin,
    "acos": acos,
    "erf": lambda x: _sigmoidal(x, 4.5, _ERF),
    "tanh": lambda x: _sigmoidal(x, 12.0, _TANH),
}
