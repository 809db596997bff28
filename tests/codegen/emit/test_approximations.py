"""The polynomials for exp, log, erf and their kin, compiled as scalars and as vectors."""

import functools
import math

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln import te
from tensorkiln.te.functions import function

TRUTHS = {"exp": np.exp, "log": np.log, "erf": np.vectorize(math.erf), "tanh": np.tanh}
TRUTHS |= {"sin": np.sin, "cos": np.cos}
RARER = {name: getattr(np, name) for name in ("expm1", "log1p", "tan", "sinh", "cosh")}
RARER |= {f"a{x}": getattr(np, f"arc{x}") for x in ("sin", "cos", "tan", "sinh", "cosh", "tanh")}
TRUTHS |= RARER
SPECIAL = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 3.4e38, -3.4e38, 1e-45, -1e-45])
# Every 4,001st bit pattern of a finite number, with either sign, and the busy range more densely.
_MAGNITUDES = np.arange(0, 0x7F800000, 4001, dtype=np.uint32).view(np.float32)
_DENSE = np.linspace(-104, 104, 400_001, dtype=np.float32)
_ZEROS_OF_WAVES = (np.arange(-12_000, 12_000) * np.pi / 2).astype(np.float32)
POINTS = np.concatenate([SPECIAL, _MAGNITUDES, -_MAGNITUDES, _DENSE, _ZEROS_OF_WAVES])

pytestmark = [
    pytest.mark.parametrize("target", ["native", "x86-64", "portable"]),
    pytest.mark.parametrize("name", TRUTHS),
]


@functools.cache
def results(target):
    x = te.placeholder(POINTS.shape)
    functions = {name: function(name) for name in TRUTHS}
    outputs = {name: te.compute(x.shape, lambda i, f=f: f(x[i])) for name, f in functions.items()}
    return tk.build([x], outputs, target=target).run({"x": POINTS})


def truth(name, points):
    with np.errstate(all="ignore"):
        want = TRUTHS[name](points.astype(np.float64))
        return np.where(np.isinf(want.astype(np.float32)), np.inf * want, want)


def test_the_stated_error_holds(name, target):
    limit = 1e-6 if name in RARER else 5e-7
    np.testing.assert_allclose(results(target)[name], truth(name, POINTS), rtol=limit, atol=1.5e-45)


def test_special_values_are_exact(name, target):
    got, want = results(target)[name][: len(SPECIAL)], truth(name, SPECIAL).astype(np.float32)
    special = np.isin(want, [0, 1, -1]) | ~np.isfinite(want)
    np.testing.assert_array_equal(got[special], want[special])
    assert (np.signbit(got) == np.signbit(want))[want == 0].all()


def test_results_stay_in_range(name, target):
    want = truth(name, POINTS).astype(np.float32)
    lowest, highest = (-1, 1) if name in ("sin", "cos") else (np.nanmin(want), np.nanmax(want))
    if name in ("tan", "asinh", "acosh"):
        lowest, highest = (0 if name == "acosh" else -np.inf), np.inf
    got = results(target)[name]
    assert not ((got < lowest) | (got > highest)).any()
