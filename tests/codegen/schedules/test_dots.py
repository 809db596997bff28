import pytest

import tensorkiln as tk
from elsewhere import runnable
from harness import assert_same, floats, model_of, node, run_testbench, schedules_of

SCORES = [
    node("Transpose", "k", "t", perm=[0, 2, 1]),
    node("MatMul", "q t", "s"),
    node("Add", "s bias"),
]
ELSEWHERE = ["x86-64", "x86-64-v4", "aarch64", "wasm32"]


def inputs_for(rows, keys):
    return {"q": floats(2, rows, 48), "k": floats(2, keys, 48), "bias": floats(keys)}


def scores(q, k, bias):
    return {"y": q @ k.transpose(0, 2, 1) + bias}


@pytest.mark.parametrize(
    ("rows", "target"),
    [
        (1, "native"),
        (7, "native"),
        *(pytest.param(n, name, marks=pytest.mark.slow) for name in ELSEWHERE for n in (3, 4)),
    ],
)
def test_keys_on_both_sides_of_a_vector(rows, target, tmp_path):
    shapes = {"k": (2, "n", 48), "bias": ("n",)}
    model = model_of(SCORES, inputs_for(rows, 1), shapes=shapes)
    compiled = runnable(tk.compile(model, dims={"n": (0, 70)}, target=target), tmp_path)
    assert schedules_of(compiled) == ["dots"]
    for keys in (0, 1, 7, 16, 17, 70):
        inputs = inputs_for(rows, keys)
        assert_same(compiled.run(inputs), scores(**inputs))


def test_the_last_keys_stay_in_bounds(tmp_path):
    inputs = inputs_for(3, 37)
    compiled = tk.compile(model_of(SCORES, inputs))
    assert schedules_of(compiled) == ["dots"]
    run_testbench(compiled, inputs, scores(**inputs), tmp_path, {"y": 1e-4})


def test_a_sum_of_one_vector():
    inputs = {"q": floats(2, 3, 8), "k": floats(2, 40, 8), "bias": floats(40)}
    compiled = tk.compile(model_of(SCORES, inputs), target="x86-64-v3")
    assert schedules_of(compiled) == ["dots"]
    assert_same(compiled.run(inputs), scores(**inputs))
