"""The real Fourier transforms of the signal library, which in integers are KISS FFT's.

Each stage divides by its radix, and rounds where that library does. Complex numbers lie along a
last axis of two.
"""

from __future__ import annotations

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import UnsupportedError
from tensorkiln.importers.tflite.file import Tensor
from tensorkiln.importers.tflite.graph import FAR, Graph, ints
from tensorkiln.importers.tflite.integers import Integers, codes_of
from tensorkiln.importers.tflite.registry import Numbers, translates


@translates("SignalRfft", numbers=Numbers.STORED)
def rfft(g: Graph, x: Tensor, *, fft_length: int) -> Integers:
    padded = codes_of(g, x).op("Pad", ints(0, fft_length - x.shape[-1]), None, ints(-1))
    if x.kind == "FLOAT32":
        spectrum = padded.reshaped(-1, fft_length, 1).op("DFT", onesided=1)
        return spectrum.reshaped(*g.result.shape)
    transform = _Transform(x, fft_length, is_inverse=False)
    halves = transform.complex(padded.reshaped(-1, fft_length // 2, 2))
    # The mean and the highest frequency are real.
    ends = transform.divided(halves.part(0, 1), 2) * transform.table(g, [[1, 1], [1, -1]])
    ends = ends.row_sums().cast(x.dtype).op("Pad", ints(0, 1), None, ints(-1))
    spectrum = ends.part(0, 1).joined(*transform.untangled(halves), ends.part(1, 2))
    return spectrum.reshaped(*g.result.shape)


@translates("SignalIrfft", numbers=Numbers.STORED)
def irfft(g: Graph, x: Tensor, *, fft_length: int) -> Integers:
    half = fft_length // 2
    spectrum = codes_of(g, x).reshaped(-1, half + 1, 2)
    if x.kind == "FLOAT32":
        whole = spectrum.joined(_conjugate(_reversed(spectrum.part(1, half))))
        return whole.op("DFT", inverse=1).part(0, 1, axis=2).reshaped(*g.result.shape)
    transform = _Transform(x, fft_length, is_inverse=True)
    mean, highest = (spectrum.part(k, k + 1).part(0, 1, axis=2) for k in (0, half))
    ends = transform.divided((mean + highest).joined(mean - highest, axis=2), 2).cast(x.dtype)
    return transform.complex(ends.joined(*transform.untangled(spectrum))).reshaped(*g.result.shape)


def _reversed(x: Integers) -> Integers:
    return x.op("Slice", ints(-1), ints(-FAR), ints(1), ints(-1))


def _conjugate(x: Integers) -> Integers:
    return x * np.array([1, -1], x.dtype)


def _as_matrices(z: Array) -> Array:
    """The real matrices that multiply by these complex numbers."""
    return np.stack([np.stack([z.real, -z.imag], -1), np.stack([z.imag, z.real], -1)], -2)


class _Transform:
    """Of `length` real numbers, by way of half as many complex ones."""

    def __init__(self, x: Tensor, length: int, is_inverse: bool) -> None:
        if x.kind not in ("INT16", "INT32") or length < 8 or length & length - 1:
            raise UnsupportedError("in integers, its length must be a power of two from 8 on")
        self._dtype, self._count, self._is_inverse = x.dtype, length // 2, is_inverse
        self._bits = 8 * x.dtype.itemsize - 1
        self._wide = np.int32 if x.kind == "INT16" else np.int64

    def table(self, g: Graph, values: Array | list[list[int]]) -> Integers:
        return Integers.of(g, values, self._wide)

    def divided(self, x: Integers, divisor: int) -> Integers:
        return self._rounded(x.cast(self._wide) * ((2**self._bits - 1) // divisor))

    def complex(self, x: Integers) -> Integers:
        """Before a stage, `x` has the transforms of `strands` interleaved sequences of `size`."""
        octaves = self._count.bit_length() - 1
        strands, size = self._count, 1
        for radix in [2] * (octaves % 2) + [4] * (octaves // 2):
            strands, spokes = strands // radix, np.arange(radix)
            factors = self._turns(np.outer(spokes, np.arange(size)) / (radix * size))
            # The first of each butterfly is not multiplied.
            factors[0] = 2**self._bits
            x = self.divided(x.reshaped(-1, radix, strands, size, 2), radix)
            x = self._times(x, factors[:, None]).op("Transpose", perm=[0, 2, 3, 1, 4])
            signs = _as_matrices(self._turns(np.outer(spokes, spokes) / radix) / 2**self._bits)
            butterfly = np.rint(signs).transpose(1, 3, 0, 2).reshape(2 * radix, -1)
            x = x.reshaped(-1, 2 * radix).op("MatMul", self.table(x.g, butterfly)).cast(self._dtype)
            x, size = (
                x.reshaped(-1, size, radix, 2).op("Transpose", perm=[0, 2, 1, 3]),
                size * radix,
            )
        return x.reshaped(-1, size, 2)

    def untangled(self, x: Integers) -> tuple[Integers, Integers]:
        """Between the transforms of the real and the complex numbers: all but the ends."""
        count, middle = self._count, self._count // 2
        rising = self.divided(x.part(1, middle + 1), 2)
        falling = self.divided(_conjugate(_reversed(x.part(middle, count))), 2)
        factors = self._turns(np.arange(1, middle + 1) / (2 * count) + 1 / 4)
        odd = self._times(rising - falling, factors).cast(self._dtype).cast(self._wide)
        low, high = (
            (y.cast(np.int32) >> int(not self._is_inverse)).cast(self._dtype)
            for y in (rising + falling + odd, _conjugate(rising + falling - odd))
        )
        return low.part(0, middle - 1), _reversed(high)

    def _turns(self, turns: Array) -> Array:
        z = np.exp((2j if self._is_inverse else -2j) * np.pi * turns) * (2**self._bits - 1)
        return np.asarray(np.floor(z.real + 0.5) + 1j * np.floor(z.imag + 0.5))

    def _times(self, x: Integers, factors: Array) -> Integers:
        products = x.op("Unsqueeze", ints(-2)) * self.table(x.g, _as_matrices(factors))
        return self._rounded(products.op("ReduceSum", ints(-1), keepdims=0))

    def _rounded(self, x: Integers) -> Integers:
        return (x + (1 << self._bits - 1)) >> self._bits
