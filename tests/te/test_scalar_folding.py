"""Folding gives what the operation would have given in the run."""

import itertools
import math

import numpy as np
import pytest

from tensorkiln import ModelError, te
from tensorkiln.dtypes import dtype_of
from tensorkiln.te import Axis, Size
from tensorkiln.te.expr import Const, Var
from tensorkiln.te.interpret import interpret
from tensorkiln.te.scalar import binary
from tensorkiln.te.semantics import perform

SAMPLES = {
    "float32": [0.0, 1.0, -1.0, 2.5, -300.7, 3e9, 1e-40, math.inf, -math.inf, math.nan],
    "float64": [0.0, 1.0, -1.0, 0.1, 1e300, 2.0**63, math.inf, math.nan],
    "int8": [0, 1, -1, 7, 127, -128],
    "uint8": [0, 1, 200, 255],
    "int32": [0, 1, -1, 300, 2**31 - 1, -(2**31)],
    "uint32": [0, 1, 2**31, 2**32 - 1],
    "int64": [0, 1, -1, 2**40 + 1, 2**63 - 1, -(2**63)],
    "uint64": [0, 1, 2**63, 2**64 - 1],
    "bool": [False, True],
}


@pytest.mark.parametrize(
    ("op", "dtype", "a", "b", "result"),
    [
        ("add", "int8", 127, 1, -128),
        ("sub", "uint8", 0, 1, 255),
        ("mul", "int32", 2**16, 2**16, 0),
        ("div", "int32", -7, 2, -3),
        ("rem", "int32", -7, 2, -1),
        ("div", "int32", 7, 0, 0),
        ("rem", "int32", 7, 0, 0),
        ("div", "int64", -(2**63), -1, -(2**63)),
        ("shl", "uint8", 1, 8, 0),
        ("shr", "int32", -8, 40, -1),
        ("add", "float32", 2.0**24, 1.0, 2.0**24),
        ("div", "float32", -1.0, 0.0, -math.inf),
        ("max", "float32", 1.0, math.nan, math.nan),
        ("min", "float32", math.nan, 1.0, math.nan),
    ],
)
def test_constants_fold_in_their_own_type(op, dtype, a, b, result):
    assert binary(op, te.const(a, dtype), te.const(b, dtype)) is te.const(result, dtype)


@pytest.mark.parametrize(
    ("number", "dtype", "result"),
    [(-1.9, "int8", -1), (1e9, "int8", 127), (-5.0, "uint8", 0), (math.nan, "int32", 0)],
)
def test_floats_truncate_and_saturate(number, dtype, result):
    assert te.cast(te.const(number, "float32"), dtype).value == result


@pytest.mark.parametrize("name", SAMPLES)
def test_one_constant_operand_changes_no_result(name):
    dtype, samples = dtype_of(name), np.array(SAMPLES[name], name)
    ops = ["add", "sub", "mul", "div", "min", "max", "lt", "le", "eq"]
    x = Var("x", dtype)
    for op, known in itertools.product(["and", "or", "xor"] if name == "bool" else ops, samples):
        for order in (1, -1):
            expr = binary(op, *[x, te.const(known, dtype)][::order])
            want = perform(op, [samples, np.asarray(known)][::order], expr.dtype)
            np.testing.assert_array_equal(interpret(expr, {x: samples}), want, f"{op} {known}")


@pytest.mark.parametrize("name", SAMPLES)
def test_two_casts_become_one_only_if_nothing_changes(name):
    x, samples = Var("x", dtype_of(name)), np.array(SAMPLES[name], name)
    for middle, last in itertools.product(map(dtype_of, SAMPLES), repeat=2):
        want = perform("cast", [perform("cast", [samples], middle)], last)
        got = interpret(te.cast(te.cast(x, middle), last), {x: samples})
        np.testing.assert_array_equal(got, want, f"{middle} {last}")


@pytest.mark.parametrize("name", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_arithmetic_on_sizes_wraps_as_its_type_does(name):
    n, sizes = Size("n", 0, 120), np.arange(121)
    for op, known in itertools.product(
        ["add", "sub", "mul", "div", "rem", "min", "lt"], SAMPLES[name]
    ):
        for order in (1, -1):
            expr = binary(op, *[te.cast(n, name), te.const(known, name)][::order])
            want = perform(op, [sizes.astype(name), np.array(known, name)][::order], expr.dtype)
            np.testing.assert_array_equal(interpret(expr, {n: sizes}), want, f"{op} {known}")


def test_arithmetic_on_sizes_stays_index_algebra():
    n = Size("n", 1, 100)
    assert te.as_index(te.cast(n, "int64") * 12 / 4) is n * 3


def test_zeros_of_either_sign_are_different_constants():
    assert te.const(0.0, "float32") is not te.const(-0.0, "float32")
    assert te.const(math.nan, "float32") is te.const(math.nan, "float32")


def test_a_product_with_zero_may_be_nan():
    assert not isinstance(te.placeholder([])[()] * 0.0, Const)


def test_reductions_over_nothing_and_over_one_point():
    x = te.placeholder([4])
    empty, single = Axis("k", 0), Axis("k", 1)
    assert te.max(x[empty], empty).value == -math.inf
    assert te.prod(x[empty], empty).value == 1
    assert te.sum(x[single + 2], single) is x[2]


def test_misuse_is_explained():
    x = te.placeholder([2])
    with pytest.raises(ModelError, match="mixed"):
        x[0] + te.const(1, "int32")
    with pytest.raises(TypeError, match=r"te\.where"):
        bool(x[0] > 0)
    with pytest.raises(IndexError, match="takes 1"):
        x[0, 0]
