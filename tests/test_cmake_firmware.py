"""The generated CMake file in a firmware project that has its own flags and its own start-up."""

import shutil
from pathlib import Path

import pytest

import shipped
import tensorkiln as tk
from commands import run, tools
from harness import floats, model_of, node

EXAMPLE = Path(__file__).parents[1] / "examples" / "firmware"
PROJECT = """
cmake_minimum_required(VERSION 3.19)
set(CMAKE_SYSTEM_NAME Generic)
set(CMAKE_C_COMPILER arm-none-eabi-gcc)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
project(firmware C)
{settings}
add_subdirectory(out)
"""
PROGRAM = """
target_compile_definitions(net PRIVATE NET_WEIGHTS_SECTION=".text.weights")
add_executable(firmware main.c board.c startup.c)
target_link_options(firmware PRIVATE -nostartfiles -T ${CMAKE_SOURCE_DIR}/board.ld)
target_link_libraries(firmware PRIVATE net_testbench)
"""
MAIN = """
#include "board.h"
int net_testbench(void (*print)(const char *text));
int main(void) { return net_testbench(board_print); }
"""
SOFTFP = "-mcpu=cortex-m4 -mthumb -mfloat-abi=softfp -mfpu=fpv4-sp-d16"
NEGATION = model_of([node("Neg", "x")], {"x": floats(4)})


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    tools("cmake", "arm-none-eabi-gcc")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("settings", "abi"),
    [
        ("", "-mfloat-abi=hard"),
        (f"add_compile_options({SOFTFP})", "-mfloat-abi=softfp"),
        ("set(TENSORKILN_CPU_FLAGS -mfloat-abi=soft)", "-mfloat-abi=soft"),
    ],
)
def test_the_float_abi_is_the_projects_if_it_has_one(settings, abi):
    tk.compile(NEGATION, target="cortex-m4", name="net").save("out")
    Path("CMakeLists.txt").write_text(PROJECT.format(settings=settings))
    run("cmake", "-B", "build", "-DCMAKE_C_COMPILER_FORCED=ON")
    flags = Path("build/compile_commands.json").read_text().split()
    assert {flag for flag in flags if "float-abi" in flag} == {abi}


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", ["--target cortex-m4 --weights incbin", "--target portable --optimize-for ram"]
)
def test_the_testbench_runs_with_no_files_and_no_heap(options, tensorkiln):
    """The program has no `_sbrk` and no `_open`, so it would not link if it needed them."""
    (emulator,) = tools("qemu-system-arm")
    shutil.copytree(EXAMPLE, ".", dirs_exist_ok=True)
    Path("net.onnx").write_bytes(shipped.NETWORK.SerializeToString())
    tensorkiln("compile net.onnx -o out --testbench", shipped.SIZES, options)
    Path("main.c").write_text(MAIN)
    Path("CMakeLists.txt").write_text(PROJECT.format(settings="") + PROGRAM)
    run("cmake", "-B", "build", f"-DCMAKE_C_FLAGS={SOFTFP} -Wall -Wextra -Werror")
    run("cmake", "--build", "build")
    assert "-fPIC" not in Path("build/compile_commands.json").read_text()
    assert ".text.weights" in run("arm-none-eabi-objdump", "-h", "build/out/libnet.a")
    board = ["-machine", "mps2-an386", "-display", "none", "-nic", "none", "-semihosting"]
    assert run(emulator, *board, "-kernel", "build/firmware") == "y: ok\nPASS\n"


@pytest.mark.slow
def test_the_bare_testbench_notices_a_wrong_result(tensorkiln):
    for entry, graph in shipped.ENTRIES.items():
        Path(f"{entry}.onnx").write_bytes(graph.SerializeToString())
    options = "--name net -o . --testbench --target portable"
    tensorkiln("compile add=add.onnx append=append.onnx", options, shipped.STATES)
    Path("main.c").write_text(
        "typedef int testbench(void (*print)(const char *));"
        "testbench net_add_testbench, net_append_testbench;"
        "int main(void) { return net_add_testbench(0) + net_append_testbench(0); }"
    )
    strict = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-DNET_TESTBENCH_BARE"]
    build = ["cc", *strict, *Path().glob("*.c"), *Path().glob("testbench/*.c"), "-lm"]
    run(*build)
    run("./a.out")
    code = Path("net.c")
    code.write_text(code.read_text().replace("= -", "= +"))
    run(*build)
    run("./a.out", fails=True)
