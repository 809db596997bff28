import itertools
import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from harness import floats, model_of, node
from reported import HOSTILE, hostile, refused, residual_blocks


@pytest.fixture
def inspect(tensorkiln):
    def run(model, *options, status=0):
        onnx.save(model, "net.onnx")
        return json.loads(tensorkiln("inspect net.onnx --json", *options, status=status).out)

    return run


def convolutions():
    nodes = [
        node("Conv", "x u b", "h", pads=[1] * 4, name="first"),
        node("Relu", "h", "r", name="relu"),
        node("Conv", "r u b", "c", pads=[1] * 4, name="second"),
    ]
    return model_of(nodes, {"x": floats(1, 8, 6, 6)}, {"u": floats(8, 8, 3, 3), "b": floats(8)})


def test_the_figures_are_those_of_the_compiled_model(inspect, tensorkiln):
    found = inspect(residual_blocks(3))
    compiled = json.loads(tensorkiln("compile net.onnx -o out --json").out)
    for key in ("ram_bytes", "arena_bytes", "weight_bytes", "operations", "target"):
        assert found[key] == compiled[key]
    assert [x["function"] for x in found["kernels"]] == [x["function"] for x in compiled["kernels"]]
    assert found["source"]["operators"] == {"MatMul": 6, "Relu": 3, "Add": 3, "Tanh": 3}
    assert found["source"]["parameters"] == {"float32": 6 * 64}
    assert (found["compiles"], found["unsupported"], "error" in found) == (True, [], False)

    text = tensorkiln("inspect net.onnx").out
    assert "x: float32[4, 8]" in text and f"arena {compiled['arena_bytes']:,}" in text
    assert "MatMul + Add + Tanh" in text


def test_kernels_know_what_they_read(inspect):
    kernels = inspect(residual_blocks(2))["kernels"]
    assert [x["after"] for x in kernels] == [[], [0], [1], [1, 2]]
    assert [x["reads"] for x in kernels] == [["x"], ["x"], [], []]
    assert [x["writes"] for x in kernels] == [[], [], [], ["y"]]


def test_a_kernel_is_not_named_for_the_padding_that_it_writes(inspect):
    kernels = inspect(convolutions(), "--exact")["kernels"]
    working = [x["nodes"] for x in kernels if x["operations"]]
    assert working == [["Conv node 'first'", "Relu node 'relu'"], ["Conv node 'second'"]]
    assert all(x["nodes"] for x in kernels)


def test_a_lookup_is_named_in_the_kernel_that_does_it(inspect):
    nodes = [node("Gather", "table ids", "rows", name="lookup"), node("Tanh", "rows")]
    model = model_of(nodes, {"ids": np.int64([1, 2])}, {"table": floats(9, 8)})
    assert "Gather node 'lookup'" in inspect(model)["kernels"][-1]["nodes"]


def test_the_map_of_the_arena_is_what_the_c_does(inspect):
    found = inspect(convolutions())
    tk.compile("net.onnx").save("out")
    calls = re.findall(r"^ +net_\w+_\d+\((.*)\);", Path("out/net.c").read_text(), re.MULTILINE)
    assert len(calls) == len(found["kernels"])
    for position, arguments in enumerate(calls):
        alive = [x for x in found["buffers"] if x["first"] <= position <= x["last"]]
        used = {x["offset"] for x in alive if position in x["kernels"]}
        assert used == set(map(int, re.findall(r"memory \+ (\d+)", arguments)))
        for a, b in itertools.pairwise(sorted(alive, key=lambda x: x["offset"])):
            assert a["offset"] + a["bytes"] <= b["offset"]
        assert found["arena_in_use"][position] == sum(x["bytes"] for x in alive)
    assert 0 < max(found["arena_in_use"]) <= found["arena_bytes"]


def test_a_model_over_budget_gets_its_whole_report(inspect):
    found = inspect(convolutions(), "--max-ram 1K", status=1)
    least = tk.compile("net.onnx", optimize_for="ram")
    assert "--max-ram is 1,024" in found["over_budget"][0]
    assert max(found["arena_in_use"]) <= found["arena_bytes"] == least.arena_bytes


def test_patterns_that_fired(inspect):
    nodes = [node("Identity", "x", "a", name="idle"), node("Tanh", "a")]
    (pattern,) = inspect(model_of(nodes, {"x": floats(3)}))["patterns"]
    assert (pattern["name"], pattern["at"]) == ("identity", ["Identity node 'idle'"])


def test_every_unsupported_node_has_a_remedy(inspect, tensorkiln):
    found = inspect(refused(), status=2)
    entries = {x["operator"]: x for x in found["unsupported"]}
    assert {name: x["nodes"] for name, x in entries.items()} == {
        "my.Fold": ["fold1", "fold2"],
        "my.RELU": ["shout"],
        "ReduceSum": ["total"],
    }
    assert "standard Relu" in entries["my.RELU"]["remedy"]
    assert "--const" in entries["ReduceSum"]["remedy"]
    assert (found["error"]["type"], found["arena_bytes"]) == ("UnsupportedError", None)
    assert found["inputs"][0]["shape"] == [2, 3]
    printed = tensorkiln("inspect net.onnx --profile", status=2)
    assert "'fold1', 'fold2'" in printed.out and "4 unsupported nodes" in printed.err


@pytest.mark.usefixtures("own_operators")
def test_following_the_remedies_makes_the_model_compile(inspect):
    remedies = [x["remedy"] for x in inspect(refused(), status=2)["unsupported"]]
    stubs = [x[x.index("@tk") :].replace("...", "return x0") for x in remedies if "@tk" in x]
    Path("mine.py").write_text("\n".join(["import tensorkiln as tk", *stubs]))
    assert inspect(refused(), "--plugin mine.py --const axes=1")["compiles"]


@pytest.mark.parametrize(
    ("operator", "domain", "opset", "advice"),
    [
        ("HannWindow", "", 13, "opset 17 or later"),
        ("ATen", "org.pytorch.aten", 21, "tensorkiln export"),
        ("Conv", "com.microsoft.nchwc", 21, "before it was optimized"),
        ("BertTokenizer", "ai.onnx.contrib", 21, "in the caller"),
    ],
)
def test_remedies_fit_their_causes(inspect, operator, domain, opset, advice):
    model = model_of([node(operator, "x", domain=domain)], {"x": floats(2)}, opset=opset)
    assert advice in inspect(model, status=2)["unsupported"][0]["remedy"]


def test_an_unbound_size_does_not_hide_unsupported_nodes(inspect):
    nodes = [node("Fold", "x", domain="my")]
    found = inspect(model_of(nodes, {"x": floats(1, 2)}, shapes={"x": (1, "seq")}), status=2)
    assert "--dim seq=N" in found["error"]["message"]
    assert (found["unsupported"][0]["nodes"], found["inputs"][0]["shape"]) == (
        ["y"],
        [1, "seq"],
    )


def test_a_profile_has_each_kernels_time_and_rates(inspect):
    found = inspect(residual_blocks(1), "--profile")
    assert found["measure"] == "seconds" and found["peak_gflops"] > 0
    for kernel in found["kernels"]:
        rate = kernel["operations"] / kernel["seconds"] / 1e9
        assert kernel["rates"]["gflops"] == pytest.approx(rate)


def test_a_profile_counts_the_turns_of_a_loop(inspect):
    weights = {"w": floats(1, 4, 3), "r": floats(1, 4, 4)}
    model = model_of([node("RNN", "x w r", hidden_size=4)], {"x": floats(7, 1, 3)}, weights)
    kernels = inspect(model, "--profile")["kernels"]
    assert {(x["in_loop"], x["rates"]["runs"]) for x in kernels} == {(False, 1), (True, 7)}


@pytest.mark.skipif(
    not (shutil.which("qemu-system-arm") and shutil.which("arm-none-eabi-gcc")),
    reason="needs QEMU and a compiler for Cortex-M",
)
def test_a_profile_for_a_microcontroller_counts_instructions(inspect):
    found = inspect(residual_blocks(1), "--profile --target cortex-m4")
    assert found["measure"] == "instructions"
    assert all(x["instructions"] > 4 * 8 * 8 for x in found["kernels"])


def test_the_error_of_quantization_by_layer(inspect, tensorkiln):
    original, samples = residual_blocks(2), floats(16, 8)
    onnx.save(original, "float.onnx")
    np.savez("data.npz", x=samples)
    batches = [{"x": x} for x in np.split(samples, 4)]
    quantized = tk.quantize(original, batches)
    layers = inspect(quantized, "--float float.onnx --data data.npz")["quantization"]
    want, got = (np.stack([tk.evaluate(m, x)["y"] for x in batches]) for m in (original, quantized))
    sqnr = 10 * np.log10(np.square(want).sum() / np.square(want - got).sum())
    assert layers[-1]["tensor"] == "y" and layers[-1]["sqnr_db"] == pytest.approx(sqnr, abs=1)
    assert len(layers) > 2
    assert inspect(quantized)["float_nodes"] == tk.compile(quantized).manifest.float_nodes
    assert "go together" in tensorkiln("inspect net.onnx --float float.onnx", status=2).err


@pytest.mark.parametrize(("operator", "status"), [("MatMul", 0), (HOSTILE[2], 2)])
def test_hostile_names_stay_text(inspect, tensorkiln, operator, status):
    found = inspect(hostile(operator, HOSTILE[2] if status else ""), status=status)
    assert [found["inputs"][0]["name"], found["outputs"][0]["name"]] == HOSTILE[:2]
    printed = tensorkiln("inspect net.onnx", status=status)
    lines = (printed.out + printed.err).split("\n")
    assert all(line.isprintable() and not line.startswith("error: forged") for line in lines)


@pytest.mark.parametrize(("page", "cause"), [("net.onnx", "also an input"), (".", "folder")])
def test_the_page_replaces_no_input(tensorkiln, page, cause):
    onnx.save(model := residual_blocks(1), "net.onnx")
    assert cause in tensorkiln(f"inspect net.onnx --html {page}", status=2).err
    assert onnx.load("net.onnx") == model
