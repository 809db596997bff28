"""Whatever goes wrong, the earlier output stays whole and the user's files stay."""

import errno
import itertools
import json
import os
import resource
import signal
import subprocess
import sys
import zipfile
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


def test_an_edited_build_file_stays_while_it_builds_the_model(out):
    path = out / "CMakeLists.txt"
    path.write_text(mine := path.read_text() + "add_executable(app main.c)\n")
    tk.compile(product(5), name="net", weights="file").save(out)
    before, threaded = contents(out), tk.compile(product(5), name="net", threads=2)
    assert path.read_text() == mine
    with pytest.raises(tk.InputError, match="first line"):
        threaded.save(out)
    assert contents(out) == before
    path.write_text(mine := mine.partition("\n")[2])
    threaded.save(out)
    assert path.read_text() == mine


def test_saving_a_loaded_model_in_place_does_not_adopt_edits(out):
    (out / "net.h").write_text((out / "net.h").read_text() + "#define MINE\n")
    tk.load(out).save(out)
    with pytest.raises(tk.InputError, match=r"net\.h"):
        tk.compile(product(5), name="net").save(out)


def test_a_copy_of_a_folder_is_equal_and_can_be_replaced(out, tmp_path):
    tk.load(out).save(copy := tmp_path / "copy")
    assert sorted(contents(copy).values()) == sorted(contents(out).values())
    tk.compile(product(5), name="net").save(copy)
    assert not (copy / "net.weights").exists()


def test_models_do_not_take_each_others_files(tmp_path):
    tk.compile(product(4), name="net_weights").save(tmp_path)
    with pytest.raises(tk.InputError, match="belongs to the model net_weights"):
        tk.compile(product(4), name="net").save(tmp_path)


def test_a_tuning_record_stays_and_can_be_used_in_place(out, tensorkiln):
    def write_record(path, plan):
        record = {"format_version": 1, "target": "portable", "plans": {"a product": plan}}
        Path(path).write_text(json.dumps(record))

    def plan_after(options, status=0):
        tensorkiln("compile net.onnx -o out --target portable", options, status=status)
        return json.loads(Path("out/net_tuning.json").read_text())["plans"]["a product"]

    write_record("first.json", "first")
    write_record("second.json", "second")
    assert plan_after("--tuning first.json") == plan_after("") == "first"
    assert plan_after("--tuning second.json") == "second"
    assert plan_after("--tuning out/net_tuning.json") == "second"
    write_record("out/net_tuning.json", "edited")
    assert plan_after("--tuning out/net_tuning.json") == plan_after("") == "edited"
    assert plan_after("--tuning first.json", status=2) == "edited"


VERSION_1_BUILD_FILE = """\
# add_subdirectory() this folder, and link with net. Generated by Tensorkiln.
cmake_minimum_required(VERSION 3.13)
project(net C)

add_library(net STATIC net.c net_weights.c)
target_include_directories(net PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
set_target_properties(net PROPERTIES C_STANDARD 99 POSITION_INDEPENDENT_CODE ON)
if(NOT MSVC)
  target_compile_options(net PRIVATE -O2 )
  target_link_libraries(net PUBLIC m)
endif()
"""


def test_a_folder_without_checksums_is_backed_up_and_replaced(tmp_path):
    tk.compile(product(4), name="net", target="portable").save(tmp_path)
    unsealed = (tmp_path / "net.c").read_text().partition("\n/* Tensorkiln checksums")[0]
    (tmp_path / "net.c").write_text(edited := unsealed + "/* mine */\n")
    model = tk.compile(product(5), name="net", weights="file")
    (tmp_path / "CMakeLists.txt").write_text(VERSION_1_BUILD_FILE + "add_executable(app main.c)\n")
    with pytest.raises(tk.InputError, match="has been changed"):
        model.save(tmp_path)
    (tmp_path / "CMakeLists.txt").write_text(VERSION_1_BUILD_FILE)
    model.save(tmp_path)
    (backup,) = tmp_path.glob(".replaced-*")
    assert zipfile.Path(backup, "net.c").read_text() == edited
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == model.manifest.files


def test_the_line_endings_of_a_windows_checkout_are_no_edit(out):
    for path in out.iterdir():
        if path.suffix != ".weights":
            path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    model = tk.compile(product(5), name="net", threads=2)
    model.save(out)
    assert sorted(path.name for path in out.iterdir()) == model.manifest.files
