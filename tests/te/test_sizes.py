"""How the bound of a size is derived."""

import numpy as np
import pytest

from tensorkiln import te
from tensorkiln.te.checks import UnboundedSizeError, tracing
from tensorkiln.te.interpret import interpret
from tensorkiln.te.ratios import without_floats

N = te.Size("n", 1, 300)
REAL = te.cast(N, "float32")


@pytest.mark.parametrize(
    "formula",
    [
        te.floor(REAL * 2),
        REAL * 0.75 + 0.5,
        te.ceil(REAL / 7),
        te.floor((REAL - 9) / 3),
        te.maximum(te.ceil(REAL / 32) * 32, 64),
    ],
)
def test_exact_float_arithmetic_becomes_index_algebra(formula):
    whole = te.cast(formula, "int64")
    simple = without_floats(whole)
    assert simple is not whole
    values = {N: np.arange(1, 301)}
    np.testing.assert_array_equal(interpret(simple, values), interpret(whole, values))


def test_inexact_float_arithmetic_still_has_a_bound():
    whole = te.cast(REAL * 0.6, "int64")
    assert without_floats(whole) is whole
    with tracing():
        assert te.upper(te.size(whole)) == 180


def test_bounds_come_from_the_formula_before_max_size():
    count, mask = te.placeholder((), "int64")[()], te.placeholder((N,), "bool")
    k = te.reduce_axis(N)
    ones = te.compute((), lambda: te.sum(te.cast(mask[k], "int64"), k))
    with tracing():
        assert te.upper(te.size(te.minimum(count, 9) * 2)) == 18
        assert te.upper(te.size(ones[()] + 1)) == 301
        with pytest.raises(UnboundedSizeError):
            te.size(count)


def test_sizes_computed_from_a_bounded_one_follow_from_it():
    count, other = (te.placeholder((), "int64")[()] for _ in range(2))
    copy = te.compute((1,), lambda _: count)
    with tracing(max_size=10):
        size = te.size(count)
        assert te.size(copy[0]) is size
        assert te.size(copy[0] * 256) is size * 256
        te.size(te.maximum(other, 0))
        assert te.upper(te.size(other * 3 + 1)) == 31
