"""Other people's models on the other targets."""

import json

import numpy as np
import pytest

import assembly
import tensorkiln as tk
import zoo
from elsewhere import GUESTS, STAND_INS, require, runnable
from test_real_models import located

pytestmark = pytest.mark.slow

TINY = ["kws", "vww", "resnet8", "ad"]
INTEGER = [f"{name}_int8" for name in TINY]
MODELS = [*(f"{name}_float" for name in TINY), *INTEGER, "ultraface_rfb_320"]


def path_of(name):
    return located(zoo.local(f"{name}.onnx"))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("target", ["aarch64", "aarch64-dotprod", "wasm32"])
def test_verify_passes(tensorkiln, target, name):
    require(target)
    assert json.loads(tensorkiln("verify --json --target", target, path_of(name)).out)["passed"]


@pytest.mark.parametrize("name", INTEGER)
@pytest.mark.parametrize("target", [*GUESTS, *STAND_INS])
def test_integers_are_those_of_this_processor(target, name, tmp_path):
    here = tk.compile(path_of(name))
    there = runnable(tk.compile(path_of(name), target=target), tmp_path)
    shape = here.manifest.inputs[0].shape
    for spread in (10, 40, 200):
        x = np.random.default_rng(spread).normal(0, spread, shape).clip(-128, 127).astype(np.int8)
        np.testing.assert_array_equal(there(x), here(x))


@pytest.mark.parametrize(
    ("target", "name"),
    [
        *(("aarch64", name) for name in MODELS),
        *((x, name) for x in ("aarch64-dotprod", "aarch64-i8mm") for name in INTEGER),
    ],
)
def test_no_inner_loop_spills(target, name):
    if (platform := require(target)) is None:
        pytest.skip("this reads the cross compiler's assembly")
    loops = list(assembly.inner_loops(tk.compile(path_of(name), target=target), platform.toolchain))
    assert loops
    assert not [(loop.function, loop.spills) for loop in loops if loop.spills]
