"""Kernels gathered into layers."""

import onnx
import pytest

import tensorkiln as tk
from harness import floats, model_of, node
from tensorkiln.codegen.schedules import Machine
from tensorkiln.options import Observer, Options
from tensorkiln.tools.inspect import inspect
from tensorkiln.tools.subject import Subject


def inspected(path, model=None):
    if model is not None:
        onnx.save(model, path := path / "net.onnx")
    return inspect(Subject(path, Options(name="net", machine=Machine.of()), Observer()))


def convolutions():
    nodes = [
        node("Transpose", "x", "t", perm=[0, 3, 1, 2]),
        node("Conv", "t u", "a", name="first", pads=[1] * 4),
        node("Relu", "a", "b"),
        node("Conv", "b v", "c", name="second", pads=[1] * 4),
        node("Softmax", "c", axis=1),
    ]
    weights = {"u": floats(8, 3, 3, 3), "v": floats(4, 8, 3, 3)}
    return model_of(nodes, {"x": floats(1, 6, 6, 3)}, weights)


def test_borders_and_copies_belong_to_the_layer_that_they_serve(tmp_path):
    found = inspected(tmp_path, convolutions())
    assert [(x.category, x.parts[0].title, x.after) for x in found.layers] == [
        ("convolution", "Conv + Relu", []),
        ("convolution", "Conv", [0]),
        ("activation, arithmetic", "Softmax", [1]),
    ]
    first = found.layers[0]
    assert (first.parts[0].name, first.parts[0].weights[0].type) == ("first", "float32[8, 3, 3, 3]")
    assert [x.type for x in first.results] == ["float32[1, 8, 6, 6]"]
    assert {found.kernels[x].operators for x in first.kernels} == {
        f"{role}Conv + Relu" for role in ("", "Border for ", "Copy for ")
    }
    owned = sorted(x for layer in found.layers for x in layer.kernels)
    assert owned == list(range(len(found.kernels)))


def test_a_quantized_layer_is_named_after_its_arithmetic_and_shows_its_codes(tmp_path):
    quantized = tk.quantize(convolutions(), [{"x": floats(1, 6, 6, 3)}])
    layers = inspected(tmp_path, quantized).layers
    (first,) = (x for x in layers if x.parts[0].name == "first")
    assert first.parts[0].title.startswith("Conv") and "Quantize" not in first.parts[0].title
    assert first.parts[0].weights[0].dtype == "int8"
    assert [x.dtype[-4:] for x in first.results] == ["int8"]
    assert "Softmax" in [x.parts[0].title for x in layers]


def test_attention_is_one_layer_and_has_shapes_where_onnx_infers_none(tmp_path):
    nodes = [
        node("QuickGelu", "x", "q", domain="com.microsoft"),
        node("MatMul", "q k", "s"),
        node("Softmax", "s", "p"),
        node("MatMul", "p v"),
    ]
    inputs = {"x": floats(2, 32, 16), "k": floats(2, 16, 32), "v": floats(2, 32, 24)}
    last = inspected(tmp_path, model_of(nodes, inputs)).layers[-1]
    assert (last.category, [part.title for part in last.parts]) == ("attention", ["Attention"])
    assert [x.type for x in last.results] == ["float32[2, 32, 24]"]


def test_a_tensorflow_lite_file_keeps_its_own_words(tmp_path):
    lite_files = pytest.importorskip("lite_files")
    (path := tmp_path / "net.tflite").write_bytes(lite_files.classifier())
    titles = " + ".join(part.title for x in inspected(path).layers for part in x.parts)
    assert "Conv2D" in titles and "FullyConnected" in titles and "MatMul" not in titles
