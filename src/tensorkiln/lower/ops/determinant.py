"""The determinant, by elimination with partial pivoting."""

from __future__ import annotations

from tensorkiln import te
from tensorkiln.loops import Procedure
from tensorkiln.lower.ops.axes import require_rank
from tensorkiln.lower.ops.registry import operator
from tensorkiln.te import Tensor


@operator("Det")
def det(x: Tensor) -> Tensor:
    require_rank(x, 2, "the input", or_more=True)
    *batch, order, width = x.shape
    te.require_equal(order, width, "the numbers of rows and of columns")
    code = Procedure()
    y, a = code.tensor(batch, x.dtype), code.tensor((order, order), x.dtype, "matrix")
    with code.grid(batch) as n:
        with code.grid(a.shape) as i:
            code.store(a[i], x[*n, *i])
        product = code.variable("product", 1, x.dtype)
        with code.loop(order, "k") as k:
            below = order - 1 - k
            pivot = code.variable("pivot", k)
            with code.loop(below) as j, code.if_(abs(a[k + 1 + j, k]) > abs(a[pivot, k])):
                code.assign(pivot, k + 1 + j)
            with code.loop(order) as column:
                held = code.let("held", a[k, column])
                code.store(a[k, column], a[pivot, column])
                code.store(a[pivot, column], held)
            code.assign(product, product * te.where(te.equal(pivot, k), a[k, k], -a[k, k]))
            with code.if_(~te.equal(a[k, k], 0)), code.loop(below) as j:
                row = k + 1 + j
                factor = code.let("factor", a[row, k] / a[k, k])
                with code.loop(below) as step:
                    column = k + 1 + step
                    code.store(a[row, column], a[row, column] - factor * a[k, column])
        code.store(y[n], product)
    return y
