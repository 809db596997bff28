"""Every primitive operation in C gives what `te.semantics` says, with nothing undefined."""

import itertools

import numpy as np
import pytest

import tensorkiln as tk
from harness import run_testbench
from tensorkiln import te
from tensorkiln.te.scalar import binary, unary
from tensorkiln.te.semantics import perform

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
FLOATS = ["float32", "float64"]
COMMON = ["add", "sub", "mul", "div", "rem", "min", "max", "lt", "le", "eq"]


def corners(name):
    if name in FLOATS:
        sizes = [0, 0.5, 1, 1.5, 2.5, 127.9, 256, 2**23 + 1, 2**31, 2**32, 2**63, 2**64, np.inf]
        return np.array([*sizes, *(-float(size) for size in sizes), np.nan], name)
    limits = np.iinfo(name)
    numbers = [0, 1, -1, 2, 7, -7, limits.bits - 1, limits.bits, 100, limits.min, limits.max]
    return np.array([number for number in numbers if number >= limits.min], name)


@pytest.mark.parametrize("target", ["native", "portable"])
@pytest.mark.parametrize("name", INTEGERS + FLOATS)
def test_at_the_corners(name, target, tmp_path):
    arrays = [np.array(x) for x in zip(*itertools.product(corners(name), repeat=2), strict=True)]
    a, b = (te.placeholder(arrays[0].shape, name, label) for label in "ab")
    pairs = COMMON + ["and", "or", "xor", "shl", "shr"] * (name in INTEGERS)
    singles = ["not"] if name in INTEGERS else ["neg", "abs", "floor", "ceil", "rint", "sqrt"]
    formulas = {op: lambda i, op=op: binary(op, a[i], b[i]) for op in pairs}
    formulas |= {op: lambda i, op=op: unary(op, a[i]) for op in singles}
    formulas |= {to: lambda i, to=to: te.cast(a[i], to) for to in [*INTEGERS, *FLOATS, "bool"]}
    outputs = {op: te.compute(a.shape, formula) for op, formula in formulas.items()}
    want = {
        op: perform(op if op in pairs + singles else "cast", arrays[: 1 + (op in pairs)], y.dtype)
        for op, y in outputs.items()
    }
    model = tk.build([a, b], outputs, target=target)
    run_testbench(model, dict(zip("ab", arrays, strict=True)), want, tmp_path)
