"""Seeded quantized layers of any shape, type and scale are within one step of the evaluator."""

import ml_dtypes
import numpy as np
import pytest

import elsewhere
import tensorkiln as tk
from harness import ints
from quantized import Graph

ACTIVATIONS = [np.int8, np.int8, np.uint8, np.uint8, np.int16, np.uint16]
WEIGHTS = [np.int8, np.int8, np.uint8, ml_dtypes.int4]
TARGETS = ["native", "native", "portable", "cortex-m4", "cortex-m55", "aarch64-dotprod"]
TARGETS += ["cortex-m0plus", "rv32imc", "rv64gcv", "armv7-neon", "aarch64-i8mm"]


class Layers:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.graph = Graph(seed, extreme=seed % 4 == 3)

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def size(self):
        return self.pick([1, 2, 3, 4, 7, 8, 9, 16, 17, 24, 33, 64])

    def zero(self, dtype):
        return self.pick([np.iinfo(dtype).min, 0, self.graph.codes((), dtype)])

    def input(self, *shape):
        dtype = self.pick(ACTIVATIONS)
        scale = 10 ** self.random.uniform(-4, 1)
        return self.graph.input(shape, scale, self.zero(dtype), dtype)

    def weights(self, shape, axis):
        zero, dtype = self.pick([0, 0, None]), self.pick(WEIGHTS)
        return self.graph.weights(shape, self.pick([axis, None]), zero=zero, dtype=dtype)

    def window(self, rank):
        kernel = [self.pick([1, 2, 3, 3]) for _ in range(rank)]
        pads = [int(self.random.integers(size)) for size in kernel * 2]
        strides = [self.pick([1, 1, 2]) for _ in kernel]
        image = [int(self.random.integers(4, 10)) for _ in kernel]
        return image, {"kernel_shape": kernel, "pads": pads, "strides": strides}

    def convolution(self):
        image, geometry = self.window(self.pick([1, 2, 2]))
        group = self.pick([1, 1, 2, self.size()])
        depth, width = (self.size(), self.size()) if group < 3 else (1, self.pick([1, 1, 2]))
        x, kernel = self.input(self.pick([1, 2]), group * depth, *image), geometry["kernel_shape"]
        if self.random.random() < 0.25:
            w = self.weights((group * depth, width, *kernel), 1)
            return self.graph.op("ConvTranspose", x, w, group=group, **geometry)
        w, bias = self.weights((group * width, depth, *kernel), 0), self.graph.bias(group * width)
        return self.graph.op("Conv", x, w, bias, group=group, **geometry)

    def product(self):
        batch, depth, width = self.pick([(), (3,)]), self.size() * self.pick([1, 5]), self.size()
        varying = self.random.random() < 0.4
        b = self.input(*batch, depth, width) if varying else self.weights((depth, width), 1)
        return self.graph.op("MatMul", self.input(*batch, self.size(), depth), b)

    def arithmetic(self):
        rows, columns = self.size(), self.size()
        other = self.input(*self.pick([(rows, columns), (rows, 1), (columns,)]))
        return self.graph.op(self.pick(["Add", "Sub", "Mul"]), self.input(rows, columns), other)

    def pool(self):
        image, geometry = self.window(2)
        kind = self.pick(["MaxPool", "AveragePool"])
        return self.graph.op(kind, self.input(1, self.size(), *image), **geometry)

    def movement(self):
        rows = self.size()
        pieces = [self.input(rows, self.size()) for _ in range(2)]
        joined = self.graph.op("Concat", *pieces, axis=1)
        return self.graph.op("Transpose", self.graph.op("Pad", joined, ints(0, 1, 2, 0)))

    def function(self):
        kind = self.pick(["Softmax", "LogSoftmax", "Sigmoid", "HardSwish", "Neg"])
        return self.graph.op(kind, self.input(self.size(), self.size()))

    def layer(self):
        kinds = [self.convolution, self.product] * 2
        y = self.pick([*kinds, self.arithmetic, self.pool, self.movement, self.function])()
        y = self.graph.op("Relu", y) if self.random.random() < 0.3 else y
        (real,) = tk.evaluate(self.graph.model(y), self.graph.inputs).values()
        dtype = self.pick(ACTIVATIONS)
        # From so coarse that all is one step to so fine that much saturates.
        scale = (np.abs(real).max() or 1) / np.iinfo(dtype).max * 10 ** self.random.uniform(-1, 1.5)
        return self.graph.quantized(y, scale, self.zero(dtype), dtype)


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 66))]
)
def test_random_layers(seed):
    elsewhere.require(target := TARGETS[seed % len(TARGETS)])
    layers = Layers(seed)
    outputs = " ".join(layers.layer() for _ in range(10))
    graph = layers.graph
    got = tk.compile(graph.model(outputs), target=target).run(graph.inputs)
    for name, want in tk.evaluate(graph.model(outputs), graph.inputs).items():
        assert np.abs(got[name].astype(int) - want).max() <= 1, name
