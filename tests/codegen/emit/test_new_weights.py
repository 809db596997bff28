"""With weights in a file, a model that is trained and calibrated again gives the same C."""

import shutil
import subprocess

import numpy as np
import pytest

import tensorkiln as tk
from harness import assert_same, floats, model_of, node, onnx_runtime, program_with

X = {"x": floats(1, 16, 12, 12)}


def network(seed, width=16):
    nodes = [
        node("Conv", "x w1 b1", "a", pads=[1] * 4),
        node("Relu", "a", "b"),
        node("Conv", "b w2 b2", "c", pads=[1] * 4, group=width),
        node("Clip", "c low high", "d"),
        node("Add", "b d", "e"),
        node("MaxPool", "e", "f", kernel_shape=[2, 2], strides=[2, 2]),
        node("Sigmoid", "f", "g"),
        node("Mul", "f g", "h"),
        node("GlobalAveragePool", "h", "i"),
        node("Flatten", "i", "j"),
        node("Gemm", "j w3 b3", "k"),
        node("Softmax", "k", "y"),
        node("Gemm", "j w4 b4", "l"),
        node("Mul", "l gain", "score"),
    ]
    shapes = {"w1": (width, 16, 3, 3), "w2": (width, 1, 3, 3), "w3": (width, 5), "w4": (width, 1)}
    shapes |= {"b1": (width,), "b2": (width,), "b3": (5,), "b4": (1,), "gain": ()}
    weights = {x: floats(*shape, seed=seed) / (4 + seed) for x, shape in shapes.items()}
    # A filter that training has let die.
    weights["w1"][0, :, 0] *= seed % 2
    limits = {"low": np.float32(0), "high": np.float32(6)}
    return model_of(nodes, X, weights | limits, "y score")


def quantized(seed):
    samples = {"x": floats(8, 16, 12, 12, seed=seed) * (1 + seed) + seed}
    return tk.quantize(network(seed), samples)


def saved(model, folder, **options):
    tk.compile(model, name="net", weights="file", **options).save(folder)
    return {x.name: x.read_bytes() for x in folder.iterdir()}


def changed(old, new):
    return [name for name in old | new if old.get(name) != new.get(name)]


def test_retrained_floats_change_only_the_file(tmp_path):
    old, new = (saved(network(seed), tmp_path / str(seed)) for seed in (1, 2))
    assert changed(old, new) == ["net.weights"]
    assert_same(tk.load(tmp_path / "1").run(X), onnx_runtime(network(1), X))
    shutil.copy(tmp_path / "2" / "net.weights", tmp_path / "1")
    assert_same(tk.load(tmp_path / "1").run(X), onnx_runtime(network(2), X))
    # Either file is known to be Tensorkiln's own, so a new build may replace it.
    assert saved(network(1), tmp_path / "1") == old


@pytest.mark.parametrize("target", ["native", pytest.param("cortex-m4", marks=pytest.mark.slow)])
def test_new_scales_change_only_the_file(target, tmp_path):
    old, *others = (saved(quantized(n), tmp_path / str(n), target=target) for n in range(3))
    assert [changed(old, new) for new in others] == [["net.weights"]] * 2


def test_scales_from_the_file_compute_the_same():
    assert tk.verify(quantized(1), weights="file")


def test_the_scale_of_an_input_comes_with_the_weights(tmp_path):
    def reader(scale, zero):
        encoding = {"scale": np.float32(scale), "zero": np.int8(zero)}
        return model_of([node("DequantizeLinear", "x scale zero")], {"x": np.int8([4])}, encoding)

    old, new = saved(reader(0.5, 0), tmp_path / "old"), saved(reader(0.25, -3), tmp_path / "new")
    assert changed(old, new) == ["net.weights"]
    (tmp_path / "old" / "net.weights").write_bytes(new["net.weights"])
    model = tk.load(tmp_path / "old")
    assert (model.manifest.inputs[0].scale, model(np.int8([5]))) == (0.25, 2)
    body = """
        static float file[NET_WEIGHT_BYTES / 4] __attribute__((aligned(NET_ARENA_ALIGN)));
        assert(fread(file, sizeof file, 1, fopen("net.weights", "rb")));
        (void)arena;
        assert(NET_X_SCALE_IN(file) == 0.25f && NET_X_ZERO_POINT_IN(file) == -3);
    """
    subprocess.run([program_with(model, body, tmp_path / "c")], cwd=tmp_path / "c", check=True)


def test_c_refuses_a_file_of_the_same_size_for_another_model(tmp_path):
    def layer(activation):
        nodes = [node("MatMul", "x w", "h"), node(activation, "h")]
        return model_of(nodes, {"x": floats(1, 8)}, {"w": floats(8, 16)})

    (tmp_path / "other").write_bytes(saved(layer("Tanh"), tmp_path / "tanh")["net.weights"])
    body = """
        static float x[8], y[16], file[NET_WEIGHT_BYTES / 4] __attribute__((aligned(64)));
        assert(fread(file, sizeof file, 1, fopen("other", "rb")));
        net_context context = {.weights = file};
        assert(net_run(arena, &context, x, y) == NET_ERROR_WEIGHTS);
    """
    model = tk.compile(layer("Relu"), name="net", weights="file")
    subprocess.run([program_with(model, body, tmp_path / "relu")], cwd=tmp_path, check=True)


def test_small_weights_get_no_instruction_that_larger_ones_would_saturate(tmp_path):
    def product(pair):
        weights = np.ones((8, 8), np.int8)
        weights[:2, 0] = pair
        x = {"x": np.zeros((4, 8), np.uint8)}
        return model_of([node("MatMulInteger", "x w")], x, {"w": weights})

    pairs = {"old": (127, 1), "new": (127, 127)}
    old, new = (saved(product(x), tmp_path / n, target="x86-64-v3") for n, x in pairs.items())
    assert changed(old, new) == ["net.weights"]


def test_a_bias_of_zeros_keeps_its_place(tmp_path):
    def layer(bias):
        nodes = [node("Tanh", "x", "h"), node("Add", "h b")]
        return model_of(nodes, {"x": floats(4, 8)}, {"b": bias})

    old, new = (saved(layer(floats(8) * n), tmp_path / str(n)) for n in (0, 1))
    assert changed(old, new) == ["net.weights"]


@pytest.mark.slow
def test_a_tflite_sum_is_the_same_whichever_scale_is_larger(tmp_path):
    pytest.importorskip("ai_edge_litert")
    from lite_files import Op, T, blank, file_of

    def total(*scales):
        a, b = (T(np.zeros(16, np.int8), scale=x, zero_point=int(90 * x)) for x in scales)
        result = blank(16, dtype=np.int8, scale=sum(scales), zero_point=3)
        return file_of([Op("ADD", [a, b], [result], "Add")])

    files = total(0.1, 0.037), total(0.002, 0.3)
    old, new = (saved(x, tmp_path / str(n)) for n, x in enumerate(files))
    assert changed(old, new) == ["net.weights"]
    a, b = np.random.default_rng(0).integers(-128, 128, (2, 16), np.int8)
    np.testing.assert_array_equal(tk.load(tmp_path / "1")(a, b), tk.compile(files[1])(a, b))
