"""Searching for the scales under which few bits lose least."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensorkiln.dtypes import Array, DType
from tensorkiln.tools.quantize.encoding import SMALLEST_SCALE, Encoding, pieces

# The fractions of the weights' range that are tried. A block has too few weights to clip many.
_FRACTIONS = np.linspace(1, 0.5, 11)
_BLOCK_FRACTIONS = np.linspace(1.12, 0.84, 8)


@dataclass(frozen=True)
class Grid:
    """An `Encoding` whose scales and zero points are still to be chosen."""

    dtype: DType
    symmetric: bool
    axis: int | None
    block_size: int
    # Whether a scale may be negative, which gives the largest weight the side with one more code.
    signed: bool = False

    def fitted(self, weights: Array, importance: Array | None) -> Encoding:
        """The encoding with the least sum of importance times squared error."""
        members = self._grouped(weights)
        shape, members = members.shape[1:], members.reshape(len(members), -1)
        if importance is not None:
            importance = self._grouped(importance).reshape(members.shape)
        found = [
            self._search(members[:, part], None if importance is None else importance[:, part])
            for part in pieces(members.shape[1], len(members))
        ]
        scale, zero = (np.concatenate(each).reshape(shape) for each in zip(*found, strict=True))
        return Encoding(self.dtype, scale, zero, self.axis, self.block_size)

    def _grouped(self, array: Array) -> Array:
        """[the elements that share a scale, *the shape of the scales]"""
        if self.axis is None:
            return array.ravel()
        if not self.block_size:
            return np.moveaxis(array, self.axis, -1).reshape(-1, array.shape[self.axis])
        if lacking := -array.shape[self.axis] % self.block_size:
            array = np.pad(array, [(0, lacking * (n == self.axis)) for n in range(array.ndim)])
        split = (*array.shape[: self.axis], -1, self.block_size, *array.shape[self.axis + 1 :])
        return np.moveaxis(array.reshape(split), self.axis + 1, 0)

    def _search(self, weights: Array, importance: Array | None) -> tuple[Array, Array]:
        """A scale and a zero point for each column.

        For the steps q that a trial gives the weights w, the best scale is (w . q) / (q . q), and
        it lowers the error by (w . q)^2 / (q . q).
        """
        low, high = weights.min(0), weights.max(0)
        sign = np.where((high > -low) & self.signed & self.symmetric, np.float32(-1), np.float32(1))
        low, high = np.minimum(low * sign, high * sign), np.maximum(low * sign, high * sign)
        weights = weights * sign
        whole = Encoding.of_range(low, high, self.dtype, self.symmetric, self.axis, self.block_size)
        zero = whole.zero_point.astype(np.float32)
        ends = self.dtype.lowest - zero, self.dtype.highest - zero
        # In units of the widest grid, no square overflows.
        weights /= whole.scale
        best, gain = np.ones_like(zero), np.zeros_like(zero)
        for fraction in (_BLOCK_FRACTIONS if self.block_size else _FRACTIONS).tolist():
            steps = np.rint(weights * (1 / fraction))
            np.minimum(np.maximum(steps, ends[0], out=steps), ends[1], out=steps)
            weighted = steps if importance is None else steps * importance
            cross, square = (np.einsum("ij,ij->j", weighted, each) for each in (weights, steps))
            scale = cross / np.where(square > 0, square, 1)
            best = np.where(scale * cross > gain, scale, best)
            gain = np.maximum(scale * cross, gain)
        return np.maximum(best * whole.scale, SMALLEST_SCALE) * sign, whole.zero_point
