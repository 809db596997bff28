"""TensorFlow Lite files, translated into ONNX.

A quantized operator becomes DequantizeLinear, the operator, its activation and QuantizeLinear.
An operator without a translation stays a node of the domain `tflite`, so that whoever meets it
can name it, and a plugin can define it.
"""

from tensorkiln.importers.tflite import control, elementwise, layers, movement, recurrent
from tensorkiln.importers.tflite.file import is_tflite, signatures
from tensorkiln.importers.tflite.registry import TRANSLATIONS
from tensorkiln.importers.tflite.translation import InnerTensor, inner_tensors, translate

# Importing them registers their operators.
_FAMILIES = control, elementwise, layers, movement, recurrent

__all__ = ["TRANSLATIONS", "InnerTensor", "inner_tensors", "is_tflite", "signatures", "translate"]
