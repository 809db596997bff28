"""What is refused, and what becomes of the folder."""

import sys
from pathlib import Path

import pytest

import tensorkiln as tk
from commands import run
from harness import floats, model_of, node
from tensorkiln.tools.package import Destination

NEGATION = model_of([node("Neg", "x")], {"x": floats(4)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--as jar", "a library, a wheel, a crate"),
        ("--as wheel --name lambda", "Python does not allow a wheel named lambda"),
        ("--as wheel --name json", "such as json_model"),
        ("--as crate --name fn", "Rust does not allow"),
        ("--as library --name m", "the C library does not allow"),
        ("--as library --name my-net", "such as my_net"),
        ("--as crate --version 1.0", "three numbers"),
        ("--as library --os beos", "linux, windows, macos"),
        ("--as library --target x86-64-v3,aarch64", "cannot pick among"),
        ("--as library --target x86-64-v3 --arch aarch64", "not a target for aarch64"),
        ("--as library --target cortex-m4 --os windows", "cortex-m4 does not run windows"),
        ("--as wheel --target wasm32", "wasm32 is neither"),
    ],
)
def test_a_refusal_comes_before_the_model_is_read(tensorkiln, options, message):
    assert message in tensorkiln("package absent.onnx -o out", options, status=2).err
    assert not Path("out").exists()


def test_without_zig_the_message_says_how_to_get_it(tensorkiln, monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    assert "pip install ziglang" in tensorkiln("package net.onnx --as wheel -o out", status=3).err


def test_the_default_is_every_target_of_the_family():
    assert Destination.of("windows", "x86-64", None).targets.endswith("x86-64-v3,x86-64")
    assert Destination.of("linux", "aarch64", None).targets.endswith("aarch64-dotprod,aarch64")
    assert Destination.of("macos", None, "x86-64-v3").machine == "x86_64"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("kind", ["crate", pytest.param("wheel", marks=pytest.mark.slow)])
def test_a_package_is_written_whole_and_the_same_each_time(kind, tmp_path, monkeypatch):
    options = {"kind": kind, "name": "net", "target": "portable"}
    files = tk.package(NEGATION, tmp_path, **options)
    before = contents(tmp_path)
    assert sorted(before) == files == tk.package(NEGATION, tmp_path, **options)
    assert contents(tmp_path) == before

    for folder in (tmp_path, tmp_path / "new"):
        with monkeypatch.context() as patch, pytest.raises(tk.ToolchainError):
            patch.setenv("TENSORKILN_CFLAGS", "-no-such-flag")
            tk.package(NEGATION, folder, **options)
    assert contents(tmp_path) == before and not (tmp_path / "new").exists()

    files[0].write_bytes(mine := b"mine" + before[files[0]])
    with pytest.raises(tk.InputError, match="has been changed"):
        tk.package(NEGATION, tmp_path, **options)
    assert contents(tmp_path) == before | {files[0]: mine}


@pytest.mark.slow
def test_a_library_for_another_system_leaves_none_of_the_earlier_one(tmp_path):
    tk.package(NEGATION, tmp_path, os="linux", name="net", target="portable", threads=2)
    files = tk.package(NEGATION, tmp_path, os="macos", name="net", target="portable")
    assert sorted(contents(tmp_path)) == files


@pytest.mark.slow
def test_a_compiled_folder_stays_whole_beside_a_package(tmp_path):
    scaling = model_of([node("Mul", "x w")], {"x": floats(4)}, {"w": floats(4)})
    tk.compile(scaling, name="net", weights="file").save(tmp_path)
    before = contents(tmp_path)
    tk.package(scaling, tmp_path, kind="wheel", name="net", target="portable")
    assert before.items() < contents(tmp_path).items()


def test_loading_a_model_does_not_import_the_compiler(tmp_path):
    tk.compile(NEGATION).save(tmp_path)
    program = "import sys, tensorkiln as tk; tk.load('.')([1, 2, 3, 4]); print(*sys.modules)"
    sources = Path(tk.__file__).parents[1]
    modules = run(sys.executable, "-c", program, folder=tmp_path, PYTHONPATH=sources).split()
    assert not {"onnx", "tensorkiln.te", "tensorkiln.loops"} & set(modules)
