"""What several families of patterns need."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.graph.symbolic import Dim, Shape
from tensorkiln.rewrite.builder import Builder, Operand
from tensorkiln.rewrite.constants import FLOATS
from tensorkiln.rewrite.rule import Mismatch, require
from tensorkiln.rewrite.terms import Term, TermBuilder

# Clutter goes first, so that it hides no operator. Folding into weights comes last, since it
# would swallow the constants by which operators are recognised.
TIDY, FUSE, FOLD = -10, -20, -30
_LARGEST_CANCELLED = 256


def reshaped(op: TermBuilder, term: Term) -> Term:
    """The same elements in the same order, by any operator that does only that."""
    return op.either(
        op.Reshape(term, op.any(), attributes=op.any()),
        op.Unsqueeze(term, op.any()),
        op.Squeeze(term, op.any()),
        op.Flatten(term, axis=op.any()),
    )


def sliced(op: TermBuilder, term: Term) -> Any:
    return op.Slice(term, op.any(), op.any(), op.any(), op.any())


def shape_of(x: Operand, rank: int | None = None) -> Shape:
    if x.shape is None:
        raise Mismatch(f"the rank of {x.value.name!r} is not known")
    require(rank in (None, len(x.shape)), f"{x.value.name!r} does not have {rank} axes")
    return x.shape


def fixed_size(size: Dim, what: str) -> int:
    if not isinstance(size, int):
        raise Mismatch(f"{what} is not fixed")
    return size


def constant_of(x: Operand) -> Array:
    constant = x.constant
    if constant is None:
        raise Mismatch(f"{x.value.name!r} is not a constant")
    return constant


def number_of(x: Operand) -> float:
    """The one element of a constant."""
    require(x.is_constant and set(shape_of(x)) <= {1}, f"{x.value.name!r} is not a single number")
    return float(constant_of(x).item())


def require_float(x: Operand) -> None:
    require(x.facts.dtype in FLOATS, "the element type is not known to be floating point")


def require_single_precision(x: Operand) -> None:
    """For operators that keep a number in an attribute, or compute in float32."""
    require_float(x)
    require(x.dtype != np.float64, "the operator would lose the precision of float64")


def per_channel(x: Operand, rank: int, axis: int, channels: int) -> Array:
    """A constant that varies along at most one axis of a tensor, as a vector."""
    require(x.is_constant, f"{x.value.name!r} is not a constant")
    shape = (1,) * (rank - len(shape_of(x))) + shape_of(x)
    fits = all(size == 1 or (at, size) == (axis, channels) for at, size in enumerate(shape))
    require(fits and len(shape) == rank, f"{x.value.name!r} is not one number for each channel")
    return np.broadcast_to(constant_of(x).astype(np.float64).ravel(), (channels,))


def joined_shifts(first: Array, second: Array) -> Array:
    """Their sum, unless they cancel on purpose: (x + 2**23) - 2**23 rounds x to an integer."""
    total: Array = first + second
    cancels = np.abs(first) > _LARGEST_CANCELLED * np.maximum(np.abs(total), 1)
    require(not cancels.any(), "two large shifts cancel")
    return total


def slice_bounds(result: Operand) -> dict[int, tuple[int, int, int]]:
    """The start, the end and the step for each axis that the Slice which gives a value names."""
    starts, ends, rank = result.argument("starts"), result.argument("ends"), len(shape_of(result))
    axes = result.argument("axes") or range(len(starts))
    steps = result.argument("steps") or (1,) * len(starts)
    bounds = zip(starts, ends, steps, strict=True)
    return {axis % rank: bound for axis, bound in zip(axes, bounds, strict=True)}


def size_along(op: Builder, x: Operand, axis: int) -> Any:
    """A size as a vector of one element."""
    size = shape_of(x)[axis]
    return op.constant([size]) if isinstance(size, int) else op.Gather(op.Shape(x), [axis])
