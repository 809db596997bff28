import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorkiln as tk
from harness import floats, model_of, node

X, W = floats(3, 8), floats(8, 5)
NODES = [node("MatMul", "x w", "z"), node("Relu", "z", "a")]
MODEL = model_of(NODES, {"x": X}, {"w": W}, "z a", shapes={"x": ("n", 8)})


@pytest.fixture(scope="module")
def model():
    return tk.compile(MODEL, dims={"n": (1, 4)}, name="net")


def test_outputs_come_in_the_models_order(model):
    assert list(model.run({"x": X})) == ["z", "a"]
    product, rectified = model(X)
    np.testing.assert_allclose(product, X @ W, atol=1e-5)
    np.testing.assert_array_equal(rectified, np.maximum(product, 0))


def test_threads_share_a_model(model):
    inputs = [floats(1 + seed % 4, 8, seed=seed) for seed in range(200)]
    with ThreadPoolExecutor(4) as pool:
        for x, (product, _) in zip(inputs, pool.map(model, inputs), strict=True):
            np.testing.assert_allclose(product, x @ W, atol=1e-5)


@pytest.mark.parametrize("weights", ["source", "incbin", "file"])
def test_a_saved_model_moves_and_loads(tmp_path, weights):
    tk.compile(MODEL, dims={"n": 3}, weights=weights).save(tmp_path / "first")
    moved = (tmp_path / "first").rename(tmp_path / "with a space")
    np.testing.assert_allclose(tk.load(moved)(X)[0], X @ W, atol=1e-5)


def test_saving_again_removes_only_the_models_stale_files(model, tmp_path):
    tk.compile(MODEL, name="net", weights="file").save(tmp_path)
    (tmp_path / "main.c").touch()
    model.save(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {*model.manifest.files, "main.c"}


def test_a_damaged_folder(model, tmp_path):
    model.save(tmp_path)
    (tmp_path / "net.c").unlink()
    with pytest.raises(tk.ModelError, match=r"net\.c is missing"):
        tk.load(tmp_path)(X)
    (tmp_path / "net.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(tk.ModelError, match="newer"):
        tk.load(tmp_path)


def test_bad_arguments(model):
    with pytest.raises(tk.InputError, match=r"1\.\.4"):
        model(floats(5, 8))
    with pytest.raises(tk.ModelError, match="threads"):
        tk.compile(MODEL, threads=0)
    with pytest.raises(tk.ModelError, match="a model is a path"):
        tk.compile(3)


def test_every_public_name_exists():
    assert all(getattr(tk, name) for name in tk.__all__)
