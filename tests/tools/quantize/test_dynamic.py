"""Weights by blocks, under activations that are quantized as the call runs."""

import numpy as np
import pytest

import tensorkiln as tk
from harness import floats, ints, model_of, node, onnx_runtime
from tools.quantize.networks import IMAGES, Qdq, convnet, dense, fidelity, sqnr, weights

pytestmark = pytest.mark.usefixtures("no_compiler")


def attributes_of(found):
    return {each.name: each.i for each in found.attribute}


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("depth", [7, 64, 70])
@pytest.mark.parametrize(("kind", "least"), [("int4", 19), ("int8", 40)])
def test_a_product_becomes_matmul_n_bits(kind, least, depth, symmetric):
    model = dense(weights(12, depth))
    quantized = tk.quantize(model, None, kind, "dynamic", symmetric_weights=symmetric)
    graph = Qdq(quantized)
    product, bits = graph["layer0"], int(kind[-1])
    wanted = {"K": depth, "N": 12, "bits": bits, "block_size": 32, "accuracy_level": 4}
    assert (product.op_type, attributes_of(product)) == ("MatMulNBits", wanted)
    assert len(product.input) == 3 + (not symmetric)
    scales = graph.constants[product.input[2]]
    assert np.array_equal(scales.astype(np.float16), scales)
    assert fidelity(model, quantized, floats(50, depth)) > least


def test_gemm_with_all_its_attributes():
    inputs = {"x": floats(40, 10), "c": floats(10, 6)}
    nodes = [node("Gemm", "x w c", transA=1, alpha=0.5, beta=2.0)]
    model = model_of(nodes, inputs, {"w": floats(40, 6)})
    quantized = tk.quantize(model, activations="dynamic")
    assert sqnr(*(onnx_runtime(each, inputs)["y"] for each in (model, quantized))) > 40


@pytest.mark.parametrize("kind", ["int4", "int8"])
@pytest.mark.parametrize("size", [1e-9, 1e9])
def test_scales_beyond_float16_stay_float32(kind, size):
    w, x = floats(64, 4) * np.float32([1, size, 1, 0]), floats(50, 64)
    model = model_of([node("MatMul", "x w")], {"x": x}, {"w": w})
    quantized = tk.quantize(model, None, kind, "dynamic")
    want, got = (onnx_runtime(each, {"x": x})["y"] for each in (model, quantized))
    assert sqnr(want[:, 1], got[:, 1]) > 19 and np.abs(got[:, 3]).max() < 1e-10


def tied(width, form):
    table, x = floats(300, width), ints(*range(0, 300, 3))
    head = {
        "transpose": [node("Transpose", "t", "w"), node("MatMul", "h w")],
        "gemm": [node("Gemm", "h t", transB=1)],
        "copy": [node("MatMul", "h copy")],
        "lookup": [node("MatMul", "h copy")],
    }
    nodes = [node("Gather", "t x", "e"), node("Tanh", "e", "h"), *head[form]]
    if form == "lookup":
        nodes[:1] = [node("Transpose", "copy", "rows"), node("Gather", "rows x", "e")]
    return model_of(nodes, {"x": x}, {"t": table, "copy": table.T.copy()}), x


@pytest.mark.parametrize("form", ["transpose", "gemm", "copy", "lookup"])
@pytest.mark.parametrize(("embeddings", "bits"), [(None, 8), ("int4", 4)])
@pytest.mark.parametrize(("width", "calibrated"), [(64, False), (40, True)])
def test_a_tied_table_is_stored_once(form, embeddings, bits, width, calibrated):
    model, x = tied(width, form)
    quantized = tk.quantize(
        model,
        x if calibrated else None,
        "int4",
        "dynamic",
        embeddings=embeddings,
        correct_bias=False,
    )
    sizes = sorted(each.nbytes for each in Qdq(quantized).constants.values() if each.size > 2)
    assert sizes == [300 * 2 * 4, 300 * 64 * bits // 8]
    assert fidelity(model, quantized, x) > {4: 17, 8: 39}[bits]


def with_outliers(length):
    """A table with two loud channels, which a product reads after a cache of earlier rows."""
    table, inputs = floats(200, 64), {"ids": ints(*range(200))[None], "past": floats(1, 0, 64)}
    table[:, [5, 40]] *= 30
    nodes = [
        # PyTorch's embeddings are exported with this guard against negative indices.
        node("Less", "ids zero", "negative"),
        node("Where", "negative end ids", "rows"),
        node("Gather", "t rows", "e"),
        node("Concat", "past e", "present", axis=1),
        node("MatMul", "present w"),
    ]
    shapes = {"ids": ("batch", length), "past": ("batch", "seen", 64)}
    constants = {"t": table, "w": floats(64, 48), "zero": ints(0), "end": ints(200)}
    return model_of(nodes, inputs, constants, shapes=shapes), inputs


@pytest.mark.parametrize("activations", ["float", "dynamic"])
def test_random_tokens_show_which_channels_matter(activations):
    def quality(length):
        model, inputs = with_outliers(length)
        quantized = tk.quantize(model, None, "int4", activations, embeddings="int8")
        calls = [inputs | {"ids": ids[None]} for ids in inputs["ids"].reshape(-1, 4)]
        results = ([onnx_runtime(x, call)["y"] for call in calls[:8]] for x in (model, quantized))
        return sqnr(*map(np.array, results))

    assert quality("count") > quality(4) + 3


def test_scales_beat_those_that_put_each_block_s_peak_at_the_end():
    w = floats(256, 32)
    blocks = w.reshape(8, 32, 32)
    steps = np.take_along_axis(blocks, np.abs(blocks).argmax(1)[:, None], 1) / -8
    plain = (np.rint(blocks / steps).clip(-8, 7) * steps).reshape(w.shape)
    x = np.eye(256, dtype=np.float32)
    model = model_of([node("MatMul", "x w")], {"x": x}, {"w": w})
    assert fidelity(model, tk.quantize(model, None, "int4", "dynamic"), x) > sqnr(w, plain) + 0.3


def test_convolutions_keep_float_inputs():
    report = {}
    quantized = tk.quantize(convnet(), activations="dynamic", report=report.update)
    read = {each["op_type"]: each["activations"] for each in report["layers"]}
    assert read == {"Conv": "float", "Gemm": "dynamic"}
    assert fidelity(convnet(), quantized, IMAGES) > 35


def test_the_result_compiles():
    model, x = dense(weights(24, 70), weights(8, 24)), floats(5, 70)
    quantized = tk.quantize(model, None, "int4", "dynamic")
    got = tk.compile(quantized, dims={"n": 5})(x)
    assert sqnr(onnx_runtime(quantized, {"x": x})["y"], got) > 38


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_size": 24}, "blocks of 16, 32"),
        ({"granularity": "channel"}, "blocks of 16, 32"),
        ({"integer_inputs": True}, "need integer --activations"),
        ({"write_encodings": "q.encodings"}, "cannot describe"),
        ({"encodings": "q.encodings"}, "excludes"),
    ],
)
def test_what_dynamic_activations_exclude(options, message):
    with pytest.raises((tk.ModelError, tk.InputError), match=message):
        tk.quantize(dense(weights(6, 70)), activations="dynamic", **options)
