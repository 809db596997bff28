import numpy as np
import pytest

import tensorkiln as tk
from harness import assert_same, check, floats, model_of, node, onnx_runtime, schedules_of
from tensorkiln import te
from tensorkiln.codegen.schedules.cook_toom import SIZES, Transform


@pytest.mark.parametrize(("size", "taps"), [(n, r) for n in SIZES for r in range(2, n)])
def test_a_transform_computes_the_correlation(size, taps):
    transform = Transform(size - taps + 1, taps)
    data, weights = floats(size).astype(float), floats(taps).astype(float)
    spread = transform.of_input([te.const(value, "float64") for value in data])
    products = [a * b for a, b in zip(spread, transform.filter_matrix @ weights, strict=True)]
    got = [result.value for result in transform.of_output(products)]
    np.testing.assert_allclose(got, np.correlate(data, weights), atol=1e-9)


@pytest.mark.parametrize(
    ("image", "kernel", "attributes"),
    [
        ((1, 32, 16, 16), (32, 32, 3, 3), {"pads": [1] * 4}),
        ((2, 35, 13, 19), (37, 35, 3, 3), {"pads": [1, 0, 2, 1]}),
        ((1, 64, 20, 20), (64, 32, 3, 3), {"pads": [1] * 4, "group": 2}),
        ((1, 128, 51, 46), (144, 128, 3, 3), {"pads": [1] * 4}),
        ((1, 32, 23, 21), (32, 32, 3, 3), {"pads": [2] * 4, "dilations": [2, 2]}),
        ((1, 32, 20, 20), (32, 32, 5, 5), {"pads": [2] * 4}),
        ((1, 48, 301), (48, 48, 5), {"pads": [6, 6], "dilations": [3]}),
        ((1, 48, 203), (48, 48, 11), {"pads": [5, 5]}),
        ((2, 48, 301), (48, 48, 7), {"pads": [15, 0], "dilations": [5]}),
        ((1, 32, 21, 26), (32, 32, 7, 9), {"pads": [3, 4, 3, 4]}),
        ((1, 24, 7, 12, 14), (32, 24, 3, 3, 3), {"pads": [1] * 6}),
        ((1, 24, 9, 12, 14), (32, 24, 3, 3, 3), {"pads": [1] * 6, "strides": [2, 1, 1]}),
    ],
)
def test_convolutions_with_their_epilogues(image, kernel, attributes):
    nodes = [node("Conv", "x w b", "c", **attributes), node("Relu", "c")]
    weights = {"w": floats(*kernel), "b": floats(kernel[0])}
    compiled = check(nodes, {"x": floats(*image)}, weights)
    assert "winograd" in schedules_of(compiled)


def test_exact_builds_have_none():
    convolution = node("Conv", "x w", pads=[1] * 4)
    weights = {"w": floats(32, 32, 3, 3)}
    compiled = check([convolution], {"x": floats(1, 32, 16, 16)}, weights, exact=True)
    assert "winograd" not in schedules_of(compiled)


def test_varying_images():
    convolution = node("Conv", "x w", pads=[1] * 4)
    weights, shapes = {"w": floats(32, 32, 3, 3)}, {"x": [1, 32, "h", "w"]}
    model = model_of([convolution], {"x": floats(1)}, weights, shapes=shapes)
    compiled = tk.compile(model, dims={"h": (1, 40), "w": (1, 40)})
    assert "winograd" in schedules_of(compiled)
    for height, width in [(1, 1), (3, 40), (4, 4), (17, 5), (40, 39)]:
        inputs = {"x": floats(1, 32, height, width)}
        assert_same(compiled.run(inputs), onnx_runtime(model, inputs))


CONVOLUTIONS = [
    ((1, 32, 22, 21), (40, 32, 3, 3), {"pads": [1] * 4}),
    ((1, 35, 23, 21), (32, 35, 3, 3), {"pads": [2] * 4, "dilations": [2, 2]}),
    ((1, 64, 20, 20), (64, 32, 5, 5), {"pads": [2] * 4, "group": 2}),
    ((2, 48, 203), (48, 48, 11), {"pads": [10, 0]}),
]


def spoiled(image):
    """Inputs in which some windows are far smaller than their neighbours."""
    random = np.random.default_rng(0)
    for outlier in (np.nan, np.inf, 1e5, -1e30, 2e38):
        x = floats(*image)
        x.ravel()[random.integers(x.size, size=3)] = outlier
        yield x
    for scale in (0, 1e-7):
        x = floats(*image)
        x[..., 5:17] *= scale
        yield x
    yield floats(*image) * (random.random((1, 1, *image[2:])) < 0.05)
    yield floats(*image) * np.float32(10.0) ** (np.arange(image[-1]) % 21 - 10).astype(np.float32)


@pytest.mark.parametrize(("image", "kernel", "attributes"), CONVOLUTIONS)
def test_an_error_is_small_beside_its_own_terms(image, kernel, attributes):
    def model_with(weights, dtype):
        constants = {"w": weights.astype(dtype), "b": bias.astype(dtype)}
        nodes = [node("Conv", "x w b", **attributes)]
        return model_of(nodes, {"x": floats(*image).astype(dtype)}, constants)

    weights, bias = floats(*kernel) / 20, np.zeros(kernel[0])
    compiled = tk.compile(model_with(weights, np.float32))
    assert "winograd" in schedules_of(compiled)
    for x in spoiled(image):
        with np.errstate(invalid="ignore"):
            want = tk.evaluate(model_with(weights, float), {"x": x.astype(float)})["y"]
            terms = tk.evaluate(model_with(abs(weights), float), {"x": abs(x).astype(float)})["y"]
        got, finite = compiled(x), np.isfinite(want)
        np.testing.assert_array_equal(got[~finite], want[~finite])
        assert (abs(got[finite] - want[finite]) <= 3e-5 * terms[finite]).all()


def test_a_filter_that_skips_a_tap_is_computed_directly():
    weights = floats(32, 32, 3, 3)
    weights[5, :, 1, 1] = 0
    compiled = check(
        [node("Conv", "x w", pads=[1] * 4)], {"x": floats(1, 32, 16, 16)}, {"w": weights}
    )
    assert "winograd" not in schedules_of(compiled)
