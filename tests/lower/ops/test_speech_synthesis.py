"""Piper, in which the data decides nearly every size."""

import numpy as np
import onnx
import pytest

import tensorkiln as tk
import zoo
from harness import onnx_runtime

VOICE = zoo.hub("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")


def sentence(length, slowness=1):
    return {
        "input": np.random.default_rng(length).integers(1, 130, (1, length)),
        "input_lengths": np.array([length]),
        "scales": np.array([0, slowness, 0], np.float32),
    }


@pytest.mark.slow
def test_one_build_speaks_sentences_of_any_length():
    try:
        model = onnx.load(VOICE())
    except zoo.UnavailableError as error:
        pytest.skip(str(error))
    piper = tk.compile(model, dims={"batch_size": 1, "phonemes": (1, 200)}, max_size=2000)
    for length in (1, 2, 7, 50, 200):
        got, want = piper.run(sentence(length)), onnx_runtime(model, sentence(length))
        peak = np.abs(want["output"]).max()
        np.testing.assert_allclose(got["output"], want["output"], 0, 1e-3 * peak, strict=True)
    with pytest.raises(tk.InputError):
        piper.run(sentence(200, slowness=100))
