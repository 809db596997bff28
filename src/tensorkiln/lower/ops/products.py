"""Matrix products."""

from __future__ import annotations

from tensorkiln import te
from tensorkiln.graph.traits import Trait
from tensorkiln.lower.ops.axes import require_below, require_rank, require_shape
from tensorkiln.lower.ops.broadcasting import (
    broadcast_shapes,
    elementwise,
    require_broadcast,
    source,
)
from tensorkiln.lower.ops.movement import transpose
from tensorkiln.lower.ops.registry import operator
from tensorkiln.te import Expr, Tensor


@operator("MatMul", traits=Trait.PRODUCT)
def matmul(a: Tensor, b: Tensor) -> Tensor:
    require_rank(a, 1, "A", or_more=True)
    require_rank(b, 1, "B", or_more=True)
    # A vector has no rows on the left, and no columns on the right.
    rows, (depth, *columns) = a.shape[-2:-1], b.shape[-2:]
    te.require_equal(a.shape[-1], depth, "the inner sizes")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    k = te.reduce_axis(a.shape[-1])

    def element(*i: Expr) -> Expr:
        outer, inner = i[: len(batch)], i[len(batch) :]
        row, column = inner[: len(rows)], inner[len(rows) :]
        return te.sum(_read(a, outer, *row, k) * _read(b, outer, k, *column), k)

    return te.compute((*batch, *rows, *columns), element)


def _read(operand: Tensor, batch: tuple[Expr, ...], *matrix: Expr) -> Expr:
    """Only the batch axes broadcast."""
    return operand[*source(operand.shape[: -len(matrix)], batch), *matrix]


@operator("Gemm", traits=Trait.PRODUCT)
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    opset: int = 13,
) -> Tensor:
    require_rank(a, 1 if opset >= 29 else 2, "A", or_more=opset >= 29)
    require_rank(b, 2, "B")
    if transA and a.rank > 1:
        a = transpose(a, perm=(*range(a.rank - 2), a.rank - 1, a.rank - 2))
    product = matmul(a, transpose(b) if transB else b)
    if c is None or beta == 0:
        return elementwise(lambda total: _scaled(total, alpha), product)
    require_broadcast(c, product.shape, "C")
    return elementwise(lambda total, bias: _scaled(total, alpha) + _scaled(bias, beta), product, c)


@operator("GroupedMatMul")
def grouped_matmul(
    x: Tensor, weights: Tensor, groups: Tensor, bias: Tensor | None = None, *, transB: bool = False
) -> Tensor:
    require_rank(weights, 3, "the weights")
    require_rank(groups, 2, "group_indices")
    matrices = transpose(weights, perm=(0, 2, 1)) if transB else weights
    count, depth, width = matrices.shape
    require_shape(x, (groups.shape[0], depth), "the input")
    if bias is not None:
        require_shape(bias, (count, width), "the bias")
    require_below(groups, count, "group index")
    k = te.reduce_axis(depth)

    def element(row: Expr, choice: Expr, column: Expr) -> Expr:
        group = groups[row, choice]
        total = te.sum(x[row, k] * matrices[group, k, column], k)
        return total if bias is None else total + bias[group, column]

    return te.compute((*groups.shape, width), element)


def _scaled(value: Expr, factor: float) -> Expr:
    if value.dtype.is_float or factor == int(factor):
        return value * factor
    return te.cast(te.cast(value, "float64") * factor, value.dtype)
