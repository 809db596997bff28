"""Convolutional networks. The random ones have all that a chain of strips may meet."""

import random

import numpy as np

from harness import floats, node
from quantized import Graph

SAME = {"pads": [1, 1, 1, 1]}


def separable(blocks=2, size=48):
    """Nodes, inputs and constants of a network whose wide tensors have 16 channels."""
    constants = {"first": floats(16, 3, 3, 3) / 5, "last": floats(1, 16, 3, 3) / 12}
    nodes = [node("Conv", "x first", "wide0", **SAME)]
    for n in range(blocks):
        constants |= {f"d{n}": floats(16, 1, 3, 3, seed=n) / 3, f"p{n}": floats(16, 16, 1, 1) / 4}
        nodes.append(node("Conv", f"wide{n} d{n}", f"deep{n}", group=16, **SAME))
        nodes.append(node("Conv", f"deep{n} p{n}", f"wide{n + 1}"))
    nodes.append(node("Conv", f"wide{blocks} last", **SAME))
    return nodes, {"x": floats(1, 3, size, size)}, constants


class Network:
    """Values are pairs of a name and a shape. In an integer one, every result is quantized."""

    def __init__(self, seed, integer):
        self.graph, self._draw, self._integer = Graph(seed), random.Random(seed), integer

    def grow(self, layers):
        """The model, with an output or two."""
        draw, graph = self._draw, self.graph
        sizes = draw.choice(
            [[draw.randint(12, 40), draw.randint(3, 14)]] * 3 + [[draw.randint(40, 200)]]
        )
        shape = (draw.choice([1] * 7 + [3]), draw.choice([1, 3, 4]), *sizes)
        values = [self.conv((graph.input(shape) if self._integer else graph.real(*shape), shape))]
        steps = [self.conv, self.depthwise, self.pool, self.residual, self.branches] * 3
        steps += [self.upsample, self.gate, self.flip]
        for _ in range(layers):
            values.append(draw.choice(steps)(values[-1]))
        names = [
            self.conv(x, filters=2)[0]
            for x in [values[-1], *draw.sample(values, draw.randint(0, 1))]
        ]
        return graph.model(" ".join(names))

    def conv(self, x, filters=None, groups=1, keeps_size=False):
        (name, shape), graph = x, self.graph
        filters = filters or self._draw.choice([4, 6, 8, 16, 24])
        window, sizes = self._window(shape, keeps_size, self._draw.choice([1, 1, 1, 2]))
        form = (filters, shape[1] // groups, *window["kernel_shape"])
        scale = 0.015 / float(np.sqrt(np.prod(form[1:])))
        if self._integer:
            weights = graph.weights(form, 0, scale)
        else:
            weights = graph.codes(form, np.int8) * np.float32(scale)
        result = graph.op("Conv", name, weights, graph.bias(filters, 0.3), group=groups, **window)
        return self._rounded(result), (shape[0], filters, *sizes)

    def depthwise(self, x, keeps_size=False):
        return self.conv(x, x[1][1], x[1][1], keeps_size)

    def pool(self, x):
        window, sizes = self._window(x[1], False, 1)
        result = self.graph.op(self._draw.choice(["MaxPool", "AveragePool"]), x[0], **window)
        return self._rounded(result), (*x[1][:2], *sizes)

    def residual(self, x):
        inner = self.depthwise(self.conv(x, keeps_size=True), keeps_size=True)
        inner = self.conv(inner, x[1][1], keeps_size=True)
        return self._rounded(self.graph.op("Add", inner[0], x[0])), x[1]

    def branches(self, x):
        parts = [self.conv(x, keeps_size=True), self._draw.choice([x, self.depthwise(x, True)])]
        joined = self.graph.op("Concat", *(name for name, _ in parts), axis=1)
        return self._rounded(joined), (x[1][0], sum(shape[1] for _, shape in parts), *x[1][2:])

    def upsample(self, x):
        name, shape = x
        scales = np.array([1, 1, 2, 1][: len(shape)], np.float32)
        result = self.graph.op(
            "Resize", name, "_", scales, mode=self._draw.choice(["nearest", "linear"])
        )
        return self._rounded(result), (*shape[:2], 2 * shape[2], *shape[3:])

    def gate(self, x):
        mean = self._rounded(self.graph.op("GlobalAveragePool", x[0]))
        return self._rounded(self.graph.op("Mul", x[0], mean)), x[1]

    def flip(self, x):
        ends = (np.array([n]) for n in (-1, -9999, 2, -1))
        return self.graph.op("Slice", x[0], *ends), x[1]

    def _rounded(self, name):
        return self.graph.requantized(name, 0.05) if self._integer else name

    def _window(self, shape, keeps_size, dilation):
        draw, axes = self._draw, []
        for size in shape[2:]:
            taps = draw.choice([1, 2, 3, 3, 5])
            span = (taps - 1) * dilation + 1
            before = draw.randrange(span)
            tight = keeps_size or size < 2 * span
            after = span - 1 - before if tight else draw.randrange(span)
            stride = 1 if tight else draw.choice([1, 1, 1, 2, 2, 3])
            axes.append((taps, stride, before, after, (size + before + after - span) // stride + 1))
        taps, strides, before, after, sizes = zip(*axes, strict=True)
        window = {"kernel_shape": taps, "strides": strides, "pads": before + after}
        return window | {"dilations": [dilation] * len(taps)}, sizes
