"""The table of translations.

A translation takes the graph, the operator's input tensors and, as keywords, the options that it
cares for. It returns its results.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from onnx_ir import Value

from tensorkiln.importers.tflite.file import Operator
from tensorkiln.importers.tflite.integers import Integers

Result: TypeAlias = Value | Integers
Function: TypeAlias = Callable[..., Result | Sequence[Result]]
Decorated = TypeVar("Decorated", bound=Function)
AnyFunction = TypeVar("AnyFunction", bound=Callable[..., Any])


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


@dataclass(frozen=True)
class Kernel:
    """A translation into TensorFlow Lite Micro's integer arithmetic, from codes to codes."""

    function: Callable[..., Result | None]
    takes: Callable[[Operator], bool]


KERNELS: dict[str, Kernel] = {}


def kernel(
    *kinds: str,
    types: Collection[str] | None = ("INT8", "INT16"),
    others: Collection[str] = (),
    result: Collection[str] = (),
    operands: int | None = None,
) -> Callable[[AnyFunction], AnyFunction]:
    """The first input is quantized to one of `types`. With None the function decides alone.

    Its further `operands` and its result have the same type, or one of `others` and of `result`.
    """

    def takes(operator: Operator) -> bool:
        if types is None:
            return True
        (x, *rest), (y, *_) = operator.inputs[:operands], operator.outputs
        if x is None or x.kind not in types or not x.is_per_tensor:
            return False
        fit = (each and each.kind in (x.kind, *others) and each.is_per_tensor for each in rest)
        return all(fit) and y.kind in (result or [x.kind]) and (y.is_per_tensor or y.kind == "BOOL")

    def register(function: AnyFunction) -> AnyFunction:
        KERNELS.update(dict.fromkeys(kinds, Kernel(function, takes)))
        return function

    return register
