"""States, sequences, strings, narrow types and classifiers, through every command."""

import json
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression

from harness import floats, model_of, node


def growing_state():
    nodes = [node("Concat", "past x", "present", axis=0), node("ReduceMax", "present")]
    shapes = {"past": ("length", 4), "x": ("new", 4)}
    model = model_of(nodes, dict.fromkeys(shapes, floats(1, 4)), {}, "y present", shapes=shapes)
    return model, "--state present=past --dim length=0..9 --dim new=1..3"


def sequence_input():
    model = model_of([node("SequenceErase", "x")], {})
    model.graph.input.append(helper.make_tensor_sequence_value_info("x", TensorProto.FLOAT, [2]))
    return model, "--max-sequence 4"


def strings():
    inputs = {"x": np.array(["a", "b"], object)}
    return model_of([node("StringConcat", "x x")], inputs), "--max-string 16"


def bfloat16():
    return model_of([node("Mul", "x x")], {"x": floats(5).astype(ml_dtypes.bfloat16)}), ""


def quantized():
    nodes = [node("QuantizeLinear", "x scale", "q"), node("DequantizeLinear", "q scale")]
    return model_of(nodes, {"x": floats(40)}, {"scale": np.float32(0.1)}, "q y"), ""


def classifier():
    fitted = LogisticRegression().fit(floats(30, 4), np.arange(30) % 3)
    return to_onnx(fitted, floats(1, 4)), ""


@pytest.mark.parametrize(
    "make", [growing_state, sequence_input, strings, bfloat16, quantized, classifier]
)
def test_each_kind_of_value_is_verified_timed_and_given_a_testbench(tensorkiln, make):
    model, options = make()
    onnx.save(model, "m.onnx")
    tensorkiln("verify m.onnx --per-node", options)
    tensorkiln("bench m.onnx --seconds 0", options)
    tensorkiln("compile m.onnx -o out --target portable --testbench", options)
    subprocess.run("$CC *.c testbench/*.c -lm && ./a.out", shell=True, cwd="out", check=True)


@pytest.mark.parametrize(
    ("make", "inputs", "outputs"),
    [
        (growing_state, {"x": np.ones((1, 4), "f")}, {"y": [[1]], "present": [[1] * 4]}),
        (
            growing_state,
            {"x": np.ones((1, 4), "f"), "past": np.full((1, 4), 2, "f")},
            {"y": [[2]], "present": [[2] * 4, [1] * 4]},
        ),
        (sequence_input, {"x[1]": floats(2), "x[0]": np.float32([1, 2])}, {"y[0]": [1, 2]}),
        (strings, {"x": np.array(["é", "ab"])}, {"y": ["éé", "abab"]}),
    ],
)
def test_values_pass_through_files(tensorkiln, make, inputs, outputs):
    model, options = make()
    onnx.save(model, "m.onnx")
    np.savez("in.npz", **inputs)
    tensorkiln("run m.onnx --inputs in.npz -o out.npz", options)
    assert {name: array.tolist() for name, array in np.load("out.npz").items()} == outputs


@pytest.mark.parametrize(("steps", "status"), [(1, 0), (2, 1)])
def test_a_testbench_allows_a_quantized_output_one_step(tensorkiln, steps, status):
    onnx.save(quantized()[0], "m.onnx")
    tensorkiln("compile m.onnx -o . --target portable --testbench")
    (np.fromfile("testbench/m_q.bin", np.uint8) + steps).tofile("testbench/m_q.bin")
    assert subprocess.run("$CC *.c testbench/*.c -lm && ./a.out", shell=True).returncode == status


def test_a_type_that_numpy_lacks_passes_as_raw_bytes(tensorkiln):
    onnx.save(bfloat16()[0], "m.onnx")
    np.savez("in.npz", x=np.arange(5).astype(ml_dtypes.bfloat16))
    tensorkiln("run m.onnx --inputs in.npz -o out.npz")
    assert np.load("out.npz")["y"].view(ml_dtypes.bfloat16).tolist() == [0, 1, 4, 9, 16]
    (output,) = json.loads(tensorkiln("run m.onnx --inputs in.npz --json").out)["outputs"]
    assert output["values"] == [0, 1, 4, 9, 16]


def test_a_tuning_record_gives_the_same_build_again(tensorkiln, monkeypatch):
    monkeypatch.setattr("tensorkiln.tools.tune._TRIALS", 2)
    onnx.save(
        model_of([node("MatMul", "x w")], {"x": floats(9, 8)}, {"w": floats(8, 40)}), "m.onnx"
    )
    tensorkiln("compile m.onnx -o tuned --tune")
    tensorkiln("compile m.onnx -o again --tuning tuned/m_tuning.json")
    assert Path("tuned/m.c").read_text() == Path("again/m.c").read_text()
