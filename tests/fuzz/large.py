"""Layers large enough for every tuned schedule, on awkward data.

Each result is held to float64, within a share of the sum of its own terms' magnitudes. For a linear
graph, that sum is the same graph on absolute values.
"""

import numpy as np

from fuzz.awkward import spoiled
from harness import node

SHARE = 5e-5
_OUTLIERS = (1e4, -1e7, 1e30, np.inf, np.nan)


def _noise(d, *shape):
    return d.arrays.standard_normal(shape).astype(np.float32)


def _data(d, *shape):
    return spoiled(d.arrays, _noise(d, *shape), _OUTLIERS)


def convolution(d):
    rank, channels, filters = d.pick(1, 2, 2, 2, 3), d.between(16, 70), d.between(16, 70)
    taps = d.pick(3, 3, 3, 2, 5, 7, 11) if rank == 1 else d.pick(3, 3, 3, 2, 1, 5 - 2 * (rank == 3))
    sides = [d.between(*{1: (60, 400), 2: (12, 30), 3: (7, 11)}[rank]) for _ in range(rank)]
    attributes = {
        "pads": [d.between(1, taps) for _ in range(2 * rank)],
        "dilations": [d.pick(1, 1, 1, 2)] * rank,
        "strides": [d.pick(1, 1, 1, 1, 2)] * rank,
    }
    constants = {
        "w": _noise(d, filters, channels, *[taps] * rank) / 20,
        "b": _noise(d, filters) * d.pick(0, 1),
    }
    return [node("Conv", "x w b", **attributes)], {"x": _data(d, 1, channels, *sides)}, constants


def separable(d):
    channels, side = d.pick(16, 24, 40), d.between(24, 40)
    nodes = [node("Conv", "x v", "t", pads=[1] * 4, group=channels), node("Conv", "t w")]
    constants = {
        "v": _noise(d, channels, 1, 3, 3),
        "w": _noise(d, d.between(8, 40), channels, 1, 1),
    }
    return nodes, {"x": _data(d, 1, channels, side, side)}, constants


def product(d):
    rows, depth = (
        d.pick(1, 3, d.between(13, 150)),
        d.pick(d.between(64, 700), d.between(1100, 9000)),
    )
    x, w = {"x": _data(d, rows, depth)}, {"w": _noise(d, depth, d.between(5, 150))}
    return [node("MatMul", "x w")], *((x, w) if d.chance(0.6) else (x | w, {}))


def long_mean(d):
    """A pointwise layer in front makes it channels-last."""
    channels = d.pick(1, 3, 16, 20)
    x = _data(d, 1, channels, d.between(2000, 400_000 // channels))
    if d.chance(0.5):
        return [node("GlobalAveragePool", "x")], {"x": x}, {}
    nodes = [node("Conv", "x w", "t"), node("GlobalAveragePool", "t")]
    return nodes, {"x": x}, {"w": _noise(d, 16, channels, 1)}


def attention(d):
    """Only the values are awkward: the result is linear in them."""
    queries, keys, depth = d.between(8, 400), d.between(2, 300), d.size(33)
    nodes = [node("MatMul", "q k", "s"), node("Softmax", "s", "p", axis=2), node("MatMul", "p x")]
    inputs = {"q": _noise(d, 2, queries, depth) / 4, "k": _noise(d, 2, depth, keys)}
    return nodes, inputs | {"x": _data(d, 2, keys, d.between(2, 40))}, {}


LAYERS = (convolution, convolution, convolution, separable, product, product, long_mean, attention)
# The operands that a layer is linear in.
LINEAR = ("x", "w", "v", "b")
