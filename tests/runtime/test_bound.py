"""From its second call on, a small model takes a shorter way, which must behave like the first."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorkiln as tk
from harness import floats
from texts import parsed

TEXT = """(float[3,4] x, int64[2] i) => (y, z) {
    y = Gather(x, i)
    z = Neg(x)
}"""
X, ROWS = floats(3, 4), np.array([2, 0])


@pytest.fixture
def model():
    compiled = tk.compile(parsed(TEXT))
    compiled(X, ROWS)
    return compiled


def test_each_call_has_results_of_its_own(model):
    first, second = model.run({"i": ROWS, "x": X}), model(2 * X, ROWS[::-1])
    assert list(first) == ["y", "z"]
    np.testing.assert_array_equal(first["y"], X[ROWS])
    np.testing.assert_array_equal(second[0], 2 * X[ROWS[::-1]])


@pytest.mark.parametrize("x", [np.asfortranarray(X), X.tolist(), X.astype(">f4")])
def test_inputs_are_converted_as_at_first(model, x):
    np.testing.assert_array_equal(model(x, ROWS)[1], -X)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": X[:1], "i": ROWS}, "shape"),
        ({"x": X}, "'i'"),
        ({"x": X, "i": ROWS, "j": ROWS}, "'j'"),
        ({"x": X, "i": ROWS + 5}, "index"),
    ],
)
def test_bad_calls_are_refused_as_at_first(model, inputs, message):
    with pytest.raises(tk.InputError, match=message):
        model.run(inputs)


def test_threads_do_not_share_arrays(model):
    def agrees(n):
        return all(np.array_equal(model(X + n, ROWS)[1], -(X + n)) for _ in range(300))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, range(4)))
