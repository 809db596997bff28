import json

import numpy as np
import pytest

import tensorkiln as tk
from harness import floats, model_of, node, onnx_runtime
from tools.quantize import aimet_files
from tools.quantize.networks import IMAGES, Qdq, convnet, dense, weights

pytestmark = pytest.mark.usefixtures("no_compiler", "no_trials")

X, W = floats(5, 4), weights(4, 2)
MODEL = model_of(
    [node("Identity", "x", "moved"), node("MatMul", "moved w", "h"), node("Add", "h b")],
    {"x": X},
    {"w": W, "b": floats(2)},
    opset=13,
)
SCALES = [0.01, 0.02]


def old(scale, offset, symmetric):
    limits = {"min": scale * offset, "max": scale * (offset + 255)}
    shared = {"bitwidth": 8, "dtype": "int", "is_symmetric": symmetric}
    return limits | shared | {"scale": scale, "offset": offset}


def listed(name, kind, symmetric, scale, offset):
    shared = {"name": name, "enc_type": kind, "dtype": "INT", "bw": 8, "is_sym": symmetric}
    return shared | {"scale": scale, "offset": offset}


FILES = {
    "0.6.1": {
        "activation_encodings": {
            "x": [old(0.03, -100, "False")],
            "y": [{"bitwidth": 16, "dtype": "float"}],
        },
        "param_encodings": {"w": [old(scale, -128, "True") for scale in SCALES]},
    },
    "1.0.0": {
        "activation_encodings": [listed("x", "PER_TENSOR", False, [0.03], [-100])],
        "param_encodings": [listed("w", "PER_CHANNEL", True, SCALES, [-128, -128])],
    },
    "2.0.0": {
        "encodings": [
            {"name": "x", "output_dtype": "uint8", "y_scale": 0.03, "y_zero_point": 100},
            {"name": "w", "output_dtype": "int8", "y_scale": SCALES, "axis": 1},
        ]
    },
}


def applied(content, folder):
    (folder / "e.json").write_text(content if isinstance(content, str) else json.dumps(content))
    return tk.quantize(MODEL, encodings=folder / "e.json")


@pytest.mark.parametrize("version", FILES)
def test_each_version_means_what_aimet_says(version, tmp_path):
    def simulated(values, scale, offset):
        return scale * (np.clip(np.rint(values / scale) - offset, 0, 255) + offset)

    quantized = applied({"version": version, **FILES[version]}, tmp_path)
    want = simulated(X, 0.03, -100) @ simulated(W, np.array(SCALES), -128) + floats(2)
    np.testing.assert_allclose(onnx_runtime(quantized, {"x": X})["y"], want, atol=4e-4)
    graph = Qdq(quantized)
    assert graph.operands("MatMul")[2] == 100 and graph.operands("Add", 1)[0].dtype == np.int32


RECORDED = json.loads(aimet_files.RECORD.read_text())


@pytest.mark.parametrize("case", aimet_files.CASES)
def test_aimets_own_files_give_what_its_simulation_gives(case, tmp_path):
    model, inputs = aimet_files.model_and_input(case)
    for version, content in RECORDED[case]["files"].items():
        (tmp_path / "e.json").write_text(json.dumps(content))
        got = tk.evaluate(tk.quantize(model, encodings=tmp_path / "e.json"), inputs)["y"]
        np.testing.assert_allclose(got, RECORDED[case]["y"], atol=1e-5, err_msg=version)


@pytest.mark.parametrize("layer", ["MatMul", "Gemm", "transposed Gemm"])
def test_blocks_are_written_in_the_order_that_aimet_writes(layer, tmp_path):
    files = RECORDED[f"{layer} by block"]["files"]
    (tmp_path / "e.json").write_text(json.dumps(files["2.0.0"]))
    model, _ = aimet_files.model_and_input(f"{layer} by block")
    older = {"write_encodings": tmp_path / "older.json", "encodings_version": "1.0.0"}
    tk.quantize(model, encodings=tmp_path / "e.json", **older)
    written = json.loads((tmp_path / "older.json").read_text())
    (ours,), (theirs,) = written["param_encodings"], files["1.0.0"]["param_encodings"]
    assert ours == theirs | {"scale": pytest.approx(theirs["scale"])}


@pytest.mark.slow
@pytest.mark.parametrize("version", ["1.0.0", "2.0.0"])
@pytest.mark.parametrize("case", ["MatMul by block", "Conv by channel"])
def test_aimet_loads_what_is_written(case, version, tmp_path):
    quantsim = pytest.importorskip("aimet_onnx.quantsim")
    (tmp_path / "e.json").write_text(json.dumps(RECORDED[case]["files"]["2.0.0"]))
    written = {"write_encodings": tmp_path / "ours.json", "encodings_version": version}
    tk.quantize(aimet_files.model_and_input(case)[0], encodings=tmp_path / "e.json", **written)
    sim, inputs = aimet_files.simulation(case)
    quantsim.load_encodings_to_sim(sim, str(tmp_path / "ours.json"), strict=False)
    np.testing.assert_allclose(sim.session.run(None, inputs)[0], RECORDED[case]["y"], atol=1e-5)


def test_an_axis_that_nothing_shows_is_not_guessed(tmp_path):
    model = model_of([node("Mul", "x w")], {"x": floats(2, 2)}, {"w": floats(2, 2)})
    (tmp_path / "e.json").write_text(json.dumps({"version": "1.0.0", **FILES["1.0.0"]}))
    with pytest.raises(tk.InputError, match=r"along which axis .* version 2\.0\.0"):
        tk.quantize(model, encodings=tmp_path / "e.json")


def round_trip(model, x, version, folder, **options):
    files = {"write_encodings": folder / "e.json", "write_float": folder / "float.onnx"}
    first = tk.quantize(model, x, encodings_version=version, **files, **options)
    second = tk.quantize(folder / "float.onnx", encodings=folder / "e.json")
    np.testing.assert_array_equal(*(onnx_runtime(each, {"x": x})["y"] for each in (first, second)))
    return json.loads((folder / "e.json").read_text())


@pytest.mark.parametrize("version", FILES)
@pytest.mark.parametrize(
    "options", [{}, {"weights": "int4", "activations": "int16"}, {"granularity": "tensor"}], ids=str
)
def test_what_is_written_reads_back_as_the_same_model(version, options, tmp_path):
    written = round_trip(convnet(), IMAGES, version, tmp_path, **options)
    assert written.keys() >= {"version", *FILES[version]} and written["version"] == version


def test_blocks_go_into_the_versions_that_have_them(tmp_path):
    model, x = dense(weights(3, 20)), floats(9, 20)
    for version in ("1.0.0", "2.0.0"):
        round_trip(model, x, version, tmp_path, weights="int4", block_size=8)
    with pytest.raises(tk.UnsupportedError, match=r"Use version 2\.0\.0"):
        round_trip(model, x, "0.6.1", tmp_path, block_size=8)


def entry(**fields):
    return {"version": "2.0.0", "encodings": [FILES["2.0.0"]["encodings"][1] | fields]}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("{", "not JSON"),
        ([], "not valid"),
        ({"version": "3.0.0"}, "version is 3.0.0"),
        ({"version": "1.0.0"}, "no field 'activation_encodings'"),
        (entry(name="other"), "such as 'other'"),
        (entry(name="x"), "an activation must have one scale"),
        (entry(output_dtype="int6"), "its type is int6"),
        (entry(y_scale=[1, 0]), "positive"),
        (entry(y_scale=[1, 2, 3]), "3 scales do not fit axis 1"),
        (entry(y_zero_point=[0, 300]), "values of int8"),
        (entry(y_zero_point=[0, 0.25]), "halfway between two"),
        (entry(name="x", y_scale=1, y_zero_point=0.5), "only constants can have"),
        (entry(axis=5), "encoding of 'w' is not valid"),
        (entry(block_size=-1), "block size"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_file_is_refused_by_its_cause(content, words, tmp_path):
    with pytest.raises(tk.InputError, match=words):
        applied(content, tmp_path)
