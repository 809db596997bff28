"""Which operators run in integers, which fuse, and which share ranges, by their ONNX names."""

from __future__ import annotations

from tensorkiln.graph import families


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# With constant weights, these always run in integers. Their bias is int32.
PRODUCTS = _names("Conv ConvTranspose Gemm MatMul")

# These compute new values, so their result has a range of its own.
ARITHMETIC = _names("Add Sub Mul AveragePool GlobalAveragePool ReduceMean")

# These fuse into the product or arithmetic before them, if nothing else reads its result: no
# quantizer comes between. The same goes for the Add of a bias after a MatMul.
CLAMPS = _names("Relu Clip")

# These become tables from code to code, so they have a quantizer on each side.
FUNCTIONS = _names(
    "Abs Celu Elu Erf Exp Gelu HardSigmoid HardSwish LeakyRelu LogSoftmax Mish Neg Selu Sigmoid "
    "Softmax Softplus Softsign Swish Tanh"
)

# These only move or select the elements of their first input, and pass on its encoding. Pad
# counts if it adds zeros or copies, and Resize if it takes the nearest element.
MOVEMENTS = families.MOVEMENTS | _names("GlobalMaxPool ReduceMax ReduceMin Resize")

# The inputs and the result of a Concat share one range, unless that makes one this much wider.
MOST_WIDENING = 4.0
