"""The error of a sum does not grow with its length, in any layout."""

import numpy as np
import pytest

import tensorkiln as tk
from harness import floats, model_of, node
from tensorkiln import te

COUNT = 1 << 24


@pytest.mark.parametrize("target", ["native", "portable"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [((COUNT,), [0]), ((COUNT // 16, 16), [0]), ((4099, 3, 1361), [0, 2]), ((COUNT - 3, 1), [0])],
)
def test_sixteen_million_elements(shape, axes, target):
    x = np.full(shape, 0.1, np.float32)
    x.ravel()[::7] = 1000.3
    model = model_of([node("ReduceSum", "x axes")], {"x": x}, {"axes": np.array(axes)})
    want = x.sum(tuple(axes), np.float64, keepdims=True)
    np.testing.assert_allclose(tk.compile(model, target=target)(x), want, rtol=1e-5)


@pytest.mark.parametrize("target", ["native", "portable"])
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (1, 16), (24, 16)])
def test_long_products(rows, columns, target):
    depth = COUNT // max(rows, columns) - 1
    a, b = np.full((rows, depth), 0.1, np.float32), np.full((depth, columns), 0.7, np.float32)
    compiled = tk.compile(model_of([node("MatMul", "a b")], {"a": a, "b": b}), target=target)
    np.testing.assert_allclose(compiled(a, b), float(a[0, 0]) * float(b[0, 0]) * depth, rtol=1e-5)


def test_every_term_of_a_varying_sum_counts_once():
    inputs, shapes = {"x": floats(1, 1, 5)}, {"x": ["m", "n", 5]}
    model = model_of(
        [node("ReduceSum", "x axes")], inputs, {"axes": np.array([0, 1])}, shapes=shapes
    )
    compiled = tk.compile(model, dims={"m": (0, 300), "n": (0, 9000)})
    for m, n in ((0, 5), (5, 0), (1, 63), (1, 64), (3, 65), (129, 2), (2, 4097), (300, 130)):
        x = np.arange(m * n * 5, dtype=np.float32).reshape(m, n, 5) % 13
        np.testing.assert_array_equal(compiled(x), x.sum((0, 1), keepdims=True))


def test_a_maximum_shares_the_runs_of_a_sum():
    x, k = te.placeholder((1000, 3)), te.reduce_axis(1000)
    y = te.compute((3,), lambda i: te.sum(x[k, i], k) - te.max(x[k, i], k))
    data = floats(1000, 3)
    np.testing.assert_allclose(tk.build([x], [y])(data), data.sum(0) - data.max(0), atol=1e-4)
