"""Weights with a scale for each block, in integers."""

import ml_dtypes
import numpy as np
import pytest

import tensorkiln as tk
from elsewhere import runnable
from harness import (
    assert_same,
    check,
    floats,
    ints,
    model_of,
    node,
    run_testbench,
    schedules_of,
)
from tensorkiln.codegen.targets import TARGETS

MICROSOFT = "com.microsoft"
slow = pytest.mark.slow


def codes(*shape, low=0, high=256, dtype=np.uint8):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def on_the_grid(rows, depth, block):
    """Rows that 8 bits hold exactly, with another step in each block."""
    x = codes(rows, depth, low=-127, high=128, dtype=np.float32)
    x[:, ::block] = 127
    steps = 2.0 ** codes(rows, -(-depth // block), low=-3, high=3, dtype=np.float32)
    return x * steps.repeat(block, 1)[:, :depth]


def product(depth, columns, block=32, bits=4, zeros=False, inputs="x"):
    blocks = -(-depth // block)
    weights = {"w": codes(columns, blocks, block * bits // 8), "s": floats(columns, blocks)}
    weights |= {"z": codes(columns, -(-blocks * bits // 8))} if zeros else {}
    sizes = {"K": depth, "N": columns, "block_size": block, "bits": bits}
    names = " ".join([inputs, *weights])
    return node("MatMulNBits", names, domain=MICROSOFT, accuracy_level=4, **sizes), weights


@pytest.mark.parametrize(
    ("rows", "depth", "block", "bits", "zeros"),
    [(1, 96, 32, 4, False), (31, 256, 128, 4, True), (3, 100, 16, 4, True), (7, 64, 32, 8, False)],
)
def test_the_sums_are_integers(rows, depth, block, bits, zeros):
    nbits, weights = product(depth, 43, block, bits, zeros)
    compiled = check([nbits], {"x": on_the_grid(rows, depth, block)}, weights, oracle=tk.evaluate)
    assert "integer" in schedules_of(compiled)
    assert not compiled.manifest.float_nodes


OTHERS = [pytest.param(name, marks=slow) for name in TARGETS if name != "portable"]


@pytest.mark.parametrize("target", ["portable", *OTHERS])
@pytest.mark.parametrize("bits", [4, pytest.param(8, marks=slow)])
def test_on_every_target_for_one_row_and_for_many(target, bits, tmp_path):
    nbits, weights = product(128, 136, bits=bits, zeros=True)
    model = model_of([nbits], {"x": floats(1, 128)}, weights, shapes={"x": ("m", 128)})
    compiled = runnable(tk.compile(model, dims={"m": (1, 40)}, target=target), tmp_path)
    for rows in (1, 2, 39):
        inputs = {"x": on_the_grid(rows, 128, 32)}
        assert_same(compiled.run(inputs), tk.evaluate(model, inputs))


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_codes_do_not_overflow(sign):
    nbits, weights = product(256, 16, block=128)
    weights["w"][:] = 255
    check([nbits], {"x": np.full((2, 256), sign * 127, np.float32)}, weights, oracle=tk.evaluate)


def test_rows_are_rounded_by_half_a_step_unless_the_build_is_exact():
    (nbits, weights), x = product(64, 20), floats(3, 64)
    model = model_of([nbits], {"x": x}, weights)
    matrix = tk.evaluate(
        model_of([nbits], {"x": floats(64, 64)}, weights), {"x": np.eye(64, dtype="f")}
    )["y"]
    steps = np.abs(x).reshape(3, 2, 32).max(-1).repeat(32, 1) / 127
    errors = np.abs(tk.compile(model)(x) - x @ matrix)
    assert errors.max() > 1e-3 and np.all(errors <= steps / 2 @ np.abs(matrix))
    assert_same({"y": tk.compile(model, exact=True)(x)}, {"y": x @ matrix})
    assert tk.verify(model)


def test_one_row_does_not_spoil_another(tmp_path):
    (nbits, weights), x = product(64, 20), on_the_grid(4, 64, 32)
    x[0, 3], x[1, 40], x[2] = np.nan, np.inf, 0
    model = model_of([nbits], {"x": x}, weights)
    compiled, want = tk.compile(model), tk.evaluate(model, {"x": x})["y"]
    assert not np.isfinite(compiled(x)[:2]).any()
    assert_same({"y": compiled(x)[2:]}, {"y": want[2:]})
    run_testbench(compiled, {"x": x[[2, 3, 3, 2]]}, {"y": want[[2, 3, 3, 2]]}, tmp_path, {"y": 0.1})


@pytest.mark.parametrize("by_block", [False, True])
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8])
def test_blocks_in_qdq_form_with_scales_that_the_run_decides(dtype, by_block):
    limits, axis = (
        ml_dtypes.iinfo(dtype),
        {"axis": 1, "block_size": 64} if by_block else {"axis": 0},
    )
    weights = {
        "w": codes(128, 40, low=limits.min, high=limits.max + 1, dtype=dtype),
        "s": floats(4, 40),
    }
    inputs = {
        "x": codes(5, 128, low=-128, high=128, dtype=np.int8),
        "t": floats(5, 2) if by_block else floats(5),
    }
    nodes = [
        node("DequantizeLinear", "x t", "a", **axis),
        node("DequantizeLinear", "w s", "b", axis=0, block_size=32),
        node("MatMul", "a b"),
    ]
    assert "integer" in schedules_of(check(nodes, inputs, weights, oracle=tk.evaluate))


def test_a_scale_for_each_token_may_be_a_multiplication():
    nodes = [
        node("DequantizeLinear", "x one", "steps"),
        node("Mul", "steps t", "a"),
        node("DequantizeLinear", "w s", "b"),
        node("MatMul", "a b"),
    ]
    weights = {"w": codes(64, 40, high=100, dtype=np.int8), "s": floats(40), "one": np.float32(1)}
    inputs = {"x": codes(5, 64, high=100, dtype=np.int8), "t": floats(5, 1)}
    assert "integer" in schedules_of(check(nodes, inputs, weights, oracle=tk.evaluate))


@pytest.mark.parametrize(("bits", "exact"), [(4, False), (8, False), (4, True)])
def test_a_tied_table_is_stored_once_with_short_scales(bits, exact):
    nbits, weights = product(64, 800, bits=bits)
    weights["s"] = weights["s"].astype(np.float16).astype(np.float32)
    nodes = [
        node("Reshape", "w rows", "table"),
        node(
            "GatherBlockQuantized", "table ids s", "e", domain=MICROSOFT, block_size=32, bits=bits
        ),
        nbits,
    ]
    inputs = {"ids": ints(0, 799, 17, -3, 800, -(2**40)), "x": on_the_grid(1, 64, 32)}
    constants = weights | {"rows": ints(800, -1)}
    compiled = check(nodes, inputs, constants, "e y", oracle=tk.evaluate, exact=exact)
    # VNNI makes the rows of 8-bit weights unsigned, and takes that back by each block's sum.
    sums = 4 * (bits == 8 and compiled.manifest.target in ("x86-64-v4", "x86-64-v3-vnni"))
    assert compiled.weight_bytes <= 800 * 64 * (bits / 8 + (2 + sums) / 32) + 256


def test_half_precision_rounds_the_scales_that_float16_can_hold():
    (nbits, weights), inputs = product(128, 400), {"x": on_the_grid(2, 128, 32)}
    for least, size in [(1e-3, 2), (1e-6, 4)]:
        scales = np.abs(weights["s"]) + 1e-3
        scales[0] = least
        model = model_of([nbits], inputs, weights | {"s": scales})
        compiled, want = tk.compile(model, precision="half"), tk.evaluate(model, inputs)["y"]
        assert compiled.weight_bytes // scales.size == 16 + size
        assert np.abs(compiled.run(inputs)["y"] - want).max() < 5e-4 * np.abs(want).max()
