"""No scale or shift moves ahead of a node that would show the changed rounding."""

import numpy as np
import pytest

import tensorkiln as tk
from harness import model_of, node, onnx_runtime

X = {"x": np.full((4, 4), 41, np.float32)}
CONSTANTS = {
    "eye": np.eye(4, dtype=np.float32),
    "ones": np.ones(4, np.float32),
    "last": np.int64([-1]),
    **{
        name: np.float32(number)
        for name, number in {"zero": 0, "one": 1, "k": 41, "big": 1.5 * 2**23}.items()
    },
}
# Each gives exactly 1 as it is written, and 41 * (1 / 41) is less.
ONES = {
    "fold_scale": [node("MatMul", "x eye", "p"), node("Div", "p k", "r")],
    "leaky_relu": [
        node("Neg", "x", "n"),
        node("Greater", "n zero", "c"),
        node("Div", "n k", "q"),
        node("Where", "c n q", "w"),
        node("Neg", "w", "r"),
    ],
    "hard_sigmoid": [
        node("Div", "x k", "q"),
        node("Add", "q tiny", "s"),
        node("Clip", "s zero one", "r"),
    ],
    "rms_norm": [
        node("Mul", "x x", "squares"),
        node("ReduceMean", "squares last", "m"),
        node("Add", "m tiny", "e"),
        node("Sqrt", "e", "s"),
        node("Div", "x s", "r"),
    ],
}
READERS = {
    "floor": [node("Transpose", "r", "t"), node("Floor", "t")],
    "cast": [node("Cast", "r", to=6)],
    "comparison": [node("Less", "r one")],
    "logarithm": [node("Sub", "r one", "d"), node("Log", "d")],
    "division": [node("Sub", "r one", "d"), node("Div", "one d")],
}


def optimized(nodes, inputs):
    model = model_of(nodes, inputs, CONSTANTS | {"tiny": np.float32(1e-20)}, opset=23)
    return model, tk.optimize(model)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("pattern", ONES)
def test_exact_results_stay_exact(pattern, reader):
    before, after = optimized([*ONES[pattern], *READERS[reader]], X)
    assert [each.op_type for each in after.graph.node] == [x.op_type for x in before.graph.node]
    np.testing.assert_array_equal(onnx_runtime(after, X)["y"], onnx_runtime(before, X)["y"])


@pytest.mark.parametrize("pattern", ONES)
def test_the_pattern_fires_ahead_of_a_smooth_function(pattern):
    before, after = optimized([*ONES[pattern], node("Tanh", "r")], X)
    assert len(after.graph.node) < len(before.graph.node)


@pytest.mark.parametrize(
    "layer", [node("Gemm", "x eye", "p"), node("LayerNormalization", "x ones", "p")]
)
def test_a_large_shift_there_and_back_still_rounds(layer):
    inputs = {"x": np.float32(np.arange(16).reshape(4, 4) / 3)}
    before, after = optimized([layer, node("Add", "p big", "s"), node("Sub", "s big")], inputs)
    got, want = (onnx_runtime(model, inputs)["y"] for model in (after, before))
    np.testing.assert_allclose(got, want, 0, 1)
    np.testing.assert_array_equal(got, np.rint(got))
