"""Each operation rounds as IEEE 754 says, whatever flags the C is built with."""

import shutil
import subprocess

import numpy as np
import pytest

import tensorkiln as tk
from harness import floats
from tensorkiln import te
from tensorkiln.codegen import targets
from tensorkiln.codegen.emit.testbench import add_testbench

pytestmark = pytest.mark.skipif(targets.resolve("native").machine != "x86_64", reason="x86 flags")

X = floats(37) * 3
INPUTS = {"a": X, "b": X.copy()}
WANT = {"difference": np.zeros_like(X), "power": np.exp(X), "quotient": X / np.float32(41)}


def built(folder, compiler, flags, target="native"):
    """The compiler's result, for a program that checks formulas which fast math would change."""
    if shutil.which(compiler) is None:
        pytest.skip(f"{compiler} is not installed")
    a, b = (te.placeholder(X.shape, name=name) for name in INPUTS)
    formulas = {
        "difference": lambda i: te.sqrt(a[i] * a[i] - b[i] * b[i]),
        "power": lambda i: te.exp(a[i]),
        "quotient": lambda i: a[i] / 41,
    }
    outputs = {name: te.compute(X.shape, formula) for name, formula in formulas.items()}
    model = tk.build([a, b], outputs, target=target, name="net")
    model.save(folder)
    limits = {"difference": 0, "power": 1e-6 * WANT["power"].max(), "quotient": 0}
    manifest = add_testbench(folder, model.manifest, INPUTS, WANT, limits)
    sources = [*manifest.sources, "testbench/net_testbench.c"]
    command = [compiler, "-O2", *flags.split(), *sources, "-lm", "-o", "bench"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("compiler", "flags", "target"),
    [
        ("gcc", "-march=native", "native"),
        ("gcc", "-march=native", "portable"),
        ("clang", "-march=native", "native"),
        ("clang", "-march=native -funsafe-math-optimizations", "portable"),
        ("clang", "-march=native -fassociative-math -fno-signed-zeros", "native"),
    ],
)
def test_flags_change_no_result(tmp_path, compiler, flags, target):
    assert built(tmp_path, compiler, flags, target).returncode == 0
    checked = subprocess.run(["./bench"], cwd=tmp_path, capture_output=True, text=True)
    assert checked.stdout.endswith("PASS\n"), checked.stdout


@pytest.mark.parametrize(
    ("flags", "target", "remedy"),
    [
        ("-mfpmath=387", "portable", "-mfpmath=sse"),
        ("-funsafe-math-optimizations", "portable", "without -ffast-math"),
        ("-freciprocal-math", "portable", "without -ffast-math"),
        ("-ffinite-math-only", "x86-64", "without -ffast-math"),
        ("", "x86-64-v3", "Build it with -mavx2 -mfma"),
        ("-mavx2 -mfma", "x86-64-v4", "-mavx512vnni"),
    ],
)
def test_flags_that_would_are_refused(tmp_path, flags, target, remedy):
    done = built(tmp_path, "gcc", flags, target)
    assert done.returncode != 0
    assert "#error" in done.stderr
    assert remedy in done.stderr
