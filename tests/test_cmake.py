"""The CMake function, in a folder whose name has spaces and accents."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from harness import floats, model_of, node

pytestmark = pytest.mark.skipif(not shutil.which("cmake"), reason="CMake is not installed")

PROJECT = """
cmake_minimum_required(VERSION 3.19)
project(app CXX)
find_package(Tensorkiln REQUIRED)
tensorkiln_add_model(net "un modèle.onnx" --weights incbin --const "shift=le biais.npy")
add_executable(app app.cpp)
target_link_libraries(app PRIVATE net)
"""
PROGRAM = """
#include <cstdio>
#include "net.h"
alignas(NET_ARENA_ALIGN) static unsigned char arena[NET_ARENA_BYTES];
int main() {
    float x[4] = {1, 1, 1, 1}, y[4];
    return net_run(arena, x, y) || std::printf("%g", y[3]) < 0;
}
"""


def run(*command, fails=False):
    done = subprocess.run(command, capture_output=True, text=True)
    assert bool(done.returncode) == fails, done.stdout + done.stderr
    return done.stdout + done.stderr


def save_model(operator):
    nodes = [node(operator, "x w", "h"), node("Add", "h shift")]
    model = model_of(nodes, {"x": floats(4), "shift": floats(4)}, {"w": np.float32([1, 2, 3, 4])})
    Path("poids é.bin").unlink(missing_ok=True)
    onnx.save(
        model,
        "un modèle.onnx",
        save_as_external_data=True,
        location="poids é.bin",
        size_threshold=0,
    )


@pytest.fixture
def configure(tensorkiln, tmp_path, monkeypatch):
    found = tensorkiln("--cmake-dir").out.strip()
    (folder := tmp_path / "mon café 名").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    Path("CMakeLists.txt").write_text(PROJECT, encoding="utf-8")
    Path("app.cpp").write_text(PROGRAM)
    save_model("Mul")
    np.save("le biais.npy", np.zeros(4, np.float32))
    return lambda *options: run("cmake", "-B", "ça va", f"-DTensorkiln_DIR={found}", *options)


@pytest.mark.parametrize(
    "generator", ["Unix Makefiles", pytest.param("Ninja", marks=pytest.mark.slow)]
)
def test_a_build_follows_the_model(configure, generator):
    if generator == "Ninja" and not shutil.which("ninja"):
        pytest.skip("Ninja is not installed")

    def result():
        run("cmake", "--build", "ça va")
        return run("ça va/app")

    assert "Compiling the model" in configure("-G", generator)
    assert result() == "4"
    assert "Compiling the model" not in configure()
    assert "Building" not in run("cmake", "--build", "ça va")

    Path("poids é.bin").write_bytes(np.float32([1, 2, 3, 7]).tobytes())
    assert result() == "7"
    np.save("le biais.npy", np.full(4, 10, np.float32))
    assert result() == "17"
    save_model("Unheard")
    assert "Unheard" in run("cmake", "--build", "ça va", fails=True)
    save_model("Sub")
    assert result() == "7"


def test_a_cross_build_does_not_get_this_machines_target(configure):
    assert "target portable" in configure("-DCMAKE_SYSTEM_NAME=Linux")
    assert "for the target portable" in Path("ça va/tensorkiln/net/c/net.h").read_text()


def test_models_of_any_name_share_a_folder_and_link_under_lto(tmp_path, monkeypatch):
    (tmp_path / "C#").mkdir()
    monkeypatch.chdir(tmp_path / "C#")
    names = []
    for factor, stem in enumerate(["m", "features", "math", "all", "debug", "test"], 1):
        nodes = [node("Mul", "x w", "h"), node("Acos", "h")]
        weights = {"w": np.float32([0, 0, 0, factor / 10])}
        onnx.save(model_of(nodes, {"x": floats(4)}, weights), f"{stem}.onnx")
        model = tk.compile(f"{stem}.onnx", weights="incbin")
        model.save("out")
        names.append(model.manifest.name)
    includes = "".join(f'#include "{name}.h"\n' for name in names)
    calls = "".join(f'{name}_run(arena, x, y); printf("%f ", cos(y[3]));' for name in names)
    Path("main.c").write_text(
        f"#include <math.h>\n#include <stdio.h>\n{includes}_Alignas(64) char arena[4096];\n"
        f"int main(void) {{ float x[4] = {{1, 1, 1, 1}}, y[4]; {calls} }}\n"
    )
    Path("CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.19)\nproject(app C)\nenable_testing()\n"
        "set(CMAKE_INTERPROCEDURAL_OPTIMIZATION ON)\nadd_subdirectory(out)\n"
        "add_executable(app main.c)\n"
        f"target_link_libraries(app PRIVATE {' '.join(names[:-1])} tensorkiln::test)\n"
    )
    run("cmake", "-B", "build")
    run("cmake", "--build", "build")
    sources = [path.name for path in Path("out").glob("*.c")]
    plain = ["cc", *model.manifest.cflags, "-iquote.", "../main.c", *sources, "-lm", "-o", "app"]
    subprocess.run(plain, cwd="out", check=True)
    for program in ("build/app", "out/app"):
        np.testing.assert_allclose(np.float32(run(program).split()), np.arange(1, 7) / 10, 1e-4)


@pytest.mark.slow
def test_entries_are_given_as_on_the_command_line(configure):
    entries = '"first=un modèle.onnx" "second=un modèle.onnx"'
    project = PROJECT.replace('"un modèle.onnx"', entries)
    Path("CMakeLists.txt").write_text(project, encoding="utf-8")
    configure()
    assert "net_second_run" in Path("ça va/tensorkiln/net/c/net.h").read_text()
