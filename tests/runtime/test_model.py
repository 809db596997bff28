"""A model's life: loading, copying, forking and dropping it."""

import copy
import os
import pickle
import shutil
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import tensorkiln as tk
from elsewhere import require
from harness import assert_same, floats, model_of, node, onnx_runtime
from tensorkiln.runtime import cache
from texts import parsed

X = {"x": floats(4, 24)}
COUNTER = """(float[b] x, float[b] total, float[b] twin) => (next_total, next_twin, y) {
    next_total = Add(total, x)
    next_twin = Add(twin, x)
    y = RandomUniformLike(x)
}"""


def dense(seed=0, columns=40):
    return model_of([node("MatMul", "x w")], X, {"w": floats(24, columns, seed=seed)})


def counter(**options):
    states = {"next_total": "total", "next_tw*": "tw*"}
    return tk.compile(parsed(COUNTER), states=states, dims={"b": (1, 1 << 16)}, **options)


@pytest.mark.parametrize(("weights", "columns"), [("source", 40), ("incbin", 40), ("file", 12_000)])
def test_a_loaded_model_outlives_its_folder_and_the_cache(weights, columns, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE", str(tmp_path / "cache"))
    graph, folder = dense(0, columns), tmp_path / "net"
    tk.compile(graph, weights=weights).save(folder)
    called, uncalled = tk.load(folder), tk.load(folder)
    called.run(X)
    for file in folder.iterdir():
        file.write_bytes(b"")
    cache.clear()
    for model in (called, uncalled):
        assert_same(model.run(X), onnx_runtime(graph, X))
    cache.clear()
    called.save(tmp_path / "again")
    assert tk.load(tmp_path / "again").manifest == called.manifest


@pytest.mark.parametrize("weights", ["incbin", "file"])
def test_weights_are_checked_for_their_size_and_their_layout(weights, tmp_path):
    def weights_of(graph, **options):
        return (tk.compile(graph, weights=weights, **options).folder / "model.weights").read_bytes()

    tk.compile(dense(), weights=weights).save(tmp_path)
    file = tmp_path / "model.weights"
    size = file.stat().st_size
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(tk.ModelError, match=f"has {size - 1:,} bytes"):
        tk.load(tmp_path)
    file.write_bytes(weights_of(dense(), target="portable").rjust(size, b"\0")[-size:])
    with pytest.raises(tk.ModelError, match="another build"):
        tk.load(tmp_path)
    file.write_bytes(weights_of(retrained := dense(seed=1)))
    assert_same(tk.load(tmp_path).run(X), onnx_runtime(retrained, X))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("options", [{"weights": "incbin", "threads": 2}, {"weights": "file"}])
def test_a_dropped_model_leaves_nothing_mapped(options):
    def mapped():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return {line for line in lines if str(cache.cache_folder()) in line}

    before = mapped()
    model = tk.compile(dense(seed=2, columns=12_000), **options)
    model.run(X)
    assert mapped() - before
    del model
    assert not mapped() - before


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_a_copy_goes_on_from_the_same_state_by_itself(duplicate, tmp_path, monkeypatch):
    def twin_of(model):
        made = duplicate(model)
        return pickle.loads(made) if isinstance(made, bytes) else made

    model, x = counter(), floats(3)
    model.seed(7)
    fresh = twin_of(model)
    model(x)
    monkeypatch.setenv("TENSORKILN_CACHE", str(tmp_path))
    twin = twin_of(model)
    assert_same({"y": twin(x)}, {"y": model(x)})
    twin(x)
    assert_same(model.state, {"total": 2 * x, "twin": 2 * x})
    assert_same(twin.state, {"total": 3 * x, "twin": 3 * x})
    fresh(floats(5))
    assert_same(fresh.state, {"total": floats(5), "twin": floats(5)})


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("options", [{"threads": 2}, {"target": "aarch64"}], ids=str)
def test_a_fork_during_calls_gets_a_whole_state_and_leaves_the_parent_alone(options):
    require(options.get("target", "native"))
    model, ones, done = counter(**options), np.ones(1 << 16, np.float32), threading.Event()
    model(ones)

    def keep_calling():
        while not done.is_set():
            model(ones)

    (thread := threading.Thread(target=keep_calling)).start()
    try:
        for _ in range(3):
            if not (child := os.fork()):
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(30)
                whole = False
                try:
                    model(ones)
                    whole = np.ptp(list(model.state.values())) == 0
                finally:
                    os._exit(not whole)
            assert os.waitpid(child, 0)[1] == 0
    finally:
        done.set()
        thread.join()
    before = model.state["total"]
    model(ones)
    assert_same(model.state, {"total": before + 1, "twin": before + 1})


def test_a_folder_of_format_version_1_runs_with_its_states(tmp_path):
    """It appends x * [2, 3] to a state of up to three rows, and sums the rows."""
    shutil.copytree(Path(__file__).with_name("version_1") / "running_sum", tmp_path / "old")
    tk.load(tmp_path / "old").save(tmp_path / "saved")
    for folder in ("old", "saved"):
        model = pickle.loads(pickle.dumps(tk.load(tmp_path / folder)))
        assert model.manifest.format_version == 1
        assert [model([[n, 1]]).tolist() for n in (1, 2, 3)] == [[2, 3], [6, 6], [12, 9]]
        with pytest.raises(tk.InputError, match="at most 3"):
            model([[1, 1]])
        model.reset({"past": np.float32([[10, 20]])})
        assert model([[1, 1]]).tolist() == [12, 23]
