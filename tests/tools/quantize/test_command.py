"""The whole way, with calibration and scoring as compiled C."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

import tensorkiln as tk
from harness import floats, model_of, node, onnx_runtime
from tools.quantize.networks import IMAGES, Qdq, convnet, dense, fidelity, sqnr, weights


@pytest.fixture
def files(tmp_path):
    model, x = dense(weights(12, 16), weights(5, 12)), floats(50, 16)
    onnx.save(model, tmp_path / "net.onnx")
    np.savez(tmp_path / "data.npz", x=x, y=onnx_runtime(model, {"x": x})["y"].argmax(1))
    return model, x


def test_the_command_reports_what_the_compiled_model_does(tensorkiln, files):
    model, x = files
    command = "quantize net.onnx --data data.npz --labels y -o out.onnx"
    report = json.loads(tensorkiln(command, "--json").out)
    got = tk.compile("out.onnx", dims={"n": 50})(x)
    want = onnx_runtime(model, {"x": x})["y"]
    assert report["measured_with"] == "compiled C"
    assert report["quality"]["outputs"][0]["sqnr_db"] == pytest.approx(sqnr(want, got), abs=0.01)
    assert report["quality"]["accuracy_before"] == 100
    printed = tensorkiln(command.replace("labels y", "labels data.npz"), "--analyze").out
    assert f"{sqnr(want, got):.1f} dB" in printed and "100.00 % ->" in printed
    assert "SQNR alone" in printed and "layer1" in printed


def test_a_floor_out_of_reach_fails_and_writes_nothing(tensorkiln, files, tmp_path):
    options = "--min-sqnr 90 --raise-to int8"
    printed = tensorkiln("quantize net.onnx --data data.npz -o out.onnx", options, status=1)
    assert "--raise-to" in printed.err and not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("-o out.onnx", "Add --data"),
        ("--data data.npz -o net.onnx", "also an input"),
        ("--data data.npz -o data.npz", "also an input"),
        ("--data data.npz -o .", "is a folder"),
        ("--data data.npz -o out.onnx --write-float out.onnx", "two outputs"),
        ("--data data.npz -o out.onnx --weights int3", "--weights is one of int8, int4"),
        ("--data data.npz -o out.onnx --percentile 101", "--percentile"),
        ("--data data.npz -o out.onnx --min-sqnr nan", "must be a number"),
        ("--data data.npz -o out.onnx --block-size 8 --granularity tensor", "contradicts"),
        ("--data data.npz -o out.onnx --keep-float layer9", "matches no node"),
        ("--data data.npz -o out.onnx --keep-float Gemm", "nothing to quantize"),
        ("--data data.npz -o out.onnx --labels z", "no array or column"),
        ("--data data.npz -o out.onnx --dim m=1", "no dimension 'm'"),
        ("--data data.npz -o out.onnx --encodings-version 9", "0.6.1, 1.0.0, 2.0.0"),
        ("--activations float -o out.onnx --integer-inputs", "integer --activations"),
        ("--activations float -o out.onnx --analyze", "samples to score"),
    ],
)
def test_bad_usage_names_the_cause(tensorkiln, files, tmp_path, options, words):
    assert words in tensorkiln("quantize net.onnx", options, status=2).err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.npz", "net.onnx"]


def test_a_quantized_model_is_not_quantized_again(tensorkiln, files):
    assert "Add --data" in tensorkiln("quantize net.onnx --activations float -o once.onnx").out
    printed = tensorkiln("quantize once.onnx --activations float -o twice.onnx", status=2)
    assert "already quantized" in printed.err


def test_compiled_calibration_gives_a_model_that_every_runtime_agrees_on():
    model = convnet(opset=11)
    before = model.SerializeToString()
    quantized = tk.quantize(model, ({"x": x} for x in IMAGES))
    assert model.SerializeToString() == before
    assert quantized == tk.quantize(model, IMAGES)
    assert fidelity(model, quantized, IMAGES) > 35
    want = tk.evaluate(quantized, {"x": IMAGES})["y"]
    assert sqnr(want, tk.compile(quantized, dims={"n": len(IMAGES)})(IMAGES)) > 45


def test_samples_of_different_sizes_are_compiled_for_once():
    nodes = [node("MatMul", "x w", "h"), node("Mul", "h gain", "g"), node("MatMul", "g v")]
    inputs, constants = (
        {"x": floats(1, 3, 8), "gain": floats(1)},
        {"w": floats(8, 6), "v": floats(6, 4)},
    )
    model = model_of(nodes, inputs, constants, shapes={"x": ("batch", "tokens", 8)})
    report, data = {}, [floats(length, 8) for length in (3, 9, 20)]
    quantized = tk.quantize(model, data, consts={"gain": 2}, report=report.update)
    assert (
        report["measured_with"] == "compiled C" and report["quality"]["outputs"][0]["sqnr_db"] > 30
    )
    (x,) = quantized.graph.input
    assert [size.dim_param for size in x.type.tensor_type.shape.dim] == ["batch", "tokens", ""]


@pytest.mark.usefixtures("no_compiler")
@pytest.mark.parametrize("calibration", ["minmax", "percentile", "entropy", "mse"])
@pytest.mark.parametrize("symmetric", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("activations", ["int8", "uint8", "int16"])
def test_every_kind_of_activation(calibration, symmetric, activations):
    options = {"calibration": calibration, "symmetric_activations": symmetric}
    quantized = tk.quantize(convnet(), IMAGES[:8], activations=activations, **options)
    zero_point, limits = Qdq(quantized).operands("pointwise")[2], np.iinfo(activations)
    assert zero_point.dtype == activations
    assert zero_point == ((limits.min + limits.max + 1) // 2 if symmetric else limits.min)
    assert fidelity(convnet(), quantized, IMAGES[:8]) > 25


@pytest.mark.usefixtures("no_compiler")
@pytest.mark.parametrize("weight_type", ["int8", "int4"])
@pytest.mark.parametrize("activations", ["int8", "uint8", "int16", "float"])
@pytest.mark.parametrize("options", [{}, {"granularity": "tensor"}, {"block_size": 4}], ids=str)
def test_onnx_runtime_takes_every_setting_with_its_optimisations_on(
    weight_type, activations, options
):
    quantized = tk.quantize(convnet(), IMAGES[:4], weight_type, activations, **options)
    (got,) = onnxruntime.InferenceSession(quantized.SerializeToString()).run(None, {"x": IMAGES})
    assert sqnr(tk.evaluate(quantized, {"x": IMAGES})["y"], got) > 35


@pytest.mark.usefixtures("no_compiler", "no_trials")
def test_pictures_in_class_subfolders_give_accuracy(tensorkiln, tmp_path):
    onnx.save(dense(np.float32([[1, 1, -1, -1], [-1, -1, 1, 1]])), "net.onnx")
    for name, rows in {"top/1": [255, 0], "low/1": [0, 255], "low/2": [255, 0]}.items():
        (path := tmp_path / "d" / f"{name}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8([rows, rows]).T).save(path)
    command = "quantize net.onnx --data d --scale 1/255 --labels folders -o out.onnx"
    assert "--classes low,top" in tensorkiln(command, status=2).err
    report = json.loads(tensorkiln(command, "--classes top,low --json").out)
    assert report["quality"]["accuracy_before"] == pytest.approx(200 / 3)
