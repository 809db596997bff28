import numpy as np
import pytest

import tensorkiln as tk
from harness import floats, ints, model_of, node, onnx_runtime
from tensorkiln.importers import load_model
from tensorkiln.rewrite import to_proto
from tensorkiln.tools.quantize.equalization import equalize
from tensorkiln.tools.quantize.layers import layers_of
from tools.quantize.networks import Qdq, batched, dense, fidelity, sqnr, weights

pytestmark = pytest.mark.usefixtures("no_compiler", "no_trials")

# The operator, its input's shape, its weights' shape and its attributes.
LAYERS = {
    "conv": ("Conv", (4, 7, 6), (6, 4, 3, 2), {"strides": [2, 1], "pads": [1, 0, 2, 1]}),
    "grouped": ("Conv", (12, 9), (6, 6, 3), {"group": 2, "dilations": [2]}),
    "depthwise": ("Conv", (6, 5, 5), (6, 1, 3, 3), {"group": 6, "auto_pad": "SAME_UPPER"}),
    "transposed": (
        "ConvTranspose",
        (5, 4, 3),
        (5, 6, 3, 2),
        {"strides": [2, 2], "pads": [1, 0, 0, 1]},
    ),
    "grouped transposed": ("ConvTranspose", (10, 5), (10, 3, 3), {"group": 2, "dilations": [2]}),
    "gemm": ("Gemm", (10,), (10, 6), {}),
    "transposed gemm": ("Gemm", (10,), (6, 10), {"transB": 1}),
    "matmul": ("MatMul", (3, 10), (10, 6), {}),
}


def single(name, bias=False):
    kind, shape, weight_shape, attributes = LAYERS[name]
    # Inputs that are correlated and have a mean, as activations are and do.
    x = floats(64, *shape) / 3 + floats(64, *[1] * len(shape)) + 0.5
    nodes = [node(kind, "x w b" if bias and kind != "MatMul" else "x w", **attributes)]
    return batched(nodes, x, {"w": weights(*weight_shape), "b": floats(6)}), x


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_its_matrices_times_its_patches(name):
    model, x = single(name)
    (layer,) = layers_of(load_model(model).graph)
    w = weights(*LAYERS[name][2])
    matrices = layer.matrices(w)
    got = matrices @ layer.patches(x).reshape(layer.groups, matrices.shape[2], -1)
    want = np.moveaxis(onnx_runtime(model, {"x": x})["y"], 1 if "Conv" in layer.kind else -1, 0)
    np.testing.assert_allclose(got.reshape(want.shape), want, atol=1e-5)
    np.testing.assert_array_equal(layer.from_matrices(matrices), w)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"block_size": 4},
        pytest.param({"granularity": "tensor"}, marks=pytest.mark.slow),
        pytest.param({"symmetric_weights": False}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_rounding_by_data_beats_the_nearest_on_other_samples(name, options):
    model, x = single(name, bias=True)
    nearest, by_data = (
        fidelity(model, tk.quantize(model, x[:48], "int4", rounding=how, **options), x[48:])
        for how in ("nearest", "gptq")
    )
    assert by_data > nearest > 15


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "matmul"])
def test_bias_correction_restores_each_channel_s_mean(name):
    model, x = single(name)

    def shift(**options):
        quantized = tk.quantize(model, x, "int4", "float", rounding="nearest", **options)
        want, got = (onnx_runtime(each, {"x": x})["y"] for each in (model, quantized))
        return np.abs((got - want).mean((0, *range(2, want.ndim)))).max()

    assert shift() < 0.05 * shift(correct_bias=False)


@pytest.mark.parametrize("name", ["conv", "grouped", "gemm", "transposed gemm", "matmul"])
@pytest.mark.parametrize("rounding", ["nearest", "gptq"])
def test_pairs_of_weights_cannot_saturate_sixteen_bits(name, rounding):
    model, x = single(name)
    kind, *_, attributes = LAYERS[name]

    def largest_pair(**options):
        quantized = tk.quantize(model, x, rounding=rounding, **options)
        codes = Qdq(quantized).operands(kind, 1)[0].astype(int)
        by_input = codes.swapaxes(0, 1) if kind == "Conv" or attributes.get("transB") else codes
        return np.abs(by_input[::2] + by_input[1::2]).max()

    assert 120 < largest_pair() <= 128 < largest_pair(full_range=True)


def test_gemm_with_all_its_attributes():
    x = floats(10, 40)
    nodes = [node("Gemm", "x w b", transA=1, alpha=0.5, beta=2.0)]
    model = model_of(nodes, {"x": x}, {"w": weights(10, 6), "b": floats(1, 6)})
    quantized = tk.quantize(model, x)
    assert Qdq(quantized).operands("Gemm", 2)[0].dtype == np.int32
    assert fidelity(model, quantized, x) > 35


def test_the_bias_of_a_dead_channel_survives():
    w, x = weights(6, 10), floats(30, 10)
    w[2], w[3] = 1e-12, 0
    quantized = tk.quantize(dense(w), x)
    assert Qdq(quantized).operands("Gemm", 2)[0].dtype == np.int32
    np.testing.assert_allclose(onnx_runtime(quantized, {"x": x})["y"][0, 2], floats(6)[2] / 8, 1e-4)
    assert fidelity(dense(w), quantized, x) > 35


@pytest.mark.parametrize(("kind", "least", "scales"), [("int8", 40, (6,)), ("int4", 19, (6, 3))])
def test_weights_alone_need_no_data(kind, least, scales):
    model = dense(weights(6, 70))
    quantized = tk.quantize(model, weights=kind, activations="float")
    graph = Qdq(quantized)
    assert [each.op_type for each in graph.nodes] == ["DequantizeLinear", "Gemm"]
    assert graph.operands("Gemm", 1)[0].dtype.name == kind
    assert graph.operands("Gemm", 1)[1].shape == scales
    assert fidelity(model, quantized, floats(50, 70)) > least


def test_an_embedding_table_has_a_scale_for_each_row():
    table, x = floats(9, 16) * np.logspace(-3, 3, 9, dtype=np.float32)[:, None], ints(0, 1)
    model = model_of([node("Gather", "table x")], {"x": x}, {"table": table})
    quantized = tk.quantize(model, activations="float")
    assert Qdq(quantized).operands("Gather")[0].dtype == np.int8
    assert fidelity(model, quantized, x) > 40


def uneven():
    """Channels whose ranges differ a thousandfold, as folded batch norms leave them."""
    spread = np.logspace(-1.5, 1.5, 8, dtype=np.float32).reshape(8, 1, 1, 1)
    nodes = [
        node("Conv", "x w1 b1", "a"),
        node("Relu", "a", "b"),
        node("Conv", "b w2", "c", group=8),
        node("LeakyRelu", "c", "d"),
        node("MaxPool", "d", "e", kernel_shape=[2, 2]),
        node("ConvTranspose", "e w3", group=2),
    ]
    constants = {"w1": weights(8, 3, 1, 1) * spread, "w2": weights(8, 1, 3, 3) / spread}
    constants |= {"b1": floats(8) * spread.ravel(), "w3": weights(8, 2, 2, 2)}
    return batched(nodes, floats(8, 3, 7, 7), constants), floats(8, 3, 7, 7)


def test_equalization_keeps_the_function():
    model, x = uneven()
    graph = load_model(model)
    assert equalize(graph.graph) == 2
    assert sqnr(*(onnx_runtime(each, {"x": x})["y"] for each in (model, to_proto(graph)))) > 110


def test_equalization_saves_a_model_with_one_scale_for_each_tensor():
    model, x = uneven()
    assert fidelity(model, tk.quantize(model, x, granularity="tensor"), x) > 28
    assert fidelity(model, tk.quantize(model, x, granularity="tensor", equalize=False), x) < 15


@pytest.mark.parametrize("between", ["Clip", "Tanh"])
def test_equalization_does_not_cross_other_functions(between):
    nodes = [node("MatMul", "x w", "a"), node(between, "a", "b"), node("MatMul", "b v")]
    model = batched(nodes, floats(1, 4), {"w": floats(4, 5), "v": floats(5, 3)})
    assert equalize(load_model(model).graph) == 0
