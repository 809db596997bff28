import numpy as np
import pytest

import assembly
import tensorkiln as tk
from elsewhere import require, runnable
from harness import assert_same, check, floats, model_of, node, onnx_runtime, schedules_of
from tensorkiln import te
from tensorkiln.runtime.toolchain import find_toolchain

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


@pytest.mark.parametrize("target", ["x86-64-v4", "x86-64-v3"])
@pytest.mark.parametrize(("queries", "keys"), [(48, 20), (127, 30), (801, 900)])
def test_each_width_of_panel(queries, keys, target, tmp_path):
    inputs = inputs_for(queries, keys, depth=64, features=64)
    model = model_of(NODES, inputs)
    compiled = runnable(tk.compile(model, target=target), tmp_path)
    assert_same(compiled.run(inputs), onnx_runtime(model, inputs))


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
    assert schedules_of(compiled)[-1] == "attention"
    for sizes in [(1, 1), (1, 200), (16, 5), (65, 97), (80, 192)]:
        assert_same(compiled.run(inputs_for(*sizes)), onnx_runtime(model, inputs_for(*sizes)))


def test_values_and_a_mask_that_are_computed_in_between():
    nodes = [
        *NODES[:2],
        node("Tanh", "mask", "soft"),
        node("ReduceMean", "soft axes", "row"),
        node("Add", "s row", "m"),
        NODES[3],
        node("MatMul", "v w", "values"),
        node("MatMul", "p values"),
    ]
    compiled = check(nodes, inputs_for(40, 50), {"w": floats(10, 20), "axes": np.array([2])})
    assert schedules_of(compiled)[-1] == "attention"


@pytest.mark.parametrize("spelling", ["quotient", "afterwards", "recomputed", "unnormalized"])
def test_any_spelling_of_the_softmax(spelling):
    data = {"q": floats(300, 8), "k": floats(200, 8, seed=1), "v": floats(200, 5, seed=2)}
    q, k, v = (te.placeholder(x.shape, name=name) for name, x in data.items())
    d, j = te.reduce_axis(8), te.reduce_axis(200)
    scores = te.compute((300, 200), lambda i, n: te.sum(q[i, d] * k[n, d], d) * 0.5)
    peak = te.compute((300,), lambda i: te.max(scores[i, j], j))
    powers = te.compute((300, 200), lambda i, n: te.exp(scores[i, n] - peak[i]))
    total = te.compute((300,), lambda i: te.sum(powers[i, j], j))
    formulas = {
        "quotient": lambda i, f: te.sum(powers[i, j] / total[i] * v[j, f], j),
        "afterwards": lambda i, f: te.sum(v[j, f] * powers[i, j], j) / total[i],
        "recomputed": lambda i, f: te.sum(te.exp(scores[i, j] - peak[i]) * v[j, f], j) / total[i],
        "unnormalized": lambda i, f: te.sum(powers[i, j] * v[j, f], j) + peak[i],
    }
    compiled = tk.build([q, k, v], {"y": te.compute((300, 5), formulas[spelling])})
    assert schedules_of(compiled) == ["attention"]

    s = data["q"].astype(float) @ data["k"].T * 0.5
    e = np.exp(s - s.max(1, keepdims=True))
    mixed = e @ data["v"]
    want = mixed + s.max(1)[:, None] if spelling == "unnormalized" else mixed / e.sum(1)[:, None]
    assert_same(compiled.run(data), {"y": want.astype(np.float32)})


def test_a_softmax_down_the_queries_is_no_attention():
    nodes = [*NODES[:3], node("Softmax", "m", "p", axis=2), NODES[4]]
    assert "attention" not in schedules_of(check(nodes, inputs_for(20, 20)))


def test_a_large_index_formula_is_not_copied_into_every_lane():
    n, d = te.Size("n", 1, 300), te.reduce_axis(16)
    x, table = te.placeholder((n, 16), name="x"), te.constant(floats(32))

    def score(i, j):
        distance = te.cast(abs(i - j) + 1, "float32")
        far = te.cast(te.log(distance / 8) / 2.77 * 8 + 8, "int32")
        bucket = te.where(distance < 8, te.cast(distance, "int32"), te.clamp(far, 0, 15))
        return (
            te.sum(x[i, d] * x[j, d], d)
            + table[te.as_index(bucket) % 16 + (j - i + 300) // 301 * 16]
        )

    compiled = tk.build([x], {"y": te.compute((n, n), score)})
    assert sum(file.stat().st_size for file in compiled.folder.glob("*.c")) < 250_000
    data, i = floats(37, 16), np.arange(37)
    distance = np.float32(abs(i[:, None] - i) + 1)
    far = np.clip((np.log(distance / 8) / 2.77 * 8 + 8).astype(int), 0, 15)
    bucket = np.where(distance < 8, distance.astype(int), far) + 16 * (i > i[:, None])
    assert_same({"y": compiled(data)}, {"y": data @ data.T + floats(32)[bucket]})


def test_two_maxima_between_the_products():
    nodes = [
        *NODES[:3],
        node("ReduceMax", "m last", "top"),
        node("Sub", "m top", "lowered"),
        node("Softmax", "lowered", "p"),
        NODES[-1],
    ]
    check(nodes, inputs_for(20, 30), {"last": np.array([-1])})


@pytest.mark.parametrize("precision", ["full", pytest.param("half", marks=pytest.mark.slow)])
def test_keys_that_a_causal_mask_hides_are_skipped_and_the_rest_are_not(precision):
    def inputs(queries, old):
        fresh = inputs_for(queries, queries, 32, 32)
        past = {"pk": floats(2, 3, old, 32, seed=3), "pv": floats(2, 3, old, 32, seed=4)}
        return {name: fresh[name] for name in "qkv"} | past

    causal = node("Attention", "q k v _ pk pv", "y keys values", is_causal=1)
    shapes = dict.fromkeys("qkv", (2, 3, "n", 32)) | dict.fromkeys(["pk", "pv"], (2, 3, "m", 32))
    model = model_of([causal], inputs(1, 1), opset=23, shapes=shapes)
    compiled = tk.compile(model, dims={"n": (1, 410), "m": (0, 100)}, precision=precision)
    for sizes in [(17, 0), (97, 0), (33, 63), (410, 81)]:
        want = tk.evaluate(model, inputs(*sizes))["y"]
        limit = 1e-5 if precision == "full" else 2e-3
        np.testing.assert_allclose(
            compiled.run(inputs(*sizes))["y"], want, 0, limit * np.abs(want).max()
        )


@pytest.mark.parametrize(("mask_rows", "threads"), [(1, 1), (1, 2), (256, 2)])
def test_wide_tiles_stay_in_registers(mask_rows, threads):
    require("x86-64")
    inputs = inputs_for(256, 192, depth=64, features=64) | {"mask": floats(2, 1, mask_rows, 192)}
    compiled = tk.compile(model_of(NODES, inputs), target="x86-64-v4", threads=threads)
    loops = assembly.inner_loops(compiled, find_toolchain())
    tiles = [loop for loop in loops if 32 <= len(loop.multiply_adds) <= 48]
    assert len(tiles) >= 2 and not [x for loop in tiles for x in loop.spills if "zmm" in x]
