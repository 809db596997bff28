"""Checking and tidying an `onnx_ir` graph."""

from tensorkiln.graph.check import check_structure, describe
from tensorkiln.graph.normalize import constant_array, normalize

__all__ = ["check_structure", "constant_array", "describe", "normalize"]
