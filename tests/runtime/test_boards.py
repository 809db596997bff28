"""Each board counts exactly, reports faults, and has its stack bounded."""

import re
import shutil
import subprocess

import numpy as np
import pytest

import tensorkiln as tk
from elsewhere import FURTHER_BOARDS, X, replaced, require
from harness import assert_same, floats, model_of, node, onnx_runtime, program_with
from tensorkiln.runtime.footprint import footprint
from tensorkiln.runtime.toolchain import Toolchain

BOARDS = [x if x == "rv32imc" else pytest.param(x, marks=pytest.mark.slow) for x in FURTHER_BOARDS]
THUMB_LOOP = '".syntax unified\\n 1: subs %0, #1\\n bne 1b" : "+l"(turns) : : "cc"'
RISCV_LOOP = '"1: addi %0, %0, -1\\n bnez %0, 1b" : "+r"(turns)'
IMAGE = {"x": floats(1, 8, 7, 5)}
LAYERS = model_of(
    [
        node("Conv", "x dense", "a", pads=[1, 1, 1, 1]),
        node("Conv", "a depthwise", "b", group=14, pads=[1, 1, 1, 1]),
        node("Conv", "b pointwise", "c"),
        node("Add", "a c"),
    ],
    IMAGE,
    {
        "dense": floats(14, 8, 3, 3),
        "depthwise": floats(14, 1, 3, 3),
        "pointwise": floats(14, 14, 1, 1),
    },
)
CODES = np.random.default_rng(0).integers(-128, 128, (1, 8, 7, 5), np.int8)


@pytest.fixture(scope="module")
def quantized():
    return tk.quantize(LAYERS, [IMAGE], integer_inputs=True, integer_outputs=True)


@pytest.mark.parametrize("target", BOARDS)
def test_instructions_are_counted_and_a_fault_is_reported(target, tmp_path):
    loop = RISCV_LOOP if target.startswith("rv") else THUMB_LOOP
    body = f"int turns = *(const int *)x; if (!turns) __builtin_trap(); __asm__ volatile({loop})"
    model = replaced(
        tmp_path, target, body.replace("*(const int *)x", "((union { float f; int i; }){*x}).i")
    )

    def count(turns):
        model(np.full((3, 8), turns, np.int32).view(np.float32))
        return model.code.reading.total

    with pytest.raises(tk.ToolchainError, match="fault at 0x"):
        count(0)
    counts = [count(turns) for turns in (1, 2, 1_000_001)]
    assert np.diff(counts).tolist() == [2, 1_999_998]
    assert counts[0] < 30


@pytest.mark.parametrize("target", BOARDS)
def test_a_large_frame_is_measured_and_bounded(target, tmp_path):
    body = 'volatile char room[9000]; room[0] = 1; __asm__ volatile("" : : "r"(room))'
    model = replaced(tmp_path, target, body)
    model.run(X)
    used, bound = model.code.reading.stack_bytes, footprint(tmp_path, model.manifest).stack_bytes
    assert 9000 <= used <= bound < 9040


@pytest.mark.slow
@pytest.mark.parametrize("target", FURTHER_BOARDS)
def test_the_bound_of_the_stack_covers_the_c_library(target):
    require(target)
    x = {"x": X["x"] * np.float32(1e30)}
    model = tk.compile(model_of([node("Sin", "x")], X), target=target)
    np.testing.assert_allclose(model(x["x"]), np.sin(x["x"].astype(float)), atol=1e-6)
    built = footprint(model.folder, model.manifest)
    assert 200 < model.code.reading.stack_bytes <= built.stack_bytes < 2000
    assert 1000 < built.code_bytes < 30_000


@pytest.mark.slow
def test_the_cortex_m0plus_refuses_an_unaligned_word(tmp_path):
    body = '__asm__ volatile("ldr %0, [%1]" : "=l"(*y) : "l"((const char *)x + 1))'
    with pytest.raises(tk.ToolchainError, match="fault at 0x"):
        replaced(tmp_path, "cortex-m0plus", body).run(X)


def test_the_cortex_m0plus_calls_no_arithmetic_of_the_library(quantized):
    platform = require("cortex-m0plus")
    model = tk.compile(quantized, target="cortex-m0plus")
    np.testing.assert_array_equal(model(CODES), tk.compile(quantized, target="portable")(CODES))
    listing = platform.toolchain.disassemble(model.code.program())
    kernels = re.findall(rf"<{model.manifest.name}_\w+>:\n(.*?)\n\n", listing, re.DOTALL)
    assert len(kernels) > 3 and not re.findall(r"<__\w*(?:div|mul)\w*>", "".join(kernels))


@pytest.mark.slow
def test_a_plan_for_ram_widens_no_rows():
    require("cortex-m4")
    x = np.random.default_rng(0).integers(-128, 128, (1, 1024), np.int8)
    w = np.random.default_rng(1).integers(-128, 128, (1024, 16), np.int8)
    graph = model_of([node("MatMulInteger", "x w")], {"x": x}, {"w": w})
    fast, small = (tk.compile(graph, target="cortex-m4", optimize_for=x) for x in ("speed", "ram"))
    for model in (fast, small):
        np.testing.assert_array_equal(model(x), x.astype(np.int32) @ w)
    assert small.manifest.arena_bytes < 1024 < fast.manifest.arena_bytes


@pytest.mark.slow
@pytest.mark.parametrize("target", ["armv7-neon", "rv64gcv"])
def test_the_parts_of_threads_run_in_turn(target):
    require(target)
    x = {"x": floats(64, 96)}
    graph = model_of([node("MatMul", "x w")], x, {"w": floats(96, 128)})
    assert_same(tk.compile(graph, target=target, threads=2).run(x), onnx_runtime(graph, x))


@pytest.mark.slow
def test_armv7_builds_for_linux_and_asks_for_neon(quantized, tmp_path):
    compiler = "arm-linux-gnueabihf-gcc"
    if not shutil.which(compiler) or not shutil.which("qemu-arm"):
        pytest.skip(f"{compiler} or qemu-arm is not installed")
    model = tk.compile(quantized, target="armv7-neon", name="net")
    calls = f"""
        static const int8_t x[] = {{{", ".join(map(str, CODES.ravel()))}}};
        static int8_t y[NET_Y_CAPACITY];
        if (net_run(arena, x, y) == NET_ERROR_CPU) printf("refused");
        else for (int i = 0; i < NET_Y_CAPACITY; i++) printf("%d ", y[i]);
    """
    flags = ["-Wall", "-Wextra", "-Werror"]
    program = program_with(model, calls, tmp_path, Toolchain((compiler,), ""), flags, ["-static"])
    with_neon, without = (
        subprocess.check_output(["qemu-arm", "-cpu", cpu, program], text=True).split()
        for cpu in ("cortex-a9", "cortex-a7,neon=off")
    )
    assert list(map(int, with_neon)) == tk.compile(quantized)(CODES).ravel().tolist()
    assert without == ["refused"]
