"""A whole model as statements, with the interface that its caller sees."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from tensorkiln.dtypes import Array, DType
from tensorkiln.loops.statements import Block
from tensorkiln.stream import Stream
from tensorkiln.te import Shape, Size, Tensor


@dataclass(frozen=True)
class Container:
    """A sequence or an optional. Its port's tensor has a row for the elements of each item."""

    optional: bool
    sequence: bool
    max_count: int
    # The port's own shape is the largest that an item has.
    min_shape: tuple[int, ...]
    # The other members of its struct, in order.
    members: Mapping[str, Tensor]


@dataclass(frozen=True, eq=False)
class Port:
    """An input or output. Each size in `shape` is a number or one of the program's `dims`."""

    name: str
    tensor: Tensor
    shape: Shape
    # The type of the elements, if `tensor` is the bytes that they are packed into.
    packed: DType | None = None
    container: Container | None = None
    # For a state, the output that is its next value.
    source: str = ""
    # Its value before the first call, if the model gives one. A scalar stands for every element.
    first: Array | None = None
    # Whether it is a member of the caller's state struct, and not an argument of its own.
    in_struct: bool = False
    # Whether only products read it, in every entry, so that half precision may store it in 16 bits.
    is_cache: bool = False

    @property
    def dtype(self) -> DType:
        return self.packed or self.tensor.dtype


@dataclass(frozen=True)
class Program:
    """Lowering fills `body` with nests over tensors; planning turns those into kernels on buffers.

    Branches and loops of the model are `If` and `For` statements around them, and a size that is
    defined during the run is a `Let`. The caller sets `input_dims`; `body` assigns `output_dims`,
    and the next value of each of `updated_dims`, the sizes of states that a call changes.
    """

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    input_dims: tuple[Size, ...]
    output_dims: tuple[Size, ...]
    body: Block
    states: tuple[Port, ...] = ()
    updated_dims: Mapping[Size, Size] = field(default_factory=dict)
    # The scale and the zero point of quantized inputs and outputs, by name.
    quantization: Mapping[str, tuple[float, int]] = field(default_factory=dict)
    # Two buffers that may share bytes, if the second starts at least so many above the first.
    overlaps: Mapping[tuple[Tensor, Tensor], int] = field(default_factory=dict)
    # Fields of the caller's context that `body` reads and writes.
    context: tuple[Port, ...] = ()
    # The nodes of a quantized model that are not computed in integers.
    float_nodes: tuple[str, ...] = ()
    # Set if it takes its signals a block at a time.
    stream: Stream | None = None

    @property
    def ports(self) -> tuple[Port, ...]:
        return self.states + self.inputs + self.outputs

    @property
    def dims(self) -> tuple[Size, ...]:
        return self.input_dims + self.output_dims
