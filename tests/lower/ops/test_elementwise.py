import math

import numpy as np
import pytest

import tensorkiln as tk
from harness import floats, ints, schedules_of
from lower.ops.several import EXTREMES, SPECIALS, check_all, check_varying, run_all


def softplus(x):
    return np.logaddexp(0, x)


def sigmoid(x):
    return np.exp(-softplus(-x))


ACTIVATIONS = [
    ("Relu", {}, lambda x: np.maximum(x, 0)),
    ("Sigmoid", {}, sigmoid),
    ("Swish", {"alpha": 0.5}, lambda x: x * sigmoid(x / 2)),
    ("Softplus", {}, softplus),
    ("Mish", {}, lambda x: x * np.tanh(softplus(x))),
    ("Softsign", {}, lambda x: x / (1 + abs(x))),
    ("Elu", {"alpha": 2.0}, lambda x: np.where(x < 0, 2 * np.expm1(x), x)),
    ("Selu", {"alpha": 2.0, "gamma": 3.0}, lambda x: 3 * np.where(x < 0, 2 * np.expm1(x), x)),
    ("Celu", {"alpha": 2.0}, lambda x: np.where(x < 0, 2 * np.expm1(x / 2), x)),
    ("LeakyRelu", {"alpha": 0.25}, lambda x: np.where(x < 0, x / 4, x)),
    ("ThresholdedRelu", {}, lambda x: np.where(x > 1, x, 0)),
    ("Shrink", {"bias": 0.25}, lambda x: np.where(abs(x) > 0.5, x - np.sign(x) / 4, 0)),
]


@pytest.mark.parametrize(("dtype", "error"), [(np.float32, 3e-6), (np.float64, 1e-13)])
def test_activations_are_accurate_in_every_element(dtype, error):
    x = np.concatenate([EXTREMES, SPECIALS, floats(500) * 4]).astype(dtype)
    rows = [(op, "x", attributes) for op, attributes, _ in ACTIVATIONS]
    for got, (op, _, formula) in zip(run_all(rows, {"x": x}, opset=28), ACTIVATIONS, strict=True):
        with np.errstate(all="ignore"):
            want = formula(x.astype(np.float64))
        np.testing.assert_allclose(got, want, error, 1e-37, err_msg=op)


def test_gelu_keeps_its_lower_tail():
    x = np.concatenate([EXTREMES, SPECIALS, np.linspace(-8, 8, 4001, dtype=np.float32)])
    (got,) = run_all([("Gelu", "x")], {"x": x})
    want = np.array([value * math.erfc(-value / math.sqrt(2)) / 2 for value in x.tolist()])
    np.testing.assert_allclose(got, want, 2e-6, 5e-7)
    np.testing.assert_allclose(got, want, 2e-4, 1e-8)


def test_activations_run_in_vectors():
    rows = [(op, "x") for op in ("Gelu", "Mish", "Softplus", "Elu", "HardSwish", "HardSigmoid")]
    assert set(schedules_of(check_all(rows, {"x": floats(3, 19)}))) == {"elementwise"}


def test_functions_and_the_oldest_opset():
    names = "Abs Neg Floor Ceil Exp Tanh Sin Cos Atan Reciprocal Selu"
    rows = [(op, "x") for op in names.split()]
    rows += [(op, "p") for op in ("Sqrt", "Log", "Asin", "Acos", "Tan")]
    rows += [("Clip", "x", {"min": -0.5}), ("Pow", "p x"), ("PRelu", "x p")]
    check_all(rows, {"x": floats(2, 9), "p": abs(np.tanh(floats(9)))}, opset=7)


def test_broadcasting_between_varying_sizes():
    rows = [(op, "a b") for op in ("Add", "Div", "Less", "GreaterOrEqual")]
    rows += [(op, "a b s") for op in ("Sum", "Mean", "Min", "Max")]
    feeds = [
        {"a": floats(2, n), "b": floats(m), "s": np.array(0.5, np.float32)}
        for n, m in [(9, 9), (1, 17), (8, 1), (0, 1)]
    ]
    compiled = check_varying(
        rows, feeds, {"a": (2, "n"), "b": ("m",)}, {"n": (0, 20), "m": (0, 20)}, oracle=tk.evaluate
    )
    with pytest.raises(tk.InputError):
        compiled.run(feeds[0] | {"b": floats(4)})


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint32])
def test_integer_arithmetic_is_defined_everywhere(dtype):
    info = np.iinfo(dtype)
    values = np.array([info.min, info.max]).astype(dtype)
    values = np.concatenate([values, np.array([0, 1, -1, 3, -7, 64]).astype(dtype)])
    rows = [(op, "a b") for op in ("Add", "Mul", "Div", "Mod", "BitwiseXor")]
    rows += [("Mod", "a b", {"fmod": 1}), ("Abs", "b"), ("Sign", "b")]
    rows += [("BitShift", "a b", {"direction": way}) for way in ("LEFT", "RIGHT")]
    check_all(rows, {"a": values[:, None], "b": values}, opset=28, oracle=tk.evaluate)


def test_integer_powers_are_exact():
    inputs = {"x": ints(3, -3, -1, -1, 2, 0, 7), "y": ints(39, 39, -3, -4, -1, 0, 70)}
    varying, fixed = run_all([("Pow", "x y"), ("Pow", "x n")], inputs, {"n": np.int64(21)})
    wrapped = (7**70 + 2**63) % 2**64 - 2**63
    assert varying.tolist() == [3**39, -(3**39), -1, 1, 0, 1, wrapped]
    assert fixed.tolist() == [base**21 for base in inputs["x"].tolist()]


def test_float_remainders_and_infinities():
    x = np.concatenate([np.float32([0, -0.0, 5.5, -5.5, 2, -2]), SPECIALS])
    rows = [("Mod", "a b"), ("Mod", "a b", {"fmod": 1}), ("IsInf", "b", {"detect_positive": 0})]
    floored, truncated, negative = run_all(rows, {"a": x[:, None], "b": x}, opset=28)
    with np.errstate(invalid="ignore"):
        want = np.mod(x[:, None], x)
        np.testing.assert_array_equal(truncated, np.fmod(x[:, None], x))
    np.testing.assert_array_equal(floored, want)
    np.testing.assert_array_equal(np.signbit(floored[want == 0]), np.signbit(want[want == 0]))
    np.testing.assert_array_equal(negative, np.isneginf(x))


def test_a_gate_does_not_broadcast():
    with pytest.raises(tk.ModelError, match="B must have shape"):
        run_all([("SwiGLU", "a b")], {"a": floats(2, 3), "b": floats(1, 3)}, opset=28)
