"""Files as Google's `ai-edge-quantizer` writes them."""

import numpy as np
import pytest

import tensorkiln as tk
from harness import floats
from lite_files import (
    RELU,
    SAME,
    Op,
    T,
    blank,
    file_of,
    i32,
    interpreter_of,
    invoke,
    weights,
)

quantizer = pytest.importorskip("ai_edge_quantizer.quantizer")
recipes = pytest.importorskip("ai_edge_quantizer.recipe")

INPUTS = {"image": floats(1, 8, 8, 3), "words": np.int32([3, 0, 9, 3])}


def network():
    image, words = (T(array, name=name) for name, array in INPUTS.items())
    a, b, rows = blank(1, 4, 4, 16), blank(1, 4, 4, 16), blank(4, 64)
    looked_up, mixed, y = blank(4, 64), blank(4, 64), blank(4, 8, name="y")
    window = {"padding": SAME, "strideH": 2, "strideW": 2, "fusedActivationFunction": RELU}
    depthwise = {"padding": SAME, "strideH": 1, "strideW": 1, "depthMultiplier": 1}
    filters = [weights(1, 3, 3, 16), weights(16, seed=1)]
    operators = [
        Op("CONV_2D", [image, weights(16, 3, 3, 3), weights(16)], [a], "Conv2D", window),
        Op("DEPTHWISE_CONV_2D", [a, *filters], [b], "DepthwiseConv2D", depthwise),
        Op("RESHAPE", [b, i32(4, 64)], [rows]),
        Op("EMBEDDING_LOOKUP", [words, weights(10, 64)], [looked_up]),
        Op("MUL", [rows, looked_up], [mixed], "Mul"),
        Op("FULLY_CONNECTED", [mixed, weights(8, 64), weights(8)], [y], "FullyConnected"),
    ]
    return file_of(([image, words], operators, [y]), signatures=["main"])


def quantized(name):
    # LiteRT misreads a convolution's weights of two bits.
    only = {"operation_name": "FULLY_CONNECTED"} if "wi2" in name else {}
    tool = quantizer.Quantizer(bytearray(network()), getattr(recipes, name)(**only))
    ranges = tool.calibrate({"main": [INPUTS]}) if tool.need_calibration else None
    return bytes(tool.quantize(ranges).quantized_model)


def as_inputs(interpreter):
    arrays = []
    for port, array in zip(interpreter.get_input_details(), INPUTS.values(), strict=True):
        scale, zero_point = port["quantization"]
        codes = np.rint(array / scale) + zero_point if scale else array
        limits = np.iinfo(port["dtype"]) if scale else np.finfo(np.float32)
        arrays.append(codes.clip(limits.min, limits.max).astype(port["dtype"]))
    return arrays


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("weight_only_wi8_afp32", 1e-5),
        ("weight_only_wi4_afp32", 1e-5),
        # LiteRT rounds the activations to 8 bits in each of these layers, and we do not.
        ("dynamic_wi8_afp32", 0.02),
        ("dynamic_wi4_afp32", 0.02),
        ("dynamic_wi4b32_afp32", 0.02),
        ("dynamic_wi2c_afp32", 0.02),
        ("static_wi8_ai8", 0.02),
        ("static_wi8_ai16", 2e-4),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_recipes(name, tolerance):
    content = quantized(name)
    assert len(content) < len(network())
    interpreter = interpreter_of(content, reference=False)
    arrays = as_inputs(interpreter)
    (want,), got = invoke(interpreter, arrays), tk.compile(content)(*arrays)
    assert got.dtype == want.dtype
    want = want.astype(float)
    np.testing.assert_allclose(got, want, 0, tolerance * np.abs(want).max())
