import json
import os
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import tensorkiln as tk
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


def filled(letter, size=1000):
    return cache.entry(letter * 32, lambda folder: (folder / "data").write_bytes(bytes(size)))


def age(*paths):
    for seconds, path in enumerate(paths):
        os.utime(path, (seconds, seconds))


def test_the_least_recently_used_go_when_it_is_full(root, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE_SIZE", "3.5K")
    a, b, c, d = map(filled, "abcd")
    (root / "notes").mkdir()
    age(root / ".trimmed", root / "notes", a, b, c, d)
    cache.entry(KEY, pytest.fail)
    e = filled("e")
    assert [x.exists() for x in (a, b, c, d, e)] == [True, False, False, True, True]
    assert (root / "notes").exists()


def test_an_open_model_keeps_its_entry(root, monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORKILN_CACHE_SIZE", "0")
    model, closed = tk.compile(model_of([node("Neg", "x")], {"x": floats(2)})), filled("a")
    age(*root.iterdir())
    filled("b")
    assert not closed.exists()
    model.save(tmp_path / "out")


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_text("half")])
def test_a_damaged_entry_is_made_again(damage):
    damage(filled("a") / "data")
    assert (filled("a") / "data").read_bytes() == bytes(1000)


def test_clearing_removes_only_what_is_ours_and_idle(root, tensorkiln):
    filled("a")
    (root / "notes.txt").touch()
    (root / f"{OTHER}.partial-0123abcd").mkdir()
    assert json.loads(tensorkiln("cache --json").out)["entries"] == 1

    def clear_meanwhile(folder):
        assert "entries  0" in tensorkiln("cache --clear").out
        (folder / "data").touch()

    cache.entry("c" * 32, clear_meanwhile)
    assert sorted(path.name for path in root.iterdir()) == [".trimmed", "c" * 32, "notes.txt"]


def test_a_size_that_is_no_number(monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE_SIZE", "plenty")
    with pytest.raises(ToolchainError, match="TENSORKILN_CACHE_SIZE"):
        filled("a")


def test_a_cache_that_cannot_be_written(root):
    root.touch()
    with pytest.raises(ToolchainError, match="TENSORKILN_CACHE"):
        cache.entry(KEY, lambda folder: None)


def test_the_users_files_that_are_named_by_a_hash_stay(root, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE_SIZE", "0")
    (root / OTHER).mkdir(parents=True)
    mine = [root / OTHER / "notes.txt", root / f"{OTHER}.lock"]
    for path in mine:
        path.write_text("mine")
    age(*root.iterdir())
    filled("a")
    cache.clear()
    assert [path.read_text() for path in mine] == ["mine", "mine"]


def test_a_saved_folder_inside_the_cache_is_keyed_by_its_contents(root):
    for operator, wanted in [("Neg", [-1, 2]), ("Abs", [1, 2])]:
        tk.compile(model_of([node(operator, "x")], {"x": floats(2)})).save(root / "net")
        assert tk.load(root / "net")([1, -2]).tolist() == wanted


def test_a_file_that_the_user_added_to_an_entry_stays(root):
    graph = model_of([node("Neg", "x")], {"x": floats(2)})
    folder = tk.compile(graph, name="net").folder
    (folder / "main.c").write_text("mine")
    cache.clear()
    assert (folder / "main.c").read_text() == "mine"
    (folder / "net.c").unlink()
    assert tk.compile(graph, name="net")([1, -2]).tolist() == [-1, 2]
    assert [path.read_text() for path in root.glob("*/main.c")] == ["mine"]
