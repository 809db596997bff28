"""Suppression of overlapping boxes."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.graph.reference.registry import operator


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Array,
    scores: Array,
    limit: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: int = 0,
) -> Any:
    def scalar(value: Array | None, default: float) -> Any:
        return default if value is None or not value.size else value.item()

    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        lows, highs = first - second / 2, first + second / 2
    else:
        lows, highs = np.minimum(first, second), np.maximum(first, second)
    selected = []
    for item, label in np.ndindex(scores.shape[:2]):
        low, high, score = lows[item], highs[item], scores[item, label]
        area = (high - low).prod(1)
        queue = np.argsort(-score, kind="stable")
        if score_threshold is not None and score_threshold.size:
            queue = queue[score[queue] > score_threshold.item()]
        for _ in range(scalar(limit, 0)):
            if not queue.size:
                break
            best, queue = queue[0], queue[1:]
            selected.append((item, label, best))
            sides = np.minimum(high[best], high[queue]) - np.maximum(low[best], low[queue])
            shared = sides.clip(0).prod(1)
            overlap = shared / (area[best] + area[queue] - shared)
            queue = queue[~(overlap > scalar(iou_threshold, 0))]
    return np.array(selected, np.int64).reshape(-1, 3)
