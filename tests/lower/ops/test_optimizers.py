import numpy as np

import tensorkiln as tk
from harness import check, floats, node

TRAINING = "ai.onnx.preview.training"


def test_steps_after_the_first():
    shared = {"domain": TRAINING, "norm_coefficient": 0.1}
    nodes = [
        node("Adagrad", "r t x g h", "x1 h1", decay_factor=0.5, **shared),
        node("Adam", "r t x g v h", "x2 v2 h2", norm_coefficient_post=0.2, **shared),
        node("Momentum", "r t x g v", "x3 v3", alpha=0.9, beta=0.5, mode="nesterov", **shared),
    ]
    inputs = {name: abs(floats(2, 9, seed=seed)) for seed, name in enumerate("xgvh")}
    inputs |= {"r": np.array(0.1, np.float32), "t": np.array(3)}
    check(nodes, inputs, outputs="x1 h1 x2 v2 h2 x3 v3", oracle=tk.evaluate)
