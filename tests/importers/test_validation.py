"""What a file may not hold, and the message that says so."""

import os

import numpy as np
import pytest
from onnx import TensorProto, helper

import tensorkiln as tk
from harness import check, floats, model_of, node
from tensorkiln import limits
from tensorkiln.codegen.emit import weights

X, W = floats(2, 3), floats(3, 3)


def dense():
    return model_of([node("MatMul", "x w")], {"x": X}, {"w": W})


def stored(graph, **fields):
    graph.initializer[0].CopyFrom(TensorProto(**{"name": "w", "data_type": 1} | fields))


def sparse(graph):
    values, places = helper.make_tensor("s", 1, [1], [1]), helper.make_tensor("", 7, [1], [0])
    graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [1 << 28]))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda g: stored(g, dims=[3, 3]), "does not fit its shape"),
        (lambda g: stored(g, dims=[3, 3], raw_data=bytes(35)), "does not fit its shape"),
        (lambda g: stored(g, dims=[1], float_data=[1], int32_data=[1]), "does not fit its shape"),
        (lambda g: stored(g, dims=[-3, -3], raw_data=bytes(36)), "negative size"),
        (lambda g: stored(g, dims=[0, 1 << 40, 1 << 40]), "multiply to"),
        (lambda g: stored(g, dims=[1] * 33, float_data=[1]), "33 axes"),
        (lambda g: stored(g, data_type=999), "element type 999"),
        (lambda g: g.initializer.append(g.initializer[0]), "two initializers"),
        (lambda g: g.input.append(g.input[0]), "two inputs"),
        (lambda g: g.node[0].attribute.add(name="odd"), "has no type"),
        (lambda g: g.node[0].attribute.add(name="a", type=1, ref_attr_name="b"), "outside of one"),
        (lambda g: g.node[0].input.__setitem__(0, "y"), "cycle"),
        (lambda g: g.node[0].input.__setitem__(0, "z"), "undefined"),
        (sparse, "sparse tensors would add"),
    ],
)
def test_refusals(spoil, message):
    model = dense()
    spoil(model.graph)
    with pytest.raises(tk.ModelError, match=message):
        tk.optimize(model)


def test_text_that_is_not_utf8_is_spelled_out():
    model = model_of([node("Neg", "x", "caf?")], {"x": X})
    content = model.SerializeToString().replace(b"caf?", b"caf\xe9")
    assert list(tk.evaluate(content, {"x": X})) == ["caf\\xe9"]


@pytest.mark.parametrize("location", ["../outside", "{folder}/outside"])
def test_external_data_stays_in_the_folder(tmp_path, location):
    (tmp_path / "outside").write_bytes(W.tobytes())
    (tmp_path / "model").mkdir()
    model = dense()
    stored(model.graph, dims=[3, 3], data_location=TensorProto.EXTERNAL)
    place = location.format(folder=tmp_path)
    model.graph.initializer[0].external_data.add(key="location", value=place)
    (tmp_path / "model" / "net.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(tk.ModelError, match="outside its own folder"):
        tk.compile(tmp_path / "model" / "net.onnx")


def test_a_pipe_and_a_file_too_large_are_not_read(tmp_path):
    os.mkfifo(tmp_path / "pipe.onnx")
    with pytest.raises(tk.ModelError, match="a pipe"):
        tk.compile(tmp_path / "pipe.onnx")
    with (tmp_path / "large.onnx").open("wb") as file:
        file.truncate(1 << 31)
    with pytest.raises(tk.ModelError, match="external data"):
        tk.optimize(tmp_path / "large.onnx")


def test_an_arena_past_the_limit():
    nodes = [node("MatMul", "x t", "h"), node("Transpose", "h", "g"), node("MatMul", "h g", "k")]
    shapes = {"x": (200_000, 2), "t": (2, 200_000)}
    model = model_of([*nodes, node("MatMul", "k x")], {"x": X, "t": X}, shapes=shapes)
    with pytest.raises(tk.ModelError, match="the arena would take"):
        tk.compile(model)


def test_what_folding_leaves_is_still_right(monkeypatch):
    monkeypatch.setattr(limits, "MADE_CONSTANTS", limits.Limit(0, "bytes"))
    nodes = [node("MatMul", "w w", "square"), node("Exp", "square", "e"), node("MatMul", "x e")]
    assert len(check(nodes, {"x": X}, {"w": W}).manifest.kernels) > 1


def test_weights_too_large_to_link_stay_in_a_file(monkeypatch):
    monkeypatch.setattr(weights, "LARGEST_LINKED", 16)
    compiled = check([node("MatMul", "x w")], {"x": X}, {"w": np.flip(W)}, name="large")
    assert compiled.manifest.weights == "file"
    with pytest.raises(tk.ModelError, match="--weights file"):
        tk.compile(dense(), name="large", weights="incbin")


def test_an_old_opset_serves_operators_that_have_not_changed():
    flags = {"x": X > 0}
    check([node("Not", "x")], flags, opset=1, oracle=tk.evaluate)
    with pytest.raises(tk.UnsupportedError, match="oldest supported"):
        tk.compile(model_of([node("Xor", "x x")], flags, opset=1))
