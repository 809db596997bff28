"""Building, checking and tidying an `onnx_ir` graph, inferring shapes and folding constants."""

from tensorkiln.graph.boundary import boundary_quantization
from tensorkiln.graph.building import GraphBuilder, Names
from tensorkiln.graph.check import check_structure
from tensorkiln.graph.facts import Facts
from tensorkiln.graph.folding import fold
from tensorkiln.graph.inference import Inference, infer
from tensorkiln.graph.naming import describe
from tensorkiln.graph.normalize import constant_array, is_used, normalize

__all__ = [
    "Facts",
    "GraphBuilder",
    "Inference",
    "Names",
    "boundary_quantization",
    "check_structure",
    "constant_array",
    "describe",
    "fold",
    "infer",
    "is_used",
    "normalize",
]
