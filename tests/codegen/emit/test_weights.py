"""The ways for weights to reach a program."""

import shutil
import subprocess

import numpy as np
import pytest

import tensorkiln as tk
from harness import floats, model_of, node
from tensorkiln.codegen.emit import weights


def scaling(size):
    factors = floats(size)
    return model_of([node("Mul", "x w")], {"x": factors}, {"w": factors}), factors


def test_portable_weights_need_no_assembler_at_any_size(monkeypatch):
    monkeypatch.setattr(weights, "LARGEST_SOURCE", 1000)
    monkeypatch.setattr(weights, "LARGEST_ISO_SOURCE", 10_000)
    for size, target, mode in [
        (1001, "portable", "source"),
        (10_001, "portable", "file"),
        (10_001, "x86-64", "incbin"),
    ]:
        graph, factors = scaling(size)
        model = tk.compile(graph, target=target)
        assert model.manifest.weights == mode
        if target == "portable":
            np.testing.assert_array_equal(model(factors), factors * factors)


@pytest.mark.skipif(not (shutil.which("clang") and shutil.which("nm")), reason="needs clang and nm")
@pytest.mark.parametrize(
    ("triple", "symbol"),
    [
        ("i686-w64-windows-gnu", "_net_weights"),
        ("x86_64-pc-windows-msvc", "net_weights"),
        ("i686-linux-gnu", "net_weights"),
    ],
)
def test_incbin_defines_the_symbol_that_c_refers_to(triple, symbol, tmp_path):
    tk.compile(scaling(9)[0], name="net", target="portable", weights="incbin").save(tmp_path)
    command = ["clang", f"--target={triple}", "-c", "net_weights.c", "-o", "weights.o"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert f"R {symbol}\n" in subprocess.check_output(["nm", tmp_path / "weights.o"], text=True)
