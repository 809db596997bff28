"""Other people's models keep their accuracy as compiled C."""

import numpy as np
import pytest

import accuracy
import tensorkiln as tk
import zoo


@pytest.mark.parametrize(
    ("name", "weights", "points"),
    [
        ("kws", "int8", 0.5),
        pytest.param("kws", "int4", 2, marks=pytest.mark.slow),
        pytest.param("mnist", "int8", 0.5, marks=pytest.mark.slow),
    ],
)
def test_top_1_on_samples_that_calibration_did_not_see(name, weights, points):
    try:
        task = accuracy.TASKS[name]()
    except zoo.UnavailableError as reason:
        pytest.skip(str(reason))
    quantized = tk.quantize(task.model, task.calibration, weights)
    before, after = (
        np.sum(accuracy.compiled_scores(model, task.scored).argmax(1) == task.labels)
        for model in (task.model, quantized)
    )
    assert before - after <= points / 100 * len(task.labels)
