"""Every official node case, compiled through `tk.backend` and held to its own tolerance."""

import re

import numpy as np
import pytest

import tensorkiln as tk
from harness import onnx_runtime
from official import assert_matches, node_cases, unpacked

EXCUSED = {
    r"image_decoder_.*": "decoding images is the application's work",
    r"bernoulli(_double|_seed)?(_expanded)?|training_dropout(_default)?(_mask)?": (
        "it expects NumPy's random stream"
    ),
    r"logsoftmax_small_log_probability_.*_expanded(_ver18)?": (
        "the expanded arithmetic cannot give a log probability that is nearly zero"
    ),
}
REFUSED = "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


def inverse_transform(x, axis=1):
    spectrum = np.fft.ifft(x @ [1, 1j], axis=int(axis))
    return np.stack([spectrum.real, spectrum.imag], -1)


def causal_attention(q, k, v):
    powers = np.exp(q @ k.mT / np.sqrt(q.shape[-1])) * np.tri(q.shape[-2], k.shape[-2])
    return powers / powers.sum(-1, keepdims=True) @ v


# These expect NumPy's own rounding errors, so they are held to the exact answer instead.
NOISY = {
    "dft_inverse": inverse_transform,
    "dft_inverse_opset19": inverse_transform,
    "attention_4d_causal_fp16_expanded": causal_attention,
}

CASES = {case.name.removeprefix("test_"): case for case in node_cases()}


def excuse(name):
    return next((why for pattern, why in EXCUSED.items() if re.fullmatch(pattern, name)), None)


def test_the_excuses_cover_no_more_than_they_should():
    assert sum(excuse(name) is not None for name in CASES) == 37


@pytest.mark.conformance
@pytest.mark.parametrize("name", [name for name in CASES if name not in (REFUSED, *NOISY)])
def test_case(name, record_property):
    if why := excuse(name):
        pytest.skip(why)
    case = CASES[name]
    prepared = tk.backend.prepare(case.model)
    for inputs, outputs in case.data_sets:
        assert_matches(list(prepared.run(inputs)), unpacked(list(outputs)), case)
    record_property("constants", " ".join(prepared.constants))


def test_the_case_that_contradicts_onnx_runtime_is_refused():
    case = CASES[REFUSED]
    ((inputs, (want,)),) = case.data_sets
    (theirs,) = onnx_runtime(case.model, {"x": inputs[0]}).values()
    assert not np.allclose(theirs, want, case.rtol, case.atol)
    with pytest.raises(tk.UnsupportedError, match="divide such a sum differently"):
        tk.backend.prepare(case.model).run(inputs)


@pytest.mark.parametrize("name", NOISY)
def test_a_case_that_expects_rounding_errors_gets_a_better_answer(name):
    case = CASES[name]
    ((inputs, (want,)),) = case.data_sets
    exact = NOISY[name](*(x.astype(np.float64) for x in inputs))
    (got,) = tk.backend.prepare(case.model).run(inputs)
    np.testing.assert_allclose(got.astype(np.float64), exact, case.rtol, case.atol)
    misses = ~np.isclose(got.astype(np.float64), want, case.rtol, case.atol)
    assert np.linalg.norm((got - exact)[misses]) <= np.linalg.norm((want - exact)[misses])
