"""Models of one node, run by the evaluator and by ONNX Runtime with its optimisations off."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper

from tensorkiln.graph.reference import evaluate

onnxruntime = pytest.importorskip("onnxruntime")


class Draw:
    """Seeded random tensors and choices."""

    def __init__(self, seed):
        self.generator = np.random.default_rng(seed)

    def floats(self, *shape):
        return np.asarray(self.generator.standard_normal(shape), np.float32)

    def positive(self, *shape):
        return np.asarray(self.generator.uniform(0.1, 1, shape), np.float32)

    def integers(self, low, high, *shape, dtype=np.int64):
        return np.asarray(self.generator.integers(low, high, shape, endpoint=True), dtype)

    def int(self, low, high):
        return self.integers(low, high).item()

    def ints(self, low, high, count):
        return self.integers(low, high, count).tolist()

    def pick(self, *choices):
        return choices[self.int(0, len(choices) - 1)]

    def maybe(self, value):
        return self.pick(value, None)


def node_model(op_type, opset, inputs, /, outputs=1, domain="", **attributes):
    """The model and its feeds. An input or an attribute that is None is left out."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    feeds = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    # ONNX Runtime cannot be fed the types that NumPy lacks.
    fixed = [name for name, x in feeds.items() if x.dtype.type.__module__ == "ml_dtypes"]
    constants = [onnx.numpy_helper.from_array(feeds.pop(name), name) for name in fixed]
    results = [f"y{i}" for i in range(outputs)] if isinstance(outputs, int) else outputs
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, "subject", domain=domain, **attributes)],
        "graph",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results if name],
        constants,
    )
    imports = [helper.make_opsetid(*pair) for pair in ({"": 21} | {domain: opset}).items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), feeds


def run_node(*arguments, **attributes):
    model, feeds = node_model(*arguments, **attributes)
    return list(evaluate(ir.from_proto(model), feeds).values())


def runtime_session(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options)


def assert_same(got, want, steps=0, note=""):
    """Floats to the rule of `verify`; integers exactly, or to `steps` of a quantized grid."""
    if isinstance(want, list):
        for got_item, want_item in zip(got, want, strict=True):
            assert_same(got_item, want_item, steps, note)
        return
    assert (got.dtype, got.shape) == (want.dtype, want.shape), note
    if want.dtype.kind == "f":
        peak = np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(got, want, 0, 1e-4 * peak + 1e-6, err_msg=note)
    elif steps:
        np.testing.assert_allclose(got.astype(int), want.astype(int), 0, steps, err_msg=note)
    else:
        np.testing.assert_array_equal(got, want, err_msg=note)


def assert_agrees(model, feeds, steps=0):
    want = runtime_session(model).run(None, feeds)
    got = list(evaluate(ir.from_proto(model), feeds).values())
    assert_same(got, want, steps, onnx.printer.to_text(model)[:2000])
