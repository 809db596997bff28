"""The generated C and its CMake file under the compilers of Windows."""

import pytest

import tensorkiln as tk
from commands import MINGW, run, tools, under_wine
from elsewhere import require
from harness import floats, model_of, node, onnx_runtime
from tensorkiln.codegen.emit.testbench import add_testbench

# Microsoft's headers may not be passed on, so these stand in for what the code uses of them.
HEADERS = {
    "math.h": '#define INFINITY __builtin_inff()\n#define NAN __builtin_nanf("")\n'
    "float sinf(float), fmaf(float, float, float);\n",
    "string.h": "#include <stddef.h>\nvoid *memcpy(void *, const void *, size_t);\n",
    "stdlib.h": "",
    "malloc.h": "#define _mm_malloc 0\n",
    "windows.h": """
        typedef unsigned long DWORD;
        typedef struct { void *inner; } *PSRWLOCK, *PCONDITION_VARIABLE;
        #define WINAPI __stdcall
        #define INFINITE 0xFFFFFFFF
        void InitializeSRWLock(PSRWLOCK), AcquireSRWLockExclusive(PSRWLOCK),
            ReleaseSRWLockExclusive(PSRWLOCK), InitializeConditionVariable(PCONDITION_VARIABLE),
            WakeAllConditionVariable(PCONDITION_VARIABLE);
        int SleepConditionVariableSRW(PCONDITION_VARIABLE, PSRWLOCK, DWORD, DWORD),
            CloseHandle(void *), SwitchToThread(void);
        void *CreateThread(void *, size_t, DWORD (WINAPI *)(void *), void *, DWORD, DWORD *);
        DWORD WaitForSingleObject(void *, DWORD);
        #define InterlockedCompareExchange _InterlockedCompareExchange
        #define InterlockedExchangeAdd _InterlockedExchangeAdd
        #define YieldProcessor() (void)0
    """,
}
# Calls with a pool, after pauses in which its workers fall asleep, and compares with one thread.
POOLED = """
#include <windows.h>
#include <stdio.h>
#include "net.h"
#include "net_pool.h"
static _Alignas(NET_ARENA_ALIGN) char arena[NET_ARENA_BYTES];
static float x[NET_X_CAPACITY], y[NET_Y_CAPACITY], alone[NET_Y_CAPACITY];
int main(void) {
    net_pool pool;
    if (net_pool_start(&pool) != 2) return 1;
    net_context pooled = {.parallel_for = net_pool_run, .pool = &pool}, single = {0};
    for (int call = 0; call < 6; call++) {
        for (int i = 0; i < NET_X_CAPACITY; i++) x[i] = (float)((i + call) % 7);
        if (net_run(arena, &pooled, x, y) || net_run(arena, &single, x, alone)) return 2;
        if (memcmp(y, alone, sizeof y)) return 3;
        Sleep(call % 2 * 30);
    }
    net_pool_stop(&pool);
    return puts("PASS") < 0;
}
"""

# The first has 147 MB of weights.
BUILDS = pytest.mark.parametrize(
    ("target", "columns"),
    [("x86-64-v3", 2000), ("x86-64-v4,x86-64-v3-vnni,x86-64-v3,x86-64", 16), ("portable", 16)],
)


def saved(folder, columns=16, **options):
    """A compiled folder with a testbench. Its weights take `columns` times 72 KB."""
    nodes = [
        node("Conv", "x w", "c", pads=[1] * 4),
        node("Flatten", "c", "f"),
        node("MatMul", "f m", "h"),
        node("Sin", "h"),
    ]
    inputs = {"x": floats(1, 16, 24, 24)}
    weights = {"w": floats(32, 16, 3, 3) / 10, "m": floats(32 * 24 * 24, columns) / 100}
    graph = model_of(nodes, inputs, weights)
    model = tk.compile(graph, name="net", **options)
    model.save(folder)
    return add_testbench(folder, model.manifest, inputs, onnx_runtime(graph, inputs), {"y": 1e-3})


def stand_ins(folder):
    folder.mkdir()
    for name, text in HEADERS.items():
        (folder / name).write_text(text)
    return folder


def build(folder, compiler, flags, *settings, target="all"):
    cross = ["-DCMAKE_SYSTEM_NAME=Windows", "-DCMAKE_TRY_COMPILE_TARGET_TYPE=STATIC_LIBRARY"]
    chosen = [f"-DCMAKE_C_COMPILER={compiler}", f"-DCMAKE_C_FLAGS={flags}", *settings]
    run(*tools("cmake"), "-B", "build", *cross, *chosen, folder=folder)
    run("cmake", "--build", "build", "--target", target, folder=folder)


def check_runs(folder, library):
    (folder / "pooled.c").write_text(POOLED)
    for source in ("testbench/net_testbench.c", "pooled.c"):
        run(MINGW, "-O1", source, library, "-o", "check.exe", folder=folder)
        assert "PASS" in under_wine("check.exe", folder=folder)


def test_mingw_gives_no_warning(tmp_path):
    manifest = saved(tmp_path, 1, target="x86-64", threads=2, weights="incbin")
    flags = ["-Wall", "-Wextra", "-Werror", *manifest.cflags]
    run(*tools(MINGW), *flags, "-shared", *manifest.sources, "-o", "net.dll", folder=tmp_path)


@pytest.mark.slow
@BUILDS
def test_what_mingw_builds_runs(target, columns, tmp_path):
    require(target)
    saved(tmp_path, columns, target=target, threads=3)
    build(tmp_path, *tools(MINGW), "-Wall -Wextra -Werror")
    check_runs(tmp_path, "build/libnet.a")


@pytest.mark.slow
@BUILDS
def test_what_clang_cl_builds_runs(target, columns, tmp_path):
    require(target)
    compiler, archiver, _ = tools("clang-cl", "llvm-lib", MINGW)
    saved(folder := tmp_path / "net", columns, target=target, threads=3)
    flags = f"/W4 /WX /GS- /Zl -imsvc {stand_ins(tmp_path / 'include')}"
    settings = [f"-DCMAKE_AR={archiver}", "-DCMAKE_BUILD_TYPE=Release"]
    build(folder, compiler, flags, *settings, target="net")
    check_runs(folder, "build/net.lib")


def test_the_branches_for_cl_exe(tmp_path):
    """clang-cl reads them once it is told that it is not clang."""
    (compiler,) = tools("clang-cl")
    headers = stand_ins(tmp_path / "include")
    as_cl = [compiler, "/Zs", "/U__clang__", "/WX", "-Wno-unknown-pragmas", "-imsvc", headers]
    manifest = saved(folder := tmp_path / "portable", 1, target="portable", threads=2)
    run(*as_cl, *manifest.sources, folder=folder)
    saved(folder := tmp_path / "vector", 1, target="x86-64")
    first_error = run(*as_cl, "net.c", folder=folder, fails=True).splitlines()[1]
    assert "clang-cl" in first_error and "package --as library" in first_error
