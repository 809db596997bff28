import ml_dtypes
import numpy as np
import pytest

import tensorkiln as tk
from elsewhere import runnable
from harness import floats, model_of, node


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("rows", [1, 20, 100])
def test_weights_keep_their_two_bytes(dtype, rows):
    x, w = floats(rows, 96).astype(dtype), floats(96, 64).astype(dtype)
    nodes = [node("MatMul", "x w", "p"), node("Mul", "p s")]
    scale = floats(64).astype(dtype)
    compiled = tk.compile(model_of(nodes, {"x": x}, {"w": w, "s": scale}))
    want = x.astype(np.float64) @ w.astype(np.float64) * scale.astype(np.float64)
    assert compiled.weight_bytes < 1.1 * w.nbytes
    limit = float(ml_dtypes.finfo(dtype).eps)
    np.testing.assert_allclose(compiled(x).astype(np.float64), want, rtol=limit, atol=1e-4)


@pytest.mark.parametrize("target", ["x86-64-v4", "x86-64-v3", "x86-64", "aarch64"])
def test_every_float16_converts_both_ways(target, tmp_path):
    half = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        ties = (half.astype(np.float32) + np.roll(half, 1)) / 2
        wanted = half.astype(np.float32), ties.astype(np.float16)
    nodes = [node("Cast", "h", "wide", to=1), node("Cast", "f", "narrow", to=10)]
    model = model_of(nodes, {"h": half, "f": ties}, outputs="wide narrow")
    results = runnable(tk.compile(model, target=target), tmp_path)(half, ties)
    for got, want in zip(results, wanted, strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    ("last", "options", "rounds"),
    [("Identity", {}, False), ("Identity", {"exact": True}, True), ("Ceil", {}, True)],
)
def test_a_result_is_rounded_between_nodes_where_that_would_show(last, options, rounds):
    x = np.full(16, 0.25, np.float16)
    nodes = [node("Add", "x big", "a"), node("Sub", "a big", "b"), node(last, "b")]
    compiled = tk.compile(model_of(nodes, {"x": x}, {"big": np.float16(2048)}), **options)
    np.testing.assert_array_equal(compiled(x), np.zeros(16) if rounds else x)
