"""`--inputs` with samples, through the commands."""

import json
import wave
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from harness import floats, model_of, node

X, W = floats(3, 2, 2), floats(4, 5)
SCORES = X.reshape(3, 4) @ W


@pytest.fixture
def net(tmp_path):
    nodes = [node("Flatten", "image", "flat"), node("MatMul", "flat w")]
    onnx.save(model_of(nodes, {"image": X[:1]}, {"w": W}), tmp_path / "net.onnx")
    np.savetxt(tmp_path / "rows.csv", X.reshape(3, 4), delimiter=",")
    np.savez(tmp_path / "pairs.npz", x=X, y=[0, 1, 2])
    np.save(tmp_path / "stack.npy", X)
    X.tofile(tmp_path / "all.bin")


@pytest.mark.usefixtures("net")
@pytest.mark.parametrize(
    "data", ["rows.csv", "pairs.npz", "stack.npy", "all.bin --raw-type float32"]
)
def test_run_joins_the_outputs_of_all_samples(tensorkiln, data):
    tensorkiln("run net.onnx --reference -o out.npz --inputs", data)
    np.testing.assert_allclose(np.load("out.npz")["y"], SCORES, atol=1e-6)


@pytest.mark.usefixtures("net")
def test_verify_tries_every_sample_and_a_compiled_folder_runs_them(tensorkiln):
    verdict = json.loads(tensorkiln("verify net.onnx --inputs rows.csv --json").out)
    assert verdict["passed"] and [trial["sample"] for trial in verdict["trials"]] == [0, 1, 2]
    tensorkiln("compile net.onnx -o out")
    tensorkiln("run out --inputs rows.csv -o out.npz")
    np.testing.assert_allclose(np.load("out.npz")["y"], SCORES, atol=1e-6)


@pytest.mark.usefixtures("net")
def test_pictures_are_scaled_and_never_overwritten(tensorkiln):
    Path("cats").mkdir()
    Image.new("L", (2, 2), 51).save("cats/1.png")
    command = "run net.onnx --reference --inputs cats"
    assert "--scale 1/255" in tensorkiln(command, status=2).err
    assert "also an input" in tensorkiln(command, "--scale 1 -o cats/1.png", status=2).err
    tensorkiln(command, "--scale 1/255 --mean 0.1 -o out.npz")
    np.testing.assert_allclose(np.load("out.npz")["y"][0], 0.1 * W.sum(0), atol=1e-6)


def test_states_go_from_clip_to_clip(tensorkiln):
    nodes = [node("Add", "audio before", "after"), node("Neg", "after")]
    inputs = {"audio": floats(1, 4), "before": floats(1, 4)}
    onnx.save(model_of(nodes, inputs, outputs="y after"), "sum.onnx")
    frames = np.arange(12, dtype="<i2")
    with wave.open("a.wav", "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(frames.tobytes())
    options = "--state after=before --sample-rate 8000 --scale 32768"
    tensorkiln("run sum.onnx --inputs a.wav -o out.npz", options)
    sums = frames.reshape(3, 4).cumsum(0)
    with np.load("out.npz") as results:
        np.testing.assert_array_equal(results["y"], -sums)
        np.testing.assert_array_equal(results["after"], sums[-1:])
