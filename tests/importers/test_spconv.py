import numpy as np
import onnx
import pytest

import tensorkiln as tk
from harness import assert_same, floats, model_of, node, schedules_of
from voxels import convolved, masked, sites, sparse, weights

GRID, HALVED = (2, 5, 8, 10), (2, 3, 4, 5)
DOWN = {"stride": [2, 2, 2], "padding": [1, 1, 1]}
CONSTANTS = {name: weights(4, (3, 3, 3), 4, seed) / 3 for seed, name in enumerate("abc")}


def convolution(inputs, output, **attributes):
    described = {"ndim": 3, "kernel_size": [3, 3, 3], "output_bound": 200000, "rulebook": "subm1"}
    return node(
        "SparseConvolution", inputs, output, input_spatial_shape=GRID[1:], **described, **attributes
    )


def nvidias(dtype=np.float32, declared=1):
    scatter = {"input_spatial_shape": HALVED[1:], "output_shape": [2, 4, 3, 4, 5], "format": "zyx"}
    nodes = [
        convolution("0 a bias", "1", subm=1, activation="ReLU", precision="fp16"),
        convolution("1 b", "2", subm=1, activation="None"),
        node("Add", "2 0", "3", precision="fp16", input0_dynamic_range=2.0),
        node("Relu", "3", "4"),
        convolution("4 c", "5", subm=0, **DOWN),
        node("ScatterDense", "5", "6", **scatter),
        node("Transpose", "6", "7", dims=[0, 1, 2, 4, 3]),
        node("Reshape", "7", "y", dims=[2, 12, 5, 4]),
    ]
    constants = {name: x.astype(dtype) for name, x in (CONSTANTS | {"bias": floats(4)}).items()}
    model = model_of(nodes, {"0": np.zeros((declared, 4), dtype)}, constants, opset=11)
    model.opset_import[0].domain = "ai.onnx"
    return model


def expected(indices, features):
    x, mask = masked(indices, features, GRID)
    y = np.maximum(convolved(x, mask, CONSTANTS["a"], floats(4), subm=1)[0], 0)
    y = np.maximum(convolved(y, mask, CONSTANTS["b"], subm=1)[0] + x, 0)
    return convolved(y, mask, CONSTANTS["c"], **DOWN)[0].swapaxes(3, 4).reshape(2, 12, 5, 4)


def test_nvidias_form_gains_an_input_for_the_coordinates():
    inputs = {"0": floats(70, 4), "indices": sites(70, GRID)}
    want = {"y": expected(inputs["indices"], inputs["0"])}
    compiled = tk.compile(nvidias(), dims={"sites": (1, 100)})
    assert schedules_of(compiled).count("procedure") == 5
    assert_same(compiled.run(inputs), want)
    assert_same(tk.evaluate(nvidias(), inputs), want)
    assert_same(tk.evaluate(tk.optimize(nvidias()), inputs), want)


def test_nvidias_form_in_half_precision():
    x, indices = floats(70, 4).astype(np.float16), sites(70, GRID)
    model, want = nvidias(np.float16, declared=70), expected(indices, x.astype(np.float32))
    for got in (
        tk.compile(model)(x, indices),
        tk.evaluate(model, {"0": x, "indices": indices})["y"],
    ):
        assert got.dtype == np.float16
        np.testing.assert_allclose(got, want, atol=4e-3 * np.abs(want).max())


def test_verify_draws_sites_that_the_model_accepts(tensorkiln):
    onnx.save(nvidias(), "m.onnx")
    assert "pass" in tensorkiln("verify m.onnx --dim sites=1..300").out.lower()


def test_values_on_different_sites_cannot_be_added():
    nodes = [convolution("x a", "t", padding=[1, 1, 1]), node("Add", "t x", "y")]
    with pytest.raises(tk.ModelError, match="Add node 'y' joins sparse values whose sites differ"):
        tk.compile(model_of(nodes, {"x": floats(9, 4)}, CONSTANTS))


def test_a_sparse_output_comes_with_its_indices():
    nodes = [convolution("x a", "s", **DOWN), convolution("x b", "t", **DOWN), node("Add", "s t")]
    inputs = {"x": floats(9, 4), "indices": sites(9, (1, *GRID[1:]))}
    y, indices = tk.evaluate(model_of(nodes, {"x": inputs["x"]}, CONSTANTS), inputs).values()
    w = CONSTANTS["a"] + CONSTANTS["b"]
    dense, mask = convolved(*masked(inputs["indices"], inputs["x"], GRID), w, **DOWN)
    np.testing.assert_array_equal(indices, np.argwhere(mask[:, 0]))
    assert_same({"y": y}, {"y": np.moveaxis(dense, 1, -1)[*indices.T]})


@pytest.mark.parametrize("batch", [1, 2])
def test_aimets_form_takes_its_batch_from_the_declared_output(batch):
    grid = (batch, *GRID[1:])
    inputs = {"i": sites(20, grid), "x": floats(20, 4)}
    described = {"output_bound": 20, "input_shape": [20, 4], "rulebook": "subm0"}
    nodes = [sparse("SparseConvolution", "i x a", "y", input_spatial_shape=grid[1:], **described)]
    model = model_of(nodes, inputs, CONSTANTS)
    want, _ = convolved(*masked(*inputs.values(), grid), CONSTANTS["a"])
    if batch > 1:
        model.graph.output[0].type.CopyFrom(onnx.helper.make_tensor_type_proto(1, want.shape))
    assert_same(tk.compile(model).run(inputs), {"y": want})
    assert_same(tk.evaluate(model, inputs), {"y": want})


def test_scattering_follows_its_output_shape():
    inputs = {"x": floats(9, 4), "indices": sites(9, GRID)}

    def scattered(*shape):
        attributes = {"input_spatial_shape": GRID[1:], "output_shape": shape, "format": "zyx"}
        model = model_of([node("ScatterDense", "x", **attributes)], {"x": inputs["x"]})
        return tk.evaluate(model, inputs)

    dense, _ = masked(inputs["indices"], inputs["x"], GRID)
    assert_same(scattered(2, 4, 5, 8, 10), {"y": dense})
    assert_same(scattered(2, 4, 10, 8, 5), {"y": dense.swapaxes(2, 4)})
    with pytest.raises(tk.ModelError, match="not its grid's"):
        scattered(2, 4, 8, 5, 10)
