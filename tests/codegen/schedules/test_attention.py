import numpy as np
import pytest

import tensorkiln as tk
from harness import assert_same, check, floats, model_of, node, onnx_runtime, schedules_of

NODES = [
    node("Transpose", "k", "t", perm=[0, 1, 3, 2]),
    node("MatMul", "q t", "s"),
    node("Add", "s mask", "m"),
    node("Softmax", "m", "p"),
    node("MatMul", "p v"),
]


def inputs_for(queries, keys, depth=12, features=10):
    return {
        "q": floats(2, 3, queries, depth),
        "k": floats(2, 3, keys, depth, seed=1),
        "v": floats(2, 3, keys, features, seed=2),
        "mask": floats(2, 1, queries, keys),
    }


@pytest.mark.parametrize(("queries", "keys"), [(9, 3), (16, 96), (17, 97), (70, 250)])
def test_sizes_around_a_panel_and_a_chunk(queries, keys):
    assert schedules_of(check(NODES, inputs_for(queries, keys))) == ["attention"]


def test_fewer_queries_are_enough_for_eight_lanes():
    assert schedules_of(check(NODES, inputs_for(5, 3), target="x86-64-v3")) == ["attention"]


def test_the_scores_take_no_room():
    compiled = check(NODES, inputs_for(400, 400))
    assert compiled.arena_bytes < 400 * 400 * 4 / 10


def test_a_chunk_that_is_masked_out_whole():
    inputs = inputs_for(8, 200)
    inputs["mask"][..., :150] = -np.inf
    inputs["mask"][0, 0, 3] = -np.inf
    compiled = check(NODES, inputs, oracle=tk.evaluate)
    assert np.isnan(compiled.run(inputs)["y"][0, :, 3]).all()


def test_a_causal_mask_by_selection():
    nodes = [*NODES[:2], node("Where", "keep s lowest", "m"), *NODES[3:]]
    constants = {"keep": np.tri(20, dtype=bool), "lowest": np.float32(-1e30)}
    assert schedules_of(check(nodes, inputs_for(20, 20), constants)) == ["attention"]


def test_weights_that_are_an_output_too_are_stored():
    assert "attention" not in schedules_of(check(NODES, inputs_for(8, 20), outputs="p y"))


def test_varying_lengths():
    shapes = {"q": [2, 3, "n", 12], "k": [2, 3, "m", 12], "v": [2, 3, "m", 10]}
    model = model_of(NODES, inputs_for(1, 1), shapes=shapes | {"mask": [2, 1, "n", "m"]})
    compiled = tk.compile(model, dims={"n": (1, 80), "m": (1, 200)})
    assert schedules_of(compiled) == ["attention"]
    for sizes in [(1, 1), (1, 200), (16, 5), (65, 97), (80, 192)]:
        assert_same(compiled.run(inputs_for(*sizes)), onnx_runtime(model, inputs_for(*sizes)))
