"""NumPy's broadcasting, over sizes that may be symbolic."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

from tensorkiln import te
from tensorkiln.te import Dim, Expr, Operand, Shape, Tensor
from tensorkiln.te.expr import is_op


def broadcast_shapes(*shapes: Sequence[Dim]) -> Shape:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    what = " and ".join(str(list(shape)) for shape in shapes)
    join = functools.partial(_join, what=what)
    return tuple(functools.reduce(join, column) for column in columns)[::-1]


def _join(a: Dim, b: Dim, what: str) -> Dim:
    for joined, other in ((a, b), (b, a)):
        if _parts(other) <= _parts(joined):
            return joined
    fits = te.equal(a, b) | te.equal(a, 1) | te.equal(b, 1)
    te.require(fits, f"the shapes {what} must broadcast together")
    if isinstance(b, int) and b != 1:
        return b
    return a if b == 1 else te.as_dim(te.where(te.equal(a, 1), b, a))


def _parts(size: Dim) -> set[Dim]:
    """The sizes that were joined to give this one."""
    if isinstance(size, Expr) and is_op(size, "where"):
        condition, b, a = size.args
        if condition is te.equal(a, 1):
            return _parts(a) | _parts(b)
    return {size}


def source(shape: Sequence[Dim], position: Sequence[Expr]) -> list[Expr]:
    """The place in `shape` that broadcasting copies to `position`."""
    trailing = position[len(position) - len(shape) :]
    return [
        i if isinstance(size, int) and size != 1 else te.minimum(i, size - 1)
        for i, size in zip(trailing, shape, strict=True)
    ]


def read(tensor: Tensor, position: Sequence[Expr]) -> Expr:
    return tensor[source(tensor.shape, position)]


def require_broadcast(tensor: Tensor, shape: Sequence[Dim], what: str) -> None:
    """Require that the tensor broadcasts to `shape` without making it larger."""
    message = f"{what} of shape {list(tensor.shape)} must broadcast to {list(shape)}"
    te.require(tensor.rank <= len(shape), message)
    for size, wanted in zip(reversed(tensor.shape), reversed(shape), strict=False):
        te.require(te.equal(size, wanted) | te.equal(size, 1), message)


def elementwise(function: Callable[..., Operand], *tensors: Tensor) -> Tensor:
    shape = broadcast_shapes(*(tensor.shape for tensor in tensors))
    return te.compute(shape, lambda *i: function(*(read(tensor, i) for tensor in tensors)))


def plus(x: Tensor, *terms: Tensor | None) -> Tensor:
    for term in terms:
        if term is not None:
            require_broadcast(term, x.shape, "a bias or a residual")
            x = elementwise(Expr.__add__, x, term)
    return x
