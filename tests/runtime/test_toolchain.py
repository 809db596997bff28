import platform
import shutil
import subprocess
import sys

import numpy as np
import pytest

import tensorkiln as tk
from harness import check, floats, model_of, node
from tensorkiln.codegen.targets import TARGETS
from tensorkiln.runtime.toolchain import find_toolchain


@pytest.fixture
def no_compiler(monkeypatch, tmp_path):
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(tmp_path))


def test_cc_comes_before_the_systems_compiler(monkeypatch):
    monkeypatch.delenv("TENSORKILN_CFLAGS")
    monkeypatch.setenv("CC", "true -m64")
    assert find_toolchain().command == (shutil.which("true"), "-m64")
    monkeypatch.delenv("CC")
    assert find_toolchain().command == (shutil.which("cc"),)


@pytest.mark.parametrize("options", [{"weights": "incbin"}, {"threads": 2}])
def test_ziglang_serves_a_user_who_has_no_compiler(no_compiler, options):
    pytest.importorskip("ziglang")
    assert find_toolchain().is_zig
    nodes = [node("MatMul", "x w", "h"), node("Sin", "h")]
    for factor in np.float32([1, 2]):
        check(nodes, {"x": floats(4, 8)}, {"w": factor * floats(8, 5)}, **options)


def test_with_no_compiler_at_all_the_message_says_how_to_get_one(no_compiler, monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(tk.ToolchainError, match="pip install ziglang"):
        find_toolchain()


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("objdump"), reason="needs objdump on x86"
)
def test_zig_builds_for_the_target_and_not_for_this_processor(monkeypatch, tmp_path):
    pytest.importorskip("ziglang")
    monkeypatch.setenv("CC", f"{sys.executable} -m ziglang cc")
    product = model_of([node("MatMul", "x w")], {"x": floats(4, 8)}, {"w": floats(8, 16)})
    for target, has_avx in [("x86-64", False), ("x86-64-v3", True)]:
        model = tk.compile(product, target=target)
        find_toolchain().build(model.folder, model.manifest, library := tmp_path / "model.so")
        assert (
            "\tvmov" in subprocess.check_output(["objdump", "-d", library], text=True)
        ) == has_avx


@pytest.mark.skipif(not shutil.which("clang"), reason="clang is not installed")
def test_a_compiler_whose_libraries_export_nothing_is_refused(monkeypatch):
    monkeypatch.setenv("CC", "clang --target=x86_64-pc-windows-msvc")
    with pytest.raises(tk.ToolchainError, match="MinGW"):
        find_toolchain()


@pytest.mark.parametrize(
    "target",
    [
        pytest.param(name, marks=[] if name == "aarch64-dotprod" else [pytest.mark.slow])
        for name, target in TARGETS.items()
        if target.machine in ("x86_64", "aarch64")
    ],
)
def test_zig_takes_the_manifests_flags_as_they_are(target, tmp_path):
    pytest.importorskip("ziglang")
    codes = {"x": np.ones((4, 32), np.int8)}, {"w": np.ones((32, 16), np.int8)}
    model = tk.compile(model_of([node("MatMulInteger", "x w")], *codes), target=target)
    zig = [sys.executable, "-m", "ziglang", "cc", "-target", f"{TARGETS[target].machine}-macos"]
    flags = ["-Wall", "-Wextra", "-Werror", *model.manifest.cflags, "-o", tmp_path / "model.o"]
    subprocess.run([*zig, *flags, "-c", model.folder / "model.c"], check=True)
