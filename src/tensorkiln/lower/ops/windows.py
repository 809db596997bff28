"""The sliding window that convolutions and pools share."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln import te
from tensorkiln.lower.ops.axes import require_choice
from tensorkiln.lower.ops.padding import padded
from tensorkiln.te import Axis, Dim, Expr, Operand, Shape, Tensor

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


@dataclass(frozen=True)
class Slide:
    """How the window moves along one spatial axis of length `size`."""

    size: Dim
    tap: Axis
    stride: int
    dilation: int
    before: Dim
    after: Dim
    count: Dim
    # The taps of the kernel that come before `tap`, and were left out.
    skipped: int = 0

    def trimmed(self) -> Slide:
        """Without the taps at either end that only ever read padding."""
        size, count, before, taps = self.size, self.count, self.before, self.tap.extent
        if not (isinstance(before, int) and isinstance(taps, int)):
            return self
        unreached = before - (te.upper(count) - 1) * self.stride
        first = min(max(-(-unreached // self.dilation), 0), before // self.dilation)
        end = min(-(-(before + te.upper(size)) // self.dilation), taps)
        if not 0 < end - first < taps or not isinstance(count, int):
            return self
        tap, before = te.reduce_axis(end - first, "tap"), before - first * self.dilation
        return dataclasses.replace(self, tap=tap, before=before, skipped=first)

    @property
    def overhang(self) -> Dim:
        """How far the last window reaches past the input."""
        reach = (self.count - 1) * self.stride + (self.tap.extent - 1) * self.dilation + 1
        exact = te.as_dim(te.maximum(reach - self.before - self.size, 0))
        if isinstance(exact, int) or not isinstance(self.after, int):
            return exact
        return self.after if self.stride == 1 else self.after + self.stride - 1

    def source(self, position: Expr) -> Expr:
        """Where the tap reads, counted in the padded input."""
        return position * self.stride + self.tap * self.dilation

    def taps_between(self, position: Expr, start: Dim, end: Dim) -> Expr:
        """How many taps fall in a range of the padded input."""

        def taps_below(limit: Dim) -> Expr:
            reached = te.ceildiv(limit - position * self.stride, self.dilation)
            return te.clamp(reached, 0, self.tap.extent)

        return taps_below(end) - taps_below(start)


class Window:
    def __init__(
        self,
        x: Tensor,
        kernel: Sequence[Dim],
        *,
        strides: Sequence[int] | None = None,
        dilations: Sequence[int] | None = None,
        pads: Sequence[int] | None = None,
        auto_pad: str = "NOTSET",
        ceil_mode: bool = False,
    ) -> None:
        rank = len(kernel)
        te.require(x.rank == rank + 2, f"the input {list(x.shape)} must have rank {rank + 2}")
        strides = per_axis(strides, rank, 1, "strides")
        dilations = per_axis(dilations, rank, 1, "dilations")
        pads = per_axis(pads if auto_pad == "NOTSET" else None, 2 * rank, 0, "pads")
        require_choice(auto_pad, AUTO_PADS, "auto_pad")
        self.slides = []
        for axis, (size, taps, stride) in enumerate(zip(x.shape[2:], kernel, strides, strict=True)):
            te.require(te.as_index(taps) > 0, "the kernel must not be empty")
            span = (taps - 1) * dilations[axis] + 1
            before: Dim = pads[axis]
            after: Dim = pads[rank + axis]
            if auto_pad.startswith("SAME"):
                count = te.ceildiv(size, stride)
                total = te.maximum((count - 1) * stride + span - size, 0)
                before = te.as_dim((total + (auto_pad == "SAME_LOWER")) // 2)
                after = te.as_dim(total - before)
            else:
                room = te.as_index(size + before + after - span)
                last = te.as_index(te.ceildiv(room, stride)) if ceil_mode else room // stride
                te.require(last >= 0, f"the window of {span} must fit in the padded size of {size}")
                if ceil_mode:
                    # A window may not start in the padding at the end.
                    last = te.where(last * stride >= size + before, last - 1, last)
                count = te.as_dim(te.maximum(last + 1, 0))
            tap = te.reduce_axis(taps, "tap")
            self.slides.append(Slide(size, tap, stride, dilations[axis], before, after, count))

    @property
    def shape(self) -> Shape:
        return tuple(slide.count for slide in self.slides)

    @property
    def taps(self) -> list[Axis]:
        return [slide.tap for slide in self.slides]

    def pad(self, x: Tensor, value: Operand) -> Tensor:
        before = [0, 0, *(slide.before for slide in self.slides)]
        return padded(x, before, [0, 0, *(slide.overhang for slide in self.slides)], value)

    def source(self, position: Sequence[Expr]) -> list[Expr]:
        return [slide.source(i) for slide, i in zip(self.slides, position, strict=True)]


def per_axis(values: Sequence[int] | None, count: int, least: int, name: str) -> Sequence[int]:
    """An attribute with one number for each axis. Its default is also its least value."""
    numbers = values or [least] * count
    fits = len(numbers) == count and all(number >= least for number in numbers)
    te.require(fits, f"{name} must be {count} numbers of at least {least}, not {list(numbers)}")
    return numbers
