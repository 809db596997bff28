"""A model for another machine behaves as one for this machine does."""

import gc
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from elsewhere import CORTEX_M, DENSE, X, replaced, require
from harness import assert_same, floats, model_of, node, onnx_runtime
from tensorkiln.codegen import targets
from tensorkiln.runtime.footprint import footprint

PLATFORMS = ["aarch64", "wasm32", "cortex-m4"]


@pytest.mark.parametrize("target", PLATFORMS)
def test_sizes_states_random_numbers_and_weights_in_a_file(target):
    require(target)
    nodes = [
        node("RandomUniformLike", "x", "noise"),
        node("Mul", "noise w", "row"),
        node("Concat", "past row", "present", axis=0),
        node("Gather", "present pick"),
    ]
    inputs = {"past": floats(1, 5), "x": floats(1, 5), "pick": np.array(0)}
    graph = model_of(nodes, inputs, {"w": floats(5)}, "y present", shapes={"past": ["n", 5]})
    options = {"dims": {"n": (0, 3)}, "states": {"present": "past"}, "weights": "file"}
    here, there = tk.compile(graph, **options), tk.compile(graph, target=target, **options)
    for pick in range(2):
        assert_same(*(x.run({"x": inputs["x"], "pick": pick}) for x in (there, here)))
    assert_same(there.state, here.state)
    with pytest.raises(tk.InputError, match="out of range"):
        there(inputs["x"], 5)


def test_strings_sequences_and_packed_integers():
    require("cortex-m4")
    nodes = [
        node("StringConcat", "text text", "twice"),
        node("SplitToSequence", "x", "rows"),
        node("Cast", "x", "nibbles", to=onnx.TensorProto.INT4),
    ]
    inputs = {"text": np.array(["añb", ""], object), "x": np.float32([[1, -2, 3], [4, 5, -6]])}
    graph = model_of(nodes, inputs, outputs="twice rows nibbles")
    twice, rows, nibbles = tk.compile(graph, target="cortex-m4")(*inputs.values())
    assert twice.tolist() == ["añbañb", ""]
    assert np.concatenate(rows).tolist() == nibbles.tolist() == inputs["x"].tolist()


def test_threads_in_the_guest_and_among_its_callers():
    require("aarch64")
    inputs = [{"x": floats(64, 96, seed=seed)} for seed in range(4)]
    graph = model_of([node("MatMul", "x w")], inputs[0], {"w": floats(96, 128)})
    model = tk.compile(graph, target="aarch64", threads=2)
    with ThreadPoolExecutor(3) as pool:
        for given, got in zip(inputs, pool.map(model.run, inputs), strict=True):
            assert_same(got, onnx_runtime(graph, given))


def test_a_bare_target_has_no_threads():
    with pytest.raises(tk.ModelError, match="cortex-m4 has no threads"):
        tk.compile(DENSE, target="cortex-m4", threads=2)


@pytest.mark.parametrize("target", CORTEX_M)
def test_a_loop_of_known_length_is_counted_exactly(target, tmp_path):
    loop = '__asm__ volatile("1: subs %0, #1\\n bne 1b" : "+r"(turns) : : "cc")'
    model = replaced(tmp_path, target, f"int turns = (int)x[0]; {loop}")
    counts = []
    for turns in (1, 2, 1_000_001):
        model(np.full((3, 8), turns, np.float32))
        counts.append(model.code.reading.total)
    assert np.diff(counts).tolist() == [2, 1_999_998]
    # The call itself, with its arguments.
    assert counts[0] < 20


@pytest.mark.slow
def test_the_count_outlasts_the_boards_counter(tmp_path):
    loop = '__asm__ volatile("1: subs %0, #1\\n bne 1b" : "+r"(turns) : : "cc")'
    model = replaced(tmp_path, "cortex-m4", f"int turns = 800000000; {loop}")
    model.run(X)
    assert 0 < model.code.reading.total - 1_600_000_000 < 20


def test_the_stack_is_measured_and_bounded(tmp_path):
    model = replaced(tmp_path, "cortex-m4", "volatile char room[5000]; room[0] = 1; y[0] = room[0]")
    model.run(X)
    assert model.code.reading.stack_bytes == footprint(tmp_path, model.manifest).stack_bytes == 5000


def test_the_bound_of_the_stack_covers_the_c_library():
    require("cortex-m4")
    model = tk.compile(model_of([node("Sin", "x")], X), target="cortex-m4")
    # Only so large an argument takes the sine's deepest path.
    model(X["x"] * np.float32(1e30))
    used, bound = model.code.reading.stack_bytes, footprint(model.folder, model.manifest)
    assert 300 < used <= bound.stack_bytes < used + 128
    assert 1000 < bound.code_bytes < 10_000


@pytest.mark.parametrize("target", PLATFORMS)
def test_a_crash_is_an_error_and_the_next_call_starts_afresh(target, tmp_path):
    model = replaced(tmp_path, target, "if (x[0] < 0) __builtin_trap(); y[0] = x[0]")
    with pytest.raises(tk.ToolchainError, match=f"ended with status .* in the code for {target}"):
        model(np.full((3, 8), -1, np.float32))
    assert model(np.full((3, 8), 7, np.float32))[0, 0] == 7


@pytest.mark.parametrize("write", ["y[27] = 0", "((char *)arena)[NET_ARENA_BYTES] = 0"])
def test_a_write_outside_the_buffers_is_noticed(write, tmp_path):
    with pytest.raises(tk.ToolchainError, match="wrote outside"):
        replaced(tmp_path, "cortex-m4", write).run(X)


def test_the_guest_ends_with_its_model():
    require("cortex-m4")
    model = tk.compile(DENSE, target="cortex-m4")
    model.run(X)
    process = model._idle[0]._process
    del model
    gc.collect()
    assert process.poll() is not None


def test_a_model_that_is_too_large_for_the_board():
    require("cortex-m4")
    x = np.zeros(3 << 20, np.float32)
    with pytest.raises(tk.ToolchainError, match="does not fit the 16 MB"):
        tk.compile(model_of([node("Neg", "x")], {"x": x}), target="cortex-m4")(x)


def test_a_build_that_this_processor_cannot_execute_is_refused(tmp_path, monkeypatch):
    require("x86-64")
    monkeypatch.setattr(targets.table, "_host_features", lambda: frozenset({"FMA3"}))
    tk.compile(DENSE, target="x86-64-v3").save(tmp_path)
    with pytest.raises(tk.ToolchainError, match="cannot run code for x86-64-v3: it lacks AVX2"):
        tk.load(tmp_path).run(X)


class TestCommands:
    @pytest.fixture(autouse=True)
    def file(self, tmp_path):
        onnx.save(DENSE, tmp_path / "net.onnx")

    @pytest.fixture
    def no_tools(self, monkeypatch, tmp_path):
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setitem(sys.modules, "ziglang", None)

    def test_compile_foretells_what_bench_measures(self, tensorkiln):
        require("cortex-m4")
        costs = json.loads(tensorkiln("compile net.onnx --target cortex-m4 -o c --json").out)
        report = json.loads(tensorkiln("bench net.onnx --target cortex-m4 --per-kernel --json").out)
        found = report["emulation"]
        assert report["passed"] and report["timings"][1]["agrees"]
        assert 0 <= costs["stack_bytes"] - found["stack_bytes"] <= 16
        assert 100 < costs["code_bytes"] < 3000
        assert found["instructions"] > 3 * 8 * 9
        assert abs(sum(x["instructions"] for x in found["kernels"]) - found["instructions"]) < 40
        assert f"{found['instructions']:,}" in tensorkiln("bench net.onnx --target cortex-m4").out

    def test_bench_times_webassembly_in_node(self, tensorkiln):
        require("wasm32")
        printed = tensorkiln("bench net.onnx --target wasm32 --per-kernel --seconds 0").out
        assert "under node" in printed and "contraction" in printed

    def test_verify_sanitizes_the_same_loops_on_this_processor(self, tensorkiln):
        require("cortex-m55")
        assert (
            "clean under ASan" in tensorkiln("verify net.onnx --target cortex-m55 --sanitize").out
        )

    @pytest.mark.parametrize(
        ("target", "remedy"),
        [
            ("cortex-m55", "apt install gcc-arm-none-eabi"),
            ("aarch64-dotprod", "apt install gcc-aarch64-linux-gnu"),
            ("wasm32", "pip install ziglang"),
        ],
    )
    def test_a_missing_compiler_gets_its_command(self, tensorkiln, no_tools, target, remedy):
        if targets.host_can_run(targets.resolve(target)):
            pytest.skip("this processor needs no cross compiler")
        assert remedy in tensorkiln("verify net.onnx --target", target, status=3).err

    def test_a_missing_emulator_gets_its_command(self, tensorkiln, no_tools, monkeypatch):
        monkeypatch.setenv("TENSORKILN_CC_CORTEX_M", sys.executable)
        printed = tensorkiln("verify net.onnx --target cortex-m4", status=3)
        assert "apt install qemu-system-arm" in printed.err

    def test_the_c_is_written_without_any_tools(self, tensorkiln, no_tools, tmp_path, caplog):
        printed = tensorkiln("compile net.onnx --target cortex-m4 -o m4 --json")
        assert json.loads(printed.out)["code_bytes"] is None
        assert "apt install gcc-arm-none-eabi" in " ".join(printed.err.split())
        tensorkiln("compile net.onnx --target wasm32 -o web")
        assert "net.wasm is not written" in caplog.text
        assert (tmp_path / "m4/net.c").exists() and (tmp_path / "web/net.mjs").exists()
