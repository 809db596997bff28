"""How real numbers map to integers: real = (code - zero_point) * scale."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType

INTEGER_TYPES = {
    each.name: each
    for each in (
        *(dtypes.INT4, dtypes.INT8, dtypes.INT16, dtypes.INT32),
        *(dtypes.UINT4, dtypes.UINT8, dtypes.UINT16),
    )
}

# The product of two scales, which a bias has, must still be a normal float32.
SMALLEST_SCALE = 2.0**-60
# The least float16. A kernel's rounding errors grow with a block's scale, even if it holds zeros.
EMPTY_BLOCK_SCALE = 2.0**-24
# Work on a large array goes by pieces of about this many elements, which stay in cache.
_PIECE = 1 << 16


@dataclass(frozen=True, eq=False)
class Encoding:
    """The operands of QuantizeLinear, in its shapes.

    `scale` (float32) and `zero_point` (int64) are scalars, or vectors along `axis`. With a
    `block_size` they have the tensor's shape, but for one entry to each block along `axis`.
    """

    dtype: DType
    scale: Array
    zero_point: Array
    axis: int | None = None
    block_size: int = 0

    @staticmethod
    def of_range(
        low: ArrayLike,
        high: ArrayLike,
        dtype: DType,
        symmetric: bool = False,
        axis: int | None = None,
        block_size: int = 0,
    ) -> Encoding:
        """The finest grid that covers the range and holds 0 exactly, as padding needs."""
        low, high = np.minimum(low, 0, dtype=np.float64), np.maximum(high, 0, dtype=np.float64)
        lowest, highest, middle = int(dtype.lowest), int(dtype.highest), middle_code(dtype)
        if symmetric:
            # The lowest code has no opposite. Only types with few codes cannot spare it.
            below = middle - lowest if dtype.bits < 8 else highest - middle
            step = np.maximum(-low / below, high / (highest - middle))
        else:
            step = (high - low) / (highest - lowest)
        empty = EMPTY_BLOCK_SCALE if block_size else 1
        scale = np.where(step > 0, np.maximum(step, SMALLEST_SCALE), empty).astype(np.float32)
        zero = np.full(scale.shape, middle) if symmetric else lowest - np.rint(low / scale)
        zero_point = np.asarray(np.clip(zero, lowest, highest), np.int64)
        return Encoding(dtype, scale, zero_point, axis, block_size)

    @staticmethod
    def of_values(
        values: Array,
        dtype: DType,
        symmetric: bool = True,
        axis: int | None = None,
        block_size: int = 0,
    ) -> Encoding:
        """The grid that covers all of a constant."""
        low, high = (reduced(how, values, axis, block_size) for how in (np.minimum, np.maximum))
        return Encoding.of_range(low, high, dtype, symmetric, axis, block_size)

    @staticmethod
    def of_bias(input_scale: Array, weight_scale: Array) -> Encoding:
        """The grid of a layer's accumulator."""
        scale = np.asarray(input_scale * weight_scale, np.float32)
        axis = 0 if scale.ndim else None
        return Encoding(dtypes.INT32, scale, np.zeros(scale.shape, np.int64), axis)

    @property
    def is_symmetric(self) -> bool:
        return bool((self.zero_point == middle_code(self.dtype)).all())

    @property
    def limits(self) -> tuple[Array, Array]:
        """The least and the greatest real value, in the shape of the scale."""
        scale = self.scale.astype(np.float64)
        return (
            (self.dtype.lowest - self.zero_point) * scale,
            (self.dtype.highest - self.zero_point) * scale,
        )

    def transposed(self) -> Encoding:
        """The same grid, for the transpose of a matrix."""
        axis = None if self.axis is None else 1 - self.axis
        return Encoding(self.dtype, self.scale.T, self.zero_point.T, axis, self.block_size)

    def spread(self, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """The scale and the zero point, shaped to broadcast over a tensor."""
        if self.axis is None:
            return self.scale, self.zero_point
        if self.block_size:
            blocks = np.arange(shape[self.axis]) // self.block_size
            zero = self.zero_point.take(blocks, self.axis) if self.zero_point.any() else 0
            return self.scale.take(blocks, self.axis), np.asarray(zero)
        along = [-1 if axis == self.axis else 1 for axis in range(len(shape))]
        return self.scale.reshape(along), self.zero_point.reshape(along)

    def quantize(self, values: Array) -> Array:
        """The codes. Halves round to even, before the zero point is added."""
        return self.codes(values).astype(np.int32).astype(self.dtype.numpy)

    def simulate(self, values: Array) -> Array:
        """What is left of the values after quantizing and dequantizing."""
        scale, zero = self.spread(values.shape)
        return np.asarray((self.codes(values) - zero.astype(np.float32)) * scale, np.float32)

    def codes(self, values: Array) -> Array:
        """The codes, as floats."""
        scale, zero = self.spread(values.shape)
        exact = np.float64 if self.dtype.bits > 16 else np.float32
        with np.errstate(over="ignore"):
            steps = np.rint(values.astype(exact, copy=False) / scale) + zero.astype(exact)
        return np.asarray(np.clip(steps, self.dtype.lowest, self.dtype.highest))


def middle_code(dtype: DType) -> int:
    """The zero point of a symmetric grid."""
    return (int(dtype.lowest) + int(dtype.highest) + 1) // 2


def reduced(how: np.ufunc, values: Array, axis: int | None, block_size: int = 0) -> Any:
    """One result for each set of elements that share a scale."""
    if block_size and axis is not None:
        return how.reduceat(values, np.arange(0, values.shape[axis], block_size), axis)
    return how.reduce(values, tuple(other for other in range(values.ndim) if other != axis))


def pieces(count: int, size: int) -> list[slice]:
    """Runs that cover `count` things of `size` elements each."""
    step = max(_PIECE // size, 1)
    return [slice(start, start + step) for start in range(0, count, step)]
