import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from harness import floats, model_of, node
from tensorkiln.importers import load_model
from tensorkiln.tools.verify.comparison import Precision, compare
from tensorkiln.tools.verify.precision import precisions

NAN, INF = np.nan, np.inf


def difference(got, want, dtype=np.float32, **precision):
    (found,) = compare("y", np.array(got, dtype), np.array(want, dtype), Precision(**precision))
    return found


@pytest.mark.parametrize(
    ("got", "want", "dtype", "passed"),
    [
        ([100, 0.0099], [100, 0], "float32", True),
        ([100, 0.0101], [100, 0], "float32", False),
        ([-1e9 + 64, 2, 1e-4], [-1e9, 2, 0], "float32", True),
        ([-1e9, 2, 1e-3], [-1e9, 2, 0], "float32", False),
        ([-1.001e9, 2, 0], [-1e9, 2, 0], "float32", False),
        (9e-7, 0, "float32", True),
        (2e-6, 0, "float32", False),
        ([NAN, INF, 1], [NAN, INF, 1], "float32", True),
        ([INF, 2], [INF, 1], "float32", False),
        ([-INF], [INF], "float32", False),
        ([NAN, 1], [1, 1], "float32", False),
        ([1, 1], [NAN, 1], "float32", False),
        ([], [], "float32", True),
        ([1, 1], [[1, 1]], "float32", False),
        ([1 + 1e-6], [1], "float64", False),
        ([1.005], [1], "float16", True),
        ([1.02], [1], "float16", False),
        ([1.125], [1], ml_dtypes.float8_e4m3fn, True),
        ([1.25], [1], ml_dtypes.float8_e4m3fn, False),
        ([2**62 + 1], [2**62], "int64", False),
        (True, False, "bool", False),
        (["a", "b"], ["a", "b"], object, True),
        (["a", "b"], ["a", "c"], object, False),
    ],
)
def test_the_rules(got, want, dtype, passed):
    assert difference(got, want, dtype).passed is passed


def test_the_figures():
    found = difference([1, 0, -3], [1, 1, -3])
    assert (found.max_error, found.worst_at) == (1, [1])
    assert found.cosine == pytest.approx(10 / np.sqrt(110))
    tiny = np.finfo("f").smallest_subnormal
    assert difference([tiny, 0.0], [-2 * tiny, -0.0]).max_ulp == 3
    assert difference([np.nextafter(1.0, 2)], [1], "float64").max_ulp == 1


def test_types_and_sequences_must_match():
    one = np.ones(1, "f")
    assert not compare("y", one, one.astype("d"), Precision())[0].passed
    assert not compare("y", [one], [one, one], Precision())[0].passed
    assert not compare("y", None, [], Precision())[0].passed
    assert [x.passed for x in compare("y", [one, one], [one, 2 * one], Precision())] == [
        True,
        False,
    ]


def test_quantized_values_may_carry_a_little_noise():
    want, steps = np.arange(-100, 100), {"quantized": True, "steps": True}
    assert difference([1, 0], [0, 0], "int8", **steps).passed
    assert difference(want + 5 * (want == 0), want, "int8", **steps).passed
    assert not difference(want + 30 * (want == 0), want, "int8", **steps).passed
    assert not difference(want + 5, want, "int8", **steps).passed
    assert not difference([1, 0], [0, 0], "int64", quantized=True).passed


def test_codes_may_not_lean_one_way():
    want = np.arange(-100, 100)
    assert difference(want + want % 3 - 1, want, "int8", steps=True).passed
    assert not difference(want - want % 2, want, "int8", steps=True).passed


def test_what_is_left_of_large_terms_may_move_as_the_oracles_own_result_does():
    want = np.float32([1e4, 1, 2, 0.5])
    got, calm, sensitive = (want + np.float32([0, 0, 0, x]) for x in (1e-2, 1e-7, 1e-3))
    assert not compare("y", got, want, Precision(), lambda: [calm])[0].passed
    assert compare("y", got, want, Precision(), lambda: [sensitive])[0].passed


def test_only_what_follows_a_rounding_gets_its_rule():
    nodes = [
        node("Cast", "stored", "weight", to=TensorProto.FLOAT),
        node("Mul", "x weight", "plain"),
        node("Cast", "x", "half", to=TensorProto.FLOAT16),
        node("Cast", "half", "coarse", to=TensorProto.FLOAT),
        node("QuantizeLinear", "x scale", "q"),
        node("Transpose", "q", "moved"),
        node("ArgMax", "q", "label"),
    ]
    constants = {"stored": np.float16(2), "scale": np.float32(1)}
    found = precisions(load_model(model_of(nodes, {"x": floats(2)}, constants)).graph)
    assert found["plain"] == Precision("float32")
    assert found["coarse"] == Precision("float16")
    assert found["moved"].steps and not found["label"].steps
