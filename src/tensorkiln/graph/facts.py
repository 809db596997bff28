"""What is known about a value before the model runs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

import onnx_ir as ir

from tensorkiln.graph.normalize import constant_array
from tensorkiln.graph.signatures import is_tiny
from tensorkiln.graph.symbolic import Dim, Shape

Content: TypeAlias = tuple[Dim | None, ...]

# The types in which models compute sizes. Sizes are taken to fit in 32 bits.
SIZE_TYPES = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)


@dataclass(frozen=True)
class Facts:
    """Each field is None where nothing is known, as it is for all that is not a tensor."""

    dtype: ir.DataType | None = None
    shape: Shape | None = None
    content: Content | None = None
    """The elements of a small integer tensor, in order."""
    tensor: ir.TensorProtocol | None = None
    """The data of a constant."""

    @staticmethod
    def of_constant(tensor: ir.TensorProtocol) -> Facts:
        content = None
        if tensor.dtype in SIZE_TYPES and is_tiny(tensor):
            content = tuple(int(element) for element in constant_array(tensor).flat)
        return Facts(tensor.dtype, tensor.shape.numpy(), content, tensor)  # type: ignore[arg-type]

    @property
    def fixed_shape(self) -> tuple[int, ...] | None:
        return fixed(self.shape)


def fixed(sizes: Content | None) -> tuple[int, ...] | None:
    """The sizes, if all of them are numbers."""
    numbers = tuple(size for size in sizes or () if isinstance(size, int))
    return numbers if sizes is not None and len(numbers) == len(sizes) else None
