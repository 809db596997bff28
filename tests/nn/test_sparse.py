import subprocess
import sys

import numpy as np
import pytest
import torch

import tensorkiln as tk
from harness import assert_same, floats, schedules_of
from tensorkiln import nn
from voxels import convolved, densified, masked, sites

GRID = (2, 6, 9, 11)
ON_GRID = {"batch_size": GRID[0], "spatial_shape": GRID[1:]}
WINDOWS = [
    ((3, 3, 3), {"stride": [2, 2, 2], "padding": [0, 1, 1]}),
    ((2, 3, 4), {"subm": True, "dilation": [2, 1, 3], "padding": [3, 0, 0]}),
    ((1, 2, 3), {"groups": 2, "padding": [2, 3, 0], "dilation": [1, 1, 2]}),
]


def same(got, want):
    assert_same({"y": np.asarray(got.detach() if torch.is_tensor(got) else got)}, {"y": want})


def parameters(layer):
    return [each.detach().numpy() for each in layer.parameters()]


def sample(count, seed=0):
    return sites(count, GRID, seed), floats(count, 4)


@pytest.mark.parametrize(("kernel", "window"), WINDOWS)
def test_a_layer_is_a_masked_dense_convolution(kernel, window):
    layer = nn.CustomSparseConv3DLayer(4, 6, kernel, **window, **ON_GRID)
    for count in (0, 1, 50):
        want, _ = convolved(*masked(*sample(count), GRID), *parameters(layer), **window)
        same(layer(*map(torch.tensor, sample(count))), want)
    x = floats(2, 4, *GRID[1:])
    want, _ = convolved(x, np.ones_like(x[:, :1]), *parameters(layer), **window)
    same(layer(torch.tensor(x)), want)
    same(layer(nn.SparseTensorWrapper()(torch.tensor(x))), want)
    same(tk.evaluate(tk.export(layer, (x,)), {"inputs_0": x}).popitem()[1], want)


def test_gradients_reach_the_features_and_the_weights():
    layer = nn.CustomSparseConv3DLayer(1, 2, 2, stride=2, **ON_GRID).double()
    indices, features = torch.tensor(sites(5, GRID)), torch.randn(5, 1, dtype=torch.float64)

    def run(features, weight):
        return torch.func.functional_call(layer, {"weight": weight}, (indices, features)).sum(2)

    assert torch.autograd.gradcheck(run, [features.requires_grad_(), layer.weight], fast_mode=True)


def test_the_grid_is_taken_from_the_example_if_none_is_given():
    model = nn.SparseSequential(
        nn.SparseTensorWrapper(), nn.CustomSparseConv3DLayer(4, 3, 2), nn.ScatterDense()
    )
    indices, features = sample(200)
    want, _ = convolved(*masked(indices, features, GRID), *parameters(model))
    same(model(torch.tensor(indices), torch.tensor(features)), want)
    exported = tk.export(model, (indices, features))
    kinds = [(each.domain, each.op_type, len(each.output)) for each in exported.graph.node]
    assert [x for x in kinds if x[0]] == [
        ("spconv", "SparseConvolution", 1),
        ("spconv", "ScatterDense", 1),
    ]
    compiled = tk.compile(exported)
    same(compiled(indices, features), want)
    # The module would give these a smaller result, and the next a larger one.
    with pytest.raises(tk.InputError, match="spatial_shape= and batch_size="):
        compiled(sites(200, (*GRID[:3], GRID[3] - 1)), features)
    with pytest.raises(tk.InputError):
        compiled(indices + np.int32([0, 0, 0, 1]), features)
    with pytest.raises(tk.UnsupportedError, match="spatial_shape= and batch_size="):
        torch.export.export(model, (torch.tensor(indices), torch.tensor(features)))


class Residual(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.CustomSparseConv3DLayer(8, 8, 3, subm=True, keep_sparse=True)

    def forward(self, x):
        return x.replace_feature(torch.relu(self.conv(x).features + x.features))


class Backbone(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.SparseSequential(
            nn.CustomSparseConv3DLayer(4, 8, 3, 2, 1, bias=False, keep_sparse=True, max_sites=150),
            torch.nn.BatchNorm1d(8),
            torch.nn.ReLU(),
            Residual(),
            Residual(),
            nn.ScatterDense(),
            torch.nn.Flatten(1, 2),
            torch.nn.Conv2d(24, 5, 3),
        )

    def forward(self, indices, features):
        return self.layers(nn.SparseTensor(features, indices, GRID[1:], GRID[0]))


def test_a_backbone_compiles_for_any_number_of_sites():
    model, example = Backbone(), tuple(map(torch.tensor, sample(30)))
    model(*example)
    model.eval()
    exported = tk.export(model, example, dynamic_shapes=({0: "sites"}, {0: "sites"}))
    compiled = tk.compile(exported, dims={"sites": (0, 900)})
    assert schedules_of(compiled).count("gathered") == 3
    assert schedules_of(compiled).count("procedure") == 5
    for count in (0, 1, 45):
        inputs = sample(count, seed=1)
        same(compiled(*inputs), model(*map(torch.tensor, inputs)).detach().numpy())
    with pytest.raises(tk.InputError, match="at most 150 sites"):
        compiled(*sample(900))
    with pytest.raises(tk.InputError, match="raise max_sites from 150"):
        model(*map(torch.tensor, sample(900)))


@pytest.mark.slow
def test_a_saved_program_exports_in_a_process_of_its_own(tmp_path):
    model = nn.SparseSequential(nn.SparseTensorWrapper(**ON_GRID), nn.ScatterDense())
    torch.export.save(
        torch.export.export(model, tuple(map(torch.tensor, sample(7)))), tmp_path / "m.pt2"
    )
    command = [sys.executable, "-m", "tensorkiln", "export", "m.pt2", "-o", "m.onnx"]
    subprocess.run(command, cwd=tmp_path, check=True)
    same(tk.compile(tmp_path / "m.onnx")(*sample(7)), densified(*sample(7), GRID))


def test_a_dense_input_can_stay_sparse_through_an_export():
    layer, x = nn.CustomSparseConv3DLayer(4, 2, 2, keep_sparse=True), floats(2, 4, 3, 3, 4)
    y = layer(torch.tensor(x))
    features, indices = tk.evaluate(tk.export(layer, (x,)), {"inputs_0": x}).values()
    same(y.features, features)
    same(y.indices, indices)
    same(y.dense(), convolved(x, np.ones_like(x[:, :1]), *parameters(layer))[0])


def test_aimets_checkpoints_load():
    layer, weight = nn.CustomSparseConv3DLayer(4, 2, 3, bias=False), torch.randn(2, 3, 3, 3, 4)
    layer.load_state_dict({"sp_conv_3d.weight": weight, "sp_conv_3d.bias": torch.zeros(2)})
    assert torch.equal(layer.weight, weight)


@pytest.mark.parametrize(
    ("rows", "channels", "complaint"),
    [
        ([[0, 1, 1, 1]] * 2, 4, "same coordinates"),
        ([[0, 6, 0, 0]], 4, r"site \[0, 6, 0, 0\] is outside"),
        ([[0, 1, 1, 1]], 5, "takes 4 channels, not 5"),
        ([[1, 1, 1]], 4, r"indices \[n, 4\]"),
        ([[0.5, 1, 1, 1]], 4, "integer indices"),
    ],
)
def test_bad_sites_are_explained(rows, channels, complaint):
    with pytest.raises(tk.InputError, match=complaint):
        nn.CustomSparseConv3DLayer(4, 2, 3, **ON_GRID)(
            torch.tensor(rows), torch.ones(len(rows), channels)
        )
