import pytest

from harness import check, floats, node, schedules_of


@pytest.mark.parametrize("length", [32, 39, 200])
def test_softmax_is_one_pass_over_rows(length):
    assert schedules_of(check([node("Softmax", "x")], {"x": floats(3, 5, length)})) == ["rows"]


@pytest.mark.parametrize("length", [16, 23])
def test_shorter_rows_are_enough_for_eight_lanes(length):
    compiled = check([node("Softmax", "x")], {"x": floats(3, 5, length)}, target="x86-64-v3")
    assert schedules_of(compiled) == ["rows"]


def test_layer_normalisation_is_one_pass_over_rows():
    parameters = {"scale": floats(70), "bias": floats(70, seed=1)}
    compiled = check([node("LayerNormalization", "x scale bias")], {"x": floats(9, 70)}, parameters)
    assert schedules_of(compiled) == ["rows"]


@pytest.mark.parametrize("channels", [12, 20, 24, 32])
def test_a_depthwise_layer_joins_its_pointwise_one_though_vectors_are_not_full(channels):
    nodes = [
        node("Conv", "x first", "a"),
        node("Conv", "a depthwise", "b", group=channels, pads=[1] * 4),
        node("Relu", "b", "c"),
        node("Conv", "c pointwise", "d"),
        node("GlobalMaxPool", "d"),
    ]
    weights = {
        "first": floats(channels, 3, 1, 1),
        "depthwise": floats(channels, 1, 3, 3),
        "pointwise": floats(20, channels, 1, 1),
    }
    assert schedules_of(check(nodes, {"x": floats(1, 3, 41, 39)}, weights))[-2] == "bands"


def test_a_pool_joins_its_convolution():
    nodes = [
        node("Conv", "x w", "a"),
        node("Relu", "a", "b"),
        node("MaxPool", "b", "c", kernel_shape=[2, 2], strides=[2, 2]),
        node("GlobalAveragePool", "c"),
    ]
    compiled = check(nodes, {"x": floats(1, 1, 50, 50)}, {"w": floats(16, 1, 3, 3)})
    assert schedules_of(compiled)[0] == "bands"
    assert compiled.arena_bytes < 48 * 48 * 16 * 4 / 2


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("op", ["Softmax", "LpNormalization"])
@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_rows_take_over_the_buffer_that_they_read(op, order, threads):
    nodes = [
        node("MatMul", "x w", "a"),
        node(op, "a", "b"),
        node("Transpose", "b", "c", perm=order),
        node("MatMul", "c v"),
    ]
    weights = {"w": floats(8, 512), "v": floats(512, 16)}
    compiled = check(nodes, {"x": floats(512, 8)}, weights, exact=True, threads=threads)
    assert "rows" in schedules_of(compiled) and compiled.arena_bytes < 1.5 * 512 * 512 * 4
