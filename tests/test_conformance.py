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
# Where the answer is 0, these expect the 1.9e-7 that NumPy's float32 transform leaves, to 1e-7.
NOISY = ("dft_inverse", "dft_inverse_opset19")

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
def test_a_case_that_expects_rounding_noise_gets_the_exact_answer(name):
    case = CASES[name]
    ((inputs, (want,)),) = case.data_sets
    spectrum = np.fft.ifft(inputs[0].astype(np.float64) @ [1, 1j], axis=1)
    exact = np.stack([spectrum.real, spectrum.imag], -1).astype(np.float32)
    assert not np.allclose(exact, want, case.rtol, case.atol)
    assert_matches(list(tk.backend.prepare(case.model).run(inputs)), [exact], case)
