import copy

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import tensorkiln as tk
from harness import floats, model_of, node
from rewrite.oracle import build, parse
from tensorkiln.graph import infer, symbolic
from tensorkiln.importers import load_model

N, M = symbolic.named("n"), symbolic.named("m")


def result(proto):
    model = load_model(proto)
    return infer(model)[model.graph.outputs[0]]


@pytest.mark.parametrize(
    ("graph", "shape"),
    [
        (lambda op, x: op.Reshape(x, [0, 0, -1, 2]), (N, M, 3, 2)),
        (lambda op, x: op.Reshape(x, [-1, 6]), (symbolic.multiply(N, M), 6)),
        (lambda op, x: op.Concat(x, x, axis=1), (N, symbolic.multiply(M, 2), 6)),
        (lambda op, x: op.Slice(x, [0], [4], [1]), (N, symbolic.minimum(M, 4), 6)),
        (lambda op, x: op.Slice(x, [0], [4], [1]) + x, (N, M, 6)),
        (lambda op, x: op.Slice(x, [-9], [-99], [2], [-1]), (N, M, 1)),
        (lambda op, x: op.Range(0, op.Gather(op.Shape(x), 1), 1), (M,)),
        (lambda op, x: op.Expand(op.weight(6), op.Shape(x)), (N, M, 6)),
        (lambda op, x: op.Transpose(x) * op.weight(5), (6, M, 5)),
        (lambda op, x: op.Squeeze(x), None),
        (lambda op, x: op.Mystery(x, domain="my") + x, None),
    ],
)
def test_symbolic_shapes(graph, shape):
    assert result(build(lambda op: graph(op, op.input("n", "m", 6)))).shape == shape


def test_broadcasting_two_symbols_gives_neither():
    assert result(build(lambda op: op.input("n") + op.input("m"))).shape[0] not in (N, M)


def test_sizes_without_a_real_name_differ():
    model = parse("g (float[a, b, 1, 1] x) => (float[] y) { y = Relu(x) }")
    for index, size in enumerate(model.graph.input[0].type.tensor_type.shape.dim):
        setattr(size, *(("dim_param", "?") if index < 2 else ("dim_value", -1)))
    assert len(set(result(model).shape)) == 4


def test_declared_inner_shapes_are_not_believed():
    model = parse("g (float[n] x) => (float[7] y) <float[7] t> { t = Relu(x)  y = Abs(t) }")
    assert result(model).shape == (N,)


def with_named_sizes(model, inputs=slice(None)):
    """Each size gets a name that tells its value."""
    named = copy.deepcopy(model)
    for value in named.graph.input[inputs]:
        for size in value.type.tensor_type.shape.dim:
            size.dim_param = f"is{size.dim_value}" if size.HasField("dim_value") else "?"
    return named


def with_constant_inputs(model, arrays, kinds):
    bound = copy.deepcopy(model)
    for value, array in zip(model.graph.input, arrays, strict=False):
        if isinstance(array, np.ndarray | np.generic) and array.dtype.kind in kinds:
            bound.graph.input.remove(value)
            bound.graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
    return bound


@pytest.mark.slow
def test_nothing_false_is_inferred_about_the_official_cases():
    wrong, checked = [], 0
    for case in load_model_tests(kind="node"):
        inputs, outputs = case.data_sets[0]
        bound = with_constant_inputs(case.model, inputs, "i")
        choices = (slice(0), slice(1), slice(1, 2), slice(-2, None), slice(None))
        for proto in (with_named_sizes(bound, inputs) for inputs in choices):
            model = load_model(proto)
            facts = infer(model)
            for value, array in zip(model.graph.outputs, outputs, strict=True):
                shape = facts[value].shape
                if isinstance(array, np.ndarray) and shape is not None:
                    checked += 1
                    if len(shape) != array.ndim or any(
                        repr(size) not in ("?", str(real), f"is{real}")
                        for size, real in zip(shape, array.shape, strict=False)
                    ):
                        wrong.append((case.name, shape, array.shape))
    assert not wrong, "\n".join(map(str, wrong))
    assert checked > 3000


@pytest.mark.parametrize("name", ["?", "unk", "None", "-1", "Dynamic"])
def test_sizes_under_a_placeholder_name_are_unrelated(name):
    x = floats(2, 3)
    model = model_of([node("Transpose", "x")], {"x": x}, shapes={"x": [name, name]})
    loaded = load_model(model)
    assert len(set(infer(loaded)[loaded.graph.outputs[0]].shape)) == 2
    compiled = tk.compile(model, shapes={"x": ((1, 4), (1, 4))})
    np.testing.assert_array_equal(compiled(x), x.T)
