import pytest

from harness import check, floats, node, schedules_of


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
