import os
import subprocess
import sys

import onnx
import pytest

from harness import floats, model_of, node
from tensorkiln.errors import ToolchainError
from tensorkiln.runtime import cache

KEY, OTHER = "a" * 32, "b" * 32


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_processes_that_race_build_once(tmp_path, monkeypatch):
    onnx.save(model_of([node("Neg", "x")], {"x": floats(2)}), tmp_path / "net.onnx")
    compiler = tmp_path / "counting-cc"
    compiler.write_text(f'#!/bin/sh\necho "$@" >> "$0.log"\nexec {os.environ["CC"]} "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    script = "import tensorkiln as tk; assert tk.compile('net.onnx')([1, 2]).tolist() == [-1, -2]"
    racers = []
    for seed in "123":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        racers.append(subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path))
    assert [racer.wait() for racer in racers] == [0, 0, 0]
    assert (tmp_path / "counting-cc.log").read_text().count("-shared") == 1


def test_a_failed_entry_leaves_nothing(root):
    with pytest.raises(ZeroDivisionError):
        cache.entry(KEY, lambda folder: (folder / "half").write_text("x") / 0)
    assert not any(path.is_dir() for path in root.iterdir())
    assert (cache.entry(KEY, lambda folder: (folder / "whole").touch()) / "whole").exists()


def test_only_our_own_unused_entries_are_forgotten(root):
    unused, used = (cache.entry(key, lambda folder: None) for key in (KEY, OTHER))
    (root / "notes").mkdir()
    for path in root.iterdir():
        os.utime(path, (0, 0))
    cache.entry(OTHER, pytest.fail)
    cache.entry("c" * 32, lambda folder: None)
    assert (unused.exists(), used.exists(), (root / "notes").exists()) == (False, True, True)


def test_a_cache_that_cannot_be_written(root):
    root.touch()
    with pytest.raises(ToolchainError, match="TENSORKILN_CACHE"):
        cache.entry(KEY, lambda folder: None)
