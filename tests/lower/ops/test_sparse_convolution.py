import numpy as np
import pytest
from onnx import ValueInfoProto, helper

import tensorkiln as tk
from harness import assert_same, floats, model_of, node, run_testbench, schedules_of
from voxels import convolved, densified, masked, sites, sparse, weights

GRID = (2, 6, 9, 11)
LAYERS = {
    "plain": ((3, 3, 3), 4, 16, {}),
    "strided": ((3, 3, 3), 5, 19, {"stride": [2, 2, 2], "padding": [0, 1, 1]}),
    "submanifold": ((3, 3, 3), 8, 40, {"subm": 1, "padding": [5, 0, 0]}),
    "even and dilated submanifold": ((2, 3, 4), 3, 8, {"subm": 1, "dilation": [2, 1, 3]}),
    "dilated": (
        (2, 3, 3),
        1,
        7,
        {"stride": [1, 2, 4], "dilation": [3, 2, 2], "padding": [1, 2, 3]},
    ),
    "padding past the kernel": ((1, 2, 2), 2, 3, {"padding": [2, 3, 4]}),
    "pointwise": ((1, 1, 1), 6, 9, {"stride": [1, 2, 3]}),
    "grouped": ((3, 1, 3), 6, 20, {"groups": 2, "padding": [1, 0, 1]}),
    "depthwise": ((3, 3, 3), 8, 8, {"groups": 8, "subm": 1}),
    "pillars": ((3, 3), 4, 8, {"stride": [2, 2], "padding": [1, 1]}),
}


def layer(name):
    kernel, channels, filters, attributes = LAYERS[name]
    w = weights(filters, kernel, channels // attributes.get("groups", 1))
    return GRID[: len(kernel) + 1], channels, {"w": w, "b": floats(filters)}, attributes


def on(grid):
    return {"batch_size": grid[0], "input_spatial_shape": grid[1:]}


def agree(model, inputs, want, compiled=None):
    assert_same(tk.evaluate(model, inputs), want)
    assert_same((compiled or tk.compile(model)).run(inputs), want)


def varying(nodes, constants, outputs, channels=4, columns=4):
    examples = {"i": np.zeros((1, columns), np.int32), "x": floats(1, channels)}
    shapes = {"i": ["sites", columns], "x": ["sites", channels]}
    return model_of(nodes, examples, constants, outputs, shapes=shapes)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_a_masked_dense_convolution(name):
    grid, channels, constants, attributes = layer(name)
    nodes = [sparse("SparseConvolution", "i x w b", "j y", **on(grid), **attributes)]
    model = varying(nodes, constants, "j y", channels, len(grid))
    cells = int(np.prod(grid))
    compiled = tk.compile(model, dims={"sites": (0, cells)})
    for count in (0, 1, 37, cells):
        indices, x = sites(count, grid), floats(count, channels)
        dense, mask = convolved(*masked(indices, x, grid), *constants.values(), **attributes)
        active = indices if "subm" in attributes else np.argwhere(mask[:, 0]).astype(np.int32)
        want = {"j": active, "y": np.moveaxis(dense, 1, -1)[*active.T]}
        agree(model, {"i": indices, "x": x}, want, compiled)


@pytest.mark.parametrize(
    "name", ["strided", "even and dilated submanifold", "padding past the kernel"]
)
def test_every_site_of_a_dense_input_is_active(name):
    grid, channels, constants, attributes = layer(name)
    x = floats(grid[0], channels, *grid[1:])
    nodes = [
        sparse("SparseConvolution", "x w b", "t", rulebook="subm0", output_bound=1, **attributes),
        sparse("ScatterDense", "t", "y", format="xyz"),
    ]
    want, _ = convolved(x, np.ones_like(x[:, :1]), *constants.values(), **attributes)
    agree(model_of(nodes, {"x": x}, constants), {"x": x}, {"y": want})


@pytest.mark.parametrize(
    ("activation", "function"),
    [
        ("ReLU", lambda y: np.maximum(y, 0)),
        ("Sigmoid", lambda y: 1 / (1 + np.exp(-y))),
        ("LeakyReLU", lambda y: np.maximum(y, y / 100)),
    ],
)
def test_an_activation_reaches_active_sites_only(activation, function):
    inputs = {"i": sites(9, GRID, dtype=np.int64), "x": floats(9, 4), "w": weights(5, (3, 1, 2), 4)}
    nodes = [sparse("SparseConvolution", "i x w", "y", activation=activation, **on(GRID))]
    dense, mask = convolved(*masked(inputs["i"], inputs["x"], GRID), inputs["w"])
    agree(model_of(nodes, inputs), inputs, {"y": function(dense) * mask})


def backbone():
    """Two submanifold layers with a norm and a shortcut, a strided one, and one more."""
    kernel, halved = (3, 3, 3), (2, 3, 5, 6)
    down = {"stride": [2, 2, 2], "padding": [1, 1, 1]}
    constants = {name: weights(8, kernel, 8, seed) / 3 for seed, name in enumerate("abcd")}
    constants |= {"scale": floats(8), "shift": floats(8, seed=1), "one": np.ones(8, np.float32)}
    nodes = [
        sparse("SparseConvolution", "i x a", "i1 x1", subm=1, **on(GRID)),
        node("BatchNormalization", "x1 scale shift shift one", "normed", epsilon=0.0),
        node("Relu", "normed", "x2"),
        sparse("SparseConvolution", "i1 x2 b", "i3 x3", subm=1, **on(GRID)),
        node("Add", "x3 x", "x4"),
        sparse("SparseConvolution", "i3 x4 c", "i5 x5", **down, **on(GRID)),
        sparse("SparseConvolution", "i5 x5 d", "i6 x6", subm=1, **on(halved)),
        sparse("ScatterDense", "i6 x6", "y", **on(halved)),
    ]

    def oracle(indices, features):
        x, mask = masked(indices, features, GRID)
        scale, shift = (constants[name].reshape(-1, 1, 1, 1) for name in ("scale", "shift"))
        y = convolved(x, mask, constants["a"], subm=1)[0]
        y = np.maximum((y - shift) * scale + shift, 0) * mask
        y = convolved(y, mask, constants["b"], subm=1)[0] + x
        y, mask = convolved(y, mask, constants["c"], **down)
        return {"y": convolved(y, mask, constants["d"], subm=1)[0]}

    return varying(nodes, constants, "y", channels=8), oracle


@pytest.mark.parametrize(
    "options",
    [{"threads": 2}, pytest.param({"target": "portable"}, marks=pytest.mark.slow)],
    ids=str,
)
def test_a_chain_shares_its_rulebooks_and_fuses_its_epilogues(options, tmp_path):
    model, oracle = backbone()
    compiled = tk.compile(model, dims={"sites": (0, 1188)}, **options)
    # Sorting, the sites of the strided layer, three tables of neighbours, and the dense map.
    assert schedules_of(compiled).count("procedure") == 6
    assert schedules_of(compiled).count("gathered") == 4
    for count in (40, 1188):
        inputs = {"i": sites(count, GRID), "x": floats(count, 8)}
        agree(model, inputs, want := oracle(*inputs.values()), compiled)
    if "target" in options:
        run_testbench(compiled, inputs, want, tmp_path, {"y": 1e-3})


def test_vector_code_stays_within_its_buffers(tmp_path):
    grid, channels, constants, attributes = layer("strided")
    inputs = {"i": sites(300, grid), "x": floats(300, channels)}
    nodes = [sparse("SparseConvolution", "i x w b", "y", **on(grid), **attributes)]
    want, _ = convolved(*masked(*inputs.values(), grid), *constants.values(), **attributes)
    run_testbench(
        tk.compile(model_of(nodes, inputs, constants)), inputs, {"y": want}, tmp_path, {"y": 1e-3}
    )


def test_memory_follows_the_sites_on_a_grid_too_large_for_32_bits():
    grid, near = (3, 100_000, 200_000, 300_000), sites(60, (1, 4, 5, 6))
    corner = np.int32([2, 99_996, 199_995, 299_994])
    x, w = floats(60, 4), weights(8, (3, 3, 3), 4)
    inputs = {"i": near + corner, "x": x}
    model = model_of(
        [sparse("SparseConvolution", "i x w", "j y", subm=1, **on(grid))], inputs, {"w": w}
    )
    dense, _ = convolved(*masked(near, x, (1, 4, 5, 6)), w, subm=1)
    compiled = tk.compile(model)
    agree(model, inputs, {"j": inputs["i"], "y": np.moveaxis(dense, 1, -1)[*near.T]}, compiled)
    assert compiled.arena_bytes < 32_000


def test_a_rulebook_from_a_branch_is_not_used_outside_it():
    def layer(output):
        return sparse("SparseConvolution", "i x w", output, stride=[2, 2, 2], **on(GRID))

    def branch(*nodes):
        return helper.make_graph(nodes, "branch", [], [ValueInfoProto(name=nodes[-1].output[0])])

    branches = {
        "then_branch": branch(layer("a")),
        "else_branch": branch(layer("b"), node("Neg", "b", "c")),
    }
    nodes = [node("If", "flag", "chosen", **branches), layer("d"), node("Add", "chosen d")]
    inputs, w = {"i": sites(30, GRID), "x": floats(30, 4)}, weights(2, (2, 2, 2), 4)
    model = model_of(nodes, inputs | {"flag": np.array(True)}, {"w": w})
    compiled = tk.compile(model)
    y, _ = convolved(*masked(*inputs.values(), GRID), w, stride=[2, 2, 2])
    for flag in (True, False):
        agree(model, inputs | {"flag": np.array(flag)}, {"y": 2 * y * flag}, compiled)


def test_bad_sites_end_the_run():
    nodes = [sparse("SparseConvolution", "i x w", "j y", output_bound=30, **on(GRID))]
    model = varying(nodes, {"w": weights(2, (3, 3, 3), 4)}, "j y")
    compiled = tk.compile(model, dims={"sites": (0, 9)})
    for rows, complaint in [
        ([[0, 1, 1, 1], [1, 0, 0, 0], [0, 1, 1, 1]], "same coordinates"),
        ([[0, 6, 0, 0]], "the batch and grid"),
        ([[2, 0, 0, 0]], "the batch and grid"),
        ([[0, 0, 0, -1]], "the batch and grid"),
        ([[0, 3, 3, 3], [1, 3, 3, 3]], "output_bound"),
    ]:
        inputs = {"i": np.int32(rows), "x": floats(len(rows), 4)}
        with pytest.raises(tk.InputError, match=complaint):
            compiled.run(inputs)
        with pytest.raises(tk.InputError, match=complaint):
            tk.evaluate(model, inputs)
    assert len(compiled(np.int32([[0, 3, 3, 3]]), floats(1, 4))[0]) == 27


def test_max_size_bounds_the_active_sites():
    nodes = [sparse("SparseConvolution", "i x w", "j y", **on((1, 99, 99, 99)))]
    model = varying(nodes, {"w": weights(2, (3, 3, 3), 4)}, "j y")
    small, large = (tk.compile(model, dims={"sites": 500}, max_size=n) for n in (600, None))
    assert small.arena_bytes < large.arena_bytes / 4
    with pytest.raises(tk.InputError, match="at most 600 sites"):
        small(sites(500, (1, 99, 99, 99)), floats(500, 4))


def test_scattering_checks_its_sites():
    model = varying([sparse("ScatterDense", "i x", "y", **on(GRID))], {}, "y")
    compiled = tk.compile(model, dims={"sites": (0, 9)})
    inputs = {"i": sites(9, GRID), "x": floats(9, 4)}
    agree(model, inputs, {"y": densified(*inputs.values(), GRID)}, compiled)
    for rows, complaint in [
        ([[0, 1, 1, 1]] * 2, "same coordinates"),
        ([[0, 0, 9, 0]] * 2, "the batch and grid"),
    ]:
        with pytest.raises(tk.InputError, match=complaint):
            compiled(np.int32(rows), floats(2, 4))


@pytest.mark.parametrize(
    ("attributes", "complaint"),
    [
        ({"transposed": 1}, "transposed and inverse"),
        ({"input_spatial_shape": None}, "needs the attribute input_spatial_shape"),
        ({"input_spatial_shape": [6, 9]}, "the indices must have shape"),
        ({"subm": 1, "stride": [2, 2, 2]}, "stride of 1"),
        ({"activation": "Tanh"}, "activation must be one of"),
        ({"stride": 2}, "'stride' must be of type INTS"),
        ({"groups": 2}, "channels"),
        ({"dilation": [9, 1, 1]}, "must fit"),
    ],
)
def test_a_bad_node_is_refused(attributes, complaint):
    nodes = [sparse("SparseConvolution", "i x w", "y", **on(GRID) | attributes)]
    with pytest.raises(tk.Error, match=complaint):
        tk.compile(varying(nodes, {"w": weights(2, (3, 3, 3), 4)}, "y"))
