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


@pytest.mark.parametrize("channels", [3, 8, 21])
@pytest.mark.parametrize("stride", [1, 2])
def test_depthwise_layers_with_channels_last(channels, stride):
    nodes = [
        node("Transpose", "x", "t", perm=[0, 3, 1, 2]),
        node("Conv", "t w", "c", group=channels, pads=[1] * 4, strides=[stride] * 2),
        node("Transpose", "c", perm=[0, 2, 3, 1]),
    ]
    compiled = check(nodes, {"x": floats(1, 9, 14, channels)}, {"w": floats(channels, 1, 3, 3)})
    assert schedules_of(compiled)[-1] == "stencil"


@pytest.mark.parametrize("length", [31, 64, 101])
def test_a_sum_along_memory(length):
    compiled = check([node("ReduceSum", "x")], {"x": floats(3, length)})
    assert schedules_of(compiled) == ["reduction"]


@pytest.mark.parametrize("stride", [1, 2])
def test_a_depthwise_layer_on_an_input_goes_plane_by_plane(stride):
    nodes = [node("Conv", "x w", group=12, pads=[1, 1, 1, 1], strides=[stride, stride])]
    compiled = check(nodes, {"x": floats(1, 12, 41, 67)}, {"w": floats(12, 1, 3, 3)})
    assert schedules_of(compiled) == ["planes"]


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
