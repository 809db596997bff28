import numpy as np
import onnx

from docs.fragments import save_classifier, shell
from harness import floats
from reported import refused

onnx.save(refused(), "custom.onnx")
save_classifier("model.onnx")
np.savez("samples.npz", input=floats(16, 8))


def is_printed(text):
    assert text in shell("tensorkiln inspect custom.onnx", status=2)
