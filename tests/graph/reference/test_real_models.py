"""Whole models against ONNX Runtime."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest

import zoo
from graph.reference.single_node import Draw, assert_same, runtime_session
from tensorkiln.graph.reference import evaluate
from tensorkiln.importers import load_model


def located(locate):
    try:
        return locate()
    except (zoo.UnavailableError, ImportError) as error:
        pytest.skip(str(error))


def both(path, feeds=None):
    model, draw = load_model(path), Draw(0)
    if feeds is None:
        (x,) = (value for value in model.graph.inputs if not value.is_initializer())
        shape = [size if isinstance(size, int) and size > 0 else 1 for size in x.shape]
        values = (
            draw.floats(*shape) if x.dtype.is_floating_point() else draw.integers(-128, 127, *shape)
        )
        feeds = {x.name: values.astype(x.dtype.numpy())}
    return list(evaluate(model, feeds).values()), runtime_session(path).run(None, feeds)


@pytest.mark.parametrize(
    "name", ["kws_float", "vww_float", "mnist_8", "ultraface_rfb_320", "super_resolution"]
)
def test_a_small_float_model(name):
    assert_same(*both(located(zoo.local(f"{name}.onnx"))))


@pytest.mark.parametrize(
    "name", ["kws_int8", "vww_int8", "resnet8_int8", "ad_int8", "micro_kws_qoperator"]
)
def test_a_quantized_model(name):
    assert_same(*both(located(zoo.local(f"{name}.onnx"))), steps=1)


@pytest.mark.slow
def test_resnet18():
    assert_same(*both(located(zoo.exported("resnet18"))))


@pytest.mark.slow
def test_minilm():
    ids = Draw(0).integers(1000, 9000, 2, 24)
    mask = (np.arange(24) < [[24], [15]]).astype(np.int64)
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
    assert_same(*both(located(zoo.minilm), feeds))


@pytest.mark.slow
def test_piper():
    voice = zoo.hub("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    feeds = {
        "input": Draw(0).integers(1, 100, 1, 20),
        "input_lengths": np.array([20]),
        "scales": np.float32([0, 1, 0]),
    }
    (got,), (want,) = both(located(voice), feeds)
    np.testing.assert_allclose(got, want, 0, 1e-3 * np.abs(want).max(), strict=True)


@pytest.mark.parametrize(("rate", "samples"), [(16000, 576), (8000, 288)])
def test_silero_vad(rate, samples):
    package = importlib.util.find_spec("silero_vad")
    if package is None:
        pytest.skip("the silero-vad wheel is not installed")
    path = Path(package.submodule_search_locations[0], "data", "silero_vad.onnx")
    draw = Draw(0)
    feeds = {
        "input": draw.floats(1, samples) / 10,
        "state": draw.floats(2, 1, 128) / 10,
        "sr": np.array(rate),
    }
    assert_same(*both(path, feeds))
