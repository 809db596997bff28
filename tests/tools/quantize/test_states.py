"""A model's own states are carried from sample to sample, and stay states."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import tensorkiln as tk
from harness import floats, model_of, node, onnx_runtime
from tensorkiln.importers import states
from tensorkiln.tools.quantize.layer_noise import layer_noise
from tools.quantize.networks import Qdq, sqnr, weights

FIRST = np.full((1, 4), -6, np.float32)
STEPS = np.abs(floats(40, 1, 4))


def accumulator():
    """The state starts far below 0, and climbs far above any input."""
    nodes = [
        node("Gemm", "x keep", "gain"),
        node("Gemm", "h keep gain", "h_next"),
        node("Gemm", "h w", "y", name="reader"),
    ]
    constants = {"keep": np.eye(4, dtype=np.float32) * 0.9, "w": weights(4, 3)}
    model = model_of(nodes, {"x": STEPS[0], "h": FIRST}, constants, outputs="y h_next")
    onnx.helper.set_model_props(model, states.as_metadata({"h": states.OwnState("h_next", FIRST)}))
    return onnx.shape_inference.infer_shapes(model)


def by_hand(model):
    """Each step's state and output, under ONNX Runtime."""
    seen, results = [FIRST], []
    for x in STEPS:
        outputs = onnx_runtime(model, {"x": x, "h": seen[-1]})
        seen.append(outputs["h_next"])
        results.append(outputs["y"])
    return np.stack(seen[:-1]), np.stack(results)


def test_a_state_is_calibrated_and_scored_as_it_runs():
    report, model = {}, accumulator()
    quantized = tk.quantize(model, STEPS, calibration="minmax", report=report.update)
    seen, want = by_hand(model)
    _, scale, zero = Qdq(quantized).operands("reader")
    ends = (np.array([-128, 127]) - zero) * scale
    np.testing.assert_allclose(ends, [seen.min(), seen.max()], atol=scale)
    (output,) = report["quality"]["outputs"]
    assert report["measured_with"] == "compiled C"
    assert output["sqnr_db"] == pytest.approx(sqnr(want, by_hand(quantized)[1]), abs=1)
    assert output["sqnr_db"] > 25


@pytest.mark.usefixtures("no_compiler")
def test_a_state_stays_a_float_state_beside_integer_ports():
    report, ports = {}, {"integer_inputs": True, "integer_outputs": True}
    quantized = tk.quantize(accumulator(), STEPS, analyze=True, report=report.update, **ports)
    loaded = ir.from_proto(quantized)
    assert (states.recorded(loaded)["h"].first == FIRST).all()
    types = {x.name: x.dtype.name for x in (*loaded.graph.inputs, *loaded.graph.outputs)}
    assert types == {"x": "INT8", "y": "INT8", "h": "FLOAT", "h_next": "FLOAT"}
    assert [port["name"] for port in report["integer_ports"]] == ["x", "y"]
    # Runs on a part of the samples skip none, or the states would differ from the float model's.
    assert min(layer["sensitivity_db"] for layer in report["layers"]) > 25
    assert min(row.sqnr_db for row in layer_noise(accumulator(), quantized, STEPS)) > 25
