"""Many small nodes in one build, since the C compiler's start is most of a test's time."""

import numpy as np

import tensorkiln as tk
from harness import assert_same, check, model_of, node, onnx_runtime

EXTREMES = np.float32([0, -0.0, 1e-30, -1e-6, 1, -1, 20, -20, 100, -100, 1e30, -1e30])
SPECIALS = np.float32([np.inf, -np.inf, np.nan])


def side_by_side(rows):
    """Each row is an operator, its inputs and maybe attributes. Gives nodes and their outputs."""
    nodes = [
        node(op, inputs, f"{op}{number}", **dict(*attributes))
        for number, (op, inputs, *attributes) in enumerate(rows)
    ]
    return nodes, " ".join(each.output[0] for each in nodes)


def check_all(rows, inputs, constants=None, **options):
    nodes, outputs = side_by_side(rows)
    return check(nodes, inputs, constants, outputs, **options)


def check_varying(rows, feeds, shapes, dims, constants=None, opset=21, oracle=onnx_runtime):
    """One build serves all the `feeds`."""
    nodes, outputs = side_by_side(rows)
    model = model_of(nodes, feeds[0], constants, outputs, opset, shapes)
    compiled = tk.compile(model, dims=dims)
    for inputs in feeds:
        assert_same(compiled.run(inputs), oracle(model, inputs))
    return compiled


def run_all(rows, inputs, constants=None, opset=21, **options):
    nodes, outputs = side_by_side(rows)
    model = model_of(nodes, inputs, constants, outputs, opset)
    return list(tk.compile(model, **options).run(inputs).values())
