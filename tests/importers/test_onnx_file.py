"""Models as real exporters and model hubs leave them."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import tensorkiln as tk
from harness import floats, model_of, node

X, W = floats(2, 8), floats(8, 5)


def dense(weights=W, **options):
    return model_of([node("MatMul", "x w")], {"x": X}, {"w": weights}, **options)


def assert_dense(source, weights=W, **options):
    np.testing.assert_allclose(tk.compile(source, **options)(X), X @ weights, atol=1e-5)


def save_apart(model, path):
    onnx.save(model, path, save_as_external_data=True, location="net.data", size_threshold=0)


@pytest.mark.parametrize("size", [-1, None, "?"])
def test_sizes_without_a_name_are_independent(size):
    assert_dense(dense(shapes={"x": (size, size)}), shapes={"x": (2, 8)})


def test_an_input_without_a_shape():
    model = dense()
    model.graph.input[0].type.tensor_type.ClearField("shape")
    with pytest.raises(tk.ModelError, match="--shape x="):
        tk.compile(model)
    assert_dense(model, shapes={"x": (2, 8)})


def test_initializers_among_the_inputs():
    model = dense()
    model.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, W.shape))
    assert_dense(model)


def test_weights_in_constant_nodes_in_any_order():
    constant = node("Constant", "", "w", value=numpy_helper.from_array(W))
    assert_dense(model_of([node("MatMul", "x w"), constant], {"x": X}, outputs="y"))


def test_unused_domains_and_stale_annotations():
    model = model_of([node("MatMul", "x w", "h"), node("Identity", "h")], {"x": X}, {"w": W})
    model.opset_import.append(helper.make_opsetid("com.unheard.of", 3))
    model.graph.value_info.append(helper.make_tensor_value_info("h", TensorProto.INT8, [7]))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, 5]))
    assert_dense(model.SerializeToString())


def test_external_data_is_read_again_when_it_changes(tmp_path):
    save_apart(dense(), tmp_path / "net.onnx")
    assert_dense(tmp_path / "net.onnx")
    (tmp_path / "net.data").unlink()
    save_apart(dense(2 * W), tmp_path / "net.onnx")
    assert_dense(tmp_path / "net.onnx", 2 * W)
    with pytest.raises(tk.ModelError, match="model's path"):
        tk.compile((tmp_path / "net.onnx").read_bytes())


@pytest.mark.parametrize("command", ["verify --against reference", "verify --per-node", "bench"])
def test_a_model_hub_links_each_file_to_a_blob(tensorkiln, command):
    snapshot = Path("snapshots", "main")
    snapshot.mkdir(parents=True)
    Path("blobs").mkdir()
    save_apart(dense(3 * W), str(snapshot / "net.onnx"))
    for blob, file in enumerate(list(snapshot.iterdir())):
        file.rename(f"blobs/{blob}")
        file.symlink_to(f"../../blobs/{blob}")
    assert_dense(snapshot / "net.onnx", 3 * W)
    tensorkiln(command, snapshot / "net.onnx", "--seconds 0" * (command == "bench"))


def test_a_link_to_elsewhere_is_not_followed(tmp_path):
    (tmp_path / "model").mkdir()
    save_apart(dense(), tmp_path / "model" / "net.onnx")
    data = tmp_path / "model" / "net.data"
    data.symlink_to(data.rename(tmp_path / "elsewhere"))
    with pytest.raises(tk.ModelError, match="Put a copy in its place"):
        tk.compile(tmp_path / "model" / "net.onnx")


def test_local_functions_that_call_each_other():
    imports = [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]
    leaky, call = node("LeakyRelu", "a", "b"), node("Inner", "h", "c", domain="local")
    leaky.attribute.append(helper.make_attribute_ref("alpha", onnx.AttributeProto.FLOAT))
    call.attribute.append(helper.make_attribute_ref("alpha", onnx.AttributeProto.FLOAT))
    body = [node("Neg", "a", "h"), call]
    model = model_of([node("Outer", "x", domain="local", alpha=0.5)], {"x": X})
    model.functions.extend(
        [
            helper.make_function("local", "Inner", ["a"], ["b"], [leaky], imports, ["alpha"]),
            helper.make_function("local", "Outer", ["a"], ["c"], body, imports, ["alpha"]),
        ]
    )
    np.testing.assert_array_equal(tk.compile(model)(X), np.where(X > 0, -X / 2, -X))
