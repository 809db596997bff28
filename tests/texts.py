"""Models written in ONNX's text format, which shows subgraphs best."""

import numpy as np
import onnx

import tensorkiln as tk
from harness import assert_same, onnx_runtime

YES, NO = np.array(True), np.array(False)


def count(number):
    return np.array(number, np.int64)


def parsed(text, opset=21):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "made.up": 1]>'
    return onnx.parser.parse_model(f"{header} test {text}")


def spread(values):
    """Arrays alone, under names that tell the kind and the length of each container."""
    flat = {}
    for name, value in values.items():
        if isinstance(value, list):
            flat[f"{name}.count"] = count(len(value))
            flat |= {f"{name}[{number}]": item for number, item in enumerate(value)}
        else:
            flat |= {f"{name}.absent": YES} if value is None else {name: value}
    return flat


def agree(text, *calls, opset=21, oracle=onnx_runtime, **options):
    """One build answers each call, a tuple of inputs, as the oracle does."""
    model = parsed(text, opset)
    compiled = tk.compile(model, **options)
    names = [value.name for value in model.graph.input]
    for call in calls:
        inputs = dict(zip(names, call, strict=True))
        assert_same(spread(compiled.run(inputs)), spread(oracle(model, inputs)))
    return compiled
