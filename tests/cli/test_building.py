import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from harness import floats, model_of, node

pytestmark = pytest.mark.usefixtures("net")


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_compile_writes_a_folder_and_states_its_costs(tensorkiln):
    printed = tensorkiln("compile net.onnx -o out")
    manifest = json.loads(Path("out/net.json").read_text())
    assert set(contents("out")) == set(manifest["files"]) >= {"net.h", "net.c", "CMakeLists.txt"}
    assert f"{manifest['arena_bytes'] + 4 * (8 + 5):,} bytes" in printed.out
    assert "--dim batch=N" in printed.err


def test_the_same_command_writes_the_same_bytes(tensorkiln, monkeypatch):
    tensorkiln("compile net.onnx -o first")
    monkeypatch.setenv("TENSORKILN_CACHE", "another")
    tensorkiln("compile net.onnx -o second --dump stages")
    assert contents("first") == contents("second")
    assert any(b"MatMul" in text or b"Gemm" in text for text in contents("stages").values())


@pytest.mark.parametrize("weights", ["source", "incbin", "file"])
def test_the_testbench_passes_and_notices_a_wrong_result(tensorkiln, weights):
    tensorkiln("compile net.onnx -o out --name m --dim batch=1..4 --testbench --weights", weights)
    flags = " ".join(json.loads(Path("out/m.json").read_text())["cflags"])
    build = f"$CC -O2 {flags} *.c testbench/m_testbench.c -lm -o bench && ./bench"
    subprocess.run(build, shell=True, cwd="out", check=True)
    (np.fromfile("out/testbench/m_y.bin", "f") + 0.01).tofile("out/testbench/m_y.bin")
    assert subprocess.run("./bench", cwd="out").returncode == 1


@pytest.mark.parametrize(("flag", "cost"), [("--max-ram", "ram"), ("--max-flash", "weight")])
def test_a_budget_holds_to_the_byte(tensorkiln, flag, cost):
    needed = json.loads(tensorkiln("compile net.onnx -o out --json").out)[f"{cost}_bytes"]
    tensorkiln("compile net.onnx -o out", flag, needed)
    tensorkiln("compile net.onnx -o out", flag, "1.5K")
    assert flag in tensorkiln("compile net.onnx -o over", flag, needed - 1, status=1).err
    assert not Path("over").exists()


@pytest.mark.parametrize("command", ["net.onnx", "net.onnx --reference", "out", "out/net.json"])
def test_run(tensorkiln, net, command):
    tensorkiln("compile net.onnx -o out --dim batch=1..4")
    tensorkiln("run", command, "--inputs in.npz -o out.npz")
    np.testing.assert_allclose(np.load("out.npz")["y"], net, atol=1e-5)


def test_run_takes_a_bare_array_and_prints_without_a_file(tensorkiln, net):
    np.save("x.npy", np.asfortranarray(floats(3, 8)).astype(">f4"))
    (output,) = json.loads(tensorkiln("run net.onnx --inputs x.npy --json").out)["outputs"]
    np.testing.assert_allclose(output["values"], net, atol=1e-5)


@pytest.mark.parametrize("value", ["1.5,2", "[1.5,2]", "b.npy"])
@pytest.mark.parametrize("how", ["", "--reference"])
def test_a_constant_leaves_the_signature(tensorkiln, value, how):
    model = model_of([node("Add", "a b", "file")], {"a": floats(2), "b": floats(2)})
    onnx.save(model, "add.onnx")
    np.save("b.npy", [1.5, 2])
    np.savez("a.npz", a=np.float32([1, 1]))
    tensorkiln(f"run add.onnx --const b={value} --inputs a.npz -o out.npz {how}")
    assert np.load("out.npz")["file"].tolist() == [2.5, 3]


def test_the_page_of_operators_is_current(tensorkiln):
    page = Path(__file__).parents[2] / "docs" / "operators.md"
    remedy = "run `tensorkiln ops --markdown > docs/operators.md`"
    assert page.read_text(encoding="utf-8") == tensorkiln("ops --markdown").out, remedy


def test_ops_and_targets_come_from_the_registries(tensorkiln):
    listed = json.loads(tensorkiln("ops --json").out)
    names = {entry["name"] for entry in listed["operators"] if not entry["domain"]}
    missing = {entry["name"] for entry in listed["missing"] if not entry["domain"]}
    assert {"Conv", "Constant"} <= names and names.isdisjoint(missing)
    assert names | missing >= {x.name for x in onnx.defs.get_all_schemas() if not x.domain}
    assert "Conv" in tensorkiln("ops").out
    targets = json.loads(tensorkiln("targets --json").out)
    assert {targets["native"], "portable"} <= {
        x["name"] for x in targets["targets"] if x["runs_here"]
    }
    assert "x86-64-v3" in tensorkiln("targets").out


def test_help_does_not_load_the_compiler():
    command = [sys.executable, "-X", "importtime", "-m", "tensorkiln", "verify", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--per-node" in done.stdout
    assert "numpy" not in done.stderr
