"""Checking and tidying an `onnx_ir` graph, inferring its shapes and folding its constants."""

from tensorkiln.graph.boundary import boundary_quantization
from tensorkiln.graph.check import check_structure
from tensorkiln.graph.facts import Facts
from tensorkiln.graph.folding import fold
from tensorkiln.graph.inference import Inference, infer
from tensorkiln.graph.naming import describe
from tensorkiln.graph.normalize import constant_array, is_used, normalize

__all__ = [
    "Facts",
    "Inference",
    "boundary_quantization",
    "check_structure",
    "constant_array",
    "describe",
    "fold",
    "infer",
    "is_used",
    "normalize",
]
