"""Products whose rows each choose a matrix, against ONNX Runtime and the evaluator."""

import numpy as np
import pytest

import tensorkiln as tk
from harness import assert_same, check, floats, ints, model_of, node, onnx_runtime, schedules_of

slow = pytest.mark.slow
CHOSEN = [node("Gather", "w e", "g"), node("MatMul", "x g")]


def choices(count, *shape):
    return np.random.default_rng(0).integers(0, count, shape)


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"target": "portable"}, marks=slow),
        pytest.param({"exact": True}, marks=slow),
        pytest.param({"optimize_for": "ram"}, marks=slow),
    ],
)
def test_a_matrix_may_have_many_rows_one_or_none(options):
    inputs = {"x": floats(11, 24, 1), "e": ints(0, 3, 0, 0, -1, 0, 0, 4, 0, 0, 0)}
    nodes = [
        node("Gather", "w e", "g"),
        node("Gather", "b e", "bias"),
        node("MatMul", "g x", "p"),
        node("Add", "p bias", "s"),
        node("Relu", "s"),
    ]
    compiled = check(nodes, inputs, {"w": floats(5, 37, 24), "b": floats(5, 37, 1)}, **options)
    assert "routed" in schedules_of(compiled)


def test_several_choices_for_a_varying_number_of_rows():
    def call(rows):
        return {"x": floats(rows, 20), "e": choices(4, rows, 2)}

    shapes = {"x": ("n", 20), "e": ("n", 2)}
    constants = {"w": floats(4, 20, 32), "b": floats(4, 32)}
    model = model_of(
        [node("GroupedMatMul", "x w e b")], call(1), constants, opset=29, shapes=shapes
    )
    compiled = tk.compile(model, dims={"n": (0, 40)})
    assert "routed" in schedules_of(compiled)
    for inputs in map(call, (1, 7, 40)):
        assert_same(compiled.run(inputs), tk.evaluate(model, inputs))
    assert compiled.run(call(0))["y"].shape == (0, 2, 32)
    with pytest.raises(tk.InputError):
        compiled.run(call(1) | {"e": ints(0, 4)[None]})


def test_quantized_matrices_keep_their_size():
    codes = np.random.default_rng(0).integers(-128, 128, (4, 64, 48), np.int8)
    nodes = [node("DequantizeLinear", "q s", "w", axis=1, block_size=32), *CHOSEN]
    inputs = {"x": floats(9, 1, 64), "e": ints(1, 1, 2, 1, 1, 1, 1, 1, 1)}
    compiled = check(nodes, inputs, {"q": codes, "s": floats(4, 2, 48)})
    assert "routed" in schedules_of(compiled)
    assert compiled.weight_bytes < 1.5 * codes.size


@slow
@pytest.mark.parametrize("depth", [256, 9000])
def test_threads_give_the_same_bits(depth):
    inputs = {"x": floats(70, 1, depth), "e": choices(5, 70)}
    model = model_of(CHOSEN, inputs, {"w": floats(5, depth, 70)})
    one, three = (tk.compile(model, threads=count).run(inputs) for count in (1, 3))
    assert_same(one, onnx_runtime(model, inputs))
    np.testing.assert_array_equal(one["y"], three["y"])


@slow
def test_matrices_that_are_slices_of_one():
    nodes = [node("Reshape", "flat shape", "w"), *CHOSEN]
    constants = {"flat": floats(3 * 16, 24), "shape": ints(3, 16, 24)}
    check(nodes, {"x": floats(2, 3, 1, 16), "e": choices(3, 2, 3)}, constants)
