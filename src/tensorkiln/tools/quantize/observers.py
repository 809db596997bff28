"""Choosing a tensor's range from a stream of its values, in fixed memory."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tensorkiln.dtypes import Array, DType
from tensorkiln.tools.quantize.encoding import SMALLEST_SCALE, Encoding

METHODS = ("minmax", "percentile", "entropy", "mse")

_BINS = 1 << 13
# The fractions of the observed range that the search tries.
_FRACTIONS = np.geomspace(1, 1 / 32, 81)


class RangeObserver:
    """Sees a tensor's values, batch by batch, and then gives its range by one of `METHODS`.

    The histogram spans a power of two on each side of 0, and widens by joining whole bins. So the
    order and the sizes of the batches do not matter. Zeros are left out: every grid holds them.
    """

    def __init__(self, method: str = "mse", percentile: float = 99.99) -> None:
        if method not in METHODS:
            raise ValueError(f"the method is one of {', '.join(METHODS)}, not {method!r}")
        self.method, self.percentile = method, percentile
        self.low = self.high = 0.0
        self.seen = 0
        self._reach = SMALLEST_SCALE
        self._counts = np.zeros(0 if method == "minmax" else _BINS, np.int64)

    def update(self, values: Array) -> None:
        """Raises ValueError for NaN or an infinity."""
        low, high = float(values.min(initial=0)), float(values.max(initial=0))
        if not math.isfinite(high - low):
            raise ValueError("NaN" if math.isnan(high - low) else "an infinity")
        self.low, self.high = min(self.low, low), max(self.high, high)
        self.seen += values.size
        if self.method == "minmax":
            return
        self._widen(max(-low, high))
        flat = values.ravel()
        bins = np.floor(flat * np.float32(_BINS / 2 / self._reach)).astype(np.intp) + _BINS // 2
        self._counts += np.bincount(bins, minlength=_BINS)
        self._counts[_BINS // 2] -= flat.size - np.count_nonzero(flat)

    def range(self, dtype: DType, symmetric: bool = False) -> tuple[float, float]:
        if self.method == "minmax" or not self._counts.any():
            return self.low, self.high
        if self.method == "percentile":
            return self._central_range()
        if dtype.bits > 8:
            # Steps this fine cost less than any clipping, and the histogram cannot resolve them.
            return self.low, self.high
        cost = _squared_error if self.method == "mse" else _divergence
        histogram = self._histogram()
        return self._search(
            lambda low, high: cost(Encoding.of_range(low, high, dtype, symmetric), *histogram),
            symmetric,
        )

    def encoding(self, dtype: DType, symmetric: bool = False) -> Encoding:
        return Encoding.of_range(*self.range(dtype, symmetric), dtype, symmetric)

    def _widen(self, magnitude: float) -> None:
        while magnitude >= self._reach:
            self._counts = np.pad(self._counts.reshape(-1, 2).sum(1), _BINS // 4)
            self._reach *= 2

    @property
    def _width(self) -> float:
        return 2 * self._reach / _BINS

    def _histogram(self) -> tuple[Array, Array]:
        """The centres and the counts of the bins, from the first in use to the last."""
        used = np.flatnonzero(self._counts)
        bins = np.arange(used[0], used[-1] + 1)
        return (bins + 0.5) * self._width - self._reach, self._counts[bins].astype(np.float64)

    def _central_range(self) -> tuple[float, float]:
        centres, counts = self._histogram()
        kept = counts.sum() * self.percentile / 100
        top = centres[np.searchsorted(counts.cumsum(), kept)] + self._width / 2
        bottom = centres[::-1][np.searchsorted(counts[::-1].cumsum(), kept)] - self._width / 2
        return float(np.clip(bottom, self.low, 0)), float(np.clip(top, 0, self.high))

    def _search(
        self, cost: Callable[[float, float], float], symmetric: bool
    ) -> tuple[float, float]:
        """Move both ends together, and then each on its own."""
        peak = max(-self.low, self.high)
        both = [(max(self.low, -peak * part), min(self.high, peak * part)) for part in _FRACTIONS]
        low, high = min(both, key=lambda ends: cost(*ends))
        if not symmetric and self.low < 0 < self.high:
            low = min([low, *self.low * _FRACTIONS], key=lambda end: cost(end, high))
            high = min([high, *self.high * _FRACTIONS], key=lambda end: cost(low, end))
        return float(low), float(high)


def _squared_error(encoding: Encoding, centres: Array, counts: Array) -> float:
    clipping = (centres - np.clip(centres, *encoding.limits)) ** 2
    # Rounding errors are uniform within a step, but none is larger than the value itself.
    rounding = np.minimum(float(encoding.scale) ** 2 / 12, centres**2)
    return float(counts @ (clipping + rounding))


def _divergence(encoding: Encoding, centres: Array, counts: Array) -> float:
    """The Kullback-Leibler divergence between the clipped histogram and its quantized form."""
    low, high = encoding.limits
    inside = np.flatnonzero((centres >= low) & (centres <= high) & (counts > 0))
    if not inside.size:
        return math.inf
    kept = _without_spikes(counts)[inside]
    clipped = kept.copy()
    clipped[0] += counts[: inside[0]].sum()
    clipped[-1] += counts[inside[-1] + 1 :].sum()
    codes = np.rint((centres[inside] - low) / encoding.scale).astype(np.intp)
    coarse = np.bincount(codes, kept)[codes] / np.bincount(codes)[codes]
    # Both are shares of all the values, so that what is clipped counts as lost.
    return float(clipped @ np.log(clipped / coarse) / clipped.sum())


def _without_spikes(counts: Array) -> Array:
    """Cap isolated peaks, such as a flat background's, which would make the range too narrow."""
    around = np.pad(counts, 1, mode="edge")
    return np.asarray(np.minimum(counts, 2 * np.minimum(around[:-2], around[2:]) + 1))
