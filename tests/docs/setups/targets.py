import wave

import onnx

from harness import floats, ints, model_of, node

nodes = [node("Reshape", "x flat", "row"), node("MatMul", "row w")]
constants = {"flat": ints(1, 490), "w": floats(490, 12)}
onnx.save(model_of(nodes, {"x": floats(1, 49, 10, 1)}, constants), "kws.onnx")

with wave.open("words.wav", "wb") as sound:
    sound.setparams((1, 2, 16000, 0, "NONE", ""))
    sound.writeframes(bytes(32000))
