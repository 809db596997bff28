"""A nest cut into strips of rows, and the stretch of each buffer that a strip touches."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from tensorkiln.codegen.plan.ram.layers import Layer
from tensorkiln.codegen.schedules.access import activations, step
from tensorkiln.loops.buffers import Buffer
from tensorkiln.loops.statements import Nest
from tensorkiln.te import Axis, index
from tensorkiln.te.expr import Load
from tensorkiln.te.tensor import Constant, points
from tensorkiln.te.traverse import loads

# Each strip costs a call, so one with little work needs more pixels, and there are not many.
_STEPS_IN_A_PIXEL, _MOST_STRIPS = 16, 256


@dataclass(frozen=True)
class Access:
    """Strip `n` stays within the elements from `low` to `high`, plus `n` times `stride`."""

    buffer: Buffer
    stride: int
    low: int
    high: int


@dataclass(frozen=True, eq=False)
class Stage:
    """Strips of `height` along `axis`, of which the last may be lower. With no axis, one strip."""

    nest: Nest
    axis: Axis | None = None
    height: int = 1

    @property
    def rows(self) -> int:
        return 1 if self.axis is None else points([self.axis])

    @property
    def count(self) -> int:
        return -(-self.rows // self.height)

    @cached_property
    def write(self) -> Access:
        return self.access(self.nest.target)

    @cached_property
    def reads(self) -> list[Access]:
        return list(map(self.access, activations(self.nest.value)))

    @property
    def accesses(self) -> list[Access]:
        return [self.write, *self.reads]

    def access(self, load: Load) -> Access:
        buffer, (offset,) = load.tensor, load.args
        assert isinstance(buffer, Buffer)
        stride = 0 if self.axis is None else index.stride(offset, self.axis)
        if isinstance(stride, int) and stride >= 0 and not offset.reads_memory:
            rest = offset if self.axis is None else offset - stride * self.axis
            if rest.hi - rest.lo < buffer.capacity:
                high = rest.hi + stride * (self.height - 1)
                return Access(buffer, stride * self.height, rest.lo, high)
        return Access(buffer, 0, 0, buffer.capacity - 1)


def stages_of(layer: Layer, pixels: int) -> list[Stage] | None:
    """The layer's nests in strips of at least so many pixels, if it has several of those."""
    nest = layer.main
    if not isinstance(nest, Nest) or nest.schedule is not None:
        return None
    if nest.target.tensor in layer.reads or nest.target.args[0].reads_memory:
        return None
    axes = _outermost_first(nest)
    if not axes or not isinstance(axes[0].extent, int):
        return None
    # Weights that differ from strip to strip could not be packed for the schedule.
    weights = (x for x in loads(*nest.reductions) if isinstance(x.tensor, Constant))
    if axes[0] in (channels := {axis for load in weights for axis in load.free}):
        return None
    pixels_in_row = max(points([axis for axis in axes[1:] if axis not in channels]), 1)
    steps_in_row = max(points([*axes[1:], *(x for y in nest.reductions for x in y.axes)]), 1)
    least = max(-(-pixels // pixels_in_row), -(-pixels * _STEPS_IN_A_PIXEL // steps_in_row))
    main = Stage(nest, axes[0], _height(axes[0].extent, least))
    if main.count < 2:
        return None
    return [main, *(_border(each, main) for each in layer.borders)]


def _outermost_first(nest: Nest) -> list[Axis]:
    """In the result's memory order, or in the input's if the result is an output."""
    inside = (load for load in (nest.target, *loads(nest.value)) if type(load.tensor) is Buffer)
    guide = next((load for load in inside if load.free.issuperset(nest.axes)), nest.target)
    return sorted(nest.axes, key=lambda axis: -step(guide, axis))


def _height(rows: int, least: int) -> int:
    """Prefer a slightly larger height that divides the rows: a ragged strip needs a kernel."""
    least = max(least, -(-rows // _MOST_STRIPS))
    return next((n for n in range(least, min(3 * least, rows)) if rows % n == 0), least)


def _border(nest: Nest, main: Stage) -> Stage:
    """A border beside the rows is written in step with them, and one above or below at once."""
    for axis in nest.axes:
        stage = Stage(nest, axis, main.height)
        if axis.extent == main.rows and stage.write.stride == main.write.stride:
            return stage
    return Stage(nest)
