import numpy as np
import pytest

import tensorkiln as tk
from harness import check, floats, model_of, node, schedules_of


@pytest.mark.parametrize("length", [1, 7, 8, 9, 33])
def test_elementwise_on_both_sides_of_a_vector(length):
    nodes = [node("Mul", "x scale", "m"), node("Tanh", "m")]
    check(nodes, {"x": floats(3, length)}, {"scale": floats(length)})


def test_a_transposition_goes_by_strips():
    assert schedules_of(check([node("Transpose", "x")], {"x": floats(37, 50)})) == ["transpose"]


@pytest.mark.parametrize("length", [31, 64, 101])
def test_a_sum_along_memory(length):
    compiled = check([node("ReduceSum", "x")], {"x": floats(3, length)})
    assert schedules_of(compiled) == ["reduction"]


def test_taps_that_read_only_padding_are_left_out():
    nodes = [node("Conv", "x w", pads=[12, 2, 12, 2], dilations=[12, 2])]
    weights = {"w": floats(32, 32, 3, 3)}
    compiled = check(nodes, {"x": floats(1, 32, 9, 9)}, weights, exact=True)
    assert compiled.weight_bytes < 0.4 * weights["w"].nbytes


def test_the_remainder_of_floats_is_exact():
    random = np.random.default_rng(0)
    a, b = (
        np.float32(random.normal(size=4096) * 10.0 ** random.integers(-3, 4, 4096)) for _ in "ab"
    )
    a[:512] = b[:512] * random.integers(-5000, 5000, 512)
    a[-4:], b[-8:-4] = [np.inf, np.nan, -0.0, 1e-42], [0, np.inf, np.nan, 1e-42]
    inputs = {"a": a, "b": b}
    got = tk.compile(model_of([node("Mod", "a b", fmod=1)], inputs)).run(inputs)["y"]
    with np.errstate(invalid="ignore"):
        want = np.fmod(a, b)
    np.testing.assert_array_equal(got, want)
    assert (np.signbit(got) == np.signbit(want))[~np.isnan(want)].all()
