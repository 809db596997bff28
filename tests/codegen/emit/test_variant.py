"""One build for several instruction sets."""

import platform
import shutil
import subprocess

import numpy as np
import pytest

import tensorkiln as tk
from harness import assert_same, floats, model_of, node, onnx_runtime, schedules_of

X86, ARM = "x86-64-v4,x86-64-v3,x86-64", "aarch64-i8mm,aarch64-dotprod,aarch64"
INPUTS = {"x": floats(6, 64), "sum": np.zeros((6, 48), np.float32)}
NETWORK = model_of(
    [
        node("MatMul", "x w", "product"),
        node("Tanh", "product", "hidden"),
        node("QuantizeLinear", "x scale", "codes"),
        node("MatMulInteger", "codes small", "integers"),
        node("Cast", "integers", "sums", to=1),
        node("Mul", "sums scale", "scaled"),
        node("Sum", "hidden scaled sum", "next_sum"),
        node("Neg", "next_sum"),
    ],
    INPUTS,
    {"w": floats(64, 48), "small": (9 * floats(64, 48)).astype(np.int8), "scale": np.float32(0.02)},
    "y next_sum",
)
MAIN = """
#include <stdio.h>
#include "net.h"
static unsigned char arena[NET_ARENA_BYTES] __attribute__((aligned(NET_ARENA_ALIGN)));
int main(void)
{
    static net_state state;
    static float x[NET_X_CAPACITY], y[NET_Y_CAPACITY];
    if (!fread(x, sizeof x, 1, stdin)) return 1;
    const int status = net_run(arena, &state, x, y) | net_run(arena, &state, x, y);
    printf("%d %d %s\\n", net_supported(), status, net_target());
    return !fwrite(y, sizeof y, 1, stdout);
}
"""
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 processor")


def compiled(target):
    return tk.compile(NETWORK, name="net", target=target, states={"next_*": "*"})


def outcomes(target, compiler, emulator, processors, folder):
    """What each processor says, once its results have been checked. One plain line builds it."""
    if missing := [x for x in (compiler[0], emulator) if not shutil.which(x)]:
        pytest.skip(f"{missing[0]} is not installed")
    compiled(target).save(folder)
    (folder / "main.c").write_text(MAIN)
    flags = ["-O2", "-Wall", "-Wextra", "-Werror", "-static"]
    subprocess.run([*compiler, *flags, *folder.glob("*.c"), "-lm"], cwd=folder, check=True)
    want, said = 2 * onnx_runtime(NETWORK, INPUTS)["y"], []
    for processor in processors:
        command, given = [emulator, "-cpu", processor, folder / "a.out"], INPUTS["x"].tobytes()
        done = subprocess.run(command, input=given, capture_output=True, check=True)
        line, _, content = done.stdout.partition(b"\n")
        said.append(line.decode())
        if line.startswith(b"1"):
            assert_same({"y": np.frombuffer(content, np.float32).reshape(want.shape)}, {"y": want})
    return said


@on_x86
@pytest.mark.parametrize("compiler", ["gcc", pytest.param("clang", marks=pytest.mark.slow)])
def test_each_x86_gets_its_own_code(compiler, tmp_path):
    said = outcomes(X86, [compiler], "qemu-x86_64", ["Nehalem", "Haswell"], tmp_path)
    assert said == ["1 0 x86-64", "1 0 x86-64-v3"]


@on_x86
@pytest.mark.slow
def test_a_processor_below_all_targets_gets_a_status(tmp_path):
    targets = "x86-64-v3,x86-64-v3-vnni"
    said = outcomes(targets, ["gcc"], "qemu-x86_64", ["Nehalem", "Haswell"], tmp_path)
    assert said == ["0 6 ", "1 0 x86-64-v3"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "compiler", [["aarch64-linux-gnu-gcc"], ["clang", "--target=aarch64-linux-gnu"]]
)
def test_each_arm_gets_its_own_code(compiler, tmp_path):
    said = outcomes(ARM, compiler, "qemu-aarch64", ["cortex-a53", "cortex-a76", "max"], tmp_path)
    assert said == ["1 0 aarch64", "1 0 aarch64-dotprod", "1 0 aarch64-i8mm"]


@on_x86
@pytest.mark.slow
def test_cmake_builds_it(tmp_path):
    if not shutil.which("cmake"):
        pytest.skip("cmake is not installed")
    compiled(X86).save(tmp_path)
    for words in (["-S", ".", "-B", "build"], ["--build", "build"]):
        subprocess.run(["cmake", *words], cwd=tmp_path, check=True, capture_output=True)
    assert (tmp_path / "build" / "libnet.a").exists()


@on_x86
@pytest.mark.slow
def test_python_calls_it_with_threads_and_entries():
    entries = {"first": NETWORK, "second": NETWORK}
    model = tk.compile(entries, target=X86, threads=2, states={"next_*": "*"})
    model["first"](INPUTS["x"])
    want = 2 * onnx_runtime(NETWORK, INPUTS)["y"]
    assert_same({"y": model["second"](INPUTS["x"])}, {"y": want})


@pytest.mark.parametrize("targets", ["x86-64,aarch64", "x86-64,portable", "cortex-m4,cortex-m7"])
def test_an_impossible_mix_is_refused(targets):
    with pytest.raises(tk.ModelError, match="cannot pick among"):
        compiled(targets)


@pytest.mark.parametrize("targets", [X86, pytest.param(ARM, marks=pytest.mark.slow)])
def test_weights_are_stored_once(targets):
    assert compiled(targets).weight_bytes <= 1.05 * compiled(targets.split(",")[0]).weight_bytes


@on_x86
@pytest.mark.slow
@pytest.mark.parametrize("target", ["x86-64-v4,x86-64-v3", "x86-64-v4,x86-64"])
def test_targets_share_winograds_filters(target):
    x = {"x": floats(1, 32, 20, 20)}
    model = model_of([node("Conv", "x w", pads=[1] * 4)], x, {"w": floats(40, 32, 3, 3)})
    shared = tk.compile(model, target=target)
    assert schedules_of(shared)[-2:].count("winograd") == 1
    # A tile has at most 6 x 6 points, the plain filters stay too, and columns are filled up to 48.
    assert shared.weight_bytes < 1.05 * (36 + 9) * 32 * 48 * 4
    assert_same(shared.run(x), onnx_runtime(model, x))
