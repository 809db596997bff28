"""Each mistake gets one message that names its cause, and the right exit status."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from harness import floats, model_of, node

pytestmark = pytest.mark.usefixtures("net")


def refusal(tensorkiln, command, status=2):
    printed = tensorkiln(command, status=status)
    assert printed.out == ""
    assert printed.err.count("error: ") == 1 and "Traceback" not in printed.err
    return printed.err


@pytest.mark.parametrize("command", ["compile -o out", "run", "verify", "bench", "optimize -o out"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (None, "does not exist"),
        (lambda whole: b"", "is empty"),
        (lambda whole: whole[:100], "truncated"),
        (lambda whole: b"not a model at all\n", "not an ONNX model"),
        (lambda whole: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_file_that_is_no_model(tensorkiln, command, damage, cause):
    if damage:
        Path("bad.onnx").write_bytes(damage(Path("net.onnx").read_bytes()))
    message = refusal(tensorkiln, f"{command} bad.onnx")
    assert "bad.onnx" in message and cause in message
    assert not Path("out").exists()


def test_missing_external_data(tensorkiln):
    model = onnx.load("net.onnx")
    onnx.save(model, "split.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    tensorkiln("compile split.onnx -o out")
    Path("w.bin").unlink()
    assert "w.bin, which is missing" in refusal(tensorkiln, "compile split.onnx -o out")


def test_unbound_dimensions_show_the_options_to_add(tensorkiln):
    shapes = {"x": ("batch", "seq", None)}
    onnx.save(model_of([node("Relu", "x")], {"x": floats(1, 2, 3)}, shapes=shapes), "free.onnx")
    message = refusal(tensorkiln, "compile free.onnx -o out")
    assert "--dim seq=N" in message and "--shape x=" in message


def test_unsupported_operators_are_listed_at_once(tensorkiln):
    nodes = [node("Fold", "x", "h", domain="my"), node("Spindle", "h", domain="my")]
    onnx.save(model_of(nodes, {"x": floats(2)}), "odd.onnx")
    message = refusal(tensorkiln, "compile odd.onnx -o out")
    assert "my.Fold" in message and "my.Spindle" in message


@pytest.mark.parametrize("command", ["run", "run --reference", "verify", "bench"])
@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"z": floats(3, 8)}, ["'z'", "x"]),
        ({"x": np.zeros((3, 8))}, ["float32", "float64"]),
        ({"x": floats(3, 7)}, ["shape", "[3, 7]"]),
        ({"x": floats(7)}, ["shape", "[7]"]),
        ({}, ["'x'"]),
        ({"x": np.array([None])}, ["numpy.savez"]),
    ],
)
def test_inputs_that_do_not_fit(tensorkiln, command, arrays, words):
    np.savez("bad.npz", **arrays)
    message = refusal(tensorkiln, f"{command} net.onnx --inputs bad.npz")
    assert all(word in message for word in words), message


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("verify net.onnx --dim batch", "NAME=VALUE"),
        ("verify net.onnx --dim batch=many", "a number or a range"),
        ("verify net.onnx --dim batch=4..1", "smaller end first"),
        ("verify net.onnx --dim batch=1 --dim batch=2", "two values"),
        ("verify net.onnx --dim bach=1", "It has 'batch'"),
        ("verify net.onnx --shape x=8", "rank 2"),
        ("verify net.onnx --const x=word", "not of type float32"),
        ("verify net.onnx --const x=absent.npy", "absent.npy cannot be read"),
        ("verify net.onnx --target z80", "portable"),
        ("verify net.onnx --against nothing", "reference"),
        ("verify net.onnx --plugin absent.py", "absent.py"),
        ("verify net.onnx --inputs net.onnx", "not a NumPy file"),
        ("verify net.onnx --inputs in.npz --dim batch=1..2", "1..2"),
        ("bench net.onnx --against nothing", "openvino"),
        ("compile net.onnx -o out --name 3d", "C identifier"),
        ("compile net.onnx -o out --max-ram lots", "64K"),
        ("compile net.onnx -o out --weights inline", "incbin"),
        ("compile net.onnx -o in.npz", "cannot write"),
        ("run .", "no compiled model"),
        ("run . --threads 2", "compiled already"),
        ("run net.onnx --inputs in.npz -o in.npz", "also an input"),
        ("run net.onnx --inputs in.npz -o net.onnx", "also an input"),
    ],
)
def test_bad_options_change_nothing(tensorkiln, command, cause):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert cause in refusal(tensorkiln, command)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(("compiler", "cause"), [("no-such-cc", "not found"), ("false", "failed")])
def test_toolchain_trouble(tensorkiln, monkeypatch, compiler, cause):
    monkeypatch.setenv("CC", compiler)
    assert cause in refusal(tensorkiln, "verify net.onnx", status=3)
    tensorkiln("compile net.onnx -o out")


def test_an_error_is_a_json_document_too(tensorkiln):
    document = json.loads(tensorkiln("verify absent.onnx --json", status=2).out)
    assert document["error"]["type"] == "ModelError"


def test_a_fault_of_our_own_has_no_traceback(tensorkiln, monkeypatch):
    monkeypatch.setattr("tensorkiln.tools.subject.compile_model", lambda *arguments: 1 / 0)
    assert "ZeroDivisionError" in refusal(tensorkiln, "verify net.onnx", status=4)
