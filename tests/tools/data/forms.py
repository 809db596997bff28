"""Reading data for inputs that no model stands behind."""

import numpy as np
import onnx_ir as ir

from tensorkiln.tools.data.conversion import Conversion
from tensorkiln.tools.data.labels import read_labels
from tensorkiln.tools.data.samples import Samples


def samples(data, shapes, dtype=ir.DataType.FLOAT, labels=None, **stated):
    inputs = [ir.val(name, dtype, ir.Shape(shape)) for name, shape in shapes.items()]
    return Samples(data, inputs, print, Conversion(**stated), labels=labels)


def read(data, shape, dtype=ir.DataType.FLOAT, **stated):
    """The calls of a model with one input, joined along their first axis."""
    return np.concatenate([call["x"] for call in samples(data, {"x": shape}, dtype, **stated)])


def labels_of(data, shape, name, classes=(), **stated):
    within = samples(data, {"x": shape}, labels=name, **stated).labels
    return read_labels(name, within, classes, print).tolist()
