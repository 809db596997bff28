"""A whole model as statements, with the interface that its caller sees."""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln.dtypes import DType
from tensorkiln.loops.statements import Block
from tensorkiln.te import Shape, Size, Tensor


@dataclass(frozen=True)
class Port:
    """An input or output. Each size in `shape` is a number or one of the program's `dims`."""

    name: str
    tensor: Tensor
    shape: Shape
    # The type of the elements, if `tensor` is the bytes that they are packed into.
    packed: DType | None = None

    @property
    def dtype(self) -> DType:
        return self.packed or self.tensor.dtype


@dataclass(frozen=True)
class Program:
    """Lowering fills `body` with nests over tensors; planning turns those into kernels on buffers.

    Branches and loops of the model are `If` and `For` statements around them, and a size that is
    defined during the run is a `Let`. The caller sets `input_dims`; `body` assigns `output_dims`.
    """

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    input_dims: tuple[Size, ...]
    output_dims: tuple[Size, ...]
    body: Block

    @property
    def ports(self) -> tuple[Port, ...]:
        return self.inputs + self.outputs

    @property
    def dims(self) -> tuple[Size, ...]:
        return self.input_dims + self.output_dims
