import onnx
from onnx import helper

import tensorkiln as tk
from docs.fragments import assert_declared, run_statements
from harness import floats, model_of, node

_nodes = [
    node("Concat", "past token", "present", axis=0),
    node("ReduceSum", "present", "logits"),
]
_inputs = {"token": floats(1, 4), "past": floats(1, 4)}
_shapes = {"past": ("length", 4)}
onnx.save(model_of(_nodes, _inputs, outputs="logits present", shapes=_shapes), "decoder.onnx")
tokens = floats(3, 1, 4)


def streams(fragment):
    decodes(fragment, {"present*": "past*"})


def decodes(fragment, states=None):
    options = {"states": states or {"present": "past"}, "dims": {"length": (0, 512)}}
    tk.compile("decoder.onnx", name="net", **options).save("decoder")
    given = "static float token[4], logits[1];"
    run_statements(f"{fragment}status |= dims.length != 1;", "decoder", given)


def declared(fragment):
    """`x` is a sequence whose tensors differ in rank and size."""
    nodes = [node("SequenceConstruct", "a b", "x")]
    model = model_of(nodes, {"a": floats(2), "b": floats(2, 3)})
    kind = helper.make_tensor_sequence_value_info("x", onnx.TensorProto.FLOAT, None)
    model.graph.output[0].CopyFrom(kind)
    tk.compile(model, name="net").save("sequence")
    assert_declared(fragment, "sequence/net.h")
