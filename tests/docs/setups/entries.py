import numpy as np
import onnx

from docs.fragments import run_statements
from harness import floats, model_of, node

sound, token = floats(4, 8), floats(1, 8)
weights = {"w": floats(8, 8)}
encoder = model_of([node("MatMul", "sound w", "present.heard")], {"sound": sound}, weights)
onnx.save(encoder, "encoder.onnx")
nodes = [
    node("Concat", "past.said token", "present.said", axis=0),
    node("Concat", "past.heard present.said", "all", axis=0),
    node("ReduceSum", "all axes", "scores"),
]
inputs = {"token": token, "past.heard": sound, "past.said": token}
shapes = {"past.said": ("length", 8)}
decoder = model_of(nodes, inputs, {"axes": np.int64([0])}, "scores present.said", shapes=shapes)
onnx.save(decoder, "decoder.onnx")


def converses(fragment):
    run_statements(fragment, "out", "static float sound[32], token[8], scores[8];")
