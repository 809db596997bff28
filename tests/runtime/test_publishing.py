"""Whatever goes wrong, the earlier output stays whole and the user's files stay."""

import errno
import itertools
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import tensorkiln as tk
from harness import floats, model_of, node
from tensorkiln.runtime import cache


def product(size):
    return model_of([node("MatMul", "x w")], {"x": floats(1, size)}, {"w": floats(size, size)})


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def out(tmp_path):
    tk.compile(product(4), name="net", weights="file").save(tmp_path / "out")
    onnx.save(product(200), tmp_path / "net.onnx")
    return tmp_path / "out"


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "disk full")])
@pytest.mark.parametrize("after_moving", [False, True])
def test_a_failure_at_any_step_of_saving_is_undone(out, monkeypatch, failure, after_moving):
    model, before, replace = tk.compile(product(5), name="net"), contents(out), Path.replace
    for step in itertools.count():
        moves = itertools.count()

        def failing(source, destination, step=step, moves=moves):
            fails = next(moves) == step
            if after_moving or not fails:
                replace(source, destination)
            if fails:
                raise failure

        monkeypatch.setattr(Path, "replace", failing)
        try:
            model.save(out)
            break
        except (KeyboardInterrupt, tk.InputError):
            assert contents(out) == before
    assert step > 10
    assert sorted(path.name for path in out.iterdir()) == model.manifest.files


@pytest.mark.parametrize("cached", [False, True])
def test_a_disk_that_fills(out, tensorkiln, monkeypatch, tmp_path, cached):
    monkeypatch.setenv("TENSORKILN_CACHE", str(tmp_path / "cache"))
    if cached:
        tensorkiln("compile net.onnx -o elsewhere")
    before, entries = contents(out), len(cache.entries())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        printed = tensorkiln("compile net.onnx -o out", status=2 if cached else 3)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in printed.err
    assert (contents(out), len(cache.entries())) == (before, entries)
    tensorkiln("compile net.onnx -o out")


@pytest.mark.parametrize("ending", ["exit 1", "kill -TERM $PPID", "kill -KILL $PPID"])
def test_a_build_that_ends_badly_leaves_the_cache_sound(out, tensorkiln, monkeypatch, ending):
    monkeypatch.setenv("TENSORKILN_CACHE", "cache")
    real = os.environ["CC"]
    Path("cc").write_text(
        "#!/bin/sh\n"
        f'case "$*" in *-shared*) [ -e "$0.broken" ] && for last; do :; done;; esac\n'
        f'[ -n "$last" ] && {{ echo half > "$last"; {ending}; exit 1; }}\n'
        f'exec {real} "$@"\n'
    )
    Path("cc").chmod(0o755)
    Path("cc.broken").touch()
    monkeypatch.setenv("CC", str(Path("cc").absolute()))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    command = [sys.executable, "-m", "tensorkiln", "verify", "net.onnx"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode in (3, 128 + signal.SIGTERM, -signal.SIGKILL)
    assert "Traceback" not in done.stderr
    assert bool(list(Path("cache").glob("*.partial-*"))) == ("KILL" in ending)
    Path("cc.broken").unlink()
    tensorkiln("verify net.onnx")
    tensorkiln("cache --clear")
    assert not list(Path("cache").glob("[!.]*"))


@pytest.mark.parametrize("file", ["net.c", "net.h", "net.json", "net_weights.c"])
def test_a_file_of_the_users_is_not_replaced(tmp_path, file):
    (tmp_path / file).write_text("mine")
    with pytest.raises(tk.InputError, match="not written by Tensorkiln"):
        tk.compile(product(4), name="net").save(tmp_path)
    assert contents(tmp_path) == {tmp_path / file: b"mine"}


def test_files_of_the_users_stay_beside_the_model(out):
    tk.compile(product(4), name="net").save(out)
    mine = [out / file for file in ("main.c", "net_main.c", "CMakeLists.txt", "net_weights.c")]
    for path in mine:
        path.write_text("mine")
    tk.compile(product(4), name="net", weights="file").save(out)
    assert {path.read_text() for path in mine} == {"mine"}


def test_a_damaged_build_is_replaced(out):
    (out / "net.json").write_text("{")
    tk.compile(product(5), name="net", weights="file").save(out)
    assert tk.load(out).manifest.inputs[0].shape == [1, 5]


def test_an_output_that_is_no_plain_file_stays(out, tensorkiln):
    os.mkfifo("pipe")
    for name in ("pipe", "out", "."):
        assert "Name a file" in tensorkiln("optimize net.onnx -o", name, status=2).err
    assert Path("pipe").is_fifo()
