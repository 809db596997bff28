"""Small models, and the encodings that aimet-onnx writes for them.

`PYTHONPATH=tests python tests/tools/quantize/aimet_files.py` records the files again, with what
AIMET's own simulation computes. It needs `pip install aimet-onnx`.
"""

import json
import tempfile
from importlib import metadata
from pathlib import Path

import onnx

from harness import floats, model_of, node

RECORD = Path(__file__).with_suffix(".json")
VERSIONS = ("0.6.1", "1.0.0", "2.0.0")
_TRANSPOSED = [node("Transpose", "w", "t", perm=[1, 0]), node("MatMul", "x t")]

# The nodes, and the shapes of x and w. Square weights fit scales along the wrong axis too.
LAYERS = {
    "MatMul": ([node("MatMul", "x w")], (2, 4), (4, 4)),
    "stacked MatMul": ([node("MatMul", "x w")], (4, 1, 4), (4, 4, 4)),
    "transposed MatMul": (_TRANSPOSED, (2, 4), (4, 4)),
    "Gemm": ([node("Gemm", "x w")], (2, 4), (4, 4)),
    "transposed Gemm": ([node("Gemm", "x w", transB=1)], (2, 4), (4, 4)),
    "Conv": ([node("Conv", "x w")], (1, 4, 5), (4, 4, 4)),
    "ConvTranspose": ([node("ConvTranspose", "x w")], (1, 4, 1), (4, 4, 2)),
}
# The layer, and its weights' bits, block size and shift of the zero point.
CASES = {
    **{f"{layer} by channel": (layer, 4, 0, 0) for layer in LAYERS},
    **{f"{layer} by block": (layer, 4, 2, 0) for layer in LAYERS},
    **{f"{bits} shifted bits": ("MatMul", bits, 0, 0.5) for bits in (2, 4, 8)},
    "shifted blocks": ("MatMul", 2, 2, 0.5),
}


def model_and_input(case):
    nodes, x, w = LAYERS[CASES[case][0]]
    model = model_of(nodes, {"x": floats(*x)}, {"w": floats(*w, seed=1)})
    for number, each in enumerate(model.graph.node):
        each.name = f"node{number}"
    return onnx.shape_inference.infer_shapes(model), {"x": floats(*x)}


def simulation(case):
    from aimet_onnx import QuantizationSimModel

    _, bits, block, shift = CASES[case]
    model, inputs = model_and_input(case)
    sim = QuantizationSimModel(model, config_file="htp_v81", dummy_input=inputs)
    weights = sim.qc_quantize_op_dict["w"]
    weights.set_bitwidth(bits)
    weights.enable_per_channel_quantization()
    if block:
        weights._enable_blockwise_quantization(block)
    weights.set_zero_point_shift(shift)
    sim.compute_encodings([inputs])
    return sim, inputs


def _recorded(case):
    sim, inputs = simulation(case)
    files = {}
    with tempfile.TemporaryDirectory() as folder:
        for version in VERSIONS[bool(CASES[case][2]) :]:
            sim.export(folder, "m", export_model=False, encoding_version=version)
            files[version] = json.loads(Path(folder, "m.encodings").read_text())
    return {"y": sim.session.run(None, inputs)[0].tolist(), "files": files}


if __name__ == "__main__":
    entries = {"aimet-onnx": metadata.version("aimet-onnx")} | {x: _recorded(x) for x in CASES}
    lines = (f"{json.dumps(key)}: {json.dumps(entry)}" for key, entry in entries.items())
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
