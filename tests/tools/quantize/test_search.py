import numpy as np
import pytest

import tensorkiln as tk
from harness import floats, model_of, node, onnx_runtime
from tensorkiln.tools.quantize.layer_noise import layer_noise
from tensorkiln.tools.quantize.search import fewest
from tools.quantize.networks import IMAGES, convnet, dense, fidelity, weights

pytestmark = pytest.mark.usefixtures("no_compiler")
X = floats(40, 16)


def fragile():
    """One channel of what layer2 reads is huge, and it ignores that one."""
    matrices = [weights(16, 16, seed=n) for n in range(4)]
    matrices[1][0] *= 300
    matrices[2][:, 0] = 0
    return dense(*matrices)


def reported(*arguments, **options):
    report = {}
    return tk.quantize(*arguments, report=report.update, **options), report


def raised(report):
    return {x["name"]: (x["weights"], x["activations"]) for x in report["layers"] if x["raised"]}


def test_the_report_is_what_another_runtime_measures():
    model, held_out = dense(weights(16, 16), weights(7, 16)), floats(90, 16)
    labels = np.random.default_rng(0).integers(0, 7, 90)
    quantized, report = reported(model, X, "int4", eval_data=held_out, labels=labels)
    want, got = (onnx_runtime(x, {"x": held_out})["y"].argmax(1) for x in (model, quantized))
    quality = report["quality"]
    (output,) = quality["outputs"]
    assert output["sqnr_db"] == pytest.approx(fidelity(model, quantized, held_out), abs=0.01)
    assert output["top1_agreement"] == pytest.approx(100 * np.mean(want == got))
    assert output["top1_agreement"] < 100
    assert quality["accuracy_before"] == pytest.approx(100 * np.mean(want == labels))
    assert quality["accuracy_after"] == pytest.approx(100 * np.mean(got == labels))
    assert (report["calibration_samples"], quality["samples"]) == (40, 90)


def test_the_method_of_calibration_is_the_one_that_serves_the_outputs():
    x, w = floats(128, 256), weights(4, 256)
    # Least squares spends the codes on one spike, in a column that the layer ignores.
    x[1, 0], w[:, 0] = 200, 0
    quantized, report = reported(dense(w), x)
    by_squares = tk.quantize(dense(w), x, calibration="mse")
    assert report["calibration"] == "percentile"
    assert fidelity(dense(w), quantized, x) > fidelity(dense(w), by_squares, x) + 15
    assert reported(dense(w), x[:8])[1]["calibration"] == "mse"


def test_analysis_finds_the_fragile_layer():
    _, report = reported(fragile(), X, analyze=True)
    worst, following, *_ = sorted(report["layers"], key=lambda layer: layer["sensitivity_db"])
    assert worst["name"] == "layer2"
    assert following["sensitivity_db"] > worst["sensitivity_db"] + 20


@pytest.mark.parametrize("floor", [{"min_sqnr": 30}, {"max_drop": 5}], ids=str)
def test_a_floor_raises_only_that_layer_and_only_as_far_as_needed(floor):
    assert fidelity(fragile(), tk.quantize(fragile(), X), X) < 15
    quantized, report = reported(fragile(), X, **floor)
    assert raised(report) == {"layer2": ("int8", "int16")}
    assert fidelity(fragile(), quantized, X) >= 30


def test_a_floor_that_is_met_raises_nothing():
    assert raised(reported(convnet(), IMAGES, min_sqnr=10)[1]) == {}


def test_four_bits_are_raised_to_eight():
    quantized, report = reported(convnet(), IMAGES, "int4", min_sqnr=42, raise_to="int8")
    assert set(raised(report).values()) == {("int8", "int8")}
    assert fidelity(convnet(), quantized, IMAGES) >= 42


@pytest.mark.parametrize(
    "options", [{"min_sqnr": 30, "raise_to": "int8"}, {"min_sqnr": 200}], ids=str
)
def test_a_floor_out_of_reach_is_an_error(options):
    with pytest.raises(tk.BudgetError, match="no mixture of precisions"):
        tk.quantize(fragile(), X, **options)


def test_a_layer_that_the_ranking_overrates_is_lowered_again():
    def is_enough(raised):
        return raised.get("b") == "high" and "d" in raised

    assert fewest(list("abcde"), ["low", "high"], is_enough) == {"b": "high", "d": "low"}


def test_labels_must_fit():
    with pytest.raises(tk.InputError, match="7 labels for 40 samples"):
        reported(fragile(), X, labels=np.arange(7))
    with pytest.raises(tk.InputError, match="numbers of classes"):
        reported(fragile(), X, labels=np.full(40, 0.5))
    with pytest.raises(tk.InputError, match="from 0 to 15"):
        reported(fragile(), X, labels=np.full(40, 16))


def test_a_drop_needs_classes():
    model = model_of([node("Conv", "x w")], {"x": IMAGES[:1]}, {"w": weights(4, 3, 1, 1)})
    with pytest.raises(tk.ModelError, match="Use --min-sqnr"):
        tk.quantize(model, IMAGES, max_drop=1)


@pytest.mark.parametrize("integers", [False, True])
def test_noise_by_layer_shows_where_it_enters(integers):
    quantized = tk.quantize(fragile(), X, integer_inputs=integers, integer_outputs=integers)
    rows = {row.tensor: row for row in layer_noise(fragile(), quantized, X)}
    assert list(rows) == ["r0", "r1", "r2", "y"] and rows["y"].layer == "layer3"
    assert rows["r0"].sqnr_db > 35 and rows["r2"].sqnr_db < 15
    assert rows["r0"].cosine > 0.999 > rows["r2"].cosine
