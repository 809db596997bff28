"""Tables of operator calls. Each table is one model and one build, which keeps tests quick."""

from dataclasses import dataclass

import numpy as np
import pytest
from onnx import helper

import tensorkiln as tk
from harness import assert_same, model_of, onnx_runtime


@dataclass
class Fixed:
    """An operand that is a constant of the model. A bare array is an input."""

    array: np.ndarray


def fixed(*values, dtype=np.int64):
    return Fixed(np.array(values, dtype))


class Call:
    """An operand may also be another call, which stands for its first output."""

    def __init__(self, op, *operands, outputs=1, **attributes):
        self.op, self.operands, self.outputs, self.attributes = op, operands, outputs, attributes


def _graph(calls):
    nodes, inputs, constants, names = [], {}, {}, {}

    def name_of(operand):
        if operand is None:
            return [""]
        if id(operand) not in names:
            if isinstance(operand, Call):
                given = [name_of(each)[0] for each in operand.operands]
                made = [f"{operand.op}{len(nodes)}_{k}" for k in range(operand.outputs)]
                nodes.append(helper.make_node(operand.op, given, made, **operand.attributes))
            elif isinstance(operand, Fixed):
                made = [f"c{len(constants)}"]
                constants[made[0]] = operand.array
            else:
                made = [f"x{len(inputs)}"]
                inputs[made[0]] = np.asarray(operand)
            names[id(operand)] = made
        return names[id(operand)]

    outputs = " ".join(name for call in calls for name in name_of(call))
    return nodes, inputs, constants, outputs


def inputs_of(calls):
    return _graph(calls)[1]


def compiled(calls, opset=21, **options):
    return tk.compile(model_of(*_graph(calls), opset), **options)


def check_calls(calls, opset=21, oracle=onnx_runtime, **options):
    return check_each(lambda _: calls, [0], opset, oracle, **options)


def check_each(table, values, opset=21, oracle=onnx_runtime, **options):
    """Build once, and check `table(value)` for each value. Sizes that differ get a range."""
    feeds = [inputs_of(table(value)) for value in values]
    shapes, dims = {}, {}
    for name in feeds[0]:
        shapes[name] = []
        for sizes in zip(*(feed[name].shape for feed in feeds), strict=True):
            label = sizes[0] if len(set(sizes)) == 1 else "n" + "_".join(map(str, sizes))
            shapes[name].append(label)
            if isinstance(label, str):
                dims[label] = (min(sizes), max(sizes))
    model = model_of(*_graph(table(values[0])), opset, shapes)
    build = tk.compile(model, dims=dims, **options)
    for feed in feeds:
        assert_same(build.run(feed), oracle(model, feed))
    return build


def check_statuses(table, good, bad, opset=21, **options):
    """One build gives the right answer for the `good` values, and stops at each `bad` one."""
    build = check_each(table, good, opset, tk.evaluate, **options)
    for value in bad:
        with pytest.raises(tk.InputError):
            build.run(inputs_of(table(value)))
