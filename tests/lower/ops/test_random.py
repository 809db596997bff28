"""Judged by distribution. The seed is fixed, so each verdict is the same in every run."""

import math

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from harness import floats, model_of, node

COUNT = 40_000
# Kolmogorov's distance is above this for one sample in a thousand.
FAR = 1.95 / math.sqrt(COUNT)
LIKE = {"x": np.zeros((4, COUNT // 4), np.float32)}


def distance(sample, cdf):
    heights = cdf(np.sort(sample.astype(float).ravel()))
    return np.abs(heights - (np.arange(sample.size) + 0.5) / sample.size).max()


def normal_cdf(x):
    return 0.5 + 0.5 * np.vectorize(math.erf)((x - 3) / (2 * math.sqrt(2)))


def is_about(share, p, count=COUNT):
    return np.all(np.abs(share - p) <= 4 * np.sqrt(p * (1 - p) / count))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
def test_distributions(dtype):
    kind = {"dtype": onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))}
    uniform, normal = {"low": -1.0, "high": 3.0}, {"mean": 3.0, "scale": 2.0}
    nodes = [
        node("RandomUniform", "", "a", shape=[COUNT], **uniform, **kind),
        node("RandomUniformLike", "x", "b", **uniform),
        node("RandomNormal", "", "c", shape=[COUNT], **normal, **kind),
        node("RandomNormalLike", "x", "d", **normal, seed=5.0),
    ]
    inputs = {"x": LIKE["x"].astype(dtype)}
    draws = tk.compile(model_of(nodes, inputs, outputs="a b c d"))(inputs["x"])
    assert [(x.dtype, x.shape) for x in draws] == [(dtype, (COUNT,)), (dtype, (4, 10_000))] * 2
    assert all(distance(x, lambda x: (x + 1) / 4) < FAR for x in draws[:2])
    assert all(distance(x, normal_cdf) < FAR for x in draws[2:])
    rows = [x.ravel() for x in draws] + [np.roll(draws[0], 1), np.roll(draws[2], 1)]
    assert np.abs(np.corrcoef(rows) - np.eye(6)).max() < 4 / math.sqrt(COUNT)


def test_the_seed_decides_the_numbers_whatever_the_target_and_threads():
    source = model_of([node("RandomUniform", "", shape=[100_000])], {})
    model, other = tk.compile(source), tk.compile(source, target="portable", threads=2)
    first, second = model(), model()
    assert np.mean(first == second) < 0.01
    np.testing.assert_array_equal(other(), first)
    model.seed(0, counter=1)
    np.testing.assert_array_equal(model(), second)
    model.seed(2**64 - 1)
    assert np.mean(model() == first) < 0.01
    with pytest.raises(tk.InputError, match="seed"):
        model.seed(-1)


def test_each_iteration_draws_anew():
    text = """<ir_version: 10, opset_import: ["": 21]> test () => (all) <int64 n = {40000}> {
        all = Loop(n, "") <body = g(int64 i, bool c) => (d, x) {
            d = Identity(c)
            x = RandomUniform <shape = [1]> ()
        }>
    }"""
    assert distance(tk.compile(onnx.parser.parse_model(text))(), lambda x: x) < FAR


def test_bernoulli():
    p = np.float32([0, 0.01, 0.5, 0.9, 1])
    inputs = {"p": np.tile(p, (COUNT, 1))}
    drawn = tk.compile(model_of([node("Bernoulli", "p", dtype=9)], inputs))(inputs["p"])
    assert drawn.dtype == bool
    assert is_about(drawn.mean(axis=0), p)


def test_multinomial():
    p = np.float32([[0.1, 0.2, 0.7, 0], [0, 0.98, 0, 0.02]])
    with np.errstate(divide="ignore"):
        logits = np.log(p) + 200
    model = tk.compile(model_of([node("Multinomial", "x", sample_size=COUNT)], {"x": logits}))
    drawn = model(logits)
    assert drawn.dtype == np.int32
    assert is_about(np.array([np.bincount(row, minlength=4) for row in drawn]) / COUNT, p)
    with pytest.raises(tk.InputError, match="must be finite"):
        model(logits * np.nan)


def test_dropout():
    x = floats(COUNT)
    inputs = {"x": x, "ratio": np.float32(0), "training": np.array(True)}
    model = tk.compile(model_of([node("Dropout", "x ratio training", "y mask")], inputs))
    y, mask = model(x, 0.75, True)
    assert is_about(mask.mean(), 0.25)
    np.testing.assert_array_equal(y, x * mask * 4)
    for ratio, training in [(0.75, False), (0.0, True)]:
        y, mask = model(x, ratio, training)
        assert mask.all()
        np.testing.assert_array_equal(y, x)
    with pytest.raises(tk.InputError, match="ratio"):
        model(x, 1.0, True)


@pytest.mark.parametrize("opset", [7, 10, 13])
def test_dropout_outside_training_needs_no_context(opset):
    attributes = {"ratio": 0.3} if opset < 12 else {}
    nodes = [node("Dropout", "x", "y mask", **attributes)]
    model = tk.compile(model_of(nodes, {"x": floats(5)}, opset=opset))
    y, mask = model(floats(5))
    assert model.manifest.context == []
    assert mask.all()
    np.testing.assert_array_equal(y, floats(5))
