"""Modules on boxes: pooling over regions, and suppression of those that overlap."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tensorkiln.errors import InputError
from tensorkiln.nn.operators import operator


class RoiAlign(Module):
    """ONNX's RoiAlign, averaging and with no half-pixel shift. Regions are x1, y1, x2, y2."""

    def __init__(
        self, output_size: int | Sequence[int], spatial_scale: float, sampling_ratio: int
    ) -> None:
        super().__init__()
        self.output_size = [output_size] * 2 if isinstance(output_size, int) else list(output_size)
        self.spatial_scale, self.sampling_ratio = spatial_scale, sampling_ratio

    def forward(self, x: Tensor, rois: Tensor, batch_indices: Tensor) -> Tensor:
        images, ratio = batch_indices.reshape(-1).long(), max(self.sampling_ratio, 0)
        return roi_align(x, rois.to(x.dtype), images, self.output_size, self.spatial_scale, ratio)


def _pooled(x: Tensor, rois: Tensor, images: Tensor, bins: Sequence[int], *_: Any) -> Tensor:
    return x.new_empty(rois.shape[0], x.shape[1], *bins)


@operator(_pooled)
def roi_align(
    x: Tensor, rois: Tensor, images: Tensor, bins: Sequence[int], scale: float, ratio: int
) -> Tensor:
    if len(images) != len(rois) or ((images < 0) | (images >= len(x))).any():
        raise InputError(f"each region needs a batch index from 0 to {len(x) - 1}")
    pooled = []
    for image, (left, top, right, bottom) in zip(images, rois.detach() * scale, strict=True):
        rows, down = _shares(top, bottom, bins[0], ratio, x.shape[2])
        columns, across = _shares(left, right, bins[1], ratio, x.shape[3])
        pooled.append(down @ x[image, :, rows, columns] @ across.T)
    return torch.stack(pooled) if pooled else _pooled(x, rois, images, bins)


def _shares(start: Tensor, end: Tensor, bins: int, ratio: int, size: int) -> tuple[slice, Tensor]:
    """Along one axis: the pixels that a region touches, and each one's share in each bin."""
    step = (end - start).clamp(min=1) / bins
    count = ratio or math.ceil(step)
    numbers = torch.arange(max(bins, count, size)).to(start)
    places = start + numbers[:bins, None] * step + (numbers[:count] + 0.5) * step / count
    inside = (places >= -1) & (places <= size)
    places = places.clamp(0, size - 1)
    pixels = slice(int(places.min()), min(int(places.max()) + 2, size))
    nearness = (1 - (places[..., None] - numbers[pixels]).abs()).clamp(min=0)
    return pixels, (nearness * inside[..., None]).mean(1)


class NonMaxSuppression(Module):
    """Suppresses boxes [batches, n, (y1, x1, y2, x2)] by scores [batches, classes, n], as in ONNX.

    It gives rows of (batch, class, box), padded with zeros to the most that there can be. With
    `return_count` it also gives how many of them are real.
    """

    def __init__(
        self,
        iou_threshold: float,
        score_threshold: float,
        max_output_boxes_per_class: int,
        *,
        return_count: bool = False,
    ) -> None:
        super().__init__()
        self.iou_threshold, self.score_threshold = iou_threshold, score_threshold
        self.max_output_boxes_per_class = max_output_boxes_per_class
        self.return_count = return_count

    def forward(self, boxes: Tensor, scores: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        limits = self.max_output_boxes_per_class, self.iou_threshold, self.score_threshold
        rows, count = non_max_suppression(boxes.detach().float(), scores.detach().float(), *limits)
        return (rows, count) if self.return_count else rows


def _no_boxes(boxes: Tensor, scores: Tensor, most: int, *_: Any) -> tuple[Tensor, Tensor]:
    rows = scores.new_zeros(scores.shape[0] * scores.shape[1] * most, 3, dtype=torch.int64)
    return rows, rows.new_zeros(())


@operator(_no_boxes)
def non_max_suppression(
    boxes: Tensor, scores: Tensor, most: int, iou_threshold: float, score_threshold: float
) -> tuple[Tensor, Tensor]:
    if scores.dim() != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise InputError(
            "the boxes must be [batches, n, 4] and the scores [batches, classes, n], "
            f"not {list(boxes.shape)} and {list(scores.shape)}"
        )
    rows, count = _no_boxes(boxes, scores, most)
    corners = boxes[..., :2], boxes[..., 2:]
    lows, highs = torch.minimum(*corners), torch.maximum(*corners)
    areas = (highs - lows).prod(-1)
    for item, label in itertools.product(*map(range, scores.shape[:2])):
        low, high, area = lows[item], highs[item], areas[item]
        ranked, waiting = scores[item, label].sort(descending=True, stable=True)
        waiting = waiting[ranked > score_threshold]
        for _ in range(most):
            if not len(waiting):
                break
            best, waiting = int(waiting[0]), waiting[1:]
            rows[count] = rows.new_tensor([item, label, best])
            count += 1
            sides = high[waiting].minimum(high[best]) - low[waiting].maximum(low[best])
            shared = sides.clamp(min=0).prod(1)
            waiting = waiting[~(shared / (area[best] + area[waiting] - shared) > iou_threshold)]
    return rows, count
