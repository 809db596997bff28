import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import tensorkiln as tk
from harness import floats, ints, model_of, node
from tensorkiln.graph import reference

X = floats(2, 3, 4)


@pytest.fixture(autouse=True)
def without_the_evaluator(monkeypatch):
    assert tk.backend, "imported before the evaluator is taken away"
    monkeypatch.delattr(reference, "evaluate")
    monkeypatch.delattr(reference, "evaluate_node")


def prepare(nodes, inputs, constants=None, shapes=None, **options):
    return tk.backend.prepare(model_of(nodes, inputs, constants, shapes=shapes), **options)


def test_inputs_by_position_or_name_and_outputs_too():
    prepared = prepare([node("Sub", "a b")], {"a": X, "b": X})
    assert isinstance(prepared, onnx.backend.base.BackendRep)
    assert_array_equal(prepared.run([X, 2 * X])[0], -X)
    assert_array_equal(prepared.run({"b": X, "a": 2 * X})["y"], X)
    assert prepared.constants == []


def test_axes_are_bound_again_when_they_change():
    nodes = [node("Neg", "given", "axes"), node("ReduceMax", "x axes")]
    prepared = prepare(nodes, {"x": X, "given": ints(1)})
    for axis in (1, 2, 1):
        assert_array_equal(prepared.run([X, ints(axis)])[0], X.max(-axis, keepdims=True))
    assert prepared.constants == ["given"]


def test_an_unbounded_size_is_bound_but_not_the_data():
    prepared = prepare([node("Tile", "x repeats")], {"x": ints(1, 2), "repeats": ints(1)})
    for count in (3, 2000):
        assert prepared.run([ints(count, 2), ints(count)])[0].tolist() == [count, 2] * count
    assert prepared.constants == ["repeats"]


def test_a_bounded_size_stays_an_input():
    prepared = prepare([node("Reshape", "x shape")], {"x": X, "shape": ints(1, 1)})
    assert_array_equal(prepared.run([X, ints(6, -1)])[0], X.reshape(6, 4))
    assert prepared.constants == []


def test_inputs_that_are_both_data_and_sizes_stay_inputs():
    start, limit, step = np.float32([0, 1, 0.25])
    prepared = prepare(
        [node("Range", "start limit step")], {"start": start, "limit": limit, "step": step}
    )
    for limit in np.float32([1, 500]):
        assert_array_equal(prepared.run([start, limit, step])[0], np.arange(0, limit, 0.25))
    assert prepared.constants == []


def test_a_given_bound_is_kept():
    prepared = prepare([node("ConstantOfShape", "shape")], {"shape": ints(1)}, max_size=5)
    assert prepared.run([ints(5)])[0].shape == (5,)
    with pytest.raises(tk.InputError, match="at most 5"):
        prepared.run([ints(6)])


def test_undeclared_sizes_follow_the_inputs():
    prepared = prepare([node("Neg", "x")], {"x": X}, shapes={"x": ["batch", None, 4]})
    for x in (X, floats(5, 1, 4)):
        assert_array_equal(prepared.run(x)[0], -x)


def test_one_node_and_one_model():
    assert_array_equal(
        tk.backend.run_node(node("Clip", "x _ top"), [X, np.float32(0)])[0], X.clip(max=0)
    )
    assert_array_equal(tk.backend.run_model(model_of([node("Abs", "x")], {"x": X}), [X])[0], abs(X))


def test_misuse_is_explained():
    prepared = prepare([node("Neg", "x")], {"x": X})
    for inputs in ([X, X], {"z": X}):
        with pytest.raises(tk.InputError, match=r"takes the inputs \['x'\]"):
            prepared.run(inputs)
    with pytest.raises(tk.InputError, match="must be float32"):
        prepared.run([X.astype(np.int32)])
    with pytest.raises(tk.Error, match="has rank 3"):
        prepared.run([X[0]])
    with pytest.raises(tk.UnsupportedError, match="only device is CPU"):
        prepare([node("Neg", "x")], {"x": X}, device="CUDA")


def test_strings_and_sequences_of_any_length():
    words = np.array(["a" * 700, "b"], object)
    prepared = prepare([node("StringConcat", "x x")], {"x": words})
    assert prepared.run([words])[0].tolist() == ["a" * 1400, "bb"]
    nodes = [node("SplitToSequence", "x", "rows"), node("SequenceLength", "rows")]
    graph = model_of(nodes, {"x": X})
    assert tk.backend.run_model(graph, [X])[0] == 2
    del graph.graph.node[0]
    kind = onnx.TensorProto.FLOAT
    graph.graph.input[0].CopyFrom(onnx.helper.make_tensor_sequence_value_info("rows", kind, [None]))
    assert tk.backend.run_model(graph, [[floats(1 + k % 3) for k in range(100)]])[0] == 100
