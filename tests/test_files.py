"""Each command replaces its own unchanged output, and no other file."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from harness import floats, model_of, node

SEEDS = itertools.count()


def save_model(path="net.onnx", **options):
    """Each call gives other weights."""
    weights = np.random.default_rng(next(SEEDS)).normal(size=(20, 20))
    model = model_of([node("MatMul", "x w")], {"x": floats(1, 20)}, {"w": np.float32(weights)})
    onnx.save(model, path, **options)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def inputs(tensorkiln):
    save_model()
    np.savez("in.npz", x=floats(1, 20))


@pytest.mark.parametrize(
    ("command", "file", "read"),
    [
        ("optimize net.onnx -o out.onnx", "out.onnx", onnx.load),
        ("quantize net.onnx --data in.npz -o q.onnx", "q.onnx", onnx.load),
        (
            "quantize net.onnx --data in.npz -o q.onnx --write-encodings q.json",
            "q.json",
            lambda file: json.loads(Path(file).read_text())["version"],
        ),
        ("run net.onnx --reference --inputs in.npz -o y.npz", "y.npz", lambda x: dict(np.load(x))),
        ("inspect net.onnx --html page.html", "page.html", Path),
        ("compile net.onnx -o out --dump stages", "stages/5-loops.txt", Path),
        ("compile net.onnx -o out", "out/net.c", lambda _: tk.load("out")),
        ("compile net.onnx -o out", "out/net.h", Path),
        ("compile net.onnx -o out", "out/net.json", Path),
        ("compile net.onnx -o out --weights file", "out/net.weights", Path),
        ("compile net.onnx -o out --testbench", "out/testbench/net_testbench.c", Path),
    ],
)
def test_only_unchanged_output_is_replaced(tensorkiln, command, file, read):
    tensorkiln(command)
    save_model()
    tensorkiln(command)
    read(file)
    written = Path(file).read_bytes()
    for mine in (b"mine", written + b" ", written[:-1] + b"?", b" " + written):
        Path(file).write_bytes(mine)
        assert file in tensorkiln(command, status=2).err
        assert Path(file).read_bytes() == mine
    # An empty file, as from mkstemp, holds nothing to lose.
    Path(file).write_bytes(b"")
    tensorkiln(command)
    assert Path(file).read_bytes() == written


def test_a_model_that_was_edited_with_onnx_stays(tensorkiln):
    tensorkiln("optimize net.onnx -o out.onnx")
    model = onnx.load("out.onnx")
    model.doc_string = "mine"
    onnx.save(model, "out.onnx")
    tensorkiln("optimize net.onnx -o out.onnx", status=2)
    assert onnx.load("out.onnx").doc_string == "mine"


@pytest.mark.parametrize("keep", [shutil.copy, shutil.move])
def test_the_weights_of_a_renamed_model_stay(tensorkiln, keep):
    for name in "ab":
        save_model(f"{name}.onnx", save_as_external_data=True, location=f"{name}.bin")
        tensorkiln(f"optimize {name}.onnx -o best.onnx")
    keep("best.onnx", "kept.onnx")
    before = contents()
    assert "weights of kept.onnx" in tensorkiln("optimize a.onnx -o best.onnx", status=2).err
    assert contents() == before
    tensorkiln("optimize net.onnx -o best.onnx")
    assert Path("best.onnx.data").read_bytes() == before[Path("best.onnx.data")]


def test_external_data_goes_with_its_model(tensorkiln):
    save_model("a.onnx", save_as_external_data=True, location="a.bin")
    Path("out.onnx.data").write_text("mine")
    tensorkiln("optimize a.onnx -o out.onnx", status=2)
    tensorkiln("optimize net.onnx -o out.onnx")
    assert Path("out.onnx.data").read_text() == "mine"
    Path("out.onnx.data").unlink()
    tensorkiln("optimize a.onnx -o out.onnx")
    tensorkiln("optimize net.onnx -o out.onnx")
    assert not Path("out.onnx.data").exists()


def test_a_constant_is_an_input(tensorkiln):
    np.save("x.npy", floats(1, 20))
    assert "also an input" in tensorkiln("run net.onnx --const x=x.npy -o x.npy", status=2).err


def test_a_link_stays(tensorkiln):
    tensorkiln("optimize net.onnx -o out.onnx")
    for link, target in [(Path("latest.onnx"), "out.onnx"), (Path("broken.onnx"), "nowhere")]:
        link.symlink_to(target)
        assert "a link" in tensorkiln("optimize net.onnx -o", link, status=2).err
        assert link.readlink() == Path(target)
