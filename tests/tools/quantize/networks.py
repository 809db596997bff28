"""Small float models, and ways to look at their quantized forms."""

import numpy as np
import onnx
from onnx import numpy_helper

from harness import floats, model_of, node, onnx_runtime

IMAGES = floats(24, 3, 8, 8)


def batched(nodes, x, constants, **options):
    return model_of(nodes, {"x": x}, constants, shapes={"x": ("n", *x.shape[1:])}, **options)


def weights(*shape, seed=0):
    return floats(*shape, seed=seed) / np.float32(np.sqrt(np.prod(shape[1:])))


def convnet(opset=17):
    """A batch norm, a depthwise layer, a residual, pools and a classifier."""
    nodes = [
        node("Conv", "x w1", "c1", pads=[1] * 4, name="stem"),
        node("BatchNormalization", "c1 gamma beta mean variance", "n1"),
        node("Relu", "n1", "r1"),
        node("MaxPool", "r1", "p1", kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", "p1 w2 b2", "c2", pads=[1] * 4, group=8, name="depthwise"),
        node("Relu", "c2", "r2"),
        node("Conv", "r2 w3", "c3", name="pointwise"),
        node("Add", "c3 p1", "sum", name="residual"),
        node("Relu", "sum", "r3"),
        node("GlobalAveragePool", "r3", "pooled", name="pool"),
        node("Flatten", "pooled", "flat"),
        node("Gemm", "flat w4 b4", "logits", transB=1, name="classifier"),
        node("Softmax", "logits", "y"),
    ]
    constants = {
        "w1": weights(8, 3, 3, 3),
        "gamma": np.abs(floats(8)) + 0.5,
        "beta": floats(8, seed=1) / 4,
        "mean": floats(8, seed=2) / 4,
        "variance": np.abs(floats(8, seed=3)) + 0.5,
        "w2": weights(8, 1, 3, 3),
        "b2": floats(8, seed=4) / 4,
        "w3": weights(8, 8, 1, 1),
        "w4": weights(5, 8),
        "b4": floats(5),
    }
    return batched(nodes, IMAGES, constants, opset=opset)


def dense(*matrices):
    """Gemm nodes named layer0, layer1 and so on, with a Relu between each two."""
    nodes, constants, source = [], {}, "x"
    for n, matrix in enumerate(matrices):
        constants |= {f"w{n}": matrix, f"b{n}": floats(len(matrix), seed=n) / 8}
        result = "y" if n == len(matrices) - 1 else f"h{n}"
        nodes += [node("Gemm", f"{source} w{n} b{n}", result, transB=1, name=f"layer{n}")]
        nodes += [node("Relu", result, source := f"r{n}")] * (result != "y")
    return batched(nodes, floats(1, matrices[0].shape[1]), constants)


def sqnr(want, got):
    return 10 * np.log10(np.square(want, dtype=float).sum() / np.square(got - want).sum())


def fidelity(model, quantized, x):
    """The SQNR of a valid model, under ONNX Runtime."""
    onnx.checker.check_model(quantized, full_check=True)
    return sqnr(*(onnx_runtime(each, {"x": x})["y"] for each in (model, quantized)))


class Qdq:
    def __init__(self, model):
        self.nodes = list(model.graph.node)
        self.constants = {x.name: numpy_helper.to_array(x) for x in model.graph.initializer}
        self.producers = {name: each for each in self.nodes for name in each.output}

    def __getitem__(self, name):
        """The one node of that name or operator."""
        (found,) = (each for each in self.nodes if name in (each.name, each.op_type))
        return found

    def source(self, name, position=0):
        """The operator that makes a node's input."""
        producer = self.producers.get(self[name].input[position])
        return producer and producer.op_type

    def operands(self, name, position=0):
        """The codes, if they are constant, the scale and the zero point behind a node's input."""
        assert self.source(name, position) == "DequantizeLinear"
        return [self.constants.get(x) for x in self.producers[self[name].input[position]].input]

    def readers(self, name):
        return [each.op_type for each in self.nodes if self[name].output[0] in each.input]
