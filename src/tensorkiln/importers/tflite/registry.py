"""The table of translations.

A translation takes the graph, the operator's input tensors and, as keywords, the options that it
cares for. It returns its results.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from onnx_ir import Value

Function: TypeAlias = Callable[..., Value | Sequence[Value]]
Decorated = TypeVar("Decorated", bound=Function)


class Channels(enum.Enum):
    """Where the channels are in the images that a translation takes and gives."""

    LAST = enum.auto()
    FIRST = enum.auto()
    # Wherever its inputs have them, so that no transposition comes between convolutions.
    EITHER = enum.auto()


class Numbers(enum.Enum):
    """What a translation takes and gives for a quantized tensor."""

    REAL = enum.auto()
    STORED = enum.auto()
    # It only moves elements: the stored ones if all tensors are quantized alike.
    MOVED = enum.auto()


@dataclass(frozen=True)
class Translation:
    function: Function
    channels: Channels
    numbers: Numbers


TRANSLATIONS: dict[str, Translation] = {}


def translates(
    *kinds: str, channels: Channels = Channels.LAST, numbers: Numbers = Numbers.REAL
) -> Callable[[Decorated], Decorated]:
    def register(function: Decorated) -> Decorated:
        TRANSLATIONS.update(dict.fromkeys(kinds, Translation(function, channels, numbers)))
        return function

    return register
