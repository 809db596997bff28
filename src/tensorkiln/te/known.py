"""What is known at compile time: formulas of constants, and small tensors such as shapes."""

from __future__ import annotations

import functools
from typing import Any

from tensorkiln import limits
from tensorkiln.errors import UnsupportedError
from tensorkiln.te.expr import Axis, Const, Expr, Load, Reduce
from tensorkiln.te.ratios import without_floats
from tensorkiln.te.tensor import SMALL, Assembly, Compute, Constant, Tensor, positions
from tensorkiln.te.traverse import find, loads, replace_loads


class NotConstantError(UnsupportedError):
    """An operator needs the elements of `tensor` at compile time."""

    def __init__(self, tensor: Tensor, what: str) -> None:
        super().__init__(
            f"{what} must be known at compile time",
            "If it comes from an input, fix that with --const NAME=VALUE (consts={NAME: VALUE}).",
        )
        self.tensor = tensor


def static_shape(tensor: Tensor, what: str) -> tuple[int, ...]:
    sizes = tuple(size for size in tensor.shape if isinstance(size, int))
    if len(sizes) != tensor.rank:
        raise NotConstantError(tensor, f"the shape of {what}")
    return sizes


def is_known(expr: Expr) -> bool:
    """Whether the compiler can work out its value at every position."""
    constant = all(isinstance(load.tensor, Constant) for load in loads(expr))
    return constant and all(isinstance(x, Axis) for x in expr.free) and not find(Reduce, expr)


def is_small(tensor: Tensor) -> bool:
    return isinstance(tensor.size, int) and tensor.capacity <= SMALL


def symbolic_values(tensor: Tensor) -> list[Expr] | None:
    """The elements in row-major order, if it is small and they depend on sizes alone."""
    if not is_small(tensor) or not all(isinstance(size, int) for size in tensor.shape):
        return None
    elements = []
    for position in positions(static_shape(tensor, tensor.name)):
        elements.append(unfolded(tensor[position]))
        if elements[-1].reads_memory:
            return None
    return elements


def unfolded(element: Expr, depth: int = 4) -> Expr:
    """The element with the formulas of small tensors written out, `depth` tensors deep."""

    @functools.cache
    def definition(load: Load, depth: int) -> Expr:
        source = load.tensor
        if depth and isinstance(source, Compute | Assembly) and is_small(source):
            formula = source.at(load.args)
            if not find(Reduce, formula):
                return replace_loads(formula, lambda inner: definition(inner, depth - 1))
        return load.rebuild(load.args)

    return without_floats(replace_loads(element, lambda load: definition(load, depth)))


def values(tensor: Tensor, what: str) -> list[Expr]:
    """The elements in row-major order: constants, symbolic sizes, or reads of the tensor."""
    known = symbolic_values(tensor)
    if known is not None:
        return known
    shape = static_shape(tensor, what)
    limits.LIST.check(tensor.capacity, f"{what} has")
    elements = [tensor[position] for position in positions(shape)]
    pairs = zip(elements, map(unfolded, elements), strict=True)
    return [read if formula.reads_memory else formula for read, formula in pairs]


def constants(tensor: Tensor, what: str) -> list[Any]:
    """The elements as Python numbers."""
    if isinstance(tensor, Constant):
        return list(tensor.array.ravel().tolist())
    elements = values(tensor, what)
    numbers = [element.value for element in elements if isinstance(element, Const)]
    if len(numbers) != len(elements):
        raise NotConstantError(tensor, what)
    return numbers
