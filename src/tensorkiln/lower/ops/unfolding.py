"""Operators that put the results of a sliding window back into an image."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import te
from tensorkiln.loops import Procedure
from tensorkiln.lower.ops.axes import require_rank, require_shape
from tensorkiln.lower.ops.indexing import require_between
from tensorkiln.lower.ops.registry import operator
from tensorkiln.lower.ops.scatter import scattered
from tensorkiln.lower.ops.shapes import reshaped, sizes_in
from tensorkiln.lower.ops.windows import Window, per_axis
from tensorkiln.te import Expr, Tensor


@operator("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    rank = len(kernel_shape)
    require_rank(x, rank + 2, "the input")
    require_shape(indices, x.shape, "the indices")
    strides, pads = per_axis(strides, rank, 1, "strides"), per_axis(pads, 2 * rank, 0, "pads")
    if output_shape is None:
        lengths = (
            te.size((size - 1) * strides[axis] + kernel_shape[axis] - sum(pads[axis::rank]))
            for axis, size in enumerate(x.shape[2:])
        )
        shape = (*x.shape[:2], *lengths)
    else:
        require_shape(output_shape, [x.rank], "the output shape")
        shape = sizes_in(output_shape, "the output shape")
    count = te.product(shape)
    require_between(indices, 0, count - 1, "every index")
    return reshaped(scattered(te.full([count], 0, x.dtype), x, lambda i: [indices[i]]), shape)


@operator("Col2Im")
def col_to_im(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    require_rank(x, 3, "the input")
    batch, rows, columns = x.shape
    block = [te.size(value, te.upper(rows)) for value in te.values(block_shape, "the block")]
    area = te.maximum(te.product(block), 1)
    te.require(te.equal(rows % area, 0), f"the block's size must divide {rows}")
    image = te.full((batch, rows // area, *sizes_in(image_shape, "the image")), 0, x.dtype)
    window = Window(image, block, strides=strides, dilations=dilations, pads=pads)
    te.require_equal(te.product(window.shape), columns, "the numbers of windows and of columns")

    code, whole = Procedure(), window.pad(image, 0).shape
    plane, y = code.tensor(whole[2:], x.dtype, "plane"), code.tensor(image.shape, x.dtype)
    corner = [slide.before for slide in window.slides]

    def at(position: Sequence[Expr]) -> Expr:
        return plane[[i + before for i, before in zip(position, corner, strict=True)]]

    with code.grid(y.shape[:2]) as (n, c):
        code.fill(plane, te.full(plane.shape, 0, x.dtype))
        with code.nested(window.taps):
            row = c * area + te.ravel(window.taps, block)
            code.update(
                window.shape,
                lambda i: plane[window.source(i)],
                lambda i: plane[window.source(i)] + x[n, row, te.ravel(i, window.shape)],
            )
        code.update(y.shape[2:], lambda i: y[n, c, *i], at)
    return y
