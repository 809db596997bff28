"""The fast Fourier transform, over tensors of [..., part, length].

There is one part for real values, and two for complex ones. Each Cooley-Tukey stage is a product
with a small constant matrix, which the contraction schedule runs near the machine's peak.
"""

from __future__ import annotations

import math

import numpy as np

from tensorkiln import limits, te
from tensorkiln.dtypes import FLOAT64, Array, DType
from tensorkiln.errors import UnsupportedError
from tensorkiln.loops import Procedure
from tensorkiln.lower.ops.heads import merge_axes, resized, split_axis
from tensorkiln.lower.ops.movement import sliced, transpose
from tensorkiln.te import Dim, Expr, Tensor

_LARGEST_RADIX = 32
# Past this, one more pass over the data costs less than the larger matrices.
_USUAL_RADIX = 20
# While the tables are made.
_BYTES_A_POINT = 64


def fft(x: Tensor, sign: int) -> Tensor:
    """y[k] = sum of x[j] exp(sign 2 pi i j k / n)"""
    n = x.shape[-1]
    if not limits.table_allowance().spend(_BYTES_A_POINT * te.upper(n)):
        raise UnsupportedError(
            f"the tables for a transform of {te.upper(n):,} points would pass the limit on "
            "constants",
            "Transform shorter frames, or bound the length more tightly.",
        )
    if not isinstance(n, int):
        return _by_convolution(x, sign)
    if n <= _LARGEST_RADIX:
        return _by_matrix(x, sign)
    radix = _radix(n)
    if radix is None:
        return _by_convolution(x, sign)
    # With j = a * rest + b and k = p + radix * q, sum over a, turn by b p, and sum over b.
    rest, last = n // radix, x.rank - 1
    lead = range(last - 1)
    columns = transpose(split_axis(x, last, radix, ""), perm=(*lead, last + 1, last - 1, last))
    twiddles = _roots(np.outer(np.arange(rest), np.arange(radix)), n, sign)
    turned = _times(_by_matrix(columns, sign), _constant(twiddles, x.dtype))
    y = fft(transpose(turned, perm=(*lead, last + 1, last, last - 1)), sign)
    return merge_axes(transpose(y, perm=(*lead, last, last + 1, last - 1)), last)


def _radix(n: int) -> int | None:
    """The divisor that makes the stages most alike, unless a prime factor is too large."""
    rest = n
    for factor in range(2, _LARGEST_RADIX + 1):
        while rest % factor == 0:
            rest //= factor
    if rest > 1:
        return None
    ideal = n ** (1 / math.ceil(math.log(n, _USUAL_RADIX) - 1e-9))
    divisors = (each for each in range(2, _LARGEST_RADIX + 1) if n % each == 0)
    return min(divisors, key=lambda each: abs(math.log(each / ideal)))


def _roots(powers: Array, n: int, sign: int) -> Array:
    """Powers of the n-th root of unity. Those on the axes are exact."""
    powers = powers % n
    roots = np.exp(sign * 2j * np.pi * powers / n)
    return np.where(4 * powers % n == 0, roots.round(), roots)


def _constant(values: Array, dtype: DType) -> Tensor:
    return te.constant(np.stack([values.real, values.imag], -2), dtype, "twiddles")


def _by_matrix(x: Tensor, sign: int) -> Tensor:
    parts, n = x.shape[-2], te.upper(x.shape[-1])
    roots = _roots(np.outer(np.arange(n), np.arange(n)), max(n, 1), sign)
    matrix = _constant(np.stack([roots, 1j * roots]), x.dtype)
    part, j = te.reduce_axis(parts), te.reduce_axis(n)
    return te.compute(
        (*x.shape[:-2], 2, n),
        lambda *i: te.sum(x[*i[:-2], part, j] * matrix[part, j, *i[-2:]], [part, j]),
        "spectrum",
    )


def _times(x: Tensor, factors: Tensor) -> Tensor:
    """The complex product. `factors` has the last axes of `x`."""

    def element(*i: Expr) -> Expr:
        part, k = i[-2:]
        row, factor = i[:-2], i[x.rank - factors.rank : -2]
        product = x[*row, 0, k] * factors[*factor, part, k]
        if x.shape[-2] == 1:
            return product
        sign = te.cast(2 * part - 1, x.dtype)
        return product + x[*row, 1, k] * (factors[*factor, 1 - part, k] * sign)

    return te.compute((*x.shape[:-2], 2, x.shape[-1]), element)


def _by_convolution(x: Tensor, sign: int) -> Tensor:
    """Bluestein's algorithm: since 2 j k = j^2 + k^2 - (k - j)^2, the transform is a convolution.

    That can have any length that is large enough, so it also serves a length that varies.
    """
    n = x.shape[-1]
    size = _smooth_length(2 * te.upper(n) - 1)
    chirp, response = _chirp(n, size, sign, x.dtype)
    spectrum = _times(fft(resized(_times(x, chirp), size), -1), response)
    return _times(sliced(fft(spectrum, 1), x.rank - 1, 0, n), chirp)


def _smooth_length(least: int) -> int:
    """The shortest that is a power of two times a small odd number."""
    return min(odd << ((least - 1) // odd).bit_length() for odd in (1, 3, 5, 9))


def _chirp(n: Dim, size: int, sign: int, dtype: DType) -> tuple[Tensor, Tensor]:
    """exp(sign pi i j^2 / n), and the spectrum of its conjugate over both signs of j, by `size`."""
    if isinstance(n, int):
        distance = np.minimum(np.arange(size), size - np.arange(size))
        values = _roots(distance**2, 2 * n, sign)
        return _constant(values[:n], dtype), _constant(np.fft.fft(values.conj()) / size, dtype)
    code = Procedure()
    chirp = code.tensor((2, size // 2 + 1), dtype, "chirp")
    with code.loop(chirp.shape[1]) as j:
        root, period = te.cast(j, FLOAT64), te.cast(te.maximum(2 * n, 1), FLOAT64)
        angle = code.let("angle", te.remainder(root * root, period) / period * (sign * math.tau))
        code.store(chirp[0, j], te.cast(te.cos(angle), dtype))
        code.store(chirp[1, j], te.cast(te.sin(angle), dtype))
    conjugate = te.compute(
        (2, size),
        lambda part, j: chirp[part, te.minimum(j, size - j)] * te.cast(1 - 2 * part, dtype) / size,
    )
    return chirp, fft(conjugate, -1)
