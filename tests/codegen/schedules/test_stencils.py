import numpy as np
import pytest

import tensorkiln as tk
from elsewhere import require
from harness import check, floats, model_of, node, schedules_of


def channels_last(op, **attributes):
    return [
        node("Transpose", "x", "t", perm=[0, 3, 1, 2]),
        node(op, "t w", "c", **attributes),
        node("Transpose", "c", perm=[0, 2, 3, 1]),
    ]


@pytest.mark.parametrize("channels", [3, 8, 12, 21])
@pytest.mark.parametrize(("stride", "width"), [(1, 13), (1, 16), (2, 14)])
def test_depthwise_layers_with_channels_last(channels, stride, width):
    nodes = channels_last("Conv", group=channels, pads=[1] * 4, strides=[stride] * 2)
    compiled = check(nodes, {"x": floats(1, 9, width, channels)}, {"w": floats(channels, 1, 3, 3)})
    assert schedules_of(compiled)[-1] == "stencil"


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("taps", [3, 5])
def test_a_depthwise_layer_on_an_input_goes_plane_by_plane(stride, taps):
    nodes = [node("Conv", "x w", group=12, pads=[1, 1, 1, 1], strides=[stride, stride])]
    compiled = check(nodes, {"x": floats(1, 12, 41, 67)}, {"w": floats(12, 1, taps, taps)})
    assert schedules_of(compiled) == ["planes"]


@pytest.mark.parametrize("target", ["native", "x86-64", "wasm32"])
@pytest.mark.parametrize("weight", [np.int8, np.uint8])
@pytest.mark.parametrize("operand", [np.int8, np.uint8])
def test_integer_windows_are_exact_for_either_sign(operand, weight, target):
    require(target)
    random = np.random.default_rng(0)
    x = random.integers(0, 256, (1, 7, 10, 40), np.uint8).view(operand)
    w = random.integers(0, 256, (40, 1, 3, 3), np.uint8).view(weight)
    model = model_of(channels_last("ConvInteger", group=40), {"x": x}, {"w": w})
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(np.int32), (3, 3), (1, 2))
    want = (windows * w[:, 0]).sum((-2, -1))
    np.testing.assert_array_equal(tk.compile(model, target=target)(x), want)


def test_a_pool_whose_divisor_depends_on_the_pixel():
    nodes = [
        node("Transpose", "x", "t", perm=[0, 3, 1, 2]),
        node("AveragePool", "t", "c", kernel_shape=[3, 3], pads=[1] * 4),
        node("Transpose", "c", perm=[0, 2, 3, 1]),
    ]
    check(nodes, {"x": floats(1, 6, 16, 8)})
