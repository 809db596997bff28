"""Models for the tests of packages, and what ONNX Runtime says of them."""

import numpy as np
import onnx

from harness import floats, ints, model_of, node, onnx_runtime
from tensorkiln.importers.states import OwnState, as_metadata

# The sine comes from the C library. The names are keywords of Python and of Rust.
INPUTS = {"lambda": floats(3, 40), "type": ints(2, 0, 23)}
NETWORK = model_of(
    [node("MatMul", "lambda w", "h"), node("Sin", "h", "s"), node("Gather", "s type", axis=1)],
    INPUTS,
    {"w": floats(40, 24)},
    shapes={"lambda": ["rows", 40]},
)
SIZES = "--dim rows=1..64"
WANT = onnx_runtime(NETWORK, INPUTS)["y"]

# Two entries. `total` is in the struct and starts at 5 and 7, and `past` has a buffer of its own.
_ADD = model_of(
    [node("Add", "total x", "next"), node("Neg", "next")],
    {"total": floats(2), "x": floats(2)},
    outputs="y next",
)
onnx.helper.set_model_props(_ADD, as_metadata({"total": OwnState("next", np.float32([5, 7]))}))
_APPEND = model_of(
    [node("Concat", "past x", "present", axis=0), node("Neg", "present")],
    {"past": floats(2), "x": floats(1)},
    outputs="y present",
    shapes={"past": "n"},
)
ENTRIES = {"add": _ADD, "append": _APPEND}
STATES = "--dim n=0..3 --state present=past"

# Each output is the sum of a step and its two neighbours, so it looks one step ahead.
SMOOTHING = model_of(
    [node("Conv", "x w", pads=[1, 1])],
    {"x": floats(1, 1, 4)},
    {"w": np.ones((1, 1, 3), np.float32)},
    shapes={"x": [1, 1, "t"]},
)

QUANTIZED = model_of(
    [node("DequantizeLinear", "x scale zero")],
    {"x": np.int8([1, 2])},
    {"scale": np.float32(0.5), "zero": np.int8(-3)},
)


def listed(array):
    return ", ".join(map(str, array.ravel().tolist()))
