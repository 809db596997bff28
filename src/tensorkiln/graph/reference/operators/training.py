"""Adam, whose result `onnx.reference` turns into float64 after the first step."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.graph.reference.registry import operator


@operator("Adam", domain="ai.onnx.preview.training")
def adam(
    r: Array,
    t: Array,
    *tensors: Array,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> Any:
    rate, time, count = r.item(), t.item(), len(tensors) // 4
    if time > 0:
        rate *= math.sqrt(1 - beta**time) / (1 - alpha**time)

    def stepped(x: Array, g: Array, v: Array, h: Array) -> tuple[Array, ...]:
        g = g + norm_coefficient * x
        v, h = alpha * v + (1 - alpha) * g, beta * h + (1 - beta) * g * g
        return (1 - norm_coefficient_post) * (x - rate * v / (np.sqrt(h) + epsilon)), v, h

    results = [stepped(*tensors[variable::count]) for variable in range(count)]
    return tuple(each for kind in zip(*results, strict=True) for each in kind)
