import subprocess

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from harness import floats, model_of, node
from tensorkiln import te
from tensorkiln.runtime.toolchain import find_toolchain
from tensorkiln.tools import peers


def halved():
    """Every odd sum is a tie, which the C rounds up and ONNX to even. The sine magnifies it."""
    nodes = [
        node("DequantizeLinear", "x one zero", "a"),
        node("DequantizeLinear", "w one zero", "e"),
        node("Add", "a e", "b"),
        node("QuantizeLinear", "b two zero", "c"),
        node("DequantizeLinear", "c two zero", "d"),
        node("Sin", "d"),
    ]
    constants = {"one": np.float32(1), "two": np.float32(2), "zero": np.int8(0)}
    return model_of(nodes, dict.fromkeys("xw", np.zeros(200, np.int8)), constants)


@pytest.mark.parametrize("oracle", ["onnxruntime", "reference"])
def test_ties_are_judged_layer_by_layer_by_the_same_oracle(oracle):
    verdict = tk.verify(halved(), against=oracle)
    assert verdict.summary == f"PASS against {oracle}, layer by layer"
    assert not verdict.trials[0].end_to_end[0].passed


def test_the_layers_go_unmentioned_if_the_outputs_agree():
    assert tk.verify(halved(), exact=True).summary == "PASS against onnxruntime"


def test_a_verdict_is_false_and_says_why(own_operators):
    tk.operator("", "Neg", since=13)(lambda x: te.compute(x.shape, lambda i: x[i]))
    verdict = tk.verify(model_of([node("Neg", "x")], {"x": floats(2)}), {"x": np.float32([1, 3])})
    assert not verdict
    assert repr(verdict) == "<FAIL against onnxruntime (onnxruntime): y: differs by 6>"


def test_bad_arguments():
    model = model_of([node("Neg", "x")], {"x": floats(2)})
    with pytest.raises(tk.InputError, match="args="):
        tk.verify(model, (floats(2),))
    with pytest.raises(tk.ModelError, match="no oracle"):
        tk.verify(model, against="numpy")
    with pytest.raises(tk.ToolchainError, match="only modules"):
        tk.verify(model, against="pytorch")
    with pytest.raises(tk.ModelError, match="not int"):
        tk.verify(3)


def test_a_growing_state_is_followed_from_empty_to_full():
    nodes = [node("Concat", "past x", "present", axis=0), node("ReduceSum", "present")]
    inputs, shapes = {"x": floats(1), "past": floats(2)}, {"past": ["n"]}
    model = model_of(nodes, inputs, outputs="y present", shapes=shapes)
    verdict = tk.verify(model, states={"present": "past"}, dims={"n": (0, 20)})
    assert verdict
    assert {trial.calls for trial in verdict.trials} >= {1, 3, 20}


def test_a_mask_does_not_blind_the_testbench(tensorkiln, own_operators, tmp_path):
    def passes(folder):
        tensorkiln("compile m.onnx --testbench -o", folder)
        manifest, program = tk.load(folder).manifest, folder / "bench"
        find_toolchain().build(folder, manifest, program, (), "testbench/m_testbench.c")
        return subprocess.run([program], cwd=folder, capture_output=True).returncode == 0

    nodes, mask = [node("Neg", "x", "n"), node("Add", "n mask")], np.float32([0, 0, -1e9])
    onnx.save(model_of(nodes, {"x": floats(3)}, {"mask": mask}), "m.onnx")
    assert passes(tmp_path / "right")
    tk.operator("", "Neg", since=13)(lambda x: te.compute(x.shape, lambda i: x[i]))
    assert not passes(tmp_path / "wrong")


def test_peers_get_no_weights_among_their_inputs(tmp_path):
    inputs = {"x": floats(2, 3), "w": floats(3, 3)}
    model = model_of([node("MatMul", "x w")], inputs, {"w": inputs["w"]}, opset=8)
    model.ir_version = 3
    onnx.save(model, path := tmp_path / "old.onnx")
    with peers.cleaned(path) as file:
        assert [x.name for x in onnx.load(file).graph.input] == ["x"]
    got = peers.make_peer("onnxruntime", path, {"x": inputs["x"]})()
    np.testing.assert_allclose(got["y"], inputs["x"] @ inputs["w"], atol=1e-6)
