"""The newer instructions for integer products give NumPy's sums, and are really used."""

import re
import shutil

import numpy as np
import pytest

import assembly
import tensorkiln as tk
from elsewhere import require, runnable
from harness import floats, model_of, node
from tensorkiln.runtime.toolchain import Toolchain

RANDOM = np.random.default_rng(0)


def product(rows, terms, columns, dtype=np.int8):
    limits = np.iinfo(dtype)
    x = RANDOM.integers(limits.min, limits.max, (rows, terms), dtype, endpoint=True)
    w = RANDOM.integers(-128, 127, (terms, columns), np.int8, endpoint=True)
    x[0], w[:, 0] = limits.min or limits.max, -128
    return model_of([node("MatMulInteger", "x w")], {"x": x}, {"w": w}), x, x.astype(np.int32) @ w


def instructions(model, toolchain):
    loops = list(assembly.inner_loops(model, toolchain))
    assert not [loop.spills for loop in loops if loop.spills]
    return "\n".join(line for loop in loops for line in loop.multiply_adds)


@pytest.mark.parametrize("target", ["x86-64-v3-vnni", "aarch64-i8mm"])
@pytest.mark.parametrize(
    "problem",
    [
        (15, 96, 21),
        pytest.param((1, 64, 40), marks=pytest.mark.slow),
        pytest.param((9, 61, 8, np.uint8), marks=pytest.mark.slow),
        pytest.param((4, 160, 64, np.uint8), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_sums_are_exact(target, problem, tmp_path):
    graph, x, want = product(*problem)
    np.testing.assert_array_equal(runnable(tk.compile(graph, target=target), tmp_path)(x), want)


@pytest.mark.slow
def test_two_rows_share_a_matrix_product():
    if (platform := require("aarch64-i8mm")) is None:
        pytest.skip("this reads the cross compiler's assembly")
    model = tk.compile(product(16, 128, 32)[0], target="aarch64-i8mm")
    assert set(re.findall(r"smmla|sdot", instructions(model, platform.toolchain))) == {"smmla"}


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_avx_vnni_has_no_encoding_of_avx512(compiler):
    require("x86-64")
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    halved = model_of([node("MatMul", "x w")], {"x": floats(24, 256)}, {"w": floats(256, 64)})
    for graph, name in [(product(24, 128, 64)[0], "vpdpbusd"), (halved, "vpdpwssd")]:
        model = tk.compile(graph, target="x86-64-v3-vnni", precision="half")
        used = re.findall(
            r"(\{vex\}\s+)?(vpdp\w+)", instructions(model, Toolchain((compiler,), ""))
        )
        assert used and all(prefix and found == name for prefix, found in used)


@pytest.mark.slow
def test_avx_vnni_multiplies_pairs_as_avx2_does(tmp_path):
    require("x86-64-v3")
    x = floats(13, 256)
    graph = model_of([node("MatMul", "x w")], {"x": x}, {"w": floats(256, 40)})
    here, there = (
        tk.compile(graph, target=name, precision="half") for name in ("x86-64-v3", "x86-64-v3-vnni")
    )
    np.testing.assert_array_equal(runnable(there, tmp_path)(x), here(x))


@pytest.mark.parametrize("target", ["x86-64-v4", "x86-64-v3", "aarch64-dotprod"])
@pytest.mark.parametrize(("channels", "stride"), [(3, 2), (8, 1), (5, 4)])
def test_windows_that_overlap_are_staged_together(channels, stride, target, tmp_path):
    x = RANDOM.integers(-128, 128, (1, 7, 43, channels), np.int8)
    w = RANDOM.integers(-128, 128, (16, channels, 3, 3), np.int8)
    nodes = [
        node("Transpose", "x", "t", perm=[0, 3, 1, 2]),
        node("ConvInteger", "t w", "c", strides=[stride] * 2),
        node("Transpose", "c", perm=[0, 2, 3, 1]),
    ]
    compiled = tk.compile(model_of(nodes, {"x": x}, {"w": w}), target=target)
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(np.int32), (3, 3), (1, 2))
    want = np.einsum("nyxcij,fcij->nyxf", windows[:, ::stride, ::stride], w)
    np.testing.assert_array_equal(runnable(compiled, tmp_path)(x), want)
