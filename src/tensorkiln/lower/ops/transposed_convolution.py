"""Transposed convolution of any rank, as ordinary contractions.

Input i reaches place i * stride + k * dilation of the full output through tap k. Taps that are a
`period` apart reach the same places, and form a phase. Each phase is an ordinary convolution with
its own taps, so no inserted zero is ever multiplied. Phases with equally many taps read the same
inputs, and so are further output channels of one contraction.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln import te
from tensorkiln.graph.traits import Trait
from tensorkiln.lower.ops.axes import require_choice, require_rank, require_shape
from tensorkiln.lower.ops.convolution import kernel_of
from tensorkiln.lower.ops.padding import padded
from tensorkiln.lower.ops.registry import operator
from tensorkiln.lower.ops.windows import AUTO_PADS, per_axis
from tensorkiln.te import Dim, Expr, Tensor
from tensorkiln.te.known import NotConstantError
from tensorkiln.te.tensor import Assembly


@dataclass(frozen=True)
class _Phases:
    """`count` phases from `first` on, each with this many taps."""

    first: int
    count: int
    taps: int


@dataclass(frozen=True)
class _Spread:
    """One spatial axis. Step q of phase j is place q * stride + j * dilation of the full output.

    The result is the `length` places from `before` on.
    """

    size: Dim
    kernel: int
    stride: int
    dilation: int
    before: Dim
    length: Dim

    @property
    def gap(self) -> int:
        """Only every so many places are reached at all."""
        return math.gcd(self.stride, self.dilation)

    @property
    def period(self) -> int:
        return self.stride // self.gap

    @property
    def hop(self) -> int:
        """How far apart the inputs are that neighbouring taps of a phase read."""
        return self.dilation // self.gap

    @property
    def phases(self) -> list[_Phases]:
        taps, longer = divmod(self.kernel, self.period)
        both = (_Phases(0, longer, taps + 1), _Phases(longer, self.period - longer, taps))
        return [each for each in both if each.count]

    @property
    def first_step(self) -> Dim:
        return te.ceildiv(self.before - (self.period - 1) * self.dilation, self.stride)

    @property
    def steps(self) -> Dim:
        last = (self.before + self.length - 1) // self.stride
        return te.as_dim(te.maximum(last + 1 - self.first_step, 0))

    @property
    def margins(self) -> tuple[Dim, Dim]:
        """How far the steps read past each end of the input."""
        lead = (self.phases[0].taps - 1) * self.hop - self.first_step
        trail = self.first_step + self.steps - self.size
        return te.as_dim(te.maximum(lead, 0)), te.as_dim(te.maximum(trail, 0))

    def source(self, step: Expr, tap: Expr) -> Expr:
        """Where a tap of a phase reads, counted in the padded input."""
        return self.margins[0] + self.first_step + step - tap * self.hop

    def locate(self, position: Expr) -> tuple[Expr, Expr, Expr]:
        """Whether an output is reached, and if so by which step and phase."""
        place = position + self.before
        phase = place // self.gap * pow(self.hop, -1, self.period) % self.period
        step = place // self.stride - phase * self.dilation // self.stride
        return te.equal(place % self.gap, 0), step - self.first_step, phase


@operator("ConvTranspose", traits=Trait.PRODUCT)
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    kernel = kernel_of(w, kernel_shape, group)
    rank = len(kernel)
    require_rank(x, w.rank, "the input")
    te.require_equal(x.shape[1], w.shape[0], "the channels of the input and of the weights")
    require_choice(auto_pad, AUTO_PADS, "auto_pad")
    strides = per_axis(strides, rank, 1, "strides")
    dilations = per_axis(dilations, rank, 1, "dilations")
    extra = per_axis(output_padding, rank, 0, "output_padding")
    pads = per_axis(pads if auto_pad == "NOTSET" else None, 2 * rank, 0, "pads")
    wanted = per_axis(output_shape[-rank:], rank, 0, "output_shape") if output_shape else None

    spreads = []
    for axis, (size, taps, stride) in enumerate(zip(x.shape[2:], kernel, strides, strict=True)):
        if not isinstance(taps, int):
            raise NotConstantError(w, "the shape of the kernel")
        te.require(taps > 0, "the kernel must not be empty")
        full = (size - 1) * stride + (taps - 1) * dilations[axis] + 1 + extra[axis]
        before: Dim = pads[axis]
        length = full - before - pads[rank + axis]
        if wanted or auto_pad.startswith("SAME"):
            length = wanted[axis] if wanted else size * stride
            before = te.as_dim((te.maximum(full - length, 0) + (auto_pad != "SAME_UPPER")) // 2)
        spreads.append(_Spread(size, taps, stride, dilations[axis], before, te.size(length)))
    return _interleaved(x, w, bias, group, spreads)


def _interleaved(
    x: Tensor, w: Tensor, bias: Tensor | None, group: int, spreads: Sequence[_Spread]
) -> Tensor:
    rank, depth, width = len(spreads), w.shape[0] // group, w.shape[1]
    filters = width * group
    if bias is not None:
        require_shape(bias, [filters], "the bias")
    leads, trails = zip(*(spread.margins for spread in spreads), strict=True)
    source = padded(x, (0, 0, *leads), (0, 0, *trails), 0)
    outer = (x.shape[0], *(spread.steps for spread in spreads))

    def offset(m: Expr) -> Expr:
        return te.const(0, x.dtype) if bias is None else bias[m]

    def contraction(phases: Sequence[_Phases]) -> Tensor:
        c = te.reduce_axis(depth, "c")
        axes = [te.reduce_axis(each.taps, "tap") for each in phases]
        # Counted backwards, so that the input is read forwards.
        taps = [axis.extent - 1 - axis for axis in axes]

        def element(n: Expr, *i: Expr) -> Expr:
            number, column = te.unravel(i[-1], (group, width))
            at = map(_Spread.source, spreads, i[:rank], taps)
            k = [
                each.first + phase + tap * spread.period
                for spread, each, phase, tap in zip(spreads, phases, i[rank:-1], taps, strict=True)
            ]
            channel = number * depth + c
            term = source[n, channel, *at] * w[channel, column, *k]
            return te.sum(term, [c, *axes]) + offset(i[-1])

        return te.compute((*outer, *(each.count for each in phases), filters), element, "phases")

    pieces = [
        ((*[0] * len(outer), *(each.first for each in phases), 0), contraction(phases))
        for phases in itertools.product(*(spread.phases for spread in spreads))
    ]
    shape = (*outer, *(spread.period for spread in spreads), filters)
    whole = pieces[0][1] if len(pieces) == 1 else Assembly(shape, pieces, "phases")

    def output(n: Expr, m: Expr, *position: Expr) -> Expr:
        reached, steps, phases = zip(*map(_Spread.locate, spreads, position), strict=True)
        return te.where(te.all_of(reached), whole[n, *steps, *phases, m], offset(m))

    return te.compute((x.shape[0], filters, *(spread.length for spread in spreads)), output)
