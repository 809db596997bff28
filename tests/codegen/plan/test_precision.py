import numpy as np
import pytest

import tensorkiln as tk
from elsewhere import runnable
from harness import floats, model_of, node, onnx_runtime, run_testbench, schedules_of

PRODUCT = [node("Gemm", "x w b")]
WEIGHTS = {"w": floats(384, 200, seed=1), "b": floats(200)}


def half(nodes, inputs, constants=None, shapes=None, **options):
    model = model_of(nodes, inputs, constants, shapes=shapes)
    return model, tk.compile(model, precision="half", **options)


def error(got, want):
    return np.linalg.norm(got.astype(np.float64) - want) / np.linalg.norm(want)


def exact_product(x):
    with np.errstate(invalid="ignore"):
        return x.astype(np.float64) @ WEIGHTS["w"] + WEIGHTS["b"]


@pytest.fixture(scope="module")
def product():
    return half(PRODUCT, {"x": floats(13, 384)}, WEIGHTS)[1]


@pytest.mark.parametrize("target", ["x86-64-v4", "x86-64-v3", "x86-64", "aarch64", "wasm32"])
def test_a_product_is_as_accurate_as_float16_operands(target, tmp_path):
    x = floats(13, 384)
    _, compiled = half(PRODUCT, {"x": x}, WEIGHTS, target=target)
    rounded = [each.astype(np.float16).astype(np.float64) for each in (x, WEIGHTS["w"])]
    limit = error(rounded[0] @ rounded[1] + WEIGHTS["b"], exact_product(x))
    assert 1e-5 < error(runnable(compiled, tmp_path)(x), exact_product(x)) < limit
    assert compiled.weight_bytes < 0.56 * WEIGHTS["w"].nbytes
    assert compiled.manifest.precision == "half"


def test_a_row_of_zeros_gives_the_bias(product):
    x = floats(13, 384)
    x[4] = 0
    np.testing.assert_array_equal(product(x)[4], WEIGHTS["b"])


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_reaches_its_own_row_alone(product, value):
    clean = floats(13, 384)
    x = clean.copy()
    x[5, 77] = value
    got = product(x)
    np.testing.assert_array_equal(got[5], exact_product(x)[5])
    np.testing.assert_array_equal(np.delete(got, 5, 0), np.delete(product(clean), 5, 0))


def test_opposite_infinities_give_nan(product):
    x = floats(13, 384)
    x[0, :2] = np.inf
    assert np.isnan(product(x)[0, np.isnan(exact_product(x)[0])]).all()


@pytest.mark.parametrize("scale", [1e-12, 1e12, 1e25, 1e35])
def test_the_range_is_far_wider_than_float16s(scale):
    x = floats(13, 384) * np.float32(scale)
    _, compiled = half([node("MatMul", "x w")], {"x": x}, {"w": WEIGHTS["w"]})
    assert error(compiled(x), x.astype(np.float64) @ WEIGHTS["w"]) < 3e-3


def test_equal_signs_cannot_overflow():
    x, w = np.ones((8, 1024), np.float32), np.ones((1024, 64), np.float32)
    x[1::2] *= -1
    _, compiled = half([node("MatMul", "x w")], {"x": x}, {"w": w})
    assert "half" in schedules_of(compiled)
    np.testing.assert_allclose(compiled(x), x @ w, rtol=5e-4)


def test_an_outlier_costs_only_its_own_block():
    x, w = floats(8, 1024), floats(1024, 64, seed=1)
    x[:, 0], w[:256] = 1e6, 0
    _, compiled = half([node("MatMul", "x w")], {"x": x}, {"w": w})
    assert error(compiled(x), x.astype(np.float64) @ w) < 3e-4


def test_a_network_with_large_activations():
    """As in language models, a few channels are a thousand times as large as the rest."""
    gain = np.where(np.arange(512) % 200 == 3, 1000, 1).astype(np.float32)
    constants = {"a": floats(256, 512) / 16 * gain, "b": floats(512, 256, seed=1) / 16}
    nodes = [node("MatMul", "x a", "h"), node("Gelu", "h", "g"), node("MatMul", "g b")]
    inputs = {"x": floats(24, 256)}
    model, compiled = half(nodes, inputs, constants)
    assert schedules_of(compiled).count("half") == 2
    assert error(compiled.run(inputs)["y"], onnx_runtime(model, inputs)["y"]) < 5e-4


def test_a_strided_convolution_of_varying_size(tmp_path):
    nodes = [node("Conv", "x w", strides=[2, 2], pads=[1, 1, 1, 1])]
    constants, shapes = {"w": floats(72, 64, 3, 3)}, {"x": [1, 64, "h", "v"]}
    ranges = {"h": (1, 20), "v": (1, 20)}
    model, compiled = half(nodes, {"x": floats(1, 64, 1, 1)}, constants, shapes, dims=ranges)
    assert "half" in schedules_of(compiled)
    for size in [(1, 1), (7, 20), (20, 20)]:
        inputs = {"x": floats(1, 64, *size)}
        got = compiled.run(inputs)
        assert error(got["y"], onnx_runtime(model, inputs)["y"]) < 3e-4
    run_testbench(compiled, inputs, got, tmp_path, {"y": 1e-3})


def test_products_of_one_input_convert_it_once():
    nodes = [node("MatMul", "x a", "p"), node("MatMul", "x b", "q")]
    constants = {"a": floats(256, 128), "b": floats(256, 128, seed=1)}
    model = model_of(nodes, {"x": floats(24, 256)}, constants, outputs="p q")
    assert schedules_of(tk.compile(model, precision="half")) == ["rows", "half"]


def test_a_layer_that_would_not_gain_keeps_its_bits():
    inputs, constants = {"x": floats(100, 16)}, {"w": floats(16, 8)}
    model, compiled = half([node("MatMul", "x w")], inputs, constants)
    np.testing.assert_array_equal(compiled(inputs["x"]), tk.compile(model)(inputs["x"]))


@pytest.mark.parametrize("keys", [33, 96, 251])
def test_attention(keys, tmp_path):
    nodes = [
        node("MatMul", "q k", "s"),
        node("Add", "s mask", "m"),
        node("Softmax", "m", "p"),
        node("MatMul", "p v"),
    ]
    inputs = {"q": floats(2, 200, 32) / 3, "k": floats(2, 32, keys), "v": floats(2, keys, 20)}
    inputs["mask"] = np.where(np.arange(keys) < keys // 2, -np.inf, 0).astype(np.float32)
    model, compiled = half(nodes, inputs)
    assert [kernel.schedule for kernel in compiled.manifest.kernels] == ["attention half"]
    got = compiled.run(inputs)
    assert error(got["y"], onnx_runtime(model, inputs)["y"]) < 4e-4
    run_testbench(compiled, inputs, got, tmp_path, {"y": 1e-3})


def test_threads_give_the_same_bits():
    x = floats(100, 384)
    one, two = (half(PRODUCT, {"x": x}, WEIGHTS, threads=n)[1] for n in (1, 2))
    np.testing.assert_array_equal(one(x), two(x))


def test_verify_has_a_rule_for_it_and_gives_the_error():
    verdict = tk.verify(model_of(PRODUCT, {"x": floats(13, 384)}, WEIGHTS), precision="half")
    (output,) = verdict.trials[0].outputs
    assert verdict and output.rule == "float16" and 1e-5 < output.rms_error < 3e-4


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"precision": "double"}, "full or half"), ({"precision": "half", "exact": True}, "exact")],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises(tk.ModelError, match=cause):
        tk.compile(model_of(PRODUCT, {"x": floats(13, 384)}, WEIGHTS), **options)
