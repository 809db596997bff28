import re

import numpy as np
import pytest

from harness import check, floats, ints, node, schedules_of

IMAGE = {"x": floats(1, 4, 10, 10)}


def test_batch_norm_activation_and_residual_join_the_convolution():
    statistics = {name: floats(16, seed=seed) for seed, name in enumerate(["scale", "b", "mean"])}
    constants = {"w": floats(16, 4, 1, 1), "variance": floats(16) ** 2 + 1, **statistics}
    nodes = [
        node("Conv", "x w", "c"),
        node("BatchNormalization", "c scale b mean variance", "n"),
        node("Add", "n skip", "a"),
        node("Relu", "a"),
    ]
    compiled = check(nodes, IMAGE | {"skip": floats(1, 16, 10, 10)}, constants)
    assert schedules_of(compiled) == ["contraction"]
    # One panel, one bias, and room to read past them.
    assert compiled.weight_bytes == 4 * (16 * 4 + 16) + 64


def test_an_infinite_scale_is_not_folded():
    constants = {"w": floats(6, 8), "scale": np.array([np.inf, *range(1, 8)], np.float32)}
    check([node("MatMul", "x w", "p"), node("Mul", "p scale")], {"x": floats(5, 6)}, constants)


def test_views_cost_no_kernel():
    nodes = [
        node("Reshape", "x shape", "r"),
        node("Transpose", "r", "t"),
        node("Slice", "t starts ends", "s"),
        node("MatMul", "s w"),
    ]
    constants = {"shape": ints(4, 100), "starts": ints(3), "ends": ints(50), "w": floats(4, 16)}
    assert schedules_of(check(nodes, IMAGE, constants)) == ["contraction"]


def test_a_mirrored_border_is_copied_for_the_windows_that_slide_over_it():
    nodes = [node("Pad", "x pads", "p", mode="reflect"), node("Conv", "p w")]
    constants = {"pads": ints(0, 0, 1, 1, 0, 0, 1, 1), "w": floats(32, 32, 3, 3)}
    assert schedules_of(check(nodes, {"x": floats(1, 32, 24, 24)}, constants))[-1] == "winograd"


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_an_upsampled_image_keeps_its_channels_last(mode, tmp_path):
    nodes = [
        node("Conv", "x w", "a"),
        node("Resize", "a _ scales", "b", mode=mode),
        node("Concat", "b b", "c", axis=1),
        node("Conv", "c v"),
    ]
    constants = {"w": floats(32, 8, 1, 1), "v": floats(16, 64, 1, 1)}
    constants["scales"] = np.float32([1, 1, 4, 4])
    check(nodes, {"x": floats(1, 8, 6, 6)}, constants, dump=tmp_path)
    offset = re.search(r"reduce_add\(c\[(.*?)\]", (tmp_path / "4-layout.txt").read_text())[1]
    assert "c" in offset.split(" + ")


def test_producers_write_straight_into_a_concatenation():
    nodes = [
        node("Exp", "x", "a"),
        node("Tanh", "x", "b"),
        node("Concat", "a b", "c", axis=1),
        node("GlobalMaxPool", "c"),
    ]
    compiled = check(nodes, IMAGE)
    assert len(schedules_of(compiled)) == 3
    assert compiled.arena_bytes == 2 * IMAGE["x"].nbytes


def test_the_arena_is_reused_along_a_chain():
    weights = {f"w{n}": floats(32, 32, seed=n) / 6 for n in range(8)}
    nodes = [node("MatMul", f"x{n} w{n}", f"x{n + 1}") for n in range(8)]
    assert check(nodes, {"x0": floats(20, 32)}, weights).arena_bytes == 2 * 20 * 32 * 4


def test_a_residual_is_added_in_place():
    weights = {"up": floats(8, 64), "down": floats(64, 8), "again": floats(8, 64, seed=1)}
    nodes = [
        node("MatMul", "x up", "wide"),
        node("MatMul", "wide down", "narrow"),
        node("MatMul", "narrow again", "update"),
        node("Add", "update wide", "sum"),
        node("MatMul", "sum down"),
    ]
    assert check(nodes, {"x": floats(20, 8)}, weights).arena_bytes == 20 * (64 + 8) * 4
