"""The library, as a C or a C++ project finds and links it."""

import re
import sys

import numpy as np
import pytest

from commands import MINGW, run, tools, under_wine
from shipped import ENTRIES, INPUTS, NETWORK, SIZES, STATES, WANT, listed

pytestmark = pytest.mark.slow

CALLER = f"""
#include <stdio.h>
#include "net.h"
#include "net_pool.h"
static unsigned char arena[NET_ARENA_BYTES] __attribute__((aligned(NET_ARENA_ALIGN)));
int main(void) {{
    const float x[] = {{ {listed(INPUTS["lambda"])} }};
    const int64_t picks[] = {{ {listed(INPUTS["type"])} }};
    float y[9];
    net_pool pool;
    net_dims dims = {{3}};
    net_context context = {{net_pool_run, &pool}};
    if (net_pool_start(&pool) != 1 || net_run(arena, &context, &dims, x, picks, y)) return 1;
    net_pool_stop(&pool);
    for (int i = 0; i < 9; i++) printf("%f ", y[i]);
    return puts(net_target()) < 0;
}}
"""
PROJECT = """
cmake_minimum_required(VERSION 3.13)
project(app C CXX)
find_package(net 1.1 REQUIRED)
add_executable(shared main.c)
target_link_libraries(shared PRIVATE net::net)
add_executable(static main.cpp)
target_link_libraries(static PRIVATE net::static)
"""
OPTIONS = f"--as library {SIZES} --threads 2 --version 1.2.0"


@pytest.fixture(autouse=True)
def project(tmp_path):
    for file, text in {"main.c": CALLER, "main.cpp": CALLER, "CMakeLists.txt": PROJECT}.items():
        (tmp_path / file).write_text(text)


def target_of(printed):
    *numbers, target = printed.split()
    np.testing.assert_allclose(np.float32(numbers), WANT.ravel(), atol=1e-4)
    return target


def build_with_cmake(folder, *settings):
    run(*tools("cmake"), "-B", "build", f"-DCMAKE_PREFIX_PATH={folder}", *settings)
    run("cmake", "--build", "build")


def declared(folder):
    headers = "".join(path.read_text() for path in folder.glob("include/*.h"))
    return set(re.findall(r"^[a-z][\w *]*\b(net_\w+)\(.*;$", headers, re.MULTILINE))


def test_linux(package, tmp_path):
    folder = package(NETWORK, f"{OPTIONS} --os linux --arch x86-64 --testbench")
    assert "PASS" in run(folder / "testbench/net_testbench", folder)
    build_with_cmake(folder)
    assert target_of(run("build/shared")) == target_of(run("build/static"))
    for processor, target in [("Nehalem", "x86-64"), ("Haswell", "x86-64-v3")]:
        assert target_of(run(*tools("qemu-x86_64"), "-cpu", processor, "build/shared")) == target

    # A package may be moved.
    folder = folder.rename(tmp_path / "moved")
    asking = [*tools("pkg-config"), "--cflags", "--libs", "net"]
    flags = run(*asking, PKG_CONFIG_PATH=folder / "lib/pkgconfig").split()
    run("c++", "main.cpp", *flags, "-o", "app")
    target_of(run("./app", LD_LIBRARY_PATH=folder / "lib"))
    exported = run("nm", "-Dj", "--defined-only", folder / "lib/libnet.so").split()
    assert set(exported) == declared(folder)


def test_linux_on_arm(package):
    compiler, emulator = tools("aarch64-linux-gnu-gcc", "qemu-aarch64")
    folder = package(NETWORK, f"{OPTIONS} --os linux --arch aarch64")
    run(compiler, "main.c", f"-I{folder}/include", folder / "lib/libnet.a", "-static", "-lm")
    for processor, target in [("cortex-a53", "aarch64"), ("cortex-a76", "aarch64-dotprod")]:
        assert target_of(run(emulator, "-cpu", processor, "a.out")) == target


def test_windows(package, tmp_path):
    c, cpp, reader = tools(MINGW, MINGW.replace("gcc", "g++"), "llvm-readobj")
    folder = package(NETWORK, f"{OPTIONS} --os windows --weights incbin --testbench")
    assert "PASS" in under_wine("testbench/net_testbench.exe", folder=folder)
    compilers = [f"-DCMAKE_C_COMPILER={c}", f"-DCMAKE_CXX_COMPILER={cpp}"]
    build_with_cmake(folder, "-DCMAKE_SYSTEM_NAME=Windows", *compilers)
    target_of(under_wine("build/static.exe"))
    target_of(under_wine(tmp_path / "build/shared.exe", folder=folder / "bin"))

    listing = run(reader, "--coff-exports", "--coff-imports", folder / "bin/net.dll")
    names = set(re.findall(r"Name: (\S+)", listing))
    assert {name for name in names if not name.endswith(".dll")} == declared(folder)
    assert all(re.match("KERNEL32|api-ms-win-crt-|net_", name) for name in names)


def test_the_static_library_for_windows_needs_nothing_of_mingw(package):
    (lister,) = tools("llvm-nm")
    library = package(NETWORK, f"{OPTIONS} --os windows") / "lib/net_static.lib"
    used, defined = (
        set(run(lister, "-j", each, library).split()) for each in ("-u", "--defined-only")
    )
    assert "___chkstk_ms" in defined
    assert not [name for name in used - defined if re.match("_(?!_imp_|fltused)", name)]


@pytest.mark.parametrize(("arch", "triple"), [("aarch64", "aarch64"), ("x86-64", "x86_64")])
def test_macos(package, arch, triple):
    lister, dumper = tools("llvm-nm", "llvm-objdump")
    folder = package(NETWORK, f"{OPTIONS} --os macos --arch {arch} --weights incbin")
    zig = [sys.executable, "-m", "ziglang", "cc", "-target", f"{triple}-macos"]
    for source, library in [("main.cpp", "libnet.a"), ("main.c", "libnet.dylib")]:
        run(*zig, "-O2", source, f"-I{folder}/include", folder / "lib" / library, "-o", "app")
    assert "@rpath/libnet.dylib" in run(dumper, "--macho", "--dylibs-used", "app")
    exported = run(lister, "-gj", "--defined-only", folder / "lib/libnet.dylib").split()
    assert {name[1:] for name in exported if name.startswith("_net")} == declared(folder)


def test_entries_have_a_testbench_each_and_all_their_functions_are_exported(package):
    folder = package(ENTRIES, f"--as library {STATES} --testbench --weights file --target native")
    for entry in ENTRIES:
        assert "PASS" in run(folder / f"testbench/net_{entry}_testbench", folder)
    exported = run("nm", "-Dj", "--defined-only", folder / "lib/libnet.so").split()
    assert set(exported) == declared(folder)


def test_a_microcontroller_gets_a_static_library(package):
    (compiler,) = tools("arm-none-eabi-gcc")
    folder = package(NETWORK, f"--as library {SIZES} --target cortex-m4 --testbench")
    assert [path.name for path in folder.glob("lib/lib*")] == ["libnet.a"]
    flags = ["-mcpu=cortex-m4", "-mfloat-abi=hard", "--specs=nosys.specs", f"-I{folder}/include"]
    run(compiler, *flags, folder / "testbench/net_testbench.c", folder / "lib/libnet.a", "-lm")
