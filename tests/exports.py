"""Comparing an exported module with PyTorch itself, in ONNX Runtime and as C."""

import numpy as np
import onnx
import onnxruntime
import torch
from torch.utils import _pytree as pytree

import tensorkiln as tk
from tensorkiln.importers.pytorch.tensors import to_array


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def as_module(subject):
    return subject.eval() if isinstance(subject, torch.nn.Module) else Function(subject)


def arrays(nested):
    leaves = [x for x in pytree.tree_leaves(nested) if x is not None]
    return [to_array(x) if torch.is_tensor(x) else np.asarray(x) for x in leaves]


def inputs_of(nested):
    return [x.copy() for x in arrays([x for x in pytree.tree_leaves(nested) if torch.is_tensor(x)])]


def eager(module, args, kwargs=None):
    args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs or {}))
    with torch.no_grad():
        return arrays(module(*args, **kwargs))


def in_onnxruntime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {x.name: y for x, y in zip(model.graph.input, inputs, strict=True)})


def in_c(compiled, inputs):
    results = compiled(*inputs)
    return list(results) if isinstance(results, tuple) else [results]


def assert_same(got, want):
    """The rule of `tensorkiln verify`, and the same types and shapes."""
    assert [(x.dtype, x.shape) for x in got] == [(x.dtype, x.shape) for x in want]
    for ours, theirs in zip(got, want, strict=True):
        if theirs.dtype.kind == "f":
            largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * float(largest) + 1e-6)
        else:
            np.testing.assert_array_equal(ours, theirs)


def check(subject, *args, kwargs=None, others=(), as_c=False, **options):
    """Export with `args`, and compare on those and on each tuple of `others`."""
    module = as_module(subject)
    model = tk.export(module, args, kwargs, **options)
    onnx.checker.check_model(model, full_check=True)
    compiled = tk.compile(model, max_size=256) if as_c else None
    for each in (args, *others):
        inputs, want = inputs_of((each, kwargs)), eager(module, each, kwargs)
        assert_same(in_onnxruntime(model, inputs), want)
        if compiled:
            assert_same(in_c(compiled, inputs), want)
    return model


def operators(model):
    return [node.op_type for node in model.graph.node]
