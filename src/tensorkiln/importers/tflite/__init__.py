"""TensorFlow Lite files, translated into ONNX.

A quantized operator becomes the fixed-point arithmetic of TensorFlow Lite Micro's kernel. Where
there is none, it becomes DequantizeLinear, the operator, its activation and QuantizeLinear.
An operator without a translation stays a node of the domain `tflite`, so that whoever meets it
can name it, and a plugin can define it.
"""

from tensorkiln.importers.tflite import (
    control,
    elementwise,
    fourier,
    kernels,
    layers,
    movement,
    recurrent,
    signal,
)
from tensorkiln.importers.tflite.file import is_tflite, signatures
from tensorkiln.importers.tflite.registry import KERNELS, TRANSLATIONS
from tensorkiln.importers.tflite.translation import InnerTensor, inner_tensors, translate

# Importing them registers their operators.
_FAMILIES = control, elementwise, fourier, kernels, layers, movement, recurrent, signal

__all__ = [
    "KERNELS",
    "TRANSLATIONS",
    "InnerTensor",
    "inner_tensors",
    "is_tflite",
    "signatures",
    "translate",
]
