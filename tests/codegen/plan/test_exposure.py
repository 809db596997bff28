"""Fast arithmetic stops ahead of whatever would show it, and nowhere else."""

import numpy as np
import pytest

import tensorkiln as tk
from harness import floats, model_of, node, onnx_runtime, schedules_of

F = np.float32


@pytest.mark.parametrize(
    "ending",
    [
        [node("Floor", "q")],
        [node("Cast", "q", to=6)],
        [node("Less", "q one")],
        [node("Mod", "q one", fmod=1)],
        [node("Sub", "q one", "d"), node("Sqrt", "d")],
        [node("Transpose", "q", "t"), node("Concat", "t t", "c", axis=0), node("Floor", "c")],
        [node("MatMul", "q w", "m"), node("Floor", "m")],
    ],
)
def test_no_divisor_is_folded_ahead_of_a_step(ending):
    inputs = {"x": np.full((64, 16), 41, F)}
    constants = {"w": np.eye(16, dtype=F), "k": F(41), "one": F(1)}
    model = model_of(
        [node("MatMul", "x w", "p"), node("Div", "p k", "q"), *ending], inputs, constants
    )
    np.testing.assert_array_equal(
        tk.compile(model).run(inputs)["y"], onnx_runtime(model, inputs)["y"]
    )


@pytest.mark.parametrize(
    "ending", [node("Log", "p"), node("Div", "p p"), node("Mul", "p huge"), node("Sign", "p")]
)
def test_no_denormal_is_flushed_where_it_would_show(ending):
    inputs = {"x": np.full((64, 64), 1e-21, F)}
    constants = {"w": np.full((64, 64), 1e-20, F), "huge": F(1e38)}
    model = model_of([node("MatMul", "x w", "p"), ending], inputs, constants)
    want = tk.evaluate(model, inputs)["y"]
    np.testing.assert_allclose(tk.compile(model)(inputs["x"]), want, rtol=1e-3)


def test_nor_in_what_is_fused_with_a_product():
    inputs = {"x": floats(64, 64), "z": np.full((64, 64), 1e-40, F)}
    nodes = [node("MatMul", "x w", "p"), node("Log", "z", "l"), node("Add", "p l")]
    model = model_of(nodes, inputs, {"w": floats(64, 64)})
    got = tk.compile(model).run(inputs)["y"]
    np.testing.assert_allclose(got, tk.evaluate(model, inputs)["y"], rtol=1e-5)


@pytest.mark.parametrize(
    ("ending", "is_fast"),
    [
        ([node("Sqrt", "c")], False),
        ([node("Round", "c")], False),
        ([node("LeakyRelu", "c")], True),
        ([node("Softmax", "c")], True),
        ([node("InstanceNormalization", "c s s")], True),
        ([node("Conv", "c point", "d"), node("ArgMax", "d", axis=1)], True),
    ],
)
def test_winograd_is_not_used_directly_ahead_of_a_magnifier(ending, is_fast):
    constants = {"w": floats(32, 32, 3, 3), "s": floats(32), "point": floats(4, 32, 1, 1)}
    model = model_of(
        [node("Conv", "x w", "c", pads=[1] * 4), *ending], {"x": floats(1, 32, 18, 18)}, constants
    )
    assert ("winograd" in schedules_of(tk.compile(model))) == is_fast
