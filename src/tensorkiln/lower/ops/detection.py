"""Operators on boxes: suppression of those that overlap, and pooling over regions."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tensorkiln import te
from tensorkiln.loops import Procedure
from tensorkiln.lower.ops.axes import number, require_choice, require_rank, require_shape
from tensorkiln.lower.ops.indexing import require_between
from tensorkiln.lower.ops.interpolation import FARTHEST, require_images, whole
from tensorkiln.lower.ops.registry import operator
from tensorkiln.lower.ops.selection import counted
from tensorkiln.lower.ops.sorting import Queue, Ranking
from tensorkiln.lower.ops.windows import per_axis
from tensorkiln.te import Dim, Expr, Tensor
from tensorkiln.te.checks import LARGEST_SIZE, is_size
from tensorkiln.te.scalar import binary

# The low and the high edge on each of two axes.
Box = Sequence[Sequence[Expr]]
_RIVALS = 8


def _optional(tensor: Tensor | None, what: str) -> Expr | None:
    return None if tensor is None or tensor.size == 0 else number(tensor, what)


def _overlap(a: Box, b: Box) -> Expr:
    """Intersection over union."""

    def area(box: Box) -> Expr:
        height, width = (te.maximum(high - low, 0) for low, high in box)
        return height * width

    pairs = zip(a, b, strict=True)
    shared = area([(binary("larger", p[0], q[0]), binary("smaller", p[1], q[1])) for p, q in pairs])
    return shared / (area(a) + area(b) - shared)


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_output_boxes_per_class: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: bool = False,
) -> Tensor:
    require_rank(scores, 3, "the scores")
    batch, classes, candidates = scores.shape
    require_shape(boxes, (batch, candidates, 4), "the boxes")
    asked = _optional(max_output_boxes_per_class, "the number of boxes")
    asked = te.clamp(te.const(0, "int64") if asked is None else asked, 0, LARGEST_SIZE)
    limit = te.minimum(te.as_index(asked), candidates)
    most = te.upper(limit if is_size(limit) else candidates)
    most_overlap = _optional(iou_threshold, "the IoU threshold")
    least_score = _optional(score_threshold, "the score threshold")

    def box(n: Expr, k: Expr) -> Box:
        pairs = [(boxes[n, k, axis], boxes[n, k, axis + 2]) for axis in range(2)]
        if center_point_box:
            return [(center - side / 2, center + side / 2) for center, side in pairs]
        return [(te.minimum(a, b), te.maximum(a, b)) for a, b in pairs]

    code = Procedure()
    selected = code.tensor((batch * classes * most, 3), "int64", "selected")
    # The edges of the boxes that this class has kept. They lie side by side, so gcc and clang can
    # compare a vector of them at a time.
    kept_edges = code.tensor((2, 2, te.ceildiv(most, _RIVALS) * _RIVALS), boxes.dtype, "edges")
    count = code.variable("count", 0)
    with code.grid((batch, classes)) as (n, label):
        order = Ranking(lambda k: scores[n, label, k], scores.dtype, largest=True)
        queue = Queue(code, candidates, order.precedes)
        with code.loop(candidates) as k:
            eligible = True if least_score is None else scores[n, label, k] > least_score
            with code.if_(eligible):
                queue.add(order.item(k))
        queue.arrange()
        start = code.let("start", count)
        with code.while_((queue.count > 0) & (count - start < limit)):
            best = code.let("best", order.position(queue.pop()))
            edges = [(code.let("low", low), code.let("high", high)) for low, high in box(n, best)]
            beaten = code.variable("beaten", 0, "int32")
            with code.loop(te.ceildiv(count - start, _RIVALS)) as group:
                with code.loop(_RIVALS) as k:
                    rival = [
                        tuple(kept_edges[axis, end, group * _RIVALS + k] for end in (0, 1))
                        for axis in (0, 1)
                    ]
                    hit = _overlap(edges, rival) > (0 if most_overlap is None else most_overlap)
                    code.assign(beaten, beaten | te.cast(hit, "int32"))
                code.break_if(beaten > 0)
            with code.if_(te.equal(beaten, 0)):
                # Repeat the box to the end of its group, so that every group is full.
                with code.loop(_RIVALS - (count - start) % _RIVALS) as k:
                    for axis, end in itertools.product((0, 1), repeat=2):
                        code.store(kept_edges[axis, end, count - start + k], edges[axis][end])
                for column, value in enumerate((n, label, best)):
                    code.store(selected[count, column], value)
                code.assign(count, count + 1)
    kept = counted(code, count, te.upper(selected.shape[0]), "selected")
    return te.compute((kept, 3), lambda *i: selected[i])


@operator("RoiAlign")
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Tensor:
    require_images(x, 4)
    require_rank(batch_indices, 1, "the batch indices")
    require_shape(rois, (*batch_indices.shape, 4), "the regions")
    require_between(batch_indices, 0, x.shape[0] - 1, "every batch index")
    require_choice(mode, ("avg", "max"), "mode")
    transformations = ("half_pixel", "output_half_pixel")
    require_choice(coordinate_transformation_mode, transformations, "the transformation")
    centered = opset >= 16 and coordinate_transformation_mode == "half_pixel"
    bins = per_axis([output_height, output_width], 2, 1, "the output's sizes")
    code = Procedure()
    channels = x.shape[1]
    # Channels last, as all of them share each sample's place and weights.
    y = code.tensor((rois.shape[0], *bins, channels), x.dtype)

    def neighbours(place: Expr, length: Dim) -> list[tuple[Expr, Expr]]:
        last = te.cast(length - 1, x.dtype)
        inside = te.cast((place >= -1) & (place <= last + 1), x.dtype)
        near = code.let("near", te.clamp(place, 0, last))
        low = code.let("low", te.clamp(whole(near), 0, length - 1))
        fraction = near - te.floor(near)
        return [
            (low, (1 - fraction) * inside),
            (te.minimum(low + 1, length - 1), fraction * inside),
        ]

    with code.grid(y.shape[:3]) as (r, *cell):
        starts, steps, counts = [], [], []
        for axis, field in enumerate((1, 0)):
            start, end = (rois[r, k] * spatial_scale - 0.5 * centered for k in (field, field + 2))
            extent = end - start if centered else te.maximum(end - start, 1)
            step = code.let("step", extent / bins[axis])
            count = sampling_ratio if sampling_ratio > 0 else te.maximum(whole(te.ceil(step)), 0)
            starts.append(code.let("start", start + te.cast(cell[axis], x.dtype) * step))
            steps.append(step)
            counts.append(code.let("samples", count))
        samples = te.cast(counts[0], x.dtype) * te.cast(counts[1], x.dtype)
        with code.loop(channels) as c:
            lowest = te.const(0 if mode == "avg" else x.dtype.lowest, x.dtype)
            code.store(y[r, *cell, c], te.where(samples > 0, lowest, 0))
        with code.grid(counts) as sample:
            rows, columns = (
                neighbours(start + (te.cast(k, x.dtype) + 0.5) * step / te.cast(n, x.dtype), length)
                for start, step, n, k, length in zip(
                    starts, steps, counts, sample, x.shape[2:], strict=True
                )
            )
            share = 1 / samples if mode == "avg" else 1
            corners = [
                (row, column, code.let("weight", p * q * share))
                for (row, p), (column, q) in itertools.product(rows, columns)
            ]
            with code.loop(channels) as c:
                total = y[r, *cell, c]
                for row, column, weight in corners:
                    term = x[batch_indices[r], c, row, column] * weight
                    total = total + term if mode == "avg" else te.maximum(total, term)
                code.store(y[r, *cell, c], total)
    return te.compute((rois.shape[0], channels, *bins), lambda r, c, *cell: y[r, *cell, c])


@operator("MaxRoiPool")
def max_roi_pool(
    x: Tensor, rois: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Tensor:
    require_images(x, 4)
    require_rank(rois, 2, "the regions")
    require_shape(rois, (rois.shape[0], 5), "the regions")
    bins = per_axis(pooled_shape, 2, 1, "pooled_shape")
    images = te.compute(rois.shape[:1], lambda r: te.cast(rois[r, 0], "int64"))
    require_between(images, 0, x.shape[0] - 1, "every batch index")
    code = Procedure()
    y = code.tensor((rois.shape[0], x.shape[1], *bins), x.dtype)

    def rounded(edge: Expr) -> Expr:
        scaled = te.clamp(edge * spatial_scale, -FARTHEST, FARTHEST)
        return te.where(scaled < 0, te.ceil(scaled - 0.5), te.floor(scaled + 0.5))

    with code.grid((rois.shape[0], *bins)) as (r, *cell):
        starts, counts = [], []
        for axis, field in enumerate((2, 1)):
            first, last = rounded(rois[r, field]), rounded(rois[r, field + 2])
            step = te.maximum(last - first + 1, 1) / bins[axis]
            k, length = te.cast(cell[axis], x.dtype), x.shape[2 + axis]
            start = code.let("start", te.clamp(whole(te.floor(k * step) + first), 0, length))
            end = te.clamp(whole(te.ceil((k + 1) * step) + first), 0, length)
            starts.append(start)
            counts.append(code.let("count", te.maximum(end - start, 0)))
        with code.loop(x.shape[1]) as c:
            peak = code.variable("peak", x.dtype.lowest, x.dtype)
            with code.grid(counts) as (row, column):
                value = x[images[r], c, starts[0] + row, starts[1] + column]
                code.assign(peak, te.maximum(peak, value))
            code.store(y[r, c, *cell], te.where(counts[0] * counts[1] > 0, peak, 0))
    return y
