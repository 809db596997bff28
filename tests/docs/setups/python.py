import onnx

from harness import floats, ints, model_of, node

x = floats(5)
_nodes = [node("Cast", "sr", "rate", to=onnx.TensorProto.FLOAT), node("Div", "x rate")]
onnx.save(model_of(_nodes, {"x": x, "sr": ints(1)}, shapes={"x": ("seq",)}), "m.onnx")
