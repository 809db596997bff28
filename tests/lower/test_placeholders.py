"""States whose next value is an empty tensor in one branch."""

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from harness import floats

# The first call stores its input. Later calls add that to theirs, and give the empty tensor.
MERGED = """
<ir_version: 10, opset_import: ["" : 21]>
merged (float[batch, 2] x, bool[1] cached, float[{rows}, 2] past)
    => (float[?, 2] y, float[?, 2] present) {{
    y, present = If (cached) <
        then_branch = later () => (float[?, 2] a, float[0, 2] nothing) {{
            a = Add (x, past)
            nothing = Constant <value = float[0, 2] {{}}> ()
        }},
        else_branch = first () => (float[?, 2] b, float[?, 2] stored) {{
            b = Neg (x)
            stored = Abs (x)
        }}
    >
}}
"""
STATES = {"present": "past"}


def test_an_empty_batch_keeps_the_state():
    model = onnx.parser.parse_model(MERGED.format(rows="batch"))
    compiled, x = tk.compile(model, states=STATES, dims={"batch": 3}), floats(3, 2)
    compiled(x, np.array([False]))
    for _ in range(2):
        np.testing.assert_array_equal(compiled(2 * x, np.array([True])), 2 * x + abs(x))
    inputs = {"x": x, "cached": np.array([True]), "past": x}
    assert tk.verify(model, inputs, states=STATES, dims={"batch": 3})


@pytest.mark.slow
def test_a_size_of_the_states_own_can_still_go_back_to_zero():
    model = onnx.parser.parse_model(MERGED.format(rows="length"))
    compiled = tk.compile(model, states=STATES, dims={"batch": 3, "length": (0, 3)})
    for cached, rows in ((False, 3), (True, 0)):
        compiled(floats(3, 2), np.array([cached]))
        assert compiled.state["past"].shape == (rows, 2)
