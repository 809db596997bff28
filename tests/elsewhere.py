"""Running code for targets that this processor is not."""

import dataclasses
import re
import shutil
from pathlib import Path

import pytest

import tensorkiln as tk
from harness import floats, model_of, node
from tensorkiln.codegen import targets
from tensorkiln.runtime import Model
from tensorkiln.runtime.platforms import platform_for

GUESTS = ["aarch64", "aarch64-dotprod", "wasm32", "cortex-m4", "cortex-m7", "cortex-m55"]
# For x86 that this processor may not be: the macros of its features, and its intrinsics on AVX2.
STAND_INS = {"x86-64-v4": ("__AVX512", "avx512.h"), "x86-64-v3-vnni": ("__AVXVNNI", "avx_vnni.h")}
CORTEX_M = [name for name in GUESTS if name.startswith("cortex-m")]


# These share most of their code with the others, so tests of every guest take them as slow ones.
FURTHER_BOARDS = ["cortex-m0plus", "cortex-m33", "rv32imc", "rv64gcv", "armv7-neon"]
GUESTS += [pytest.param(x, marks=pytest.mark.slow) for x in ("aarch64-i8mm", *FURTHER_BOARDS)]


def require(target):
    """Skip the test unless the target's code can be built and run here. Gives its platform."""
    platform = platform_for(targets.resolve(target))
    if platform is None and not targets.host_can_run(targets.resolve(target)):
        pytest.skip(f"this processor cannot run {target}")
    if platform is not None and not platform.is_installed:
        pytest.skip(f"the compiler or the emulator for {target} is not installed")
    return platform


def runnable(model, folder):
    """The model, or if it is for an x86 that this processor is not, the same C built for AVX2.

    The compiler splits the 64-byte vectors, and SIMDe stands in for the intrinsics.
    """
    target = model.manifest.target
    if target not in STAND_INS or targets.host_can_run(targets.resolve(target)):
        require(target)
        return model
    require("x86-64-v3")
    if not Path("/usr/include/simde").is_dir():
        pytest.skip("SIMDe is not installed")
    shutil.copytree(model.folder, folder, dirs_exist_ok=True)
    header = folder / f"{model.manifest.name}_kernels.h"
    macros, intrinsics = STAND_INS[target]
    text = re.sub(rf"defined\({macros}\w+\)", "1", header.read_text())
    # Assembly has no stand-in, so this takes the intrinsic that clang gets.
    text = text.replace("1 && !defined(__clang__)", "0").replace("1 && defined(__clang__)", "1")
    text = re.sub(r"HAS_BUILTIN\(__builtin_ia32\w+\)", "0", text)
    header.write_text(text.replace("<immintrin.h>", f'"{Path(__file__).with_name(intrinsics)}"'))
    flags = [*targets.resolve("x86-64-v3").cflags, "-Wno-psabi"]
    return Model(folder, dataclasses.replace(model.manifest, target="x86-64-v3", cflags=flags))


X = {"x": floats(3, 8)}
DENSE = model_of([node("MatMul", "x w", "h"), node("Relu", "h")], X, {"w": floats(8, 9)})


def replaced(folder, target, body):
    """A model whose C is a test's own."""
    require(target)
    tk.compile(DENSE, target=target, name="net").save(folder)
    opening = '#include "net.h"\n#pragma GCC diagnostic ignored "-Wunused-parameter"\n'
    signature = "int net_run(void *arena, const float *x, float *y)"
    (folder / "net.c").write_text(f"{opening}{signature} {{ {body}; return 0; }}\n")
    return tk.load(folder)
