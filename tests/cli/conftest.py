import numpy as np
import onnx
import pytest

from harness import floats, model_of, node


@pytest.fixture
def net(tmp_path):
    """net.onnx, a dense layer with a named batch, and in.npz with three rows for it."""
    nodes = [node("MatMul", "x w", "h"), node("Tanh", "h", "y")]
    model = model_of(nodes, {"x": floats(3, 8)}, {"w": floats(8, 5)}, shapes={"x": ("batch", 8)})
    onnx.save(model, tmp_path / "net.onnx")
    np.savez(tmp_path / "in.npz", x=floats(3, 8))
    return np.tanh(floats(3, 8) @ floats(8, 5))
