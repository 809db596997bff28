import numpy as np
import pytest

import tensorkiln as tk
from harness import assert_same, check, floats, model_of, node, onnx_runtime, schedules_of
from tensorkiln import builds
from tensorkiln.codegen import targets
from tensorkiln.codegen.schedules import Machine
from tensorkiln.compiler import Observer, Options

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
    plain = builds.generate(model, options, Observer())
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
