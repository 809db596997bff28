"""Comparing the numbers in a pattern with the constants in a graph."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from tensorkiln.dtypes import type_info
from tensorkiln.graph import constant_array
from tensorkiln.graph.folding import LARGE

FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE)


def uniform(tensor: ir.TensorProtocol | None) -> Any:
    """The number that every element of a small tensor equals, or None."""
    if tensor is None or not 0 < tensor.size <= LARGE or tensor.dtype == ir.DataType.STRING:
        return None
    array = constant_array(tensor)
    first = array.flat[0]
    return first.item() if array.size == 1 or (array == first).all() else None


def is_close(stored: float, wanted: float, dtype: ir.DataType) -> bool:
    """Whether `stored` is what a tensor of this type would hold for `wanted`.

    A number that the type holds exactly has to be exact. Any other may be rounded either way.
    """
    if stored == wanted:
        return True
    if dtype not in FLOATS:
        return False
    with np.errstate(over="ignore"):
        rounded = float(np.array(wanted, np.float64).astype(dtype.numpy()))
    # Python's own floats are rounded already, unless they are as short as 0.5 or 3.
    if rounded == wanted and float(np.float32(wanted)) == wanted:
        return False
    step = float(type_info(dtype.numpy()).eps) * abs(wanted)
    return abs(stored - wanted) <= step or (stored == rounded and 0 < abs(rounded) < np.inf)


def holds(tensor: ir.TensorProtocol | None, wanted: Any) -> bool:
    """A number matches a tensor that is filled with it; a list, one of the same shape."""
    if tensor is None:
        return False
    if np.ndim(wanted) == 0:
        stored = uniform(tensor)
        return stored is not None and is_close(stored, wanted, tensor.dtype)
    if tensor.shape.numpy() != np.shape(wanted):
        return False
    pairs = zip(constant_array(tensor).ravel().tolist(), np.ravel(wanted).tolist(), strict=True)
    return all(is_close(stored, element, tensor.dtype) for stored, element in pairs)
