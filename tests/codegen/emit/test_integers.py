"""Integer arithmetic is defined for every pair of operands, under UBSan too."""

import numpy as np
import pytest

import tensorkiln as tk
from harness import model_of, node, run_testbench

BINARY = [
    *[(op, {}) for op in ("Add", "Sub", "Mul", "Div")],
    *[("Mod", {"fmod": flag}) for flag in (0, 1)],
    *[("BitShift", {"direction": side}) for side in ("LEFT", "RIGHT")],
]


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else 0


def exact_results(a, b, bits):
    """In the order of BINARY, before wrapping."""
    shift = b if 0 <= b < bits else bits
    remainders = (a % b, a - truncated(a, b) * b) if b else (0, 0)
    return a + b, a - b, a * b, truncated(a, b), *remainders, a << shift, a >> shift


@pytest.mark.parametrize("kind", ["int", "uint"])
def test_overflow_division_and_shifts(kind, tmp_path):
    nodes, inputs, want = [], {}, {}
    for bits in (8, 16, 32, 64):
        limits = np.iinfo(f"{kind}{bits}")
        edges = [limits.min, limits.min + 1, -3, -1, 0, 1, 2, bits - 1, bits, limits.max]
        pairs = [(a, b) for a in edges for b in edges if min(a, b) >= limits.min]
        inputs[f"a{bits}"], inputs[f"b{bits}"] = np.array(pairs, limits.dtype).T.copy()
        exact = np.array([exact_results(a, b, bits) for a, b in pairs], object) % (1 << bits)
        for number, (op, attributes) in enumerate(BINARY):
            nodes.append(node(op, f"a{bits} b{bits}", f"y{bits}x{number}", **attributes))
            want[f"y{bits}x{number}"] = exact[:, number].astype(f"uint{bits}").view(limits.dtype)
    compiled = tk.compile(model_of(nodes, inputs, outputs=" ".join(want), opset=28))
    run_testbench(compiled, inputs, want, tmp_path)


def test_floats_saturate_on_their_way_to_integers(tmp_path):
    values = [np.nan, np.inf, -np.inf, -0.9, 255.9, -129.0, 2.0**31, 2.0**63, -(2.0**63), 2.0**64]
    inputs = {name: np.array(values, name) for name in ("float32", "float64")}
    nodes, want = [], {}
    for to, dtype in {2: "u1", 3: "i1", 6: "i4", 7: "i8", 12: "u4", 13: "u8"}.items():
        limits = np.iinfo(dtype)
        whole = [0, *(int(min(max(x, limits.min), limits.max)) for x in values[1:])]
        for name in inputs:
            nodes.append(node("Cast", name, f"{name}to{to}", to=to))
            want[f"{name}to{to}"] = np.array(whole, dtype)
    compiled = tk.compile(model_of(nodes, inputs, outputs=" ".join(want)))
    run_testbench(compiled, inputs, want, tmp_path)
