"""Convolutions of any rank."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import te
from tensorkiln.graph.traits import Trait
from tensorkiln.lower.ops.axes import require_rank, require_shape
from tensorkiln.lower.ops.registry import operator
from tensorkiln.lower.ops.windows import Window
from tensorkiln.te import Expr, Tensor


@operator("Conv", traits=Trait.PRODUCT)
def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    kernel = kernel_of(w, kernel_shape, group)
    window = Window(x, kernel, strides=strides, dilations=dilations, pads=pads, auto_pad=auto_pad)
    filters, depth = w.shape[:2]
    te.require_equal(x.shape[1], depth * group, "the channels of the input and of the weights")
    window.slides = [slide.trimmed() for slide in window.slides]
    source, taps = window.pad(x, 0), [slide.tap + slide.skipped for slide in window.slides]
    c = te.reduce_axis(depth, "c")

    def element(n: Expr, m: Expr, *position: Expr) -> Expr:
        channel = m // te.maximum(filters // group, 1) * depth + c
        term = source[n, channel, *window.source(position)] * w[m, c, *taps]
        return te.sum(term, [c, *window.taps])

    return with_bias(te.compute((x.shape[0], filters, *window.shape), element), bias)


def kernel_of(w: Tensor, declared: Sequence[int] | None, group: int) -> te.Shape:
    require_rank(w, 3, "the weights", or_more=True)
    te.require(group > 0, "group must be positive")
    te.require(te.equal(w.shape[0] % group, 0), f"group {group} must divide {w.shape[0]}")
    if declared:
        require_shape(w, (*w.shape[:2], *declared), "by kernel_shape, the weights")
    return w.shape[2:]


def with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return y
    require_rank(bias, 1, "the bias")
    te.require_equal(bias.shape[0], y.shape[1], "the sizes of the bias and of the channels")
    return te.compute(y.shape, lambda *i: y[i] + bias[i[1]])
