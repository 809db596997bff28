import numpy as np
import pytest

import tensorkiln as tk
from harness import assert_same, check, floats, model_of, node, onnx_runtime, schedules_of
from lower.ops.several import check_all, check_varying, run_all


def heads(queries, keys, batch=2, shared=2):
    return {
        "q": floats(batch, 4, queries, 8),
        "k": floats(batch, shared, keys, 8, seed=1),
        "v": floats(batch, shared, keys, 12, seed=2),
    }


@pytest.mark.parametrize("shared", [4, 1])
def test_a_masked_row_gives_zeros_in_the_tiled_schedule(shared):
    mask = floats(19, 101) > 0
    mask[3], mask[4, :100] = False, False
    inputs = heads(19, 101, shared=shared) | {"m": mask}
    nodes = [node("Attention", "q k v m", softcap=2.0)]
    compiled = check(nodes, inputs, opset=24, oracle=tk.evaluate)
    assert "attention" in schedules_of(compiled)
    assert not compiled.run(inputs)["y"][:, :, 3].any()


def test_one_build_prefills_and_decodes():
    def feed(new, old):
        caches = {"pk": floats(1, 2, old, 8), "pv": floats(1, 2, old, 8, seed=1)}
        return {"q": floats(1, new, 32), "k": floats(1, new, 16), "v": floats(1, new, 16)} | caches

    options = {"is_causal": 1, "q_num_heads": 4, "kv_num_heads": 2}
    nodes = [node("Attention", "q k v _ pk pv", "y keys values", **options)]
    shapes = {"q": (1, "new", 32), "k": (1, "new", 16), "v": (1, "new", 16)}
    shapes |= dict.fromkeys(["pk", "pv"], (1, 2, "old", 8))
    model = model_of(nodes, feed(1, 1), opset=23, shapes=shapes)
    compiled = tk.compile(model, dims={"new": (1, 40), "old": (0, 120)})
    for inputs in (feed(40, 0), feed(1, 120), feed(9, 90)):
        assert_same(compiled.run(inputs), tk.evaluate(model, inputs))


def test_windows_lengths_and_a_short_mask():
    inputs = heads(5, 9) | {"m": floats(4, 1, 8), "n": np.array([3, 8])}
    rows = [
        ("Attention", "q k v m _ _ n", {"is_causal": 1}),
        ("Attention", "q k v _ _ _ n", {"left_window_size": 1, "right_window_size": 2}),
        ("Attention", "q k v", {"scale": 0.1, "softmax_precision": 11}),
    ]
    check_all(rows, inputs, opset=25, oracle=tk.evaluate)


def test_a_padding_mask_with_causality():
    mask = np.arange(6) < np.reshape([4, 6], (2, 1, 1, 1))
    rows = [("Attention", "q k v m", {"is_causal": 1})]
    inputs = heads(6, 6) | {"m": mask}
    got = check_all(rows, inputs, opset=23, oracle=tk.evaluate).run(inputs)
    spelled_out = inputs | {"m": mask & np.tri(6, dtype=bool)}
    model = model_of([node("Attention", "q k v m", "Attention0")], spelled_out, opset=23)
    assert_same(got, onnx_runtime(model, spelled_out))


def test_nan_in_a_query_reaches_only_its_row():
    inputs = heads(9, 20) | {"m": np.tri(9, 20, dtype=bool)}
    inputs["q"][0, 1, 2, 3] = np.nan
    (y,) = run_all([("Attention", "q k v m")], inputs, opset=23)
    assert np.isnan(y[0, 1, 2]).all()
    assert np.isnan(y).sum() == y.shape[3]


def test_heads_must_divide():
    with pytest.raises(tk.ModelError, match="must divide into 3 equal parts"):
        run_all([("Attention", "q k v")], heads(2, 2, shared=3), opset=23)


def test_rotary_embedding_of_varying_length():
    rows = [
        ("RotaryEmbedding", "x cos sin p", {"num_heads": 3, "interleaved": 1}),
        ("RotaryEmbedding", "x cos sin p", {"num_heads": 2, "rotary_embedding_dim": 8}),
    ]
    feeds = [{"x": floats(2, n, 24), "p": np.arange(2 * n).reshape(2, n)} for n in (5, 1)]
    caches = {"cos": floats(10, 4), "sin": floats(10, 4, seed=1)}
    shapes = {"x": (2, "n", 24), "p": (2, "n")}
    compiled = check_varying(rows, feeds, shapes, {"n": (1, 5)}, caches, opset=23)
    with pytest.raises(tk.InputError):
        compiled.run(feeds[0] | {"p": feeds[0]["p"] + 1})


def test_linear_attention_and_its_convolution_over_a_varying_length():
    def feed(n):
        sizes = {"q": 16, "k": 8, "v": 18, "decay": 2, "beta": 1}
        inputs = {name: floats(2, n, size) / 2 for name, size in sizes.items()}
        return inputs | {"past": floats(2, 2, 4, 9), "x": floats(2, 3, n)}

    nodes = [
        node("LinearAttention", "q k v past decay beta", "y state", q_num_heads=4, kv_num_heads=2),
        node("CausalConvWithState", "x w", "z history", activation="silu", dilation=2),
    ]
    shapes = {name: (2, "n", x.shape[2]) for name, x in feed(1).items() if name != "past"}
    shapes["x"] = (2, 3, "n")
    model = model_of(nodes, feed(1), {"w": floats(3, 1, 4)}, "y state z history", 29, shapes)
    compiled = tk.compile(model, dims={"n": (0, 6)})
    for inputs in (feed(6), feed(1), feed(0)):
        assert_same(compiled.run(inputs), tk.evaluate(model, inputs))


@pytest.mark.parametrize("queries", [1, 19])
def test_unused_rows_of_a_cache_may_hold_anything(queries):
    clean = heads(queries, 30) | {"n": np.array([21, 26])}
    stale = {name: array.copy() for name, array in clean.items()}
    for name, junk in (("k", np.nan), ("v", np.inf)):
        stale[name][0, :, 21:] = stale[name][1, :, 26:] = junk
    model = model_of([node("Attention", "q k v _ _ _ n")], clean, opset=24)
    want, compiled = onnx_runtime(model, clean), tk.compile(model)
    assert_same(compiled.run(stale), want)
    assert_same(tk.evaluate(model, stale), want)
    assert queries == 1 or "attention" in schedules_of(compiled)
