"""Nests over flat buffers, each with its answer from NumPy."""

import numpy as np

from loops.interpreter import Interpreter
from tensorkiln import te
from tensorkiln.dtypes import FLOAT32, dtype_of
from tensorkiln.loops.buffers import Argument
from tensorkiln.loops.statements import Nest
from tensorkiln.te import Axis, Size

ROWS = 4


class Problem:
    """A result of ROWS by `width`, from `x` of the same shape. `n` is the width as code sees it."""

    def __init__(self, formula, width, varying=False):
        self.n = Size("n", 0, 40) if varying else width
        self.sizes = {self.n: width} if varying else {}
        self.random, self.memory, self.width = np.random.default_rng(width), {}, width
        self.i, self.j = Axis("i", ROWS), Axis("j", self.n)
        self.array = self.random.standard_normal((ROWS, width)).astype(np.float32)
        self.x = self.reader(self.array)
        value, self.want = formula(self)
        self.result = Argument(ROWS * te.upper(self.n), FLOAT32, "y")
        self.nest = Nest((self.i, self.j), self.result[self.i * self.n + self.j], value)

    def reader(self, array):
        buffer = Argument(array.size, dtype_of(array.dtype), "x")
        self.memory[buffer] = array.ravel()
        return lambda i, j: buffer[i * self.n + j]

    def check(self, block):
        self.memory[self.result] = np.full(self.array.size, np.nan, np.float32)
        interpreter = Interpreter(self.memory, self.sizes)
        interpreter.run(block)
        want = np.broadcast_to(self.want, self.array.shape).ravel()
        np.testing.assert_allclose(self.memory[self.result], want, 1e-5, 1e-5)
        return interpreter


def elementwise(p):
    x = p.x(p.i, p.j)
    return te.where(x > 0, te.exp(x) * x, p.x(0, p.j)), np.where(
        p.array > 0, np.exp(p.array) * p.array, p.array[0]
    )


def without_vector_form(p):
    wide = te.cast(p.x(p.i, p.j), "float64")
    return te.cast(te.sin(wide), "float32") + p.j, np.sin(p.array) + np.arange(p.width)


def mirrored(p):
    return p.x(p.i, p.n - 1 - p.j), p.array[:, ::-1]


def padded(p):
    value = te.where(p.j >= 2, p.x(p.i, p.j - 2), 7)
    return value, np.pad(p.array, ((0, 0), (2, 0)), constant_values=7)[:, : p.width]


def gathered_under_a_guard(p):
    places = p.random.integers(-9, p.width, p.array.shape).astype(np.int32)
    place = p.reader(places)(p.i, p.j)
    want = np.where(places >= 0, np.take_along_axis(p.array, places.clip(0), 1), 0)
    return te.where(place >= 0, p.x(p.i, place), 0), want


def product(p):
    k = Axis("k", ROWS)
    return te.sum(p.x(k, p.j) * te.cast(k + p.i, "float32"), k), np.add.outer(
        range(ROWS), range(ROWS)
    ) @ p.array


def softmax(p):
    k, m = Axis("k", p.n), Axis("m", p.n)
    top = te.max(p.x(p.i, m), m)
    value = te.exp(p.x(p.i, p.j) - top) / te.sum(te.exp(p.x(p.i, k) - top), k)
    return value, np.exp(p.array) / np.exp(p.array).sum(1, keepdims=True)


def sum_under_a_guard(p):
    k = Axis("k", 2)
    value = te.where(p.i > 0, te.sum(p.x(p.i - k, p.j), k), -1)
    return value, np.vstack([np.full(p.width, -1), p.array[1:] + p.array[:-1]])


def running_sum(p):
    """The reduction's extent depends on where it is."""
    k = Axis("k", p.i + 1)
    return te.sum(p.x(k, p.j), k), p.array.cumsum(0)


def running_sum_along_the_vector(p):
    k = Axis("k", p.j + 1)
    return te.sum(p.x(p.i, k), k), p.array.cumsum(1)


def product_in_a_scalar_epilogue(p):
    total, want = product(p)
    return te.cast(te.sin(te.cast(total, "float64") / 64), "float32"), np.sin(want / 64)


def product_in_a_condition(p):
    """Its index has a condition of its own, which guards nothing that the branches read."""
    total, want = product(p)
    total += p.x(te.where(te.equal(p.i, 1), 0, p.i), p.j)
    want = want + p.array[[0, 0, 2, 3]]
    return te.where(total < 0, total / 8, total), np.where(want < 0, want / 8, want)


FORMULAS = [
    elementwise,
    without_vector_form,
    mirrored,
    padded,
    gathered_under_a_guard,
    product,
    product_in_a_scalar_epilogue,
    product_in_a_condition,
    softmax,
    sum_under_a_guard,
    running_sum,
    running_sum_along_the_vector,
]
