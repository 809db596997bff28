"""Other people's models pass `tensorkiln verify`."""

import itertools
import json

import numpy as np
import pytest

import language
import smollm
import tensorkiln as tk
import zoo

SMALL = ["mnist_8", "kws_float", "vww_float", "resnet8_float", "ad_float"]
SMALL += ["ultraface_rfb_320", "super_resolution"]
LARGE = ("ResNet-18", "ResNet-50", "MiniLM-128", "MiniLM-16", "Whisper-encoder")


def located(locate):
    try:
        return locate()
    except zoo.UnavailableError as reason:
        pytest.skip(str(reason))


def verified(tensorkiln, path, options=""):
    report = json.loads(tensorkiln("verify --json --against onnxruntime", path, options).out)
    assert report["passed"]
    return [trial["sizes"] for trial in report["trials"]]


@pytest.mark.parametrize("name", SMALL)
def test_a_small_model(tensorkiln, name):
    verified(tensorkiln, located(zoo.local(f"{name}.onnx")))


@pytest.mark.slow
@pytest.mark.parametrize("name", LARGE)
def test_a_large_model(tensorkiln, name):
    (row,) = (row for row in zoo.BENCHMARK_SET if row.name == name)
    dims = " ".join(f"--dim {key}={size}" for key, size in row.options.get("dims", {}).items())
    verified(tensorkiln, located(row.locate), dims)


@pytest.mark.slow
def test_distilgpt2_at_any_length(tensorkiln):
    assert len(verified(tensorkiln, located(zoo.distilgpt2), "--dim sequence=1..128")) > 3


@pytest.mark.slow
def test_one_minilm_build_for_all_sizes(tensorkiln):
    path = located(zoo.minilm)
    for seed in range(3):
        options = f"--dim batch_size=1..4 --dim sequence_length=1..256 --seed {seed}"
        assert {"batch_size": 4, "sequence_length": 256} in verified(tensorkiln, path, options)
    model = tk.compile(path, dims={"batch_size": (1, 4), "sequence_length": (1, 256)})
    with pytest.raises(tk.InputError, match=r"1\.\.256"):
        model(*[np.ones((1, 257), np.int64)] * 3)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["full", "half"])
def test_a_language_model_in_4_bits_reads_and_writes_as_onnx_runtime_does(precision):
    pytest.importorskip("onnxruntime_genai")
    file, text = smollm.onnx_file("genai"), smollm.tokens(200)
    model = language.compiled(file, precision=precision)
    ours, theirs = language.ours(model), language.onnxruntime(file, threads=1)
    assert model.arena_bytes < 3e6
    for start, end in itertools.pairwise([0, 128, 195, 196, 197, 200]):
        got, want = (step(text[start:end], start).ravel() for step in (ours, theirs))
        assert np.corrcoef(got, want)[0, 1] > 0.99
