import numpy as np
import pytest

from tensorkiln.dtypes import INT4, INT8, INT16
from tensorkiln.tools.quantize.encoding import Encoding
from tensorkiln.tools.quantize.observers import METHODS, RangeObserver

HEAVY_TAILS = np.random.default_rng(0).laplace(0.3, 1, 200_000).astype(np.float32)


def observed(method, *batches, **options):
    observer = RangeObserver(method, **options)
    for batch in batches:
        observer.update(batch)
    return observer


@pytest.mark.parametrize("method", METHODS)
def test_the_order_of_batches_does_not_matter(method):
    growing = np.split(HEAVY_TAILS[np.argsort(np.abs(HEAVY_TAILS))], 20)
    assert observed(method, *growing).range(INT8) == observed(method, HEAVY_TAILS).range(INT8)


def test_percentiles_are_those_of_numpy():
    got = observed("percentile", HEAVY_TAILS, percentile=99.9).range(INT8)
    np.testing.assert_allclose(got, np.percentile(HEAVY_TAILS, [0.1, 99.9]), atol=0.02)


@pytest.mark.parametrize("dtype", [INT4, INT8], ids=str)
@pytest.mark.parametrize("symmetric", [True, False])
def test_least_squares_is_as_good_as_trying_ranges_on_the_values(dtype, symmetric):
    def error(encoding):
        return np.mean((encoding.simulate(HEAVY_TAILS) - HEAVY_TAILS) ** 2)

    tried = [Encoding.of_range(-x, x + 0.6, dtype, symmetric) for x in np.linspace(2, 14, 25)]
    chosen = observed("mse", HEAVY_TAILS).encoding(dtype, symmetric)
    assert error(chosen) < 1.03 * min(map(error, tried))


def test_entropy_drops_an_outlier_and_keeps_the_bulk():
    bulk = np.maximum(np.random.default_rng(0).normal(size=100_000), 0)
    background = np.full(100_000, 0.2)
    values = np.concatenate([bulk, background, [40]]).astype(np.float32)
    low, high = observed("entropy", values).range(INT8)
    assert low == 0 and 3 < high < 10


def test_sixteen_bits_clip_nothing():
    assert observed("mse", HEAVY_TAILS).range(INT16) == (HEAVY_TAILS.min(), HEAVY_TAILS.max())


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("value", [0, 3, -1e-20, 1e30])
def test_a_constant_stays_itself(method, value):
    x = np.full(9, value, np.float32)
    encoding = observed(method, x, x[:0]).encoding(INT8)
    np.testing.assert_allclose(encoding.simulate(x), x, 0.01, 1e-19)


@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_values_that_are_not_finite_are_refused(value, word):
    with pytest.raises(ValueError, match=word):
        observed("mse", np.array([1, value], np.float32))
