"""Reading small tensors, such as shapes and axes, at compile time."""

from __future__ import annotations

from typing import Any

from tensorkiln.errors import UnsupportedError
from tensorkiln.te.expr import Const, Expr, Load
from tensorkiln.te.tensor import Assembly, Compute, Constant, Tensor, positions
from tensorkiln.te.traverse import replace_loads

SMALL = 64


class NotConstantError(UnsupportedError):
    """An operator needs the elements of `tensor` at compile time."""

    def __init__(self, tensor: Tensor, what: str) -> None:
        super().__init__(
            f"{what} must be known at compile time. If it comes from an input, fix that "
            "with --const NAME=VALUE (consts={NAME: VALUE})."
        )
        self.tensor = tensor


def static_shape(tensor: Tensor, what: str) -> tuple[int, ...]:
    sizes = tuple(size for size in tensor.shape if isinstance(size, int))
    if len(sizes) != tensor.rank:
        raise NotConstantError(tensor, f"the shape of {what}")
    return sizes


def is_small(tensor: Tensor) -> bool:
    return isinstance(tensor.size, int) and tensor.capacity <= SMALL


def symbolic_values(tensor: Tensor) -> list[Expr] | None:
    """The elements in row-major order, if it is small and they depend on sizes alone."""
    if not is_small(tensor) or not all(isinstance(size, int) for size in tensor.shape):
        return None
    elements = []
    for position in positions(static_shape(tensor, tensor.name)):
        elements.append(_unfold(tensor[position], depth=4))
        if elements[-1].reads_memory:
            return None
    return elements


def _unfold(element: Expr, depth: int) -> Expr:
    def definition(load: Load) -> Expr | None:
        source = load.tensor
        if depth and isinstance(source, Compute | Assembly) and is_small(source):
            return _unfold(source.at(load.args), depth - 1)
        return load.rebuild(load.args)

    return replace_loads(element, definition)


def values(tensor: Tensor, what: str) -> list[Expr]:
    """The elements in row-major order: constants, symbolic sizes, or reads of the tensor."""
    known = symbolic_values(tensor)
    if known is not None:
        return known
    elements = [tensor[position] for position in positions(static_shape(tensor, what))]
    unfolded = [_unfold(element, depth=4) for element in elements]
    return [a if b.reads_memory else b for a, b in zip(elements, unfolded, strict=True)]


def constants(tensor: Tensor, what: str) -> list[Any]:
    """The elements as Python numbers."""
    if isinstance(tensor, Constant):
        return list(tensor.array.ravel().tolist())
    elements = values(tensor, what)
    numbers = [element.value for element in elements if isinstance(element, Const)]
    if len(numbers) != len(elements):
        raise NotConstantError(tensor, what)
    return numbers
