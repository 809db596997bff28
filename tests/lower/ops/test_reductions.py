import numpy as np
import pytest

import tensorkiln as tk
from harness import floats, ints, model_of
from lower.ops.several import check_all, check_varying, run_all, side_by_side
from tensorkiln.graph.signatures import NEWEST_OPSET

NAMES = ["Sum", "Prod", "Max", "Min", "Mean", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]
REDUCTIONS = [f"Reduce{name}" for name in NAMES]


def test_axes_as_attributes():
    rows = [(op, "x", {"axes": [0, 2], "keepdims": 0}) for op in REDUCTIONS]
    check_all([*rows, ("ReduceL2", "x")], {"x": abs(floats(2, 9, 3))}, opset=7)


def test_varying_and_empty_axes():
    rows = [(op, "x last") for op in REDUCTIONS if op != "ReduceMean"]
    feeds = [{"x": abs(floats(3, n))} for n in (7, 8, 70, 0, 1)]
    shapes, axes = {"x": (3, "n")}, {"last": ints(-1)}
    check_varying(rows, feeds, shapes, {"n": (0, 70)}, axes, oracle=tk.evaluate)


def test_without_axes_the_other_steps_remain():
    rows = [(op, "x", {"noop_with_empty_axes": 1}) for op in REDUCTIONS]
    rows += [(op, "s") for op in REDUCTIONS]
    check_all(rows, {"x": floats(2, 3), "s": np.array(2, np.float32)}, oracle=tk.evaluate)


def test_integers():
    rows = [(op, "x", {"axes": [1]}) for op in REDUCTIONS]
    check_all(rows, {"x": np.int32([[3, -4, 12], [9, 1, 1]])}, opset=11, oracle=tk.evaluate)


def test_logarithms_of_sums_neither_overflow_nor_lose_infinities():
    inf, nan = np.inf, np.nan
    x = np.float32(
        [[1e3, 1e3, -1e3], [-inf, -inf, -inf], [1, inf, inf], [inf, nan, 0], [-inf, 0, -20]]
    )
    rows = [("ReduceLogSumExp", "x last"), ("LogCumSumExp", "x", {"axis": -1})]
    whole, running = run_all(rows, {"x": x}, {"last": ints(1)}, opset=29)
    with np.errstate(invalid="ignore"):
        want = np.logaddexp.accumulate(x.astype(np.float64), 1)
    np.testing.assert_allclose(running, want, 1e-6)
    np.testing.assert_allclose(whole, want[:, -1:], 1e-6, 1e-7)


def test_an_axis_out_of_range():
    with pytest.raises(tk.ModelError, match="axis 2 is out of range"):
        run_all([("ReduceL1", "x axes")], {"x": floats(2, 2)}, {"axes": ints(2)})


def test_without_axes_no_axis_is_dropped():
    rows = [("ReduceSum", "x", {"noop_with_empty_axes": 1, "keepdims": 0})]
    check_all(rows, {"x": floats(1, 3, 1)}, oracle=tk.evaluate)


@pytest.mark.parametrize("length", [1 << 18, pytest.param(1 << 24, marks=pytest.mark.slow)])
def test_long_running_sums_keep_their_accuracy(length):
    inputs = {"x": np.full(length, 0.1, "f"), "ramp": np.linspace(0, 3, length, dtype="f")}
    rows = [("CumSum", "x axis"), ("CumSum", "x axis", {"reverse": 1, "exclusive": 1})]
    rows += [("LogCumSumExp", "x"), ("LogCumSumExp", "ramp")]
    x, ramp = (each.astype(np.float64) for each in inputs.values())
    wanted = [x.cumsum(), (x.cumsum() - x)[::-1], *(np.log(np.exp(v).cumsum()) for v in (x, ramp))]
    nodes, outputs = side_by_side(rows)
    model = model_of(nodes, inputs, {"axis": np.int64(0)}, outputs, NEWEST_OPSET)
    for results in (tk.compile(model).run(inputs), tk.evaluate(model, inputs)):
        for got, want in zip(results.values(), wanted, strict=True):
            np.testing.assert_allclose(got, want, 1e-6, 1e-12)


def test_a_long_running_sum_keeps_its_infinities():
    x = floats(200, 3)
    x[5, 0], x[7, 1], x[9, 1] = np.inf, np.inf, -np.inf
    check_all([("CumSum", "x axis")], {"x": x}, {"axis": np.int64(0)})
