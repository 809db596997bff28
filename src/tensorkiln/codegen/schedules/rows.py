"""Stages that work row by row, such as softmax and layer normalisation, in one loop over rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tensorkiln import te
from tensorkiln.codegen.schedules import vectors
from tensorkiln.codegen.schedules.machine import Machine
from tensorkiln.codegen.schedules.parallel import in_order
from tensorkiln.codegen.schedules.single import emit_nest
from tensorkiln.dtypes import FLOAT32
from tensorkiln.loops import Builder, steps
from tensorkiln.loops.buffers import Scratch
from tensorkiln.loops.statements import Nest, Schedule
from tensorkiln.te import Axis, Dim, Expr, Tensor, index
from tensorkiln.te.expr import Load, Reduce, is_op
from tensorkiln.te.scalar import unary
from tensorkiln.te.traverse import loads, replace_loads, rewrite, substitute


@dataclass(frozen=True)
class Rows:
    """`stages` are what is left of the nests for one value of `row`."""

    row: Axis
    stages: tuple[Nest, ...]
    # The length of a row in each buffer that they write.
    lengths: Mapping[Tensor, Dim]


def one_row(nest: Nest, row: Axis) -> Nest | None:
    """The part of the nest in one row, if some of its outermost axes count the rows."""
    nest = vectors.in_memory_order(nest)
    for count in range(len(nest.axes) + 1):
        extents = [axis.extent for axis in nest.axes[:count]]
        surplus = index.exact_quotient(te.product(extents), row.extent)
        if surplus == 1:
            return steps.at(nest, dict(zip(nest.axes, te.unravel(row, extents), strict=False)))
        if surplus is not None and count and index.exact_quotient(extents[-1], surplus) is not None:
            return one_row(steps.split(nest, nest.axes[count - 1], surplus)[0], row)
    return None


def within_row(load: Load, row: Axis, length: Dim) -> Expr | None:
    """The position in its row, if the load stays inside row number `row` of rows of `length`."""
    position = load.args[0] - row * length
    inside = index.at_most(0, position) and index.at_most(position + 1, length)
    return position if inside and row not in position.free else None


def row_length(stage: Nest, row: Axis) -> Dim:
    """Of the buffer that the stage writes. A padded image has more than the stage's own points."""
    stride = index.stride(stage.target.args[0], row)
    return te.product(x.extent for x in stage.axes) if stride is None or stride == 0 else stride


def recognize(nests: Sequence[Nest], rows: Dim) -> Rows | None:
    """The nests as stages over `rows` rows, if each reads only its own row of the others."""
    row = Axis("row", rows)
    stages: list[Nest] = []
    lengths: dict[Tensor, Dim] = {}
    for nest in nests:
        if (stage := one_row(nest, row)) is None:
            return None
        for load in loads(stage.value):
            if load.tensor in lengths and within_row(load, row, lengths[load.tensor]) is None:
                return None
        stages.append(stage)
        lengths.setdefault(stage.target.tensor, row_length(stage, row))
    earlier = [x.target for x in stages[:-1]]
    inside = all(within_row(x, row, lengths[x.tensor]) is not None for x in earlier)
    is_apart = all(x.tensor is not stages[-1].target.tensor for x in earlier)
    return Rows(row, tuple(stages), lengths) if inside and is_apart else None


def in_scratch(rows: Rows, private: Collection[Tensor]) -> list[Nest]:
    """The stages, with one row of scratch memory for each buffer that only they use."""
    moved = {
        buffer: Scratch(te.upper(length), buffer.dtype, buffer.name)
        for buffer, length in rows.lengths.items()
        if buffer in private and buffer is not rows.stages[-1].target.tensor
    }

    def move(load: Load) -> Expr | None:
        if load.tensor not in moved:
            return None
        return Load(moved[load.tensor], [load.args[0] - rows.row * rows.lengths[load.tensor]])

    return [stage.with_expressions(lambda expr: replace_loads(expr, move)) for stage in rows.stages]


def emit(
    code: Builder, rows: Rows, private: Collection[Tensor], machine: Machine, kind: str
) -> Schedule:
    with code.over(rows.row, parallel=True), in_order(code):
        nests = in_scratch(rows, private)
        stages = [emit_nest(code, _below_peaks(nest, nests), machine) for nest in nests]
    return Schedule(kind, choices=tuple(choice for each in stages for choice in each.choices))


def _below_peaks(nest: Nest, stages: Sequence[Nest]) -> Nest:
    """In exp(x - max(x)) the power is never positive, which has a cheaper formula."""
    peaks = {
        x.target: x.value
        for x in stages
        if isinstance(x.value, Reduce) and x.value.op in ("max", "larger") and not x.axes
    }

    def visit(node: Expr) -> Expr | None:
        if not is_op(node, "exp") or node.dtype is not FLOAT32 or not is_op(node.args[0], "sub"):
            return None
        x, peak = node.args[0].args
        if not isinstance(peak, Load) or peak not in peaks:
            return None
        axes = peaks[peak].axes
        own = [each for each in x.free - peaks[peak].free if isinstance(each, Axis)]
        is_term = len(axes) == len(own) == 1 and own[0].extent == axes[0].extent
        if is_term and substitute(peaks[peak].body, {axes[0]: own[0]}) is x:
            return unary("exp_of_nonpositive", node.args[0])
        return None

    return dataclasses.replace(nest, value=rewrite(nest.value, visit)) if peaks else nest
