import numpy as np
import pytest

import tensorkiln as tk
from elsewhere import runnable
from harness import assert_same, check, floats, model_of, node, onnx_runtime, schedules_of
from tensorkiln import te
from tensorkiln.codegen import targets
from tensorkiln.codegen.schedules import Machine
from tensorkiln.compiler import compile_model
from tensorkiln.options import Observer, Options

TARGETS = [name for name, target in targets.TARGETS.items() if targets.host_can_run(target)]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 40, 70), (7, 9, 15), (13, 33, 17)])
@pytest.mark.parametrize("constant", [True, False])
def test_products_on_both_sides_of_a_tile(rows, depth, columns, constant, target):
    x, weights = {"x": floats(2, rows, depth)}, {"w": floats(depth, columns)}
    given = (x, weights) if constant else (x | weights, {})
    compiled = check([node("MatMul", "x w")], *given, target=target)
    assert schedules_of(compiled) == ["contraction"]


def test_rows_in_several_cache_blocks():
    weights = {"w": floats(700, 50), "b": floats(50)}
    check([node("Gemm", "x w b")], {"x": floats(301, 700)}, weights)


@pytest.mark.parametrize("threads", [1, 2])
def test_rows_whose_terms_lie_far_apart(threads):
    nodes = [node("Transpose", "x", "t", perm=[0, 2, 1]), node("MatMul", "t w")]
    check(nodes, {"x": floats(2, 40, 323)}, {"w": floats(40, 100)}, threads=threads)


def test_every_size_of_a_varying_product():
    inputs = {"a": floats(1, 9), "b": floats(9, 1)}
    model = model_of([node("MatMul", "a b")], inputs, shapes={"a": ["m", 9], "b": [9, "n"]})
    compiled = tk.compile(model, dims={"m": (0, 40), "n": (0, 40)})
    assert schedules_of(compiled) == ["contraction"]
    for m in range(15):
        for n in (0, 1, 7, 8, 9, 16, 17, 39):
            a, b = floats(m, 9), floats(9, n)
            assert_same({"y": compiled(a, b)}, {"y": a @ b})


def test_products_of_one_matrix_are_one_kernel():
    weights = {name: floats(24, 20, seed=seed) for seed, name in enumerate("abc")}
    nodes = [node("MatMul", f"x {name}", f"y{name}") for name in "abc"]
    compiled = check(nodes, {"x": floats(11, 24)}, weights, "ya yb yc")
    assert schedules_of(compiled) == ["contraction"]


def test_the_tuned_schedule_agrees_with_the_plain_one():
    inputs = {"x": floats(2, 12, 9, 11)}
    convolution = node("Conv", "x w", group=2, strides=[2, 1], pads=[1, 0, 2, 1])
    model = model_of([convolution], inputs, {"w": floats(20, 6, 3, 2)})
    options = Options("plain", Machine(targets.resolve("native"), plain=True))
    plain = compile_model(model, options, Observer())
    assert set(schedules_of(plain)) == {"plain"}
    assert_same(tk.compile(model).run(inputs), plain.run(inputs))
    assert_same(plain.run(inputs), onnx_runtime(model, inputs))


@pytest.mark.skipif(targets.resolve("native").machine != "x86_64", reason="only x86 flushes")
def test_denormals_are_zero_in_a_product_unless_exact():
    x = np.full((16, 32), 1e-40, np.float32)
    model = model_of([node("MatMul", "x w")], {"x": x}, {"w": np.ones((32, 16), np.float32)})
    assert not tk.compile(model)(x).any()
    assert (x * np.float32(2)).all(), "the caller's mode is restored"
    np.testing.assert_array_equal(tk.compile(model, exact=True)(x), x[:, :16] * 32)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("shape", [["m", 700], ["n", 700, "m"]])
def test_the_cache_blocks_follow_the_size_of_a_call(shape, threads):
    weights = floats(700, 50)
    turn = node("Transpose", "x", "t", perm=[0, 2, 1] if "n" in shape else [0, 1])

    def example(**sizes):
        return floats(*(sizes.get(size, size) for size in shape))

    nodes, dims = [turn, node("MatMul", "t w")], {"m": (0, 900), "n": (1, 3)}
    model = model_of(nodes, {"x": example(m=1, n=1)}, {"w": weights}, shapes={"x": shape})
    dims = {name: sizes for name, sizes in dims.items() if name in shape}
    compiled = tk.compile(model, dims=dims, threads=threads)
    for m, n in ((0, 1), (1, 1), (7, 3), (130, 2), (451, 1), (900, 3)):
        x = example(m=m, n=n)
        rows = x.swapaxes(1, 2) if "n" in shape else x
        assert_same({"y": compiled(x)}, {"y": rows.astype(np.float64).dot(weights).astype(x.dtype)})


@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(61, 9001, 50), (300, 8192, 70)])
def test_a_long_sum_is_split_and_gives_the_same_bits_on_any_threads(rows, depth, columns, constant):
    x, weights = {"x": floats(rows, depth)}, {"w": floats(depth, columns)}
    inputs, constants = (x, weights) if constant else (x | weights, {})
    nodes, constants = (
        [node("Gemm", "x w b", "g"), node("Relu", "g")],
        constants | {"b": floats(columns)},
    )
    one = check(nodes, inputs, constants)
    assert "totals (scratch)" in [buffer.name for buffer in one.manifest.peak]
    three = tk.compile(model_of(nodes, inputs, constants), threads=3)
    np.testing.assert_array_equal(three.run(inputs)["y"], one.run(inputs)["y"])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["float32", "int8", "uint8"])
def test_a_scale_for_each_block_of_a_sum(dtype, target):
    random = np.random.default_rng(0)
    data = random.integers(0, 100, (7, 5, 30)).astype(dtype)
    codes = random.integers(-60, 60, (5, 30, 37)).astype(
        "float32" if dtype == "float32" else "int8"
    )
    x, w, scales = te.placeholder(data.shape, dtype), te.constant(codes), floats(5, 37)
    block, k, wide = (
        te.reduce_axis(5),
        te.reduce_axis(30),
        "float32" if dtype == "float32" else "int32",
    )

    def element(i, n):
        part = te.sum(te.cast(x[i, block, k], wide) * te.cast(w[block, k, n], wide), k)
        return te.sum(te.cast(part, "float32") * te.constant(scales)[block, n], block)

    compiled = tk.build([x], {"y": te.compute((7, 37), element)}, target=target)
    assert schedules_of(compiled) == ["contraction" if dtype == "float32" else "integer"]
    want = np.einsum("ibk,bkn,bn->in", data.astype(float), codes, scales)
    assert_same({"y": compiled(data)}, {"y": want.astype(np.float32)})


@pytest.mark.parametrize("target", TARGETS)
def test_a_weight_is_stored_once_for_any_number_of_rows(target):
    nodes = [node("MatMul", f"{name} w", f"y{name}") for name in "abc"]
    inputs = {"a": floats(1, 96), "b": floats(64, 96), "c": floats(5, 96)}
    compiled = check(nodes, inputs, {"w": floats(96, 400)}, "ya yb yc", target=target)
    assert compiled.weight_bytes < 1.01 * 96 * 400 * 4


@pytest.mark.parametrize("twin", [False, True])
def test_a_tied_embedding_is_stored_once(twin):
    table = floats(1001, 48)
    turn = [] if twin else [node("Transpose", "e", "t")]
    nodes = [node("Gather", "e ids", "x"), *turn, node("MatMul", "x t", "p"), node("Div", "p k")]
    constants = {"e": table, "k": np.float32(3)} | ({"t": table.T.copy()} if twin else {})
    compiled = check(nodes, {"ids": np.array([0, 1000, -1, 17, 512])}, constants)
    assert compiled.weight_bytes < 1.02 * table.nbytes


def test_a_tied_embedding_of_integers_is_stored_once():
    table = np.random.default_rng(0).integers(-60, 60, (500, 64), np.int8)
    nodes = [
        node("Gather", "e ids", "x"),
        node("Transpose", "e", "t"),
        node("MatMulInteger", "x t"),
    ]
    compiled = check(nodes, {"ids": np.array([0, 499, 17])}, {"e": table}, oracle=tk.evaluate)
    assert compiled.weight_bytes < 1.15 * table.nbytes


@pytest.mark.parametrize("target", ["x86-64-v4", "x86-64-v3", "x86-64", "aarch64", "portable"])
def test_doubles(target, tmp_path):
    x, z, w = (np.random.default_rng(n).normal(size=(37, 37)) for n in range(3))
    nodes = [node("MatMul", "x z", "p"), node("Relu", "p", "r"), node("MatMul", "r w")]
    compiled = tk.compile(model_of(nodes, {"x": x, "z": z}, {"w": w}), target=target)
    assert ("contraction" in schedules_of(compiled)) == (target != "portable")
    np.testing.assert_allclose(runnable(compiled, tmp_path)(x, z), (x @ z).clip(0) @ w, atol=1e-11)


@pytest.mark.parametrize("target", ["x86-64-v4", "x86-64-v3"])
@pytest.mark.parametrize(("channels", "taps", "stride"), [(3, 3, 2), (3, 7, 2), (20, 3, 1)])
def test_narrow_convolutions_whose_rows_share_loads(channels, taps, stride, target, tmp_path):
    nodes = [
        node("Transpose", "x", "t", perm=[0, 3, 1, 2]),
        node("Conv", "t w", "c", strides=[stride] * 2),
        node("Transpose", "c", perm=[0, 2, 3, 1]),
    ]
    inputs = {"x": floats(1, 9, 45, channels)}
    model = model_of(nodes, inputs, {"w": floats(7, channels, taps, taps)})
    compiled = runnable(tk.compile(model, target=target, exact=True), tmp_path)
    assert_same(compiled.run(inputs), onnx_runtime(model, inputs))
