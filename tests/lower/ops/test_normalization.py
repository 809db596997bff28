import numpy as np
import pytest

import tensorkiln as tk
from harness import assert_same, check, floats, model_of, node
from lower.ops.several import check_all, check_varying, run_all, side_by_side

SOFTMAXES = ["Softmax", "LogSoftmax", "Hardmax"]
CHANNELS = {"s": floats(6), "b": floats(6, seed=1), "v": abs(floats(6, seed=2))}


@pytest.mark.parametrize("opset", [11, 13])
def test_softmaxes_at_each_meaning_of_axis(opset):
    rows = [(op, "x", attributes) for op in SOFTMAXES for attributes in ({}, {"axis": 0})]
    check_all(rows, {"x": (floats(2, 3, 9) * 2).round() * 50}, opset=opset)


def test_softmaxes_of_varying_rows_with_nan_and_infinity():
    feeds = [{"x": floats(3, n)} for n in (1, 7, 40, 75)]
    for inputs in feeds:
        inputs["x"][:2, 0] = np.nan, -np.inf
    rows = [(op, "x") for op in SOFTMAXES]
    with np.errstate(all="ignore"):
        check_varying(rows, feeds, {"x": (3, "n")}, {"n": (1, 80)}, oracle=tk.evaluate)


def test_norms_of_images_of_varying_size():
    rows = [
        ("InstanceNormalization", "x s b", {"epsilon": 0.01}),
        ("GroupNormalization", "x s b", {"num_groups": 2}),
        ("BatchNormalization", "x s b b v"),
        ("LRN", "x", {"size": 3, "alpha": 0.5}),
        ("LpNormalization", "x", {"axis": 1, "p": 1}),
        ("LpNormalization", "x"),
        ("MeanVarianceNormalization", "x"),
    ]
    feeds = [{"x": floats(2, 6, *size)} for size in [(3, 9), (1, 2), (5, 16)]]
    check_varying(rows, feeds, {"x": (2, 6, "h", "w")}, {"h": (1, 5), "w": (1, 16)}, CHANNELS)


def test_old_group_normalization_scales_whole_groups():
    rows = [("GroupNormalization", "x s b", {"num_groups": 6})]
    check_all(rows, {"x": floats(2, 12, 5)}, CHANNELS, opset=18, oracle=tk.evaluate)


def test_an_even_window_of_channels_reaches_further_forward():
    x = floats(2, 5, 3)
    (got,) = run_all([("LRN", "x", {"size": 2, "alpha": 1.0, "bias": 0.0})], {"x": x})
    following = np.pad(x[:, 1:], [(0, 0), (0, 1), (0, 0)])
    np.testing.assert_allclose(got, x / ((x**2 + following**2) / 2) ** 0.75, 1e-5)


def test_layer_norms_over_several_axes():
    nodes = [
        node("LayerNormalization", "x s b", "y mean inverse", axis=1),
        node("RMSNormalization", "x s", "z", axis=-2),
    ]
    constants = {"s": floats(3, 11), "b": floats(11)}
    check(nodes, {"x": floats(2, 3, 11)}, constants, "y mean inverse z", opset=23)


def test_a_large_mean_does_not_cancel_the_variance():
    x = (floats(1, 6, 64) * 8).round() + 4096
    (got,) = run_all([("InstanceNormalization", "x s b")], {"x": x}, CHANNELS)
    centred = x.astype(np.float64) - x.mean(2, keepdims=True, dtype=np.float64)
    want = centred / centred.std(2, keepdims=True) * CHANNELS["s"][:, None] + CHANNELS["b"][:, None]
    assert_same({"y": got}, {"y": want.astype(np.float32)})


def test_groups_must_divide_the_channels():
    with pytest.raises(tk.ModelError, match="must divide into 4 equal parts"):
        run_all([("GroupNormalization", "x s b", {"num_groups": 4})], {"x": floats(1, 6)}, CHANNELS)


def test_losses_skip_an_ignored_class_and_stop_at_an_unknown_one():
    rows = [
        (op, inputs, {"reduction": reduction, "ignore_index": -100})
        for op, inputs in [
            ("NegativeLogLikelihoodLoss", "x t"),
            ("SoftmaxCrossEntropyLoss", "x t v"),
        ]
        for reduction in ("none", "sum", "mean")
    ]
    inputs = {"x": floats(2, 6, 3), "t": np.array([[5, -100, 0], [1, 1, 2]])}
    compiled = check_all(rows, inputs, CHANNELS)
    for bad in (-1, 6):
        with pytest.raises(tk.InputError):
            compiled.run(inputs | {"t": np.full((2, 3), bad)})


@pytest.mark.parametrize(("level", "spread"), [(1000.1, 0), (300.3, 1)])
def test_a_large_mean_does_not_spoil_the_deviations(level, spread):
    x = np.float32(level) + spread * floats(1, 6, 3000)
    wide = x.astype(np.float64)
    want = (wide - wide.mean(2, keepdims=True)) / np.sqrt(wide.var(2, keepdims=True) + 1e-5)
    rows = [
        ("LayerNormalization", "x long"),
        ("InstanceNormalization", "x one zero"),
        ("GroupNormalization", "x one zero", {"num_groups": 6}),
        ("MeanVarianceNormalization", "x", {"axes": [2]}),
    ]
    constants = {"long": np.ones(3000, "f"), "one": np.ones(6, "f"), "zero": np.zeros(6, "f")}
    nodes, outputs = side_by_side(rows)
    evaluated = tk.evaluate(model_of(nodes, {"x": x}, constants, outputs), {"x": x})
    for y in (*run_all(rows, {"x": x}, constants), *evaluated.values()):
        np.testing.assert_allclose(y, want, 0, 5e-5)
