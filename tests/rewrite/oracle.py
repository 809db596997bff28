"""ONNX Runtime, with its own rewriting turned off, as the judge of ours."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime

from tensorkiln.importers import load_model
from tensorkiln.rewrite import rewrite, to_proto
from tensorkiln.rewrite.examples import ExampleBuilder


def run(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options).run(None, feeds)


def sample_inputs(model, size=3, seed=0):
    random = np.random.default_rng(seed)
    weights = {tensor.name for tensor in model.graph.initializer}
    feeds = {}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        shape = [dim.dim_value or size for dim in tensor.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        data = (
            2 * random.standard_normal(shape) if dtype.kind == "f" else random.integers(0, 2, shape)
        )
        if value.name not in weights:
            feeds[value.name] = np.asarray(data).astype(dtype)
    return feeds


def assert_close(results, expected):
    for got, want in zip(results, expected, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if want.dtype.kind != "f":
            np.testing.assert_array_equal(got, want)
            continue
        largest = np.abs(want[np.isfinite(want)]).max(initial=0)
        relative = 4e-3 if want.dtype == np.float16 else 1e-5
        np.testing.assert_allclose(got, want, rtol=0, atol=relative * float(largest) + 1e-6)


def rewritten(proto, feeds=None, **options):
    """Rewrite a model, and check that it is still valid and gives the same numbers."""
    model = load_model(proto)
    report = rewrite(model, **options)
    result = to_proto(model)
    onnx.checker.check_model(result, full_check=True)
    feeds = sample_inputs(proto) if feeds is None else feeds
    assert_close(run(result, feeds), run(proto, feeds))
    return result, report


def build(function, opset=24, dtype=np.float32):
    op = ExampleBuilder(opset, dtype)
    results = function(op)
    return to_proto(op.finish(*results) if isinstance(results, tuple) else op.finish(results))


def parse(graph, opset=21, domains=""):
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}{domains}]> {graph}'
    )


def operators(model):
    return Counter(node.op_type for node in model.graph.node)
