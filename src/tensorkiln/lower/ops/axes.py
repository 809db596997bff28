"""Axis numbers, and index tuples with some positions exchanged."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeVar

from tensorkiln import te
from tensorkiln.te import Tensor

Item = TypeVar("Item")


def resolve(axis: int, rank: int) -> int:
    """An axis counted from the front."""
    te.require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def resolve_all(axes: Tensor | Iterable[int], rank: int) -> list[int]:
    numbers = te.constants(axes, "the axes") if isinstance(axes, Tensor) else axes
    resolved = [resolve(axis, rank) for axis in numbers]
    te.require(len(set(resolved)) == len(resolved), f"the axes {resolved} repeat")
    return resolved


def put(items: Sequence[Item], axis: int, *new: Item) -> tuple[Item, ...]:
    """`items` with the one at `axis` replaced by any number of others."""
    return (*items[:axis], *new, *items[axis + 1 :])


def put_all(items: Sequence[Item], axes: Sequence[int], new: Iterable[Item]) -> tuple[Item, ...]:
    replacements = dict(zip(axes, new, strict=True))
    return tuple(replacements.get(axis, item) for axis, item in enumerate(items))


def require_rank(tensor: Tensor, rank: int, what: str, *, or_more: bool = False) -> None:
    fits = tensor.rank >= rank if or_more else tensor.rank == rank
    wanted = f"{rank} or more" if or_more else rank
    te.require(fits, f"{what} must have rank {wanted}, and has shape {list(tensor.shape)}")


def require_shape(tensor: Tensor, shape: Sequence[te.Dim], what: str) -> None:
    message = f"{what} must have shape {list(shape)}, and has {list(tensor.shape)}"
    te.require(tensor.rank == len(shape), message)
    for size, wanted in zip(tensor.shape, shape, strict=True):
        te.require(te.equal(size, wanted), message)


def require_below(numbers: Tensor, limit: te.Dim, what: str) -> None:
    """For indices that cannot count from the end."""
    message = f"every {what} must be at least 0 and below {limit}"
    te.require_all(numbers.shape, lambda *i: (numbers[i] >= 0) & (numbers[i] < limit), message)


def scalar(tensor: Tensor, what: str) -> te.Expr:
    """The one element of a tensor of any rank."""
    te.require(te.equal(tensor.size, 1), f"{what} must have one element, not {tensor.size}")
    return tensor[(0,) * tensor.rank]


def require_choice(value: str, choices: Iterable[str], name: str) -> None:
    known = list(choices)
    te.require(value in known, f"{name} must be one of {', '.join(known)}, not {value!r}")


def single_axis(axis: Tensor, rank: int) -> int:
    """The axis that an input names."""
    chosen = resolve_all(axis, rank)
    te.require(len(chosen) == 1, "the axis must be one number")
    return chosen[0]


def number(tensor: Tensor, what: str) -> te.Expr:
    """Like `scalar`, but as a constant or in terms of sizes wherever it can be."""
    elements = te.values(tensor, what)
    te.require(len(elements) == 1, f"{what} must have one element, not {len(elements)}")
    return elements[0]
