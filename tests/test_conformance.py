"""Every official node case, compiled through `tk.backend` and held to its own tolerance."""

import re

import pytest

import tensorkiln as tk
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

CASES = {case.name.removeprefix("test_"): case for case in node_cases()}


def excuse(name):
    return next((why for pattern, why in EXCUSED.items() if re.fullmatch(pattern, name)), None)


def test_the_excuses_cover_no_more_than_they_should():
    assert sum(excuse(name) is not None for name in CASES) == 37


@pytest.mark.parametrize("name", CASES)
def test_case(name, record_property):
    if why := excuse(name):
        pytest.skip(why)
    case = CASES[name]
    prepared = tk.backend.prepare(case.model)
    for inputs, outputs in case.data_sets:
        assert_matches(list(prepared.run(inputs)), unpacked(list(outputs)), case)
    record_property("constants", " ".join(prepared.constants))
