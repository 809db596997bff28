"""Casts between all element types, against ml_dtypes and the evaluator."""

import ml_dtypes
import numpy as np
import pytest

import tensorkiln as tk
from harness import model_of, node
from tensorkiln import dtypes

NARROW = [dtype for dtype in dtypes.ALL.values() if dtype.is_narrow]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def every_value(dtype):
    return np.arange(1 << dtype.bits).astype(dtype.carrier.numpy).view(dtype.numpy)


def assert_identical(got, want, name=""):
    """Equal values with equal signs; any NaN is as good as another."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape), name
    if not want.dtype.hasobject and dtypes.dtype_of(want.dtype).is_float:
        got, want = got.astype(np.float64), want.astype(np.float64)
        numbers = ~np.isnan(want)
        np.testing.assert_array_equal(np.signbit(got[numbers]), np.signbit(want[numbers]), name)
    np.testing.assert_array_equal(got, want, name)


def check_casts(inputs, casts, op="Cast", constant=False, **options):
    """`casts` holds the name of an input and the attributes for each node."""
    nodes = [node(op, name, f"y{n}", **attributes) for n, (name, attributes) in enumerate(casts)]
    outputs = " ".join(each.output[0] for each in nodes)
    given, constants = ({}, inputs) if constant else (inputs, {})
    model = model_of(nodes, given, constants, outputs, opset=28)
    got, want = tk.compile(model, **options).run(given), tk.evaluate(model, given)
    for name, cast in zip(want, casts, strict=True):
        assert_identical(got[name], want[name], str(cast))


def test_every_narrow_value_widens_exactly():
    inputs = {dtype.name: every_value(dtype) for dtype in NARROW}
    check_casts(inputs, [(name, {"to": to}) for name in inputs for to in (1, 6)])


@pytest.mark.parametrize("source", [np.float32, np.float64])
def test_rounding_at_every_midpoint_and_beside_it(source):
    inputs, casts = {}, []
    for dtype in NARROW:
        values = np.unique(every_value(dtype).astype(np.float64))
        values = values[np.isfinite(values)]
        values = np.r_[2 * values[0] - values[1], values, 2 * values[-1] - values[-2]]
        points = np.r_[values, (values[1:] + values[:-1]) / 2].astype(source)
        near = [np.nextafter(points, source(side)) for side in (-np.inf, np.inf)]
        special = [-0.0, np.inf, -np.inf, np.nan, 1e30, -1e30, 1e-44]
        inputs[dtype.name] = np.r_[points, *near, special].astype(source)
        casts += [(dtype.name, {"to": dtype.onnx, "saturate": flag}) for flag in (0, 1)]
    casts += [("float8_e8m0fnu", {"to": 24, "round_mode": mode}) for mode in ("down", "nearest")]
    check_casts(inputs, casts)


@pytest.mark.parametrize("constant", [False, True])
def test_casts_between_all_kinds(constant):
    values = np.array([0, 1, -1, 2.5, -3.5, 7, 100, -200, 1e3])
    names = "bool int4 uint2 int64 uint8 float16 bfloat16 float8_e5m2 float6_e2m3fn float64"
    inputs = {
        name: (values if "float" in name else values.astype(int)).astype(dtypes.ALL[name].numpy)
        for name in names.split()
    }
    casts = [(name, {"to": dtypes.ALL[to].onnx}) for name in inputs for to in inputs]
    check_casts(inputs, casts, constant=constant)


def test_bit_casts():
    names = ["int4", "float4_e2m1fn", "uint2", "int8", "float8_e4m3fn", "float16"]
    inputs = {name: every_value(dtypes.ALL[name]) for name in names}
    targets = ["float4_e2m1fn", "uint4", "int2", "float8_e5m2", "uint8", "bfloat16"]
    casts = [(name, {"to": dtypes.ALL[to].onnx}) for name, to in zip(names, targets, strict=True)]
    check_casts(inputs, casts, "BitCast")
    with pytest.raises(tk.ModelError, match="same number of bits"):
        check_casts(inputs, [("int8", {"to": 1})], "BitCast")


@pytest.mark.parametrize("constant", [False, True])
def test_numbers_as_text_and_back(constant):
    texts = ["0", "-7", "+300", " 12 ", "1e3", "-2.75", ".5", "INF", "-inf", "NaN"]
    texts += ["9007199254740993", "-9223372036854775808", "18446744073709551615", "9" * 30]
    inputs = {
        "text": np.array(texts, object),
        "real": np.array([0, -0.0, 0.1, 1e-30, 314.15926, np.inf, -np.inf, np.nan], np.float32),
        "signed": np.array([0, -5, -(2**63), 2**63 - 1]),
        "unsigned": np.array([2**64 - 1, 10], np.uint64),
        "truth": np.array([True, False]),
        "half": np.array([1.5, 0.1], ml_dtypes.bfloat16),
    }
    casts = [(name, {"to": 8}) for name in inputs]
    casts += [("text", {"to": to}) for to in (1, 2, 3, 7, 9, 10, 11, 13)]
    check_casts(inputs, casts, constant=constant)


def test_text_that_is_no_number_is_refused():
    model = tk.compile(model_of([node("Cast", "x", to=1)], {"x": np.array(["1"], object)}))
    for text in ["", "hello", "1.5x", "0x10", "1,5", "1\x002", "-"]:
        with pytest.raises(tk.InputError, match="must be a number"):
            model([text])
