"""Help, completion, and systems that are not like this one."""

import dataclasses
import os
import shlex
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import typer

import tensorkiln as tk
from harness import floats
from reported import hostile, residual_blocks
from tensorkiln.cli.application import EXAMPLES, app
from tensorkiln.codegen.emit.testbench import add_testbench
from tensorkiln.codegen.schedules import Machine
from tensorkiln.compiler import compile_model
from tensorkiln.options import Observer, Options
from tensorkiln.runtime import toolchain

COMMANDS = typer.main.get_command(app).commands


def python(*arguments, **variables):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, check=True)


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_ends_with_examples_that_parse(tensorkiln, command):
    assert command in EXAMPLES, "add examples to cli/application.py"
    shown = tensorkiln(f"{command} --help").out.partition("Examples:")[2].strip().splitlines()
    assert len(shown) == len(EXAMPLES[command])
    for _, name, *words in map(shlex.split, shown):
        COMMANDS[name].make_context(name, words)


def test_help_loads_none_of_the_heavy_packages():
    printed = python("-X", "importtime", "-m", "tensorkiln", "inspect", "--help").stderr.decode()
    loaded = {line.rpartition("|")[2].strip() for line in printed.splitlines()}
    assert "typer" in loaded and not loaded & {
        "numpy",
        "onnx",
        "jinja2",
        "pydantic",
        "rich",
        "torch",
    }


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("ins", ["inspect"]),
        ("inspect m.onnx --ht", ["--html"]),
        ("compile m.onnx --target cortex-m5", ["cortex-m55"]),
        ("compile m.onnx --weights i", ["incbin"]),
        ("verify m.onnx --against r", ["reference"]),
        # Nothing, so that the shell offers files.
        ("verify m", []),
    ],
)
def test_completion(tensorkiln, monkeypatch, typed, offered):
    monkeypatch.setenv("_TENSORKILN_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"tensorkiln {typed}")
    monkeypatch.setenv("COMP_CWORD", str(len(typed.split())))
    assert tensorkiln().out.split() == offered


def test_paths_with_spaces_and_accents(tensorkiln, net, monkeypatch):
    (folder := Path("mon café 名")).mkdir()
    monkeypatch.setenv("TENSORKILN_CACHE", str(folder / "à côté"))
    model, out = Path("net.onnx").rename(folder / "un modèle.onnx"), folder / "ça va"
    tensorkiln("compile", model, "-o", out, "--dim batch=3 --weights incbin --testbench")
    tensorkiln("run", out, "--inputs in.npz -o", folder / "résultat 1.npz")
    assert tk.load(out)(floats(3, 8)) == pytest.approx(net, abs=1e-5)
    assert "PASS" in tensorkiln("verify", model).out
    tensorkiln("optimize", model, "-o", folder / "plus léger.onnx")


def test_a_system_whose_encoding_is_not_utf8(tmp_path):
    onnx.save(hostile(), model := tmp_path / "net.onnx")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = python("-m", "tensorkiln", "inspect", model, "--html", tmp_path / "a.html", **ascii_only)
    assert rb"\u540d\u524d" in done.stdout
    assert "·" in (tmp_path / "a.html").read_text(encoding="utf-8")


def test_a_windows_command_keeps_its_backslashes(monkeypatch):
    monkeypatch.setattr(toolchain, "_WINDOWS", True)
    words = toolchain._words(r'"C:\Program Files\LLVM\clang.exe" -IC:\include')
    assert words == [r"C:\Program Files\LLVM\clang.exe", r"-IC:\include"]


def test_the_c_compiles_for_windows(tmp_path):
    if not (command := toolchain.ziglang("-target", "x86_64-windows-gnu", "-Wall", "-Werror")):
        pytest.skip("ziglang is not installed")
    options = Options("net", Machine.of("x86-64", 2, False), weights="incbin")
    model = compile_model(
        residual_blocks(1), dataclasses.replace(options, profile=True), Observer()
    )
    model.save(tmp_path)
    manifest = add_testbench(tmp_path, model.manifest, {"x": floats(4, 8)}, {"y": floats(4, 8)}, {})
    sources = [x for x in manifest.files if x.endswith(".c") and x != "net_pool.c"]
    objects = toolchain.Toolchain(tuple(command), "").compile(tmp_path, sources, [], tmp_path)
    # An object for 64-bit Windows starts with this number.
    assert [Path(x).read_bytes()[:2] for x in objects] == [b"\x64\x86"] * 4
