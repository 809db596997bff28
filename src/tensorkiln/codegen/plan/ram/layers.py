"""The units that are ordered and chained: a nest with the borders of its result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from tensorkiln.loops.buffers import Buffer, Persistent
from tensorkiln.loops.statements import Block, Nest, Statement, tensors_read, tensors_written
from tensorkiln.te import Tensor


@dataclass(frozen=True, eq=False)
class Layer:
    """Any other statement is a layer too, which stays where and as it is."""

    main: Statement
    borders: tuple[Nest, ...] = ()

    @property
    def block(self) -> Block:
        return (self.main, *self.borders)

    @cached_property
    def reads(self) -> list[Tensor]:
        return tensors_read([self.main])

    @cached_property
    def writes(self) -> list[Tensor]:
        return tensors_written([self.main])

    @cached_property
    def buffers(self) -> list[Buffer]:
        """The buffers that are in the arena."""
        used = dict.fromkeys(self.reads + self.writes)
        return [x for x in used if isinstance(x, Buffer) and type(x) in (Buffer, Persistent)]


def is_written_once(tensor: Tensor) -> bool:
    """Whether each element has one writer, so that writers need not keep their order."""
    return type(tensor) is Buffer


def layers_of(block: Block) -> list[Layer]:
    layers: list[Layer] = []
    for statement in block:
        owner = _owner(statement, layers)
        if owner is None:
            layers.append(Layer(statement))
        else:
            assert isinstance(statement, Nest)
            layers[owner] = Layer(layers[owner].main, (*layers[owner].borders, statement))
    return layers


def _owner(border: Statement, layers: Sequence[Layer]) -> int | None:
    """If the statement fills part of a buffer with a constant: the last layer that wrote there."""
    if not isinstance(border, Nest) or border.value.reads_memory:
        return None
    for number in reversed(range(len(layers) if is_written_once(border.target.tensor) else 0)):
        # A statement in between may define a size that the border needs.
        if not isinstance(layers[number].main, Nest):
            break
        if border.target.tensor in layers[number].writes:
            return number
    return None


def lifetimes(layers: Sequence[Layer]) -> dict[Buffer, range]:
    """The layers from each buffer's first to its last."""
    spans: dict[Buffer, range] = {}
    for number, layer in enumerate(layers):
        for buffer in layer.buffers:
            spans[buffer] = range(spans[buffer].start if buffer in spans else number, number + 1)
    return spans
