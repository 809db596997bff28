import numpy as np
import onnx
import pytest

import tensorkiln as tk
from harness import floats, ints, model_of, node, onnx_runtime
from tensorkiln.graph.folding import LARGE
from tools.quantize.networks import IMAGES, Qdq, batched, convnet, fidelity, sqnr, weights

pytestmark = pytest.mark.usefixtures("no_compiler", "no_trials")
DQ, Q = "DequantizeLinear", "QuantizeLinear"


def between_convolutions(nodes, constants=None, channels=4):
    """The nodes turn "a" into "b"."""
    nodes = [node("Conv", "x w1", "a", name="first"), *nodes, node("Conv", "b w2", name="last")]
    constants = {"w1": weights(4, 3, 1, 1), "w2": weights(2, channels, 1, 1), **(constants or {})}
    model = batched(nodes, IMAGES, constants)
    quantized = tk.quantize(model, IMAGES)
    assert fidelity(model, quantized, IMAGES) > 25
    return Qdq(quantized)


def test_fused_groups_have_no_quantizer_inside_and_moved_data_keeps_its_range():
    graph = Qdq(tk.quantize(convnet(), IMAGES))
    assert "BatchNormalization" not in {each.op_type for each in graph.nodes}
    assert graph.readers("depthwise") == graph.readers("residual") == ["Relu"]
    assert graph.readers("pointwise") == graph.readers("pool") == [Q]
    assert graph.operands("MaxPool")[1:] == graph.operands("depthwise")[1:]
    assert graph.operands("Flatten")[1:] == graph.operands("classifier")[1:]
    assert graph.readers("classifier") == ["Softmax"]


def test_a_bias_is_on_the_grid_of_the_accumulator():
    graph = Qdq(tk.quantize(convnet(), IMAGES))
    for name in ("depthwise", "pointwise", "classifier"):
        x, w, bias = (graph.operands(name, position) for position in range(3))
        assert (w[0].dtype, bias[0].dtype) == (np.int8, np.int32)
        assert w[1].shape == (len(w[0]),) and not w[2].any()
        np.testing.assert_array_equal(bias[1], x[1] * w[1])


@pytest.mark.parametrize("activations", ["int8", "uint8", "int16"])
def test_integer_inputs_and_outputs_keep_their_names(activations):
    report = {}
    options = {"integer_inputs": True, "integer_outputs": True, "report": report.update}
    model = tk.quantize(convnet(), IMAGES, activations=activations, **options)
    onnx.checker.check_model(model, full_check=True)
    x, y = report["integer_ports"]
    limits = np.iinfo(activations)
    codes = np.clip(np.rint(IMAGES / x["scale"]) + x["zero_point"], limits.min, limits.max)
    got = onnx_runtime(model, {"x": codes.astype(activations)})["y"]
    assert got.dtype == activations and Qdq(model).source("Softmax") == DQ
    assert y["scale"] == np.float32(1 / (int(limits.max) - limits.min))
    real = (got.astype(float) - y["zero_point"]) * y["scale"]
    assert sqnr(onnx_runtime(convnet(), {"x": IMAGES})["y"], real) > 30


def test_a_function_has_a_quantizer_on_each_side():
    graph = between_convolutions([node("Tanh", "a", "b")])
    assert graph.source("Tanh") == DQ and graph.readers("Tanh") == [Q]


def test_silu_is_one_function():
    graph = between_convolutions([node("Sigmoid", "a", "s"), node("Mul", "a s", "b")])
    assert graph.source("Sigmoid") == DQ and graph.readers("Sigmoid") == ["Mul"]


def test_a_batch_norm_that_cannot_fold_runs_in_integers():
    statistics = {name: np.abs(floats(4, seed=n)) + 0.5 for n, name in enumerate("stmv")}
    nodes = [node("Relu", "a", "r"), node("BatchNormalization", "r s t m v", "b", name="norm")]
    graph = between_convolutions(nodes, statistics)
    assert graph["norm"].op_type == "Conv" and graph.source("norm") == DQ


@pytest.mark.parametrize(("factor", "shared"), [(1.5, True), (50, False)])
def test_a_concat_shares_its_range_unless_that_is_costly(factor, shared):
    nodes = [node("Conv", "x w3", "c"), node("Concat", "a c", "b", axis=1)]
    graph = between_convolutions(nodes, {"w3": factor * weights(4, 3, 1, 1)}, channels=8)
    first, second, whole = (
        graph.operands("Concat"),
        graph.operands("Concat", 1),
        graph.operands("last"),
    )
    assert second[1:] == whole[1:] and (first[1:] == whole[1:]) == shared


@pytest.mark.parametrize(("filling", "source"), [(0, DQ), (9, "Conv")])
def test_only_padding_with_zeros_moves_codes(filling, source):
    constants = {"pads": ints(0, 1, 0, 0, 0, 0, 0, 0), "value": np.float32(filling)}
    graph = between_convolutions([node("Pad", "a pads value", "b")], constants, channels=5)
    assert graph.source("Pad") == source


def test_a_constant_operand_is_quantized():
    graph = between_convolutions([node("Add", "a c", "b")], {"c": floats(8, 8)})
    assert graph.operands("Add", 1)[0].dtype == np.int8


def test_attention_its_mask_and_the_residual_stream_stay_in_float():
    x, mask = floats(6, 5, 8), np.triu(np.full((5, 5), -np.inf, np.float32), 1)
    nodes = [
        node("LayerNormalization", "x gamma", "n"),
        node("MatMul", "n wq", "q0", name="query"),
        node("Add", "bq q0", "q", name="bias"),
        node("MatMul", "n wk", "k"),
        node("Transpose", "k", "kt", perm=[0, 2, 1]),
        node("MatMul", "q kt", "scores", name="scores"),
        node("Add", "scores mask", "masked"),
        node("Softmax", "masked", "p"),
        node("MatMul", "p n", "mixed", name="mix"),
        node("MatMul", "mixed wo", "o", name="out"),
        node("Add", "o n", name="residual"),
    ]
    constants = {name: weights(8, 8, seed=n) for n, name in enumerate(["wq", "wk", "wo"])}
    model = batched(nodes, x, constants | {"gamma": floats(8), "bq": floats(8), "mask": mask})
    quantized = tk.quantize(model, x)
    graph = Qdq(quantized)
    assert sum(each.op_type == Q for each in graph.nodes) == 2
    assert graph.readers("query") == ["Add"] and graph.operands("bias")[0].dtype == np.int32
    assert graph.source("residual", 1) == graph.source("mix", 1) == "LayerNormalization"
    assert fidelity(model, quantized, x) > 30


def test_a_model_with_no_products_is_still_quantized():
    model = batched([node("Add", "x c", "s"), node("Relu", "s")], IMAGES, {"c": floats(8)})
    quantized = tk.quantize(model, IMAGES)
    assert Qdq(quantized).readers("Relu") == [Q] and fidelity(model, quantized, IMAGES) > 30


@pytest.mark.parametrize("pattern", ["stem", "st*", "c1", "r1"])
def test_a_layer_is_kept_in_float_by_the_name_that_it_had_before_folding(pattern):
    graph = Qdq(tk.quantize(convnet(), IMAGES, keep_float=[pattern]))
    first = next(each for each in graph.nodes if each.op_type == "Conv")
    assert first.input[0] == "x" and graph.constants[first.input[1]].dtype == np.float32
    assert graph.source("depthwise", 1) == DQ


def test_a_branch_stays_in_float_and_reads_quantized_tensors():
    def branch(kind):
        result = onnx.helper.make_tensor_value_info(kind, onnx.TensorProto.FLOAT, None)
        return onnx.helper.make_graph([node(kind, "a", kind)], kind, [], [result])

    nodes = [
        node("ReduceMax", "x", "peak", keepdims=0),
        node("Greater", "peak zero", "condition"),
        node("If", "condition", "c", then_branch=branch("Tanh"), else_branch=branch("Neg")),
        node("Conv", "a w3", "d"),
        node("Add", "c d", "b"),
    ]
    between_convolutions(nodes, {"zero": np.float32(0), "w3": weights(4, 4, 1, 1)})


def test_weights_that_stay_in_float_are_noted(caplog):
    x = floats(4, 1, 6)
    nodes = [node("RNN", "x w r", "h", hidden_size=5), node("MatMul", "h v")]
    constants = {"w": weights(1, 5, 6), "r": weights(1, 5, 5), "v": weights(5, 2)}
    with caplog.at_level("INFO", "tensorkiln"):
        tk.quantize(model_of(nodes, {"x": x}, constants), x)
    assert "these nodes keep float weights: 1 RNN" in caplog.text


def test_an_empty_constant_has_no_range_to_take():
    empty = {"none": np.zeros((1, 0, 8, 8), np.float32)}
    nodes = [node("Conv", "x w", "a"), node("Concat", "a none", "b", axis=1), node("Conv", "b w")]
    model = model_of(nodes, {"x": IMAGES[:1]}, {"w": weights(3, 3, 1, 1), **empty})
    assert fidelity(model, tk.quantize(model, IMAGES), IMAGES[:1]) > 25


def test_tied_weights_are_stored_once():
    x = floats(9, 16)
    nodes = [node("MatMul", "x w", "a"), node("Tanh", "a", "b"), node("MatMul", "b w")]
    graph = Qdq(tk.quantize(batched(nodes, x, {"w": weights(16, 16)}), x))
    assert sum(each.size == 256 for each in graph.constants.values()) == 1


def test_a_classifier_tied_to_a_large_table_leaves_no_float_copy():
    x, table = ints([3, 1, 4]), floats(LARGE // 64 + 1, 64)
    nodes = [node("Gather", "t x", "e"), node("Transpose", "t", "w"), node("MatMul", "e w")]
    model = model_of(nodes, {"x": x}, {"t": table})
    quantized = tk.quantize(model, activations="float")
    assert quantized.ByteSize() < 0.56 * table.nbytes and fidelity(model, quantized, x) > 35


def test_an_output_that_a_layer_reads_too():
    nodes = [node("Conv", "x w1", "a"), node("Relu", "a", "r"), node("Conv", "r w2")]
    constants = {"w1": weights(4, 3, 1, 1), "w2": weights(2, 4, 1, 1)}
    model = model_of(nodes, {"x": IMAGES}, constants, outputs="r y")
    want, got = (onnx_runtime(each, {"x": IMAGES}) for each in (model, tk.quantize(model, IMAGES)))
    assert list(got) == ["r", "y"] and all(sqnr(want[name], got[name]) > 30 for name in want)


@pytest.mark.parametrize(
    "steps",
    [
        [node("Tanh", "h", "inner"), node("Sub", "h inner", "out")],
        [node("Clip", "h _ half", "inner"), node("Sub", "h inner", "out")],
        [node("AveragePool", "h", "inner", kernel_shape=[2, 2]), node("Mul", "inner half", "out")],
    ],
    ids=lambda steps: steps[0].op_type,
)
def test_two_steps_that_are_one_kernel_have_no_quantizer_between_them(steps):
    nodes = [node("Conv", "x w", "h"), *steps, node("Conv", "out w")]
    model = batched(nodes, IMAGES, {"w": weights(3, 3, 1, 1), "half": np.float32(0.5)})
    quantized = tk.quantize(model, IMAGES)
    assert Qdq(quantized).readers(steps[0].op_type) == [steps[1].op_type]
    assert Qdq(quantized).readers(steps[1].op_type) == ["QuantizeLinear"]
    assert fidelity(model, quantized, IMAGES) > 25
