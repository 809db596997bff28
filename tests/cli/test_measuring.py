import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from harness import floats, ints, model_of, node
from tensorkiln import te
from tensorkiln.tools import peers

pytestmark = pytest.mark.usefixtures("net")
DIGITS = Path(__file__).parents[2] / "examples" / "digits" / "digits.onnx"


@pytest.fixture
def wrong_tanh(own_operators):
    @tk.operator("", "Tanh", since=13)
    def tanh(x):
        return te.compute(x.shape, lambda *i: te.tanh(x[i]) * 1.001)


@pytest.mark.parametrize("oracle", ["onnxruntime", "reference"])
def test_verify_tries_both_ends_of_a_range(tensorkiln, oracle):
    report = json.loads(
        tensorkiln("verify net.onnx --dim batch=1..40 --json --against", oracle).out
    )
    assert (report["passed"], report["against"]) == (True, oracle)
    assert {trial["sizes"]["batch"] for trial in report["trials"]} > {1, 40}
    assert report["trials"][0]["outputs"][0]["cosine"] == pytest.approx(1)


def test_without_onnx_runtime_the_evaluator_judges(tensorkiln, monkeypatch):
    monkeypatch.setattr(peers, "is_installed", lambda name: False)
    assert "PASS against reference" in tensorkiln("verify net.onnx --inputs in.npz").out
    assert "pip install" in tensorkiln("verify net.onnx --against onnxruntime", status=3).err


def test_sizes_that_the_model_refuses_are_skipped(tensorkiln):
    model = model_of(
        [node("Reshape", "x s")], {"x": floats(2)}, {"s": ints(-1, 2)}, shapes={"x": ["n"]}
    )
    onnx.save(model, "pairs.onnx")
    assert "n=1; skipped" in tensorkiln("verify pairs.onnx --dim n=1..8").err


def test_per_node_names_the_first_that_diverges(tensorkiln, wrong_tanh):
    nodes = [node("Abs", "x", "a"), node("Tanh", "a", "b"), node("Neg", "b", "y")]
    onnx.save(model_of(nodes, {"x": floats(9)}), "chain.onnx")
    printed = tensorkiln("verify chain.onnx --per-node", status=1).out
    assert "The first to diverge is Tanh node 'b'." in printed
    assert "FAIL against onnxruntime" in printed


def test_per_node_finds_a_fault_that_needs_fusion(tensorkiln):
    Path("wrong.py").write_text(
        "import tensorkiln as tk\n"
        "wrong = tk.Pattern('wrong', lambda op, x: op.Cos(op.Sin(x)), lambda op, x: op.Cos(x))"
    )
    nodes = [node("Sin", "x", "a"), node("Cos", "a", "b"), node("Neg", "b", "y")]
    onnx.save(model_of(nodes, {"x": floats(9)}), "chain.onnx")
    printed = tensorkiln("verify chain.onnx --per-node --plugin wrong.py", status=1).out
    assert "Cos node 'b', once it is fused" in printed
    tensorkiln("verify chain.onnx")


def test_the_sanitizers_catch_a_read_out_of_bounds(tensorkiln, own_operators):
    assert "clean under" in tensorkiln("verify net.onnx --sanitize --dim batch=1..2").out

    @tk.operator("", "Neg", since=13)
    def neg(x):
        return te.compute(x.shape, lambda i: -x[i + 1])

    onnx.save(model_of([node("Neg", "x")], {"x": floats(16)}), "neg.onnx")
    assert "AddressSanitizer" in tensorkiln("verify neg.onnx --sanitize", status=1).out


def test_bench_accounts_for_every_kernel(tensorkiln):
    report = json.loads(tensorkiln("bench", DIGITS, "--seconds 0.05 --per-kernel --json").out)
    ours, theirs = report["timings"]
    assert (theirs["runtime"], theirs["agrees"]) == ("onnxruntime", True)
    assert theirs["ratio"] == pytest.approx(theirs["seconds"] / ours["seconds"])
    kernels = report["profile"]["kernels"]
    assert sum(kernel["share"] for kernel in kernels) == pytest.approx(1)
    assert any("Conv" in name for kernel in kernels for name in kernel["nodes"])
    assert "GFLOP/s" in tensorkiln("bench", DIGITS, "--seconds 0 --per-kernel --against none").out


def test_bench_fails_on_wrong_results(tensorkiln, wrong_tanh):
    assert "differs by" in tensorkiln("bench net.onnx --seconds 0", status=1).out


@pytest.mark.parametrize("name", [name for name in peers.NAMES if name != "litert"])
def test_each_peer_computes_the_model(name):
    if not peers.is_installed(name):
        pytest.skip(f"{name} is not installed")
    inputs = {"image": floats(1, 1, 8, 8)}
    got, want = peers.make_peer(name, DIGITS, inputs)(), tk.evaluate(DIGITS, inputs)
    np.testing.assert_allclose(got["probabilities"], want["probabilities"], atol=1e-5, strict=True)
